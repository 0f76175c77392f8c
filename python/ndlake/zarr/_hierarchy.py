"""Reading a lake by Zarr's keys."""

import base64
import json
from collections.abc import Iterator
from functools import partial

import numpy as np

from ndlake import _attributes, _convert
from ndlake._transaction import Transaction
from ndlake.zarr import _documents
from ndlake.zarr._array import Array, Place
from ndlake.zarr._documents import Document, note_of
from ndlake.zarr._source import Source

#: The tensor that an array at the root of the store is, since a tensor needs a name.
ROOT_ARRAY = "array"
DOCUMENTS = {"zarr.json": 3, ".zarray": 2, ".zgroup": 2, ".zattrs": 2, ".zmetadata": 2}


def join(path: str, name: str) -> str:
    return f"{path}/{name}".strip("/")


class Hierarchy:
    def __init__(self, source: Source) -> None:
        self.source = source
        #: The documents that were set in this transaction, whose codecs their writers go on using.
        self.declared: dict[str, Document] = {}
        #: Chunks set in this transaction that hold what a tensor does not: only fill, or cells beyond its shape.
        self.extra: dict[str, dict[Place, np.ndarray]] = {}
        self._arrays: dict[str, Array] = {}

    def group_note(self, path: str) -> Document:
        return note_of(self.source.group_attributes(path))

    def files(self) -> dict[str, str]:
        """The keys that are neither a document nor a chunk, with their bytes in Base64."""
        return _attributes.note(self.source.group_attributes(""), "files") or {}

    def version(self, path: str) -> int:
        """The Zarr format in which a group is shown: the one that it or the nearest group around it was written in."""
        return int(self.group_note(path).get("format") or (self.version(path.rpartition("/")[0]) if path else 3))

    def tensor_name(self, path: str) -> str:
        return path or (ROOT_ARRAY if self.group_note("").get("is_array") else "")

    def array(self, path: str) -> Array | None:
        name = self.tensor_name(path)
        if not name or (described := self.source.describe(name)) is None:
            return None
        if (known := self._arrays.get(path)) is None or known.described != described:
            version = note_of(described.attributes).get("format") or self.version(path.rpartition("/")[0])
            if known is not None and (known.described.dtype, len(known.chunks)) != (
                described.dtype,
                len(described.shape),
            ):
                self.forget(path)
            declared = self.declared.get(path)
            document = _documents.array_document(described, version, declared, partial(self.source.fits, name))
            if isinstance(self.source.owner, Transaction):
                document["attributes"] |= _documents.added_attributes(described)
            known = self._arrays[path] = Array(self.source, name, described, document)
        return known

    def forget(self, path: str) -> None:
        for known in (self.declared, self.extra, self._arrays):
            known.pop(path, None)

    def nodes(self) -> tuple[list[str], list[str]]:
        """The paths of the groups and of the arrays."""
        if self.tensor_name(""):
            return [], [""]
        arrays = self.source.names()
        groups = [
            name
            for name in self.source.groups()
            if name or json.loads(self.source.group_attributes("")).keys() - {"_ndlake:files"}
        ]
        around = _convert.groups_around([*arrays, *(f"{name}/" for name in groups)]) if arrays or groups else []
        return sorted(set(around) - set(arrays)), arrays

    def chunk(self, key: str) -> tuple[str, Array, Place] | None:
        for path in _convert.groups_around([key]):
            if (array := self.array(path)) and (place := array.place(key.removeprefix(path).lstrip("/"))) is not None:
                return path, array, place
        return None

    def documents(self, path: str, is_group: bool) -> dict[str, Document]:
        """Those of a node, by their names."""
        if not is_group:
            document = dict(array.document) if (array := self.array(path)) else {}
            if document.get("zarr_format") != 2:
                return {"zarr.json": document} if document else {}
            return {".zattrs": document.pop("attributes"), ".zarray": document}
        attributes = _documents.shown_attributes(self.source.group_attributes(path))
        if self.version(path) == 2:
            return {".zattrs": attributes, ".zgroup": {"zarr_format": 2}}
        return {"zarr.json": {"zarr_format": 3, "node_type": "group", "attributes": attributes}}

    def _document(self, path: str, name: str, consolidates: bool) -> Document | None:
        if self.array(path):
            return self.documents(path, False).get(name)
        groups, arrays = self.nodes()
        if path not in groups:
            return None
        own, prefix = self.documents(path, True), _convert.prefix(path)
        is_summary = name in own if name == "zarr.json" else name == ".zmetadata" and ".zgroup" in own
        if not is_summary or not (consolidates or self.group_note(path).get("consolidated")):
            return own.get(name)
        below = {
            (node[len(prefix) :], file): document
            for is_group, nodes in ((True, groups), (False, arrays))
            for node in nodes
            if _convert.prefix(node).startswith(prefix)
            for file, document in self.documents(node, is_group).items()
        }
        if name == ".zmetadata":
            return {
                "zarr_consolidated_format": 1,
                "metadata": {join(*key): document for key, document in below.items() if key[1] != "zarr.json"},
            }
        listed = {node: document for (node, file), document in below.items() if node and file == name}
        return own[name] | {"consolidated_metadata": {"kind": "inline", "must_understand": False, "metadata": listed}}

    def get(self, key: str, consolidates: bool) -> bytes | None:
        """With `consolidates`, a group's document has those of all nodes below it, which are never stale."""
        path, _, name = key.rpartition("/")
        if name in DOCUMENTS:
            if (document := self._document(path, name, consolidates)) is not None:
                return _documents.to_bytes(document)
        elif found := self.chunk(key):
            path, array, place = found
            cells = array.read(place)
            if (extra := self.extra.get(path, {}).get(place)) is not None:
                extra, inside = extra.copy(), array.inside(place)
                extra[inside], cells = array.fill if cells is None else cells[inside], extra
            return None if cells is None else array.encode(cells)
        return base64.b64decode(files[key]) if key in (files := self.files()) else None

    def places(self, path: str, array: Array) -> list[Place]:
        return sorted({*array.places(), *self.extra.get(path, ())})

    def keys(self, prefix: str, *, is_shallow: bool = False) -> Iterator[str]:
        """Those that begin with `prefix`. If `is_shallow`, chunks are left out unless it leads into their array."""
        groups, arrays = self.nodes()
        for is_group, paths in ((True, groups), (False, arrays)):
            for path in paths:
                folder = _convert.prefix(path)
                if folder.startswith(prefix) or prefix.startswith(folder):
                    names = list(self.documents(path, is_group))
                    yield from (key for name in names if (key := folder + name).startswith(prefix))
                    if not is_group and (prefix.startswith(folder) or not is_shallow) and (array := self.array(path)):
                        keys = (folder + array.key(place) for place in self.places(path, array))
                        yield from (key for key in keys if key.startswith(prefix))
        yield from (key for key in self.files() if key.startswith(prefix))
