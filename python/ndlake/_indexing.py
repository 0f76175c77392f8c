"""NumPy index expressions as the terms that the native module takes."""

import math
import operator
from collections.abc import Sequence
from itertools import takewhile
from types import SimpleNamespace
from typing import Any

import numpy as np

from ndlake.errors import OutOfRangeError

_LARGEST = 2**63 - 1
#: Scattered points are read in batches whose outer product has about this many cells.
OUTER_CELLS = 2**18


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


def without_masks(key: Any, shape: Sequence[int]) -> list[Any]:
    """The indices of `key`, with each mask of one axis as its coordinates."""
    indices = list(key) if isinstance(key, tuple) else [key]
    widths = [int(index is not None and index is not Ellipsis) for index in indices]
    lengths = iter(shape)
    for place, index in enumerate(indices):
        if index is Ellipsis:
            lengths = iter(shape[len(shape) - sum(widths[place:]) :])
        length = next(lengths, 0) if widths[place] else 0
        if _term(index) is None:
            if np.ndim(index) != 1:
                raise OutOfRangeError("here a list or a mask must have one axis")
            (indices[place],) = _integer_arrays(np.asarray(index), [length])
    return indices


def scattered(axes: Sequence[Any], inner: Sequence[Any]) -> list[np.ndarray]:
    """The coordinates of the points that `advanced` found on the leading axes, if their outer product is far larger."""
    leading = list(takewhile(lambda index: isinstance(index, np.ndarray) and index.dtype != bool, inner))
    if len(leading) < 2 or not all(isinstance(index, slice) for index in inner[len(leading) :]):
        return []
    try:
        points = [axis[index] for axis, index in zip(axes, np.broadcast_arrays(*leading), strict=False)]
    except ValueError:
        raise OutOfRangeError("the arrays of an index cannot be broadcast together") from None
    return points if math.prod(map(len, axes[: len(points)])) > max(OUTER_CELLS, 16 * points[0].size) else []


def outer(axes: Sequence[Any]) -> list[Any]:
    """The terms for one integer, slice, range or list of coordinates on each axis."""

    def term(axis: Any) -> Any:
        if isinstance(axis, range):
            return (axis.start, axis.stop if axis.stop >= 0 else None, axis.step) if axis else (0, 0, 1)
        return listing(axis) if isinstance(axis, np.ndarray | list) else _term(axis)

    return [term(axis) for axis in axes]
