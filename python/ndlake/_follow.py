"""Loading into the caller's arrays and tensors."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ndlake import _cells
from ndlake._tensor import Tensor
from ndlake.errors import InvalidError


def targets(into: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in into.items():
        if isinstance(value, Mapping):
            yield from targets(value, f"{prefix}{key}/")
        elif isinstance(value, np.ndarray) or _cells.is_instance(value, "torch", "Tensor"):
            yield f"{prefix}{key}", value
        else:
            raise InvalidError(f"{prefix}{key} is a {type(value).__name__}, which cannot be filled in place")


def check(tensor: Tensor, target: Any) -> None:
    shape, dtype = tuple(target.shape), str(target.dtype).removeprefix("torch.")
    if (shape, dtype) != (tensor.shape, str(tensor.dtype)) or _cells.is_text(tensor.dtype):
        raise InvalidError(
            f"{tensor.name!r} is {tensor.dtype} {tensor.shape}, and cannot be loaded into {dtype} {shape}"
        )
    if isinstance(target, np.ndarray) and not target.flags.writeable:
        raise InvalidError(f"the array for {tensor.name!r} is read-only")


def update(tensor: Tensor, target: Any, old: Tensor) -> None:
    """A target that is not contiguous, or on another device, goes through a copy."""
    cells = np.asarray(_cells.as_array(target), order="C")
    tensor._native.update(old._native, _cells.buffer(cells))
    if isinstance(target, np.ndarray):
        if not np.may_share_memory(cells, target):
            target[...] = cells
    elif cells.ctypes.data != target.data_ptr():
        with sys.modules["torch"].no_grad():
            target.copy_(_cells.to_torch(cells))
