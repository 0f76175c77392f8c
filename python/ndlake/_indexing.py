"""Converts NumPy index expressions to the *terms* that the native module takes.

A term is an integer, the three bounds of a slice, a listing of coordinates, "None" or "Ellipsis". The native module
reads the outer product of its terms. A key with arrays or masks is therefore read in two steps: first the outer
product of the coordinates that the key uses, and then an *inner* key into that smaller array.
"""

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
    """Clamps an index or a bound of a slice to 64 bits."""
    return None if value is None else max(-_LARGEST, min(_LARGEST, operator.index(value)))


def listing(coordinates: Any) -> Any:
    """Returns the term for a list of coordinates on one axis."""
    return SimpleNamespace(coordinates=np.asarray(coordinates).tolist())


def _term(index: Any) -> Any:
    """Returns the term for one index of basic indexing, or None for any other index."""
    if isinstance(index, slice):
        return _bound(index.start), _bound(index.stop), _bound(index.step)
    if index is None or index is Ellipsis:
        return str(index)
    return _bound(index) if isinstance(index, int | np.integer) and not isinstance(index, bool) else None


def _indices(key: Any) -> list[Any]:
    return list(key) if isinstance(key, tuple) else [key]


def _width(index: Any) -> int:
    """Returns how many axes of the tensor an index takes. An ellipsis counts as none."""
    if index is None or index is Ellipsis:
        return 0
    is_mask = isinstance(index, np.ndarray) and index.dtype == bool
    return index.ndim if is_mask else 1


def basic(key: Any) -> list[Any] | None:
    """Returns the terms of `key`, or None if it has lists, arrays or masks."""
    terms = [_term(index) for index in _indices(key)]
    return None if None in terms else terms


def as_numpy_gives(array: np.ndarray, terms: list[Any]) -> Any:
    """Turns a result of rank 0 into a scalar, unless the key had an ellipsis."""
    return array if array.ndim or "Ellipsis" in terms else array[()]


def advanced(key: Any, shape: Sequence[int]) -> tuple[list[Any], tuple[Any, ...]]:
    """Returns, for each axis, a range or the distinct coordinates that `key` uses; and the inner key."""
    indices = [index if _term(index) is not None else np.asarray(index) for index in _indices(key)]
    spare = len(shape) - sum(map(_width, indices))
    if spare < 0 or sum(index is Ellipsis for index in indices) > 1:
        raise OutOfRangeError(f"too many indices for a tensor of rank {len(shape)}")
    axes: list[Any] = []
    inner: list[Any] = []
    for index in indices:
        if index is Ellipsis:
            axes += [range(length) for length in shape[len(axes) :][:spare]]
        if _width(index) == 0:
            inner.append(index)
        elif isinstance(index, slice):
            axes.append(range(*index.indices(shape[len(axes)])))
            inner.append(slice(None))
        else:
            for array in _integer_arrays(np.asarray(index), shape[len(axes) :]):
                coordinates = _checked(array, len(axes), shape[len(axes)])
                distinct, positions = np.unique(coordinates, return_inverse=True)
                axes.append(distinct)
                inner.append(positions.reshape(array.shape))
    return axes + [range(length) for length in shape[len(axes) :]], tuple(inner)


def _integer_arrays(index: np.ndarray, shape: Sequence[int]) -> Sequence[np.ndarray]:
    """Returns an array of coordinates for each axis that a mask or an array of integers takes."""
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
    """Refuses indices outside the axis, and resolves the negative ones."""
    if index.size and not -length <= int(index.min()) <= int(index.max()) < length:
        raise OutOfRangeError(f"an index is out of range for axis {axis} of length {length}")
    return np.where(index < 0, index.astype(np.int64) + length, index.astype(np.int64))


def without_masks(key: Any, shape: Sequence[int]) -> list[Any]:
    """Returns the indices of `key`, with each mask replaced by the coordinates that it selects."""
    indices = _indices(key)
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
    """Returns the coordinates of the points that the result of `advanced` selects on the leading axes.

    The list is empty unless reading the points in batches pays, because their outer product is far larger.
    """
    leading = list(takewhile(lambda index: isinstance(index, np.ndarray) and index.dtype != bool, inner))
    if len(leading) < 2 or not all(isinstance(index, slice) for index in inner[len(leading) :]):
        return []
    try:
        points = [axis[index] for axis, index in zip(axes, np.broadcast_arrays(*leading), strict=False)]
    except ValueError:
        raise OutOfRangeError("the arrays of an index cannot be broadcast together") from None
    outer_size = math.prod(map(len, axes[: len(points)]))
    return points if outer_size > max(OUTER_CELLS, 16 * points[0].size) else []


def outer(axes: Sequence[Any]) -> list[Any]:
    """Returns the terms for one integer, slice, range or list of coordinates on each axis."""

    def term(axis: Any) -> Any:
        if isinstance(axis, range):
            if not axis:
                return 0, 0, 1
            # A range that runs down to 0 has a negative stop, which a slice would count from the end.
            return axis.start, (axis.stop if axis.stop >= 0 else None), axis.step
        return listing(axis) if isinstance(axis, np.ndarray | list) else _term(axis)

    return [term(axis) for axis in axes]
