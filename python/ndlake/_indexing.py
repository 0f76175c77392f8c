"""NumPy index expressions as the terms that the native module takes."""

import operator
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from ndlake.errors import OutOfRangeError

_LARGEST = 2**63 - 1


def _bound(value: Any) -> int | None:
    return None if value is None else max(-_LARGEST, min(_LARGEST, operator.index(value)))


def listing(coordinates: Any) -> Any:
    return SimpleNamespace(coordinates=np.asarray(coordinates).tolist())


def _term(index: Any) -> Any:
    """A term of basic indexing, or None for anything else."""
    if isinstance(index, slice):
        return _bound(index.start), _bound(index.stop), _bound(index.step)
    if index is None or index is Ellipsis:
        return str(index)
    return _bound(index) if isinstance(index, int | np.integer) and not isinstance(index, bool) else None


def basic(key: Any) -> list[Any] | None:
    """The terms of `key`, unless it has lists, arrays or masks."""
    terms = [_term(index) for index in (key if isinstance(key, tuple) else (key,))]
    return None if None in terms else terms


def advanced(key: Any, shape: Sequence[int]) -> tuple[list[Any], tuple[Any, ...]]:
    """For each axis a range or the distinct coordinates that `key` uses, and the key into that smaller array."""
    indices = [
        index if _term(index) is not None else np.asarray(index)
        for index in (key if isinstance(key, tuple) else (key,))
    ]

    def width(index: Any) -> int:
        is_mask = isinstance(index, np.ndarray) and index.dtype == bool
        return index.ndim if is_mask else int(index is not None and index is not Ellipsis)

    spare = len(shape) - sum(map(width, indices))
    if spare < 0 or sum(index is Ellipsis for index in indices) > 1:
        raise OutOfRangeError(f"too many indices for a tensor of rank {len(shape)}")
    axes: list[Any] = []
    inner: list[Any] = []
    for index in indices:
        if index is Ellipsis:
            axes += [range(length) for length in shape[len(axes) :][:spare]]
        if width(index) == 0:
            inner.append(index)
        elif isinstance(index, slice):
            axes.append(range(*index.indices(shape[len(axes)])))
            inner.append(slice(None))
        else:
            for array in _integer_arrays(np.asarray(index), shape[len(axes) :]):
                distinct, positions = np.unique(_checked(array, len(axes), shape[len(axes)]), return_inverse=True)
                axes.append(distinct)
                inner.append(positions.reshape(array.shape))
    return axes + [range(length) for length in shape[len(axes) :]], tuple(inner)


def _integer_arrays(index: np.ndarray, shape: Sequence[int]) -> Sequence[np.ndarray]:
    if index.dtype == bool:
        if index.shape != tuple(shape[: index.ndim]):
            raise OutOfRangeError(
                f"a mask of shape {index.shape} does not fit axes of lengths {tuple(shape[: index.ndim])}"
            )
        return index.nonzero()
    if index.size and index.dtype.kind not in "iu":
        raise OutOfRangeError("only integers, slices, ..., None and arrays of integers or booleans are valid indices")
    return [index]


def _checked(index: np.ndarray, axis: int, length: int) -> np.ndarray:
    if index.size and not -length <= int(index.min()) <= int(index.max()) < length:
        raise OutOfRangeError(f"an index is out of range for axis {axis} of length {length}")
    return np.where(index < 0, index.astype(np.int64) + length, index.astype(np.int64))


def outer(axes: Sequence[Any]) -> list[Any]:
    """The terms for one integer, slice, range or list of coordinates on each axis."""

    def term(axis: Any) -> Any:
        if isinstance(axis, range):
            return (axis.start, axis.stop if axis.stop >= 0 else None, axis.step) if axis else (0, 0, 1)
        return listing(axis) if isinstance(axis, np.ndarray | list) else _term(axis)

    return [term(axis) for axis in axes]
