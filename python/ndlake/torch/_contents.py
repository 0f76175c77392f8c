"""What a group offers to `dcp.load`: the checkpoint that a `Writer` left there, and what was written in other ways.

`dcp` is `torch.distributed.checkpoint`. A *member* is a tensor that a `Writer` wrote. Its note, a hidden attribute,
gives its key and its path in the state dict, and whether it holds a pickle (`is_bytes`). A member's `prefix` is that of
its checkpoint, or None if the tensor was copied or renamed out of the checkpoint.
"""

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import torch
from torch.distributed.checkpoint import Metadata
from torch.distributed.checkpoint import metadata as described

from ndlake import _attributes, _cells, _dicts, _loading, _nesting, _notes, _values
from ndlake._snapshot import Snapshot
from ndlake._tensor import Tensor
from ndlake.errors import NotFoundError
from ndlake.torch import _names


class Pickled(NamedTuple):
    """The bytes that a planner made of a value."""

    tensor: Tensor


class Entry(NamedTuple):
    """One value that `dcp.load` can ask for."""

    #: The keys that lead to the value in a nested state dict.
    path: tuple[Any, ...]
    #: A `Tensor` that is still to be read, a `Pickled`, or the value itself.
    source: Any
    #: The shape and dtype for PyTorch, if the value is offered as a tensor.
    form: tuple[tuple[int, ...], torch.dtype] | None = None


def _tensor_entry(path: tuple[Any, ...], tensor: Tensor) -> Entry:
    """The entry of a tensor. One that PyTorch cannot hold, such as text or times, is offered as a NumPy array."""
    shape = tensor.shape
    if tensor.dtype == ml_dtypes.float4_e2m1fn:
        if not shape or shape[-1] % 2:
            return Entry(path, tensor)
        is_scalar = shape == (2,) and (_attributes.note(tensor._native.attributes(), _notes.DCP) or {}).get("is_scalar")
        return Entry(path, tensor, (() if is_scalar else (*shape[:-1], shape[-1] // 2), torch.float4_e2m1fn_x2))
    dtype = getattr(torch, tensor.dtype.name, None)
    return Entry(path, tensor, (shape, dtype) if isinstance(dtype, torch.dtype) else None)


def _member_entry(path: tuple[Any, ...], tensor: Tensor, is_bytes: bool) -> Entry | None:
    """The entry of a checkpoint's tensor. None if `save` has since put one of Python's values in its place."""
    if _dicts.PLAIN in tensor.attrs:
        return None
    if is_bytes and tensor.dtype == np.uint8 and tensor.ndim == 1:
        return Entry(path, Pickled(tensor))
    return _tensor_entry(path, tensor)


def _is_taken_apart(value: Any) -> bool:
    """Whether PyTorch gives the items of a list keys of their own."""
    return isinstance(value, list) and any(
        _values.is_dict(item) or isinstance(item, torch.Tensor) or _is_taken_apart(item) for item in value
    )


def _flattened(path: tuple[Any, ...], value: Any) -> Iterator[Entry]:
    """The entries of a nested value, taken apart as PyTorch takes a state dict apart."""
    if _values.is_dict(value):
        for key, item in value.items():
            yield from _flattened((*path, str(key)), item)
    elif _is_taken_apart(value):
        for index, item in enumerate(value):
            yield from _flattened((*path, index), item)
    elif isinstance(value, Tensor):
        yield _tensor_entry(path, value)
    elif isinstance(value, torch.Tensor) and not _cells.is_sparse(value):
        yield Entry(path, _cells.as_array(value), (tuple(value.shape), value.dtype))
    else:
        yield Entry(path, value)


def _saved_entries(path: tuple[str, ...], note: _dicts.Note, value: Any) -> Iterable[Entry]:
    """The entries of one value that is no part of the group's checkpoint."""
    if not isinstance(value, Tensor):
        return _flattened(path, value)
    member = _names.member(value.name, value._native.attributes())
    if member is not None and (entry := _member_entry(path, value, member.is_bytes)):
        return [entry]
    return _flattened(path, value[()] if note.get("is_scalar") and not value.ndim else value)


def _described(entry: Entry) -> Any:
    """An entry as PyTorch's metadata describes it: as bytes, or as a tensor in one piece."""
    if entry.form is None:
        return described.BytesStorageMetadata()
    shape, dtype = entry.form
    whole = described.ChunkStorageMetadata(torch.Size([0] * len(shape)), torch.Size(shape))
    return described.TensorStorageMetadata(described.TensorProperties(dtype), torch.Size(shape), [whole])


class Contents:
    """The entries of one group.

    A group with a checkpoint lists only that, so that loading "everything" leaves out the data beside it. The group's
    other tensors and attributes are found when a state dict names them.
    """

    def __init__(self, snapshot: Snapshot, prefix: str) -> None:
        self.snapshot = snapshot
        self._prefix = prefix
        #: The entries of the checkpoint in this group, by their keys in the state dict.
        self._own: dict[Any, Entry] = {}
        #: The tensors of no checkpoint, with their attributes' JSON, by their names inside the group.
        self._others: dict[str, tuple[Tensor, str]] = {}
        for name in snapshot._native.names(prefix):
            self._add(snapshot[name])

    def _add(self, tensor: Tensor) -> None:
        attributes = tensor._native.attributes()
        inner = tensor.name.removeprefix(self._prefix)
        member = _names.member(tensor.name, attributes)
        if member is not None and member.prefix == self._prefix:
            if entry := _member_entry(member.path, tensor, member.is_bytes):
                self._own[member.key] = entry
                return
        elif member is not None and member.prefix is not None:
            # The tensor belongs to the checkpoint of another group.
            return
        if not _loading.is_file(tensor):
            self._others[inner] = (tensor, attributes)

    @cached_property
    def _saved(self) -> dict[Any, Entry]:
        """The other tensors and the attributes, under the keys that PyTorch gives to the dict that `save` was given."""
        groups = _nesting.groups_within(self.snapshot._native.groups(self._prefix), self._prefix)
        found: dict[Any, Entry] = {}
        for keys, note, value in _nesting.Nest(self._others, groups, torch=True).flat():
            for entry in _saved_entries(tuple(map(str, keys)), note, value):
                found.setdefault(".".join(map(str, entry.path)), entry)
        return found

    @cached_property
    def _by_groups(self) -> dict[str, Entry]:
        """The saved entries with dots for the slashes in their keys, since nested dicts make the same groups."""
        return {key.replace("/", "."): entry for key, entry in self._saved.items() if "/" in key}

    def find(self, key: Any) -> Entry | None:
        return self._own.get(key) or self._saved.get(key) or self._by_groups.get(key)

    def metadata(self) -> Metadata:
        listed = self._own or self._saved
        if not listed:
            raise NotFoundError(f"there is no checkpoint in {self._prefix!r} at version {self.snapshot._number}")
        paths = {key: entry.path for key, entry in listed.items()}
        return Metadata(_Descriptions(self, listed), planner_data=paths)


class _Descriptions(dict[Any, Any]):
    """The descriptions of the listed entries, as a dict in which a lookup also finds the unlisted ones."""

    def __init__(self, contents: Contents, listed: Mapping[Any, Entry]) -> None:
        super().__init__({key: _described(entry) for key, entry in listed.items()})
        self._contents = contents

    def __contains__(self, key: object) -> bool:
        return self._contents.find(key) is not None

    def __missing__(self, key: Any) -> Any:
        entry = self._contents.find(key)
        if entry is None:
            raise KeyError(key)
        return _described(entry)

    def __reduce__(self) -> Any:
        return dict, (dict(self),)
