"""Writes a dict, once `_dicts.Flat` has taken it apart, into a transaction."""

import json
import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from ndlake import _attributes, _cells, _convert, _displacing, _notes, _sparse
from ndlake._dicts import NOTE, PLAIN, Flat, FlatTensor
from ndlake.errors import NotFoundError

if TYPE_CHECKING:
    from ndlake._transaction import Transaction

#: Dense tensors are written together until they have this many bytes.
_BATCH_BYTES = 128 << 20
#: A tied tensor with fewer cells is simply written twice.
_FEWEST_SHARED_CELLS = 1024


def save(tx: "Transaction", flat: Flat, replace: bool) -> None:
    tx._native.keep_bases()
    old_attributes = {prefix: tx._native.group_attributes(prefix) for prefix in flat.groups}
    displaced_tensors, displaced_groups = _displacing.displaced(tx._native, flat, replace)
    for name in displaced_tensors:
        del tx[name]
    for name in displaced_groups:
        tx._forget_group(name)

    ties = flat.ties()
    _write_all(tx, ((name, tensor.value) for name, tensor in flat.tensors.items() if name not in ties))
    for name, tensor in flat.tensors.items():
        if name in ties and _can_share(tx, ties[name], name):
            _share(tx, ties[name], name)
        elif name in ties:
            tx.write(name, tensor.value)
        _set_tensor_notes(tx, name, tensor)
    _set_group_attributes(tx, flat, old_attributes, replace)


def _write_all(tx: "Transaction", values: Iterable[tuple[str, Any]]) -> None:
    """Writes dense arrays in batches, which keep all cores busy. Tensors on a GPU are copied a batch at a time."""
    batch: list[tuple[str, _cells.Data, Any]] = []
    batch_bytes = 0
    for name, value in values:
        if _cells.is_sparse(value):
            tx.write(name, value)
            continue
        data, storing = _convert.whole_tensor(name, value, {})
        batch.append((name, data, storing))
        batch_bytes += data.values.nbytes
        if batch_bytes >= _BATCH_BYTES:
            _write_batch(tx, batch)
            batch = []
            batch_bytes = 0
    _write_batch(tx, batch)


def _write_batch(tx: "Transaction", batch: list[tuple[str, _cells.Data, Any]]) -> None:
    tx._native.write_dense(batch)
    for name, _, _ in batch:
        _notes.set_form(tx._native, name, _sparse.DENSE)


def _can_share(tx: "Transaction", first: str, name: str) -> bool:
    """Whether the tied tensor `name` can be stored as a copy of `first`, without losing a description of its own."""

    def description(tensor_name: str) -> Any:
        tensor = tx[tensor_name]
        return tensor.attrs, tensor.dims, tensor.chunks, tensor._fill, tx._native.codec(tensor_name)

    if math.prod(tx[first].shape) < _FEWEST_SHARED_CELLS or tx._native.has_tolerance(first):
        return False
    try:
        return description(name) == description(first) and not tx._native.has_tolerance(name)
    except NotFoundError:
        # `name` is new, and must not inherit anything but the defaults.
        return not tx[first].attrs and tx._native.codec(first) == "auto"
    except ValueError:
        # Attributes that are arrays cannot be compared with `==`.
        return False


def _share(tx: "Transaction", first: str, name: str) -> None:
    """Copies `first` to `name`. The copy does not take over the place of `first` in a distributed checkpoint."""
    try:
        checkpoint_note = _attributes.note(tx._native.attributes(name), _notes.DCP)
    except NotFoundError:
        checkpoint_note = None
    tx.copy(first, name)
    attributes = tx._native.attributes(name)
    if _attributes.note(attributes, _notes.DCP) != checkpoint_note:
        tx._native.set_attributes(name, _attributes.noted(attributes, _notes.DCP, checkpoint_note or {}), False)


def _set_tensor_notes(tx: "Transaction", name: str, tensor: FlatTensor) -> None:
    """Records what `load(nested=True)` needs to give the tensor back as the value that was saved."""
    old = tx._native.attributes(name)
    new = json.loads(_attributes.noted(old, NOTE, tensor.note))
    new.pop(PLAIN, None)
    if tensor.plain_kind:
        new[PLAIN] = tensor.plain_kind
    if new != json.loads(old):
        tx._native.set_attributes(name, json.dumps(new), False)


def _set_group_attributes(tx: "Transaction", flat: Flat, old_attributes: dict[str, str], replace: bool) -> None:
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
        tx._native.set_attributes(prefix, _attributes.noted(merged, NOTE, note), True)
