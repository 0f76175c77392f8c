"""Writes whole tensors, and dicts that `_dicts.Flat` has taken apart, into a native transaction.

Tensors are *tied* if a dict has the same cells under several keys, as a model has with shared weights. A *note* is a
hidden attribute that tells `load` how to give a value back. A group's note has those of its attributes under `entries`.
"""

import json
import math
from collections.abc import Iterable
from typing import Any

from ndlake import _attributes, _cells, _convert, _displacing, _notes, _sparse
from ndlake._convert import Storing
from ndlake._dicts import NOTE, PLAIN, Flat, FlatTensor
from ndlake._native import Transaction as NativeTransaction
from ndlake._writable import WritableTensor
from ndlake.errors import NotFoundError

#: Dense tensors are written together until they have this many bytes.
_BATCH_BYTES = 128 << 20
#: A tied tensor with fewer cells is simply written twice.
_FEWEST_SHARED_CELLS = 1024


def write_tensor(tx: NativeTransaction, name: str, value: Any, options: Storing) -> None:
    """Creates or replaces one tensor, and notes in which dense or sparse form its value came."""
    data, storing = _convert.whole_tensor(name, value, options)
    tx.write(name, data, storing)
    form = _sparse.form_of(value) if _cells.is_sparse(value) else _sparse.DENSE
    _notes.set_form(tx, name, form)


def forget_group(tx: NativeTransaction, group: str) -> None:
    """Removes a group's attributes and notes. The group is then gone, unless it has tensors."""
    tx.set_attributes(group, "{}", True)


def save(tx: NativeTransaction, flat: Flat, replace: bool) -> None:
    """Writes the tensors and attributes of a dict, after removing the tensors and groups that they displace."""
    # On an object store this keeps local copies of the chunks, so the next save need not download its deltas' bases.
    tx.keep_bases()
    old_attributes = {prefix: tx.group_attributes(prefix) for prefix in flat.groups}
    displaced_tensors, displaced_groups = _displacing.displaced(tx, flat, replace)
    for name in displaced_tensors:
        tx.remove(name)
    for name in displaced_groups:
        forget_group(tx, name)

    ties = flat.ties()
    _write_all(tx, ((name, tensor.value) for name, tensor in flat.tensors.items() if name not in ties))
    for name, tensor in flat.tensors.items():
        if name in ties and _can_share(tx, ties[name], name):
            _share(tx, ties[name], name)
        elif name in ties:
            write_tensor(tx, name, tensor.value, {})
        _set_tensor_notes(tx, name, tensor)
    _set_group_attributes(tx, flat, old_attributes, replace)


def _write_all(tx: NativeTransaction, values: Iterable[tuple[str, Any]]) -> None:
    """Writes dense arrays in batches, which keep all cores busy. Tensors on a GPU are copied a batch at a time."""
    batch: list[tuple[str, _cells.Data, Any]] = []
    batch_bytes = 0
    for name, value in values:
        if _cells.is_sparse(value):
            write_tensor(tx, name, value, {})
            continue
        data, storing = _convert.whole_tensor(name, value, {})
        batch.append((name, data, storing))
        batch_bytes += data.values.nbytes
        if batch_bytes >= _BATCH_BYTES:
            _write_batch(tx, batch)
            batch = []
            batch_bytes = 0
    _write_batch(tx, batch)


def _write_batch(tx: NativeTransaction, batch: list[tuple[str, _cells.Data, Any]]) -> None:
    tx.write_dense(batch)
    for name, _, _ in batch:
        _notes.set_form(tx, name, _sparse.DENSE)


def _can_share(tx: NativeTransaction, first: str, name: str) -> bool:
    """Whether the tied tensor `name` can be stored as a copy of `first`, without losing a description of its own."""

    def description(tensor_name: str) -> Any:
        tensor = WritableTensor(tx, tensor_name)
        return tensor.attrs, tensor.dims, tensor.chunks, tensor._fill, tx.codec(tensor_name)

    if math.prod(WritableTensor(tx, first).shape) < _FEWEST_SHARED_CELLS or tx.has_tolerance(first):
        return False
    try:
        return description(name) == description(first) and not tx.has_tolerance(name)
    except NotFoundError:
        # `name` is new, and must not inherit anything but the defaults.
        return not WritableTensor(tx, first).attrs and tx.codec(first) == "auto"
    except ValueError:
        # Attributes that are arrays cannot be compared with `==`.
        return False


def _share(tx: NativeTransaction, first: str, name: str) -> None:
    """Copies `first` to `name`. The copy does not take over the place of `first` in a distributed checkpoint."""
    try:
        checkpoint_note = _attributes.note(tx.attributes(name), _notes.DCP)
    except NotFoundError:
        checkpoint_note = None
    tx.copy(first, name, False)
    attributes = tx.attributes(name)
    if _attributes.note(attributes, _notes.DCP) != checkpoint_note:
        tx.set_attributes(name, _attributes.noted(attributes, _notes.DCP, checkpoint_note or {}), False)


def _set_tensor_notes(tx: NativeTransaction, name: str, tensor: FlatTensor) -> None:
    """Records what `load(nested=True)` needs to give the tensor back as the value that was saved."""
    old = tx.attributes(name)
    new = json.loads(_attributes.noted(old, NOTE, tensor.note))
    new.pop(PLAIN, None)
    if tensor.plain_kind:
        new[PLAIN] = tensor.plain_kind
    if new != json.loads(old):
        tx.set_attributes(name, json.dumps(new), False)


def _set_group_attributes(tx: NativeTransaction, flat: Flat, old_attributes: dict[str, str], replace: bool) -> None:
    """Stores each dict's plain values as attributes. `old_attributes` has each group's JSON from before the save."""
    dicts = flat.dict_names()
    old_entries = {prefix: _displacing.entries(text) for prefix, text in old_attributes.items()}
    saved_before = {prefix + key for prefix, entries in old_entries.items() for key in entries}
    # An attribute goes if its key is now a dict, or if an earlier save wrote it and its key is now a tensor.
    outdated = dicts | (saved_before & flat.tensors.keys())
    for prefix, (attributes, note) in flat.groups.items():
        stored = {} if replace else json.loads(old_attributes[prefix])
        kept = {key: value for key, value in stored.items() if prefix + key not in outdated}
        kept_entries = {key: entry for key, entry in old_entries[prefix].items() if key in kept}
        if kept_entries:
            note = note | {"entries": kept_entries | note.get("entries", {})}
        merged = _attributes.overlaid(json.dumps(kept), attributes)
        tx.set_attributes(prefix, _attributes.noted(merged, NOTE, note), True)
