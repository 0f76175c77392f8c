"""A tensor inside a transaction."""

from collections.abc import Mapping, Sequence
from typing import Any, Unpack

import numpy as np

from ndlake import _attributes, _cells, _convert, _indexing, _notes, _sparse
from ndlake._convert import Storing
from ndlake._native import Transaction as NativeTransaction
from ndlake.errors import InvalidError


def _broadcast(value: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    while value.ndim > len(shape) and value.shape[0] == 1:
        value = value[0, ...]
    try:
        return np.broadcast_to(value, shape)
    except ValueError:
        raise InvalidError(f"cannot broadcast shape {value.shape} to the selection's {tuple(shape)}") from None


class WritableTensor:
    """A tensor inside a transaction. Index it and assign to it like a NumPy array."""

    def __init__(self, native: NativeTransaction, name: str) -> None:
        self._native, self.name = native, name
        self.dtype: np.dtype = _cells.dtype_named(native.basics(name)[0])

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._native.basics(self.name)[1])

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dims(self) -> tuple[str, ...]:
        return tuple(self._native.basics(self.name)[3])

    @property
    def layout(self) -> str:
        return self._native.basics(self.name)[5]

    @property
    def chunks(self) -> tuple[int, ...] | None:
        chunks = self._native.basics(self.name)[6]
        return None if chunks is None else tuple(chunks)

    @property
    def attrs(self) -> dict[str, Any]:
        """A copy of the attributes."""
        return self._attrs(revive=False)

    def _attrs(self, *, revive: bool) -> dict[str, Any]:
        return _attributes.from_json(self._native.attributes(self.name), revive=revive)

    @property
    def _fill(self) -> bytes:
        return self._native.basics(self.name)[2]

    @property
    def _names_axes(self) -> bool:
        return self._native.basics(self.name)[4]

    def _read(self, terms: list[Any]) -> np.ndarray:
        shape, cells = self._native.read(self.name, terms)
        return _cells.view(cells, self.dtype).reshape(shape)

    def __getitem__(self, key: Any) -> Any:
        if (terms := _indexing.basic(key)) is not None:
            array = self._read(terms)
            return array if array.ndim or "Ellipsis" in terms else array[()]
        axes, inner = _indexing.advanced(key, self.shape)
        return self._read(_indexing.outer(axes))[inner]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise InvalidError(f"{self.name!r} is not in memory, so its array is always a copy")
        return np.asarray(self._read([]), dtype)

    def _data(self, value: Any) -> _cells.Data:
        if _cells.is_sparse(value) and not _sparse.is_filled_with(value, self._fill, self.dtype):
            raise InvalidError(f"the sparse array has another fill value than {self.name!r}; use set_cells()")
        return _sparse.data(value, self.dtype)

    def __setitem__(self, key: Any, value: Any) -> None:
        terms = _indexing.basic(key)
        if terms is None:
            # Each selected cell is listed anyway.
            value = _sparse.to_dense(value) if _cells.is_sparse(value) else value
            axes, inner = _indexing.advanced(key, self.shape)
            grids = np.meshgrid(*[np.asarray(axis, np.int64) for axis in axes], indexing="ij", copy=False)
            coords = [grid[inner] for grid in grids]
            values = _broadcast(_cells.cast(value, self.dtype), coords[0].shape)
            self.set_cells(np.stack([axis.ravel() for axis in coords], axis=1), values.ravel(), duplicates="last")
        elif _cells.is_sparse(value):
            self._native.assign(self.name, terms, self._data(value))
        else:
            array = _cells.cast(value, self.dtype)
            # Clearing visits stored chunks only, however vast the selection.
            if array.ndim == 0 and _cells.cell(array, self.dtype) == self._fill:
                self._native.assign(self.name, terms, None)
            else:
                self._native.assign(
                    self.name, terms, _cells.dense(_broadcast(array, self._native.selected_shape(self.name, terms)))
                )

    def set_cells(self, coords: Any, values: Any, *, duplicates: str = "error") -> None:
        """Set the cells at `coords` [n, rank] and keep all others. The fill value deletes a cell.

        `duplicates` is the rule for a coordinate that is listed twice: "error", "sum" or "last".
        """
        self._native.set_cells(self.name, self._listed(coords, values), duplicates)

    def add_cells(self, coords: Any, values: Any) -> None:
        """Add to the cells at `coords` [n, rank], as for counts. A cell may be listed many times."""
        self._native.add(self.name, self._listed(coords, values))

    def add(self, value: Any) -> None:
        """Add an array, sparse or dense. Only the chunks in which it has a cell other than 0 are touched."""
        if _sparse.own_fill(value):
            raise InvalidError("a sparse array is added only if its fill value is 0; make it dense first")
        self._native.add(self.name, _sparse.data(value, self.dtype))

    def _listed(self, coords: Any, values: Any) -> _cells.Data:
        if isinstance(coords, tuple):
            raise InvalidError("a tuple could list cells or axes; give a list of cells, or np.stack(axes, axis=1)")
        coords = np.asarray(coords)
        if coords.ndim != 2:
            raise InvalidError(f"coordinates must have shape [n, rank], not {coords.shape}")
        values = _broadcast(_cells.exact(values, self.dtype), coords.shape[:1])
        return _cells.listed(list(coords.T), values, None)

    def append(self, value: Any, axis: int | str = 0) -> None:
        """Add cells at the end of an axis, given by number or name."""
        dims = self.dims
        if axis not in (*dims, *range(-len(dims), len(dims))):
            raise InvalidError(f"{self.name!r} has no axis {axis!r}; it has {dims}")
        self._native.append(
            self.name, dims.index(axis) if isinstance(axis, str) else axis % len(dims), self._data(value)
        )

    def resize(self, shape: Sequence[int]) -> None:
        """New cells hold the fill value, and cells that are cut off do not return."""
        self._native.resize(self.name, shape)

    def rechunk(self, **options: Unpack[Storing]) -> None:
        """Store the cells anew with other chunks, another layout or another codec."""
        storing = _convert.storing(options, _cells.name_of(self.dtype))
        old = self._native.attributes(self.name)
        was_dense = self.layout == "ftsf" and _attributes.note(old, _sparse.NOTE) is None
        self._native.rechunk(self.name, storing)
        if was_dense:
            _notes.set_form(self._native, self.name, _sparse.DENSE)

    def set_attrs(self, attrs: Mapping[str, Any]) -> None:
        """Replace all attributes."""
        self._native.set_users_attributes(self.name, _attributes.to_json(attrs), False)

    def __repr__(self) -> str:
        return f"<ndlake.WritableTensor {self.name!r} {self.dtype}>"
