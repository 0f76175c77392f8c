"""Reads a lake by Zarr's keys.

A *node* is a group or an array. A key is a *document* with a node's metadata, a *chunk* of an array, or else a *file*,
which is kept in an attribute of the root.

A *place* is the index of a chunk along each axis. A node's *note* is a hidden attribute: `format` is its Zarr format,
`consolidated` says that a group has consolidated metadata, and `is_array` that the root is an array.
"""

import base64
import json
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from ndlake import _attributes, _convert
from ndlake._transaction import Transaction
from ndlake.zarr import _documents
from ndlake.zarr._array import Array, Place
from ndlake.zarr._documents import FILES, Document, note_of
from ndlake.zarr._source import Source

#: The tensor that an array at the root of the store is, since a tensor needs a name.
ROOT_ARRAY = "array"
#: The names of Zarr's metadata documents, with the Zarr format of each.
DOCUMENTS = {"zarr.json": 3, ".zarray": 2, ".zgroup": 2, ".zattrs": 2, ".zmetadata": 2}


def join(path: str, name: str) -> str:
    return f"{path}/{name}".strip("/")


class Nodes(NamedTuple):
    """The paths of all groups and all arrays."""

    groups: list[str]
    arrays: list[str]


class Chunk(NamedTuple):
    """The chunk that a key names."""

    #: The path of the array.
    path: str
    array: Array
    place: Place


def _is_plain(path: str) -> bool:
    """Whether a path has no slash at either end. The lake would ignore one, and Zarr does not."""
    return path == path.strip("/")


class Hierarchy:
    """The keys of a snapshot or a transaction, for reading."""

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
        return int(self.group_note(path).get("format") or self.inherited_version(path))

    def inherited_version(self, path: str) -> int:
        """The Zarr format of the group around a node. For the root, the default format."""
        return self.version(path.rpartition("/")[0]) if path else 3

    def tensor_name(self, path: str) -> str:
        """The name that the tensor of an array at `path` has. Empty for a root that is a group."""
        return path or (ROOT_ARRAY if self.group_note("").get("is_array") else "")

    def array(self, path: str) -> Array | None:
        """The array at a path, or None. It is cached until the description of its tensor changes."""
        name = self.tensor_name(path)
        if not name or (described := self.source.describe(name)) is None:
            return None
        cached = self._arrays.get(path)
        if cached is not None and cached.described == described:
            return cached

        version = note_of(described.attributes).get("format") or self.version(path.rpartition("/")[0])
        if cached is not None:
            is_replaced = cached.described.dtype != described.dtype or len(cached.chunks) != len(described.shape)
            if is_replaced:
                self.forget(path)
        declared = self.declared.get(path)
        document = _documents.array_document(described, version, declared, partial(self.source.fits, name))
        if isinstance(self.source.owner, Transaction):
            document["attributes"] |= _documents.added_attributes(described)
        array = Array(self.source, name, described, document)
        self._arrays[path] = array
        return array

    def forget(self, path: str) -> None:
        """Drops what is held in memory for an array that was removed or replaced."""
        for known in (self.declared, self.extra, self._arrays):
            known.pop(path, None)

    def _groups_with_attributes(self, top: str) -> list[str]:
        has_root = bool(json.loads(self.source.group_attributes("")).keys() - {FILES})
        return [name for name in self.source.groups(top) if name or has_root]

    def is_group(self, path: str) -> bool:
        """Whether there is a group at a path. It reads little of the catalog, however large the group is."""
        if not _is_plain(path) or self.tensor_name("") or self.array(path):
            return False
        return bool(self.source.names(path, 1) or self._groups_with_attributes(path))

    def nodes(self, top: str) -> Nodes:
        """The nodes at and below the path `top`."""
        if self.tensor_name(""):
            return Nodes([], [] if top else [""])
        if not _is_plain(top):
            return Nodes([], [])
        arrays = [*([top] if self.array(top) else []), *self.source.names(top)]
        inside = [*arrays, *(f"{name}/" for name in self._groups_with_attributes(top))]
        around = _convert.groups_around(inside) if inside else []
        groups = {group for group in around if _convert.prefix(group).startswith(_convert.prefix(top))}
        return Nodes(sorted(groups - set(arrays)), arrays)

    def chunk(self, key: str) -> Chunk | None:
        """The chunk that a key names, or None if it names none."""
        for path in _convert.groups_around([key]):
            if (array := self.array(path)) and (place := array.place(key.removeprefix(path).lstrip("/"))) is not None:
                return Chunk(path, array, place)
        return None

    def documents(self, path: str, is_group: bool) -> dict[str, Document]:
        """The documents of a node, by their names, such as "zarr.json"."""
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
        """One document of a node, with consolidated metadata if it is due. None if there is no such document."""
        if self.array(path):
            return self.documents(path, False).get(name)
        if not self.is_group(path):
            return None
        own = self.documents(path, True)
        prefix = _convert.prefix(path)
        is_summary = name in own if name == "zarr.json" else name == ".zmetadata" and ".zgroup" in own
        if not is_summary or not (consolidates or self.group_note(path).get("consolidated")):
            return own.get(name)
        groups, arrays = self.nodes(path)
        below = {
            (node[len(prefix) :], file): document
            for is_group, nodes in ((True, groups), (False, arrays))
            for node in nodes
            for file, document in self.documents(node, is_group).items()
        }
        if name == ".zmetadata":
            listed = {join(node, file): document for (node, file), document in below.items() if file != "zarr.json"}
            return {"zarr_consolidated_format": 1, "metadata": listed}
        listed = {node: document for (node, file), document in below.items() if node and file == name}
        return own[name] | {"consolidated_metadata": {"kind": "inline", "must_understand": False, "metadata": listed}}

    def get(self, key: str, consolidates: bool) -> bytes | None:
        """The value of a key, or None. With `consolidates`, a group's document lists all nodes below it."""
        path, _, name = key.rpartition("/")
        if name in DOCUMENTS:
            if (document := self._document(path, name, consolidates)) is not None:
                return _documents.to_bytes(document)
        elif found := self.chunk(key):
            path, array, place = found
            cells = array.read(place)
            if (extra := self.extra.get(path, {}).get(place)) is not None:
                # The tensor has the newest cells inside its shape, and `extra` those beyond.
                whole = extra.copy()
                inside = array.inside(place)
                whole[inside] = array.fill if cells is None else cells[inside]
                cells = whole
            return None if cells is None else array.encode(cells)
        files = self.files()
        return base64.b64decode(files[key]) if key in files else None

    def places(self, path: str, array: Array) -> list[Place]:
        """The places of the chunks that exist as keys."""
        return sorted({*array.places(), *self.extra.get(path, ())})

    def keys(self, prefix: str, *, is_shallow: bool = False) -> Iterator[str]:
        """The keys that begin with `prefix`. `is_shallow` lists chunks only if `prefix` leads into their array."""
        top = prefix.rpartition("/")[0]
        groups, arrays = self.nodes(top)
        above = [path for path in _convert.groups_around([top]) if path != top and self.array(path)]
        for is_group, paths in ((True, groups), (False, [*above, *arrays])):
            for path in paths:
                folder = _convert.prefix(path)
                if folder.startswith(prefix) or prefix.startswith(folder):
                    names = list(self.documents(path, is_group))
                    yield from (key for name in names if (key := folder + name).startswith(prefix))
                    if not is_group and (prefix.startswith(folder) or not is_shallow) and (array := self.array(path)):
                        keys = (folder + array.key(place) for place in self.places(path, array))
                        yield from (key for key in keys if key.startswith(prefix))
        yield from (key for key in self.files() if key.startswith(prefix))
