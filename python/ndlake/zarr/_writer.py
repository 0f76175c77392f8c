"""Writes to a transaction by Zarr's keys.

A key is a *document* with a node's metadata, a *chunk* of an array, or else a *file*, which is kept in an attribute of
the root. A *note* is a hidden attribute with what a document says and a tensor or a group cannot.

A *node* is a group or an array, and a *place* is the index of a chunk along each axis. Two dicts of `Hierarchy` go by
an array's path, and last only as long as the transaction. `declared` has the documents that were set in it. `extra` has
the chunks that a tensor cannot give back as they came: those of only fill, and those with cells beyond its shape. The
attribute `EXISTS` keeps a group in being that has no other, and `FILES` holds the files.
"""

import base64
import json
import threading
from typing import Any

import numpy as np
import zarr

from ndlake import _attributes, _cells, _convert
from ndlake._snapshot import Snapshot
from ndlake._transaction import Transaction
from ndlake.errors import InvalidError
from ndlake.zarr import _documents
from ndlake.zarr._array import Array, Place
from ndlake.zarr._documents import EXISTS, FILES, NOTE, Document, note_of
from ndlake.zarr._hierarchy import DOCUMENTS, ROOT_ARRAY, Hierarchy
from ndlake.zarr._source import Source

#: Zarr keeps the cells that a resize cuts off a chunk. A transaction does too, up to this many bytes for an array.
_CUT_OFF_BYTES = 64 << 20
#: The most bytes of a key that is neither a document nor a chunk.
_LARGEST_FILE = 1 << 20


def _parsed(data: bytes) -> Document | None:
    """The JSON object in `data`, or None if it has none."""
    try:
        document = json.loads(data)
    except ValueError:
        return None
    return document if isinstance(document, dict) else None


def _fill_cell(sample: "zarr.Array[Any]", dtype: str) -> np.ndarray:
    """An array's fill value as a cell of the tensor's `dtype`. An array without one gets zero or empty text."""
    value = np.zeros((), sample.dtype) if sample.fill_value is None else sample.fill_value
    if not value and sample.dtype.kind == "O":
        return _documents.as_cells(np.asarray(b"" if dtype == "bytes" else "", sample.dtype), dtype)
    return _documents.as_cells(np.asarray(value, sample.dtype), dtype)


def _unchangeable(document: Document) -> list[Any]:
    """What a new document of an existing array must repeat: the format, dtype, chunk shape and fill value."""
    sample = _documents.one_chunk(document, {})
    return [document["zarr_format"], sample.dtype, sample.shape, str(sample.fill_value)]


def _remove_added_attributes(path: str, array: Array, attributes: Document) -> None:
    """Takes the units that the store only shows for a tensor of times out of `attributes`. Refuses other units."""
    for key, shown in _documents.added_attributes(array.described).items():
        given = attributes.pop(key, shown)
        if given != shown:
            raise InvalidError(f"{path!r} is a tensor of {array.described.dtype}, whose units cannot change")


