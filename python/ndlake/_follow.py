"""Does the work of `load(into=...)`: updates the caller's arrays and tensors, the *targets*, in place."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ndlake import _cells, _overlap, _values
from ndlake._overlap import View
from ndlake._tensor import Tensor
from ndlake.errors import InvalidError


class Update(NamedTuple):
    """`target` is to hold `tensor`, and probably holds `old`."""

    tensor: Tensor
    old: Tensor
    target: Any


def targets(into: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    """Yields each array of a nested dict, with the full name of its tensor."""
    for key, value in into.items():
        if _values.is_dict(value):
            yield from targets(value, f"{prefix}{key}/")
        elif _cells.is_sparse(value):
            raise InvalidError(f"{prefix}{key} is sparse, so it cannot be filled in place; load it without into")
        elif isinstance(value, np.ndarray) or _cells.is_instance(value, "torch", "Tensor"):
            yield f"{prefix}{key}", value
        else:
            raise InvalidError(f"{prefix}{key} is a {type(value).__name__}, which cannot be filled in place")


def _check(tensor: Tensor, target: Any, view: View) -> None:
    """Refuses a target that cannot be filled with the tensor's cells."""
    shape = view.shape
    dtype = view.dtype
    if dtype == "float4_e2m1fn_x2":
        shape = _cells.unpaired(shape)
        dtype = "float4_e2m1fn"
    if (shape, dtype) != (tensor.shape, str(tensor.dtype)) or _cells.is_text(tensor.dtype):
        raise InvalidError(
            f"{tensor.name!r} is {tensor.dtype} {tensor.shape}, and cannot be loaded into {dtype} {shape}"
        )
    if isinstance(target, np.ndarray) and not target.flags.writeable:
        raise InvalidError(f"the array for {tensor.name!r} is read-only")
    if tensor.size and not view.address:
        raise InvalidError(f"the tensor for {tensor.name!r} has no memory of its own to fill")
    if view.may_repeat_cells():
        raise InvalidError(f"cells of the array for {tensor.name!r} share their memory; give a copy")


def independent(updates: Sequence[Update]) -> list[list[Update]]:
    """Checks the updates, and groups them so that no two groups share memory, and all can run side by side."""
    views = [View.of(update.target) for update in updates]
    for update, view in zip(updates, views, strict=True):
        _check(update.tensor, update.target, view)
    return [[updates[index] for index in cluster] for cluster in _overlap.clusters(views)]


def _patched(cells: np.ndarray, tensor: Tensor, old: Tensor) -> np.ndarray:
    """Brings `cells`, which probably hold `old`, to `tensor` in place, and returns them."""
    tensor._native.update(old._native, _cells.buffer(cells))
    return cells


def _copy_of(target: Any) -> np.ndarray:
    return np.array(_cells.as_array(target), order="C")


def _fill(update: Update) -> None:
    """Updates one target. A target that is not contiguous, or is on another device, goes through a copy."""
    cells = _patched(np.asarray(_cells.as_array(update.target), order="C"), update.tensor, update.old)
    view = View.of(update.target)
    if (view.device, view.address) != ("cpu", cells.ctypes.data):
        _cells.copy_into(update.target, cells)


def _is_held(update: Update) -> bool:
    """Whether the target holds its tensor. Hashes of chunks tell that, so a right target costs no download."""
    expected = _patched(_copy_of(update.target), update.tensor, update.tensor)
    held = np.asarray(_cells.as_array(update.target), order="C")
    # The bytes are compared in pieces, since a comparison takes as much memory as what it compares.
    pieces = [np.array_split(cells.reshape(-1).view(np.uint8), 1 + cells.nbytes // 2**22) for cells in (expected, held)]
    return all(map(np.array_equal, *pieces))


def run(updates: Sequence[Update]) -> None:
    """Carries out updates whose targets may share memory. Raises if one update has overwritten another's cells."""
    distinct: dict[View, Update] = {}
    for update in updates:
        distinct.setdefault(View.of(update.target), update)
    if len(distinct) == 1:
        _fill(updates[0])
        unchecked = updates[1:]
    else:
        # All copies come first, since a delta applies only to cells that no other update has touched.
        copies = [_patched(_copy_of(update.target), update.tensor, update.old) for update in distinct.values()]
        for update, cells in zip(distinct.values(), copies, strict=True):
            _cells.copy_into(update.target, cells)
        unchecked = updates
    for update in unchecked:
        if not _is_held(update):
            others = ", ".join(repr(other.tensor.name) for other in updates if other is not update)
            raise InvalidError(
                f"the target for {update.tensor.name!r} shares memory with that for {others}, "
                "but the lake has different cells for them; give each its own memory"
            )
