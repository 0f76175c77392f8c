"""Writing to a transaction by Zarr's keys."""

import base64
import json
import threading
from typing import Any

import numpy as np

from ndlake import _attributes, _cells, _convert
from ndlake._snapshot import Snapshot
from ndlake._transaction import Transaction
from ndlake.errors import InvalidError
from ndlake.zarr import _documents
from ndlake.zarr._array import Array, Place
from ndlake.zarr._documents import NOTE, Document, note_of
from ndlake.zarr._hierarchy import DOCUMENTS, ROOT_ARRAY, Hierarchy
from ndlake.zarr._source import Source

#: Zarr keeps the cells that a resize cuts off a chunk. A transaction does too, up to this many bytes for an array.
_CUT_OFF_BYTES = 64 << 20
_LARGEST_FILE = 1 << 20


def _parsed(data: bytes) -> Document | None:
    try:
        document = json.loads(data)
    except ValueError:
        return None
    return document if isinstance(document, dict) else None


class Writer(Hierarchy):
    """All stores of one transaction share one."""

    def __init__(self, tx: Transaction) -> None:
        super().__init__(Source(tx))
        self.tx, self.lock = tx, threading.RLock()
        #: The attributes of format 2 that came before their node.
        self._early: dict[str, Document] = {}

    def _change_group(self, path: str, changes: Document) -> None:
        """None removes a key."""
        attributes = json.loads(self.source.group_attributes(path)) | changes
        kept = {key: value for key, value in attributes.items() if value is not None or key not in changes}
        self.tx._native.set_attributes(path, json.dumps(kept), True)

    def _set_attributes(self, name: str, attributes: Document, *, is_group: bool = True) -> None:
        """Replaces the notes too."""
        self.tx._native.set_attributes(name, _attributes.to_json(attributes), is_group)

    def _set_files(self, files: dict[str, str]) -> None:
        self._change_group("", {"_ndlake:files": files or None})

    def _format_note(self, path: str, version: int) -> Document:
        return {} if version == (self.version(path.rpartition("/")[0]) if path else 3) else {"format": version}

    def _is_settled(self, path: str) -> bool:
        """Whether it is a group for another reason than what has just been put into it."""
        inside = (name for name in self.source.names() if name.startswith(_convert.prefix(path)))
        has_attributes = json.loads(self.source.group_attributes(path)).keys() - {"_ndlake:files"}
        return bool(has_attributes) or any(name not in self.declared for name in inside)

    def _set_group(self, path: str, version: int, attributes: Document | None, is_consolidated: bool) -> None:
        old = self.source.group_attributes(path)
        if version != self.version(path) and self._is_settled(path):
            raise InvalidError(
                f"the group {path!r} is shown in Zarr format {self.version(path)}; leave zarr_format out"
            )
        note = note_of(old) | self._format_note(path, version) | ({"consolidated": True} if is_consolidated else {})
        new = _documents.shown_attributes(old) if attributes is None else attributes
        stored = _documents.stored_attributes(old, new, note)
        self._set_attributes(path, stored if stored.keys() - {"_ndlake:files"} else stored | {"_ndlake:exists": True})

    def _create(self, name: str, shape: list[int], dtype: str, fill: np.ndarray, chunks: list[int] | None) -> None:
        """A tensor that is made anew as it was before is only emptied, so that its chunks are bases for deltas."""
        tx = self.tx
        base = None if tx._base is None else Snapshot._numbered(tx._handle, tx._base)
        old = None if base is None else Source(base).describe(name)
        wanted = (dtype, _cells.cell(fill, _cells.dtype_named(dtype)), None if chunks is None else tuple(chunks))
        is_alike = old is not None and chunks is not None and (old.dtype, old.fill, old.chunks) == wanted
        # A tolerance would round the cells of an array that has not asked for it.
        if base is not None and is_alike and not base[name].tolerance:
            tx.copy(base[name], name)
            tx[name][...] = fill
            tx[name].resize(shape)
        else:
            tx.create(name, shape, dtype, layout="ftsf", chunks=chunks, fill=fill)

    def _resize(self, path: str, array: Array, shape: tuple[int, ...]) -> None:
        extra, old = self.extra.setdefault(path, {}), array.described.shape
        room = _CUT_OFF_BYTES // (array.dtype.itemsize * int(np.prod(array.chunks)))
        for place in array.places() if any(new < end for new, end in zip(shape, old, strict=True)) else ():
            is_cut = any(part.stop > end for part, end in zip(array.box(place)[:-1], shape, strict=True))
            if is_cut and place not in extra and len(extra) < room and (cells := array.read(place)) is not None:
                extra[place] = cells
        self.tx[array.name].resize(shape)

    def _set_array(self, path: str, document: Document) -> None:
        sample, version = _documents.one_chunk(document, {}), document["zarr_format"]
        dtype, shape, old = _documents.tensor_dtype(sample.dtype, document), list(document["shape"]), self.array(path)
        empty = b"" if dtype == "bytes" else ""
        value = np.zeros((), sample.dtype) if sample.fill_value is None else sample.fill_value
        fill = _documents.as_cells(
            np.asarray(value if value or sample.dtype.kind != "O" else empty, sample.dtype), dtype
        )
        dims, attributes, note = _documents.what_to_keep(document, sample.dtype, fill[()])
        name, note = path or ROOT_ARRAY, note | self._format_note(path, version)
        if old is None:
            if path in self.nodes()[0] and any(
                other.startswith(_convert.prefix(path)) for other in self.source.names()
            ):
                raise InvalidError(f"{path!r} is a group with tensors; delete it first")
            self._create(name, shape, dtype, fill, _documents.tensor_chunks(sample, dtype))
            self._change_group(path, {NOTE: None if path else {"is_array": True}, "_ndlake:exists": None})
        else:

            def essence(own: Document) -> list[Any]:
                other = _documents.one_chunk(own, {})
                return [own["zarr_format"], other.dtype, other.shape, str(other.fill_value)]

            if essence(old.document) != essence(document):
                raise InvalidError(
                    f"the array {path!r} exists with another Zarr format, dtype, grid or fill value; delete it first"
                )
            self._resize(path, old, tuple(shape))
            if not note_of(old.described.attributes).get("times"):
                note.pop("times", None)
            added = _documents.added_attributes(old.described)
            if any(attributes.pop(key, value) != value for key, value in added.items()):
                raise InvalidError(f"{path!r} is a tensor of {old.described.dtype}, whose units cannot change")
        tensor = self.tx[name]
        try:
            self.tx._native.set_dims(name, dims or [])
        except (InvalidError, TypeError):
            self.tx._native.set_dims(name, [])
        note |= {"dims": dims} if dims is not None and not tensor._names_axes else {}
        note |= {"chunks": sample.chunks} if old is None and tensor.chunks != sample.chunks else {}
        before = "{}" if old is None else old.described.attributes
        note |= {key: value for key, value in note_of(before).items() if key == "chunks"}
        self._set_attributes(name, _documents.stored_attributes(before, attributes, note), is_group=False)
        self.declared[path] = document
        self._arrays.pop(path, None)
        if array := self.array(path):
            for place, cells in (
                list(self.extra.get(path, {}).items()) if old and old.described.shape != tuple(shape) else ()
            ):
                self._put(path, array, place, cells)
            self._adopt(path)

    def _adopt(self, path: str) -> None:
        """Chunks that came before their array."""
        files = self.files()
        if early := [key for key in files if key.startswith(_convert.prefix(path)) and self.chunk(key)]:
            self._set_files({key: data for key, data in files.items() if key not in early})
            for key in early:
                self.set(key, base64.b64decode(files[key]))

    def _put(self, path: str, array: Array, place: Place, cells: np.ndarray) -> None:
        inside = array.inside(place)
        self.tx[array.name][array.box(place)] = cells[inside]
        beyond = cells.copy() if cells[inside].shape != cells.shape else None
        if beyond is not None:
            beyond[inside] = array.fill
        if beyond is not None and not array.is_fill(beyond):
            self.extra.setdefault(path, {})[place] = cells
        # Zarr takes a shard for empty only if its index is, and the shards that it gets from here list every chunk.
        elif array.is_fill(cells[inside]) and not array.is_sharded:
            self.extra.setdefault(path, {})[place] = np.broadcast_to(array.fill, array.chunks)
        else:
            self.extra.get(path, {}).pop(place, None)

    def _set_document(self, path: str, name: str, document: Document) -> None:
        array = self.array(path)
        if name == ".zattrs" and array:
            self._set_array(path, array.document | {"attributes": document})
        elif name == ".zattrs" and path not in self.nodes()[0]:
            self._early[path] = document
        elif name == ".zarray":
            known = array.document["attributes"] if array else self._early.pop(path, {})
            self._set_array(path, document | {"attributes": known})
        elif document.get("node_type") == "array":
            self._set_array(path, document)
        elif array:
            raise InvalidError(f"{path!r} is an array; delete it first")
        elif name == "zarr.json":
            self._set_group(path, 3, document.get("attributes") or {}, bool(document.get("consolidated_metadata")))
        else:
            self._set_group(
                path, 2, document if name == ".zattrs" else self._early.pop(path, None), name == ".zmetadata"
            )

    def set(self, key: str, data: bytes, *, replaces: bool = True) -> None:
        path, _, name = key.rpartition("/")
        with self.lock:
            if not replaces and (
                self._is_settled(path) or self.array(path) if name in DOCUMENTS else self.get(key, False) is not None
            ):
                return
            document = _parsed(data) if name in DOCUMENTS else None
            if document is not None and (
                name in (".zattrs", ".zmetadata") or document.get("zarr_format") == DOCUMENTS[name]
            ):
                return self._set_document(path, name, document)
            if not (found := self.chunk(key)):
                if len(data) > _LARGEST_FILE:
                    raise InvalidError(
                        f"{key!r} exceeds the 1 MiB of a key that is no chunk; write its array's metadata first"
                    )
                return self._set_files(self.files() | {key: base64.b64encode(data).decode()})
        cells = found[1].decode(data)
        with self.lock:
            self._put(*found, cells)

    def _remove(self, path: str, is_group: bool) -> None:
        if not is_group:
            del self.tx[self.tensor_name(path)]
            self.forget(path)
        if is_group or not path:
            self._set_attributes(path, {"_ndlake:files": files} if not path and (files := self.files()) else {})

    def _keep_parent(self, path: str) -> None:
        """The group around a node stays when the node goes, as it does in Zarr."""
        parent = path.rpartition("/")[0]
        if path and not json.loads(self.source.group_attributes(parent)).keys() - {"_ndlake:files"}:
            self._change_group(parent, {"_ndlake:exists": True})

    def _delete_attributes(self, path: str) -> None:
        self._early.pop(path, None)
        is_group = self.array(path) is None
        if path in self.nodes()[not is_group] and ".zattrs" in self.documents(path, is_group):
            self._set_document(path, ".zattrs", {})

    def delete(self, key: str) -> None:
        path, _, name = key.rpartition("/")
        with self.lock:
            if key in (files := self.files()):
                self._set_files({other: data for other, data in files.items() if other != key})
            elif name in ("zarr.json", ".zarray", ".zgroup"):
                is_group = self.array(path) is None
                if path in self.nodes()[not is_group] and name in self.documents(path, is_group):
                    self._keep_parent(path)
                    self._remove(path, is_group)
            elif name == ".zattrs":
                self._delete_attributes(path)
            elif found := self.chunk(key):
                path, array, place = found
                self.tx[array.name][array.box(place)] = array.fill
                self.extra.get(path, {}).pop(place, None)
            elif key and any(key in paths for paths in self.nodes()):
                self.delete_dir(key)

    def delete_dir(self, path: str) -> None:
        prefix = _convert.prefix(path)
        with self.lock:
            groups, arrays = self.nodes()
            if path.strip("/") in (*groups, *arrays):
                self._keep_parent(path.strip("/"))
            for early in [other for other in self._early if _convert.prefix(other).startswith(prefix)]:
                del self._early[early]
            for is_group, paths in ((False, arrays), (True, groups)):
                for inside in (other for other in paths if _convert.prefix(other).startswith(prefix)):
                    self._remove(inside, is_group)
            # What is left there: keys that are no arrays, and the chunks of an array that `path` leads into.
            for key in list(self.keys(prefix)):
                if key in self.files() or self.chunk(key):
                    self.delete(key)