class Writer(Hierarchy):
    """The keys of a transaction, which can be set and deleted. All stores of one transaction share one writer."""

    def __init__(self, tx: Transaction) -> None:
        super().__init__(Source(tx))
        self.tx = tx
        self.lock = threading.RLock()
        #: The attributes of format 2 that were set before their node was, by the node's path.
        self._early: dict[str, Document] = {}

    def _change_group(self, path: str, changes: Document) -> None:
        """Sets some of a group's stored attributes. A value of None removes its key."""
        attributes = json.loads(self.source.group_attributes(path)) | changes
        kept = {key: value for key, value in attributes.items() if value is not None or key not in changes}
        self.tx._native.set_attributes(path, json.dumps(kept), True)

    def _set_attributes(self, name: str, attributes: Document, *, is_group: bool = True) -> None:
        """Replaces all stored attributes of a group or a tensor, including the notes."""
        self.tx._native.set_attributes(name, _attributes.to_json(attributes), is_group)

    def _set_files(self, files: dict[str, str]) -> None:
        self._change_group("", {FILES: files or None})

    def _format_note(self, path: str, version: int) -> Document:
        """The entry of a note that records a node's Zarr format. Empty if the node inherits that format."""
        return {} if version == self.inherited_version(path) else {"format": version}

    def _is_settled(self, path: str) -> bool:
        """Whether a group has attributes, or a tensor whose document was not set in this transaction."""
        inside = self.source.names(path, len(self.declared) + 1)
        has_attributes = json.loads(self.source.group_attributes(path)).keys() - {FILES}
        return bool(has_attributes) or any(name not in self.declared for name in inside)

    def _set_group(self, path: str, version: int, attributes: Document | None, is_consolidated: bool) -> None:
        """Stores a group's document. If `attributes` is None, the group keeps those that it has."""
        old = self.source.group_attributes(path)
        if version != self.version(path) and self._is_settled(path):
            raise InvalidError(
                f"the group {path!r} is shown in Zarr format {self.version(path)}; leave zarr_format out"
            )
        note = note_of(old) | self._format_note(path, version)
        if is_consolidated:
            note["consolidated"] = True
        new = _documents.shown_attributes(old) if attributes is None else attributes
        stored = _documents.stored_attributes(old, new, note)
        if not stored.keys() - {FILES}:
            stored[EXISTS] = True
        self._set_attributes(path, stored)

    def _create(self, name: str, shape: list[int], dtype: str, fill: np.ndarray, chunks: list[int] | None) -> None:
        """Creates a tensor. If the base version has one like it, that is emptied to serve as a base for deltas."""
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
        """Resizes the tensor, and keeps the chunks that lose cells in `extra`, as far as there is room."""
        extra = self.extra.setdefault(path, {})
        room = _CUT_OFF_BYTES // (array.dtype.itemsize * int(np.prod(array.chunks)))
        shrinks = any(new < old for new, old in zip(shape, array.described.shape, strict=True))
        if shrinks:
            for place in array.places():
                is_cut = any(part.stop > end for part, end in zip(array.box(place)[:-1], shape, strict=True))
                if is_cut and place not in extra and len(extra) < room and (cells := array.read(place)) is not None:
                    extra[place] = cells
        self.tx[array.name].resize(shape)

    def _set_array(self, path: str, document: Document) -> None:
        """Creates or changes the tensor that an array's document describes."""
        sample = _documents.one_chunk(document, {})
        version = document["zarr_format"]
        dtype = _documents.tensor_dtype(sample.dtype, document)
        shape = list(document["shape"])
        old = self.array(path)
        fill = _fill_cell(sample, dtype)
        dims, attributes, note = _documents.what_to_keep(document, sample.dtype, fill[()])
        name = path or ROOT_ARRAY
        note |= self._format_note(path, version)

        if old is None:
            self._check_no_tensors_below(path)
            self._create(name, shape, dtype, fill, _documents.tensor_chunks(sample, dtype))
            self._change_group(path, {NOTE: None if path else {"is_array": True}, EXISTS: None})
        else:
            if _unchangeable(old.document) != _unchangeable(document):
                raise InvalidError(
                    f"the array {path!r} exists with another Zarr format, dtype, grid or fill value; delete it first"
                )
            self._resize(path, old, tuple(shape))
            if not note_of(old.described.attributes).get("times"):
                note.pop("times", None)
            _remove_added_attributes(path, old, attributes)

        # The note keeps the dimension names and the chunk shape where the tensor cannot.
        tensor = self.tx[name]
        self._set_dims_if_valid(name, dims)
        if dims is not None and not tensor._names_axes:
            note["dims"] = dims
        if old is None and tensor.chunks != sample.chunks:
            note["chunks"] = sample.chunks
        before = "{}" if old is None else old.described.attributes
        if "chunks" in (old_note := note_of(before)):
            note["chunks"] = old_note["chunks"]
        self._set_attributes(name, _documents.stored_attributes(before, attributes, note), is_group=False)

        self._declare(path, document, is_resized=old is not None and old.described.shape != tuple(shape))

    def _check_no_tensors_below(self, path: str) -> None:
        if self.is_group(path) and self.source.names(path, 1):
            raise InvalidError(f"{path!r} is a group with tensors; delete it first")

    def _set_dims_if_valid(self, name: str, dims: list[Any] | None) -> None:
        """Names the axes of a tensor, or leaves them without names if the lake refuses `dims`."""
        try:
            self.tx._native.set_dims(name, dims or [])
        except (InvalidError, TypeError):
            self.tx._native.set_dims(name, [])

    def _declare(self, path: str, document: Document, *, is_resized: bool) -> None:
        """Puts an array's new document in force, and writes the chunks that have waited for it."""
        self.declared[path] = document
        self._arrays.pop(path, None)
        if array := self.array(path):
            if is_resized:
                for place, cells in list(self.extra.get(path, {}).items()):
                    self._put(path, array, place, cells)
            self._adopt(path)

    def _adopt(self, path: str) -> None:
        """Turns files into chunks, if they were set before the document of their array at `path`."""
        files = self.files()
        if early := [key for key in files if key.startswith(_convert.prefix(path)) and self.chunk(key)]:
            self._set_files({key: data for key, data in files.items() if key not in early})
            for key in early:
                self.set(key, base64.b64decode(files[key]))

    def _put(self, path: str, array: Array, place: Place, cells: np.ndarray) -> None:
        """Writes a whole chunk. If the tensor cannot give the chunk back as it came, `extra` keeps it too."""
        inside = array.inside(place)
        self.tx[array.name][array.box(place)] = cells[inside]
        beyond = cells.copy() if cells[inside].shape != cells.shape else None
        if beyond is not None:
            beyond[inside] = array.fill
        if beyond is not None and not array.is_fill(beyond):
            self.extra.setdefault(path, {})[place] = cells
        # A chunk of only fill is remembered, so that its key exists. A shard is not: this store would list every inner
        # chunk in the shard's index, and Zarr takes a shard for empty only if that index is empty.
        elif array.is_fill(cells[inside]) and not array.is_sharded:
            self.extra.setdefault(path, {})[place] = np.broadcast_to(array.fill, array.chunks)
        else:
            self.extra.get(path, {}).pop(place, None)

    def _set_document(self, path: str, name: str, document: Document) -> None:
        """Stores the document `name`, such as "zarr.json", of the node at `path`."""
        array = self.array(path)
        if name == ".zattrs" and array:
            self._set_array(path, array.document | {"attributes": document})
        elif name == ".zattrs" and not self.is_group(path):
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
            attributes = document if name == ".zattrs" else self._early.pop(path, None)
            self._set_group(path, 2, attributes, is_consolidated=name == ".zmetadata")

    def set(self, key: str, data: bytes, *, replaces: bool = True) -> None:
        """Stores a document, a chunk or a file. Without `replaces`, a key that exists stays as it is."""
        path, _, name = key.rpartition("/")
        with self.lock:
            if not replaces and self._exists(key):
                return
            document = _parsed(data) if name in DOCUMENTS else None
            if document is not None:
                states_no_format = name in (".zattrs", ".zmetadata")
                if states_no_format or document.get("zarr_format") == DOCUMENTS[name]:
                    self._set_document(path, name, document)
                    return
            chunk = self.chunk(key)
            if chunk is None:
                self._set_file(key, data)
                return
        # Outside the lock, so that threads decode side by side.
        cells = chunk.array.decode(data)
        with self.lock:
            self._put(chunk.path, chunk.array, chunk.place, cells)

    def _exists(self, key: str) -> bool:
        """Whether a key has a value. Any document counts as existing if its node is an array or a settled group."""
        path, _, name = key.rpartition("/")
        if name in DOCUMENTS:
            return self._is_settled(path) or self.array(path) is not None
        return self.get(key, consolidates=False) is not None

    def _set_file(self, key: str, data: bytes) -> None:
        if len(data) > _LARGEST_FILE:
            raise InvalidError(f"{key!r} exceeds the 1 MiB of a key that is no chunk; write its array's metadata first")
        self._set_files(self.files() | {key: base64.b64encode(data).decode()})

    def _remove(self, path: str, is_group: bool) -> None:
        """Removes an array or a group's attributes. The root keeps the files."""
        if not is_group:
            del self.tx[self.tensor_name(path)]
            self.forget(path)
        if is_group or not path:
            files = {} if path else self.files()
            self._set_attributes(path, {FILES: files} if files else {})

    def _keep_parent(self, path: str) -> None:
        """Makes the group around a node stay when the node is deleted, as it does in Zarr."""
        parent = path.rpartition("/")[0]
        if path and not json.loads(self.source.group_attributes(parent)).keys() - {FILES}:
            self._change_group(parent, {EXISTS: True})

    def _has_document(self, path: str, name: str, *, is_group: bool) -> bool:
        exists = self.is_group(path) if is_group else self.array(path) is not None
        return exists and name in self.documents(path, is_group)

    def _delete_attributes(self, path: str) -> None:
        self._early.pop(path, None)
        if self._has_document(path, ".zattrs", is_group=self.array(path) is None):
            self._set_document(path, ".zattrs", {})

    def delete(self, key: str) -> None:
        path, _, name = key.rpartition("/")
        with self.lock:
            if key in (files := self.files()):
                self._set_files({other: data for other, data in files.items() if other != key})
            elif name in ("zarr.json", ".zarray", ".zgroup"):
                is_group = self.array(path) is None
                if self._has_document(path, name, is_group=is_group):
                    self._keep_parent(path)
                    self._remove(path, is_group)
            elif name == ".zattrs":
                self._delete_attributes(path)
            elif found := self.chunk(key):
                path, array, place = found
                self.tx[array.name][array.box(place)] = array.fill
                self.extra.get(path, {}).pop(place, None)
            elif key and (self.is_group(key) or self.array(key)):
                self.delete_dir(key)

    def delete_dir(self, path: str) -> None:
        prefix = _convert.prefix(path)
        with self.lock:
            groups, arrays = self.nodes(path.strip("/"))
            if path.strip("/") in (*groups, *arrays):
                self._keep_parent(path.strip("/"))
            for early in [other for other in self._early if _convert.prefix(other).startswith(prefix)]:
                del self._early[early]
            for is_group, paths in ((False, arrays), (True, groups)):
                for inside in paths:
                    self._remove(inside, is_group)
            # What is left under the prefix are files, and the chunks of an array that `path` leads into.
            for key in list(self.keys(prefix)):
                if key in self.files() or self.chunk(key):
                    self.delete(key)
