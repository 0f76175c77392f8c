"""Reading a tensor."""

import json
import math
import os
from functools import cached_property
from typing import Any

import numpy as np

from ndlake import _attributes, _cells, _display, _indexing
from ndlake._handle import Handle, Reopened
from ndlake._native import Tensor as NativeTensor
from ndlake.errors import InvalidError, OutOfRangeError


class Tensor(Reopened[NativeTensor]):
    """A tensor at one version. Index it like a NumPy array; only the chunks needed are fetched."""

    def __init__(self, handle: Handle, native: NativeTensor) -> None:
        name, version, dtype, shape = native.basics()
        self._handle = handle
        self._made = native
        self.name: str = name
        self.version: int = version
        self.dtype: np.dtype = _cells.dtype_named(dtype)
        self.shape: tuple[int, ...] = tuple(shape)

    def _make(self) -> NativeTensor:
        return self._handle.at(self.version).tensor(self.name)

    @cached_property
    def _description(self) -> dict[str, Any]:
        return json.loads(self._native.describe())

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dims(self) -> tuple[str, ...]:
        """The name of each axis: its own, else d0, d1 and so on."""
        return tuple(self._description["dims"] or (f"d{axis}" for axis in range(self.ndim)))

    @property
    def attrs(self) -> dict[str, Any]:
        """A copy of the attributes."""
        return _attributes.from_json(self._native.attributes())

    @property
    def layout(self) -> str:
        """ftsf, bsgs or csf."""
        return self._description["layout"]

    @property
    def codec(self) -> str:
        """auto, raw or open."""
        return self._description["codec"]

    @property
    def tolerance(self) -> float | None:
        """How far a cell may be from the one that was written; None if every bit is kept."""
        return self._description["tolerance"]

    @property
    def chunks(self) -> tuple[int, ...] | None:
        """The shape of a chunk or block; None for csf."""
        return None if self.layout == "csf" else tuple(self._description["chunks"])

    @property
    def fill(self) -> Any:
        """The value of cells that were never written."""
        return _cells.view(np.frombuffer(self._native.fill(), np.uint8), self.dtype)[0]

    def usage(self) -> dict[str, Any]:
        """Stored and logical bytes, rows, files and chain lengths."""
        return json.loads(self._native.usage())

    def _allocate(self, shape: list[int]) -> tuple[np.ndarray, np.ndarray]:
        array = np.empty(shape, self.dtype)
        return array, _cells.buffer(array)

    def _read(self, terms: list[Any]) -> np.ndarray:
        if _cells.is_text(self.dtype):
            shape, cells = self._native.read_texts(terms)
            return _cells.view(cells, self.dtype).reshape(shape)
        return self._native.read(terms, self._allocate)

    def __getitem__(self, key: Any) -> Any:
        if (terms := _indexing.basic(key)) is not None:
            array = self._read(terms)
            return array if array.ndim or "Ellipsis" in terms else array[()]
        if isinstance(key, list | np.ndarray) and np.ndim(key) == 1 and np.asarray(key).dtype.kind == "i":
            return self.take(key)
        axes, inner = _indexing.advanced(key, self.shape)
        if points := _indexing.scattered(axes, inner):
            return self._points(points, axes[len(points) :])
        return self._read(_indexing.outer(axes))[inner]

    def _points(self, points: list[np.ndarray], rest: list[range]) -> np.ndarray:
        """Reads the points chunk by chunk, each with the ranges `rest` of the other axes."""
        flat, shape = [axis.ravel() for axis in points], tuple(map(len, rest))
        places = [axis // length for axis, length in zip(flat, self.chunks or [1] * self.ndim, strict=False)]
        step = max(1, int((_indexing.OUTER_CELLS / max(math.prod(shape), 1)) ** (1 / len(flat))))
        order, cells = np.lexsort((places + flat)[::-1]), np.empty((points[0].size, *shape), self.dtype)
        for start in range(0, len(order), step):
            batch = order[start : start + step]
            axes, inner = _indexing.advanced(tuple(axis[batch] for axis in flat), self.shape[: len(flat)])
            cells[batch] = self._read(_indexing.outer(axes + rest))[inner]
        return cells.reshape(points[0].shape + shape)

    def take(self, indices: Any, axis: int = 0) -> np.ndarray:
        """The slices at `indices` along `axis`, in that order. Each chunk is fetched once, and all at once."""
        indices = _cells.as_array(indices)
        if not -self.ndim <= axis < self.ndim or (indices.size and indices.dtype.kind not in "iu"):
            raise OutOfRangeError(f"take needs integer indices and an axis of a tensor of rank {self.ndim}")
        axis %= self.ndim
        array = self._read([(None, None, None)] * axis + [_indexing.listing(indices.ravel())])
        return array.reshape(self.shape[:axis] + indices.shape + self.shape[axis + 1 :])

    def _listed(self, key: Any) -> tuple[list[int], np.ndarray, np.ndarray]:
        shape, coords, values = self._native.cells(_indexing.outer(_indexing.without_masks(key, self.shape)))
        values = _cells.view(values, self.dtype)
        return shape, _cells.view(coords, np.int64).reshape(len(values), len(shape)), values

    def cells(self, key: Any = ...) -> tuple[np.ndarray, np.ndarray]:
        """The cells of `self[key]` that differ from the fill value: coordinates [n, rank] and values [n].

        The coordinates are those in the result. Several lists or masks in `key` select their outer product.
        """
        return self._listed(key)[1:]

    def sparse(self, key: Any = ...) -> Any:
        """`self[key]` as a SciPy `coo_array`, without ever making it dense."""
        import scipy.sparse

        if any(self._native.fill()) or _cells.is_text(self.dtype):
            raise InvalidError(
                f"SciPy's sparse arrays are filled with 0, and {self.name!r} with {self.fill!r}; use cells()"
            )
        shape, coords, values = self._listed(key)
        return scipy.sparse.coo_array((values, tuple(coords.T)), shape=tuple(shape))

    def export(self, path: str | os.PathLike[str], key: Any = ...) -> None:
        """Save `self[key]` to a file, in the format that its name ends in, as `ndlake slice -o` does."""
        self._native.export(_indexing.outer(_indexing.without_masks(key, self.shape)), os.fspath(path))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise InvalidError(f"{self.name!r} is not in memory, so its array is always a copy")
        return np.asarray(self._read([]), dtype)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a tensor of rank 0 has no length")
        return self.shape[0]

    def __repr__(self) -> str:
        return f"<ndlake.Tensor {self.name!r} {self.dtype} {self.shape} {self.layout} at version {self.version}>"

    def _row(self) -> tuple[str, ...]:
        axes = ", ".join(f"{dim}: {length}" for dim, length in zip(self.dims, self.shape, strict=True))
        return self.name, _cells.name_of(self.dtype), f"({axes})", f"{self.layout} {self.chunks or ''}".strip()

    def _repr_html_(self) -> str:
        attrs = [(key, str(value)) for key, value in list(self.attrs.items())[: _display.ROWS]]
        return _display.html(f"ndlake.Tensor at version {self.version}", [self._row(), *attrs])
