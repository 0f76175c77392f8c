"""`WritableTensor`: a tensor inside a transaction."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Unpack

import numpy as np

from ndlake import _attributes, _cells, _convert, _indexing, _notes, _sparse
from ndlake._convert import Storing
from ndlake._native import Transaction as NativeTransaction
from ndlake.errors import InvalidError


class _Basics(NamedTuple):
    """What the native module tells of a tensor in a transaction."""

    dtype: str
    shape: list[int]
    fill: bytes
    dims: list[str]
    #: Whether the names in `dims` were given, and are not the defaults.
    names_axes: bool
    layout: str
    chunks: list[int] | None


def _broadcast(value: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Broadcasts as NumPy's assignment does, which drops surplus leading axes of length 1."""
    while value.ndim > len(shape) and value.shape[0] == 1:
        value = value[0, ...]
    try:
        return np.broadcast_to(value, shape)
    except ValueError:
        raise InvalidError(f"cannot broadcast shape {value.shape} to the selection's {tuple(shape)}") from None


class WritableTensor:
    """A tensor inside a transaction, which you index and assign to like a NumPy array. `tx[name]` makes it.

    `append`, `add`, `set_cells` and `add_cells` round floats to the tensor's dtype, but raise `InvalidError` if the
    conversion would change an integer or a time.

    Attributes:
        name: The tensor's full name.
        dtype: The NumPy dtype of the cells.
    """

    def __init__(self, native: NativeTransaction, name: str) -> None:
        self._native = native
        self.name = name
        self.dtype: np.dtype = _cells.dtype_named(self._basics().dtype)

    def _basics(self) -> _Basics:
        return _Basics(*self._native.basics(self.name))

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis, with the changes so far."""
        return tuple(self._basics().shape)

    @property
    def ndim(self) -> int:
        """The number of axes, which is also called the rank."""
        return len(self.shape)

    @property
    def dims(self) -> tuple[str, ...]:
        """The name of each axis. Axes that were given no names are called "d0", "d1" and so on."""
        return tuple(self._basics().dims)

    @property
    def layout(self) -> str:
        """How the cells are stored: "ftsf" (dense chunks), "bsgs" (sparse blocks) or "csf" (sparse fibres)."""
        return self._basics().layout

    @property
    def chunks(self) -> tuple[int, ...] | None:
        """The shape of a chunk or a block, or None in the layout "csf"."""
        chunks = self._basics().chunks
        return None if chunks is None else tuple(chunks)

    @property
    def attrs(self) -> dict[str, Any]:
        """A copy of the tensor's attributes, as a dict. To change them, call `set_attrs`."""
        return self._attrs(revive=False)

    def _attrs(self, *, revive: bool) -> dict[str, Any]:
        return _attributes.from_json(self._native.attributes(self.name), revive=revive)

    @property
    def _fill(self) -> bytes:
        return self._basics().fill

    @property
    def _names_axes(self) -> bool:
        return self._basics().names_axes

    def _read(self, terms: list[Any]) -> np.ndarray:
        """Reads the outer product of `terms`, the items of an index in native form. No terms select all cells."""
        shape, cells = self._native.read(self.name, terms)
        return _cells.view(cells, self.dtype).reshape(shape)

    def __getitem__(self, key: Any) -> Any:
        """Read cells, with the transaction's changes so far.

        Args:
            key: Any NumPy index.

        Returns:
            A dense NumPy array, or a scalar if the key selects one cell.

        Raises:
            OutOfRangeError: An index lies outside the tensor.
        """
        if (terms := _indexing.basic(key)) is not None:
            return _indexing.as_numpy_gives(self._read(terms), terms)

        # `axes` has the coordinates that the key uses, and `inner` picks the result from their outer product.
        axes, inner = _indexing.advanced(key, self.shape)
        return self._read(_indexing.outer(axes))[inner]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        """Read the whole tensor as a NumPy array, with the transaction's changes so far.

        Args:
            dtype: A dtype to convert the cells to.
            copy: NumPy's flag. False is refused, since a read always makes a new array.
        """
        if copy is False:
            raise InvalidError(f"{self.name!r} is not in memory, so its array is always a copy")
        return np.asarray(self._read([]), dtype)

    def _data(self, value: Any) -> _cells.Data:
        """Converts an array that gives all cells of a region, so a sparse one needs the tensor's fill value."""
        if _cells.is_sparse(value) and not _sparse.is_filled_with(value, self._fill, self.dtype):
            raise InvalidError(f"the sparse array has another fill value than {self.name!r}; use set_cells()")
        return _sparse.data(value, self.dtype)

    def __setitem__(self, key: Any, value: Any) -> None:
        """Assign to cells, as in a NumPy array. Only the chunks that change are stored.

        Args:
            key: Any NumPy index.
            value: A scalar or a dense array, which is broadcast and cast as NumPy does. A sparse array works too. When
                it is assigned to a slice, it must have the tensor's fill value.

        Raises:
            OutOfRangeError: An index lies outside the tensor.
            InvalidError: The value does not fit the selection's shape, or gives dates or durations to a tensor of
                numbers.
        """
        terms = _indexing.basic(key)
        if terms is None:
            self._assign_listed(key, value)
        elif _cells.is_sparse(value):
            self._native.assign(self.name, terms, self._data(value))
        else:
            self._assign_dense(terms, _cells.cast(value, self.dtype))

    def _assign_dense(self, terms: list[Any], array: np.ndarray) -> None:
        if array.ndim == 0 and _cells.cell(array, self.dtype) == self._fill:
            # None sets the cells to the fill value. That visits only the stored chunks, however vast the selection.
            self._native.assign(self.name, terms, None)
            return
        shape = self._native.selected_shape(self.name, terms)
        self._native.assign(self.name, terms, _cells.dense(_broadcast(array, shape)))

    def _assign_listed(self, key: Any, value: Any) -> None:
        """Assigns to a key that has lists, arrays or masks, by listing each cell that the key selects."""
        if _cells.is_sparse(value):
            value = _sparse.to_dense(value)
        axes, inner = _indexing.advanced(key, self.shape)
        grids = np.meshgrid(*[np.asarray(axis, np.int64) for axis in axes], indexing="ij", copy=False)
        coords = [grid[inner] for grid in grids]
        values = _broadcast(_cells.cast(value, self.dtype), coords[0].shape)
        self.set_cells(np.stack([axis.ravel() for axis in coords], axis=1), values.ravel(), duplicates="last")

    def set_cells(self, coords: Any, values: Any, *, duplicates: str = "error") -> None:
        """Set a list of cells, and keep all others. Setting a cell to the fill value deletes it from a sparse tensor.

        Args:
            coords: The cells' coordinates, as an array or a list of shape (n, rank). A tuple is refused, since it could
                list either cells or axes.
            values: The n values, or one value for all cells.
            duplicates: What to do with a cell that is listed more than once: "error" refuses it, "sum" adds its values
                up, and "last" takes its last value.

        Example:
            >>> lake = ndlake.open("lake")
            >>> with lake.commit() as tx:
            ...     counts = tx.create("counts", (10**6, 10**6), "int64", layout="csf")
            ...     counts.set_cells([[0, 1], [0, 3]], [5, 7])
            ...     counts.add_cells([[0, 1], [0, 1]], 1)
            >>> lake["counts"][0, :4]
            array([0, 7, 0, 7])
        """
        self._native.set_cells(self.name, self._listed(coords, values), duplicates)

    def add_cells(self, coords: Any, values: Any) -> None:
        """Add values to a list of cells, as for counts.

        Args:
            coords: The cells' coordinates, as in `set_cells`. A cell may be listed many times.
            values: The n values to add, or one value for all cells.

        Raises:
            InvalidError: The tensor has a tolerance, so the errors of the sums would add up.
        """
        self._native.add(self.name, self._listed(coords, values))

    def add(self, value: Any) -> None:
        """Add an array to the stored cells. Only the chunks in which the array is not all 0 are touched.

        Args:
            value: A dense array, or a sparse array whose fill value is 0. It has the tensor's rank, and is not
                broadcast: an array that is smaller than the tensor is added to the cells with the same coordinates.

        Raises:
            InvalidError: The tensor has a tolerance, so the errors of the sums would add up.
        """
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
        """Add cells at the end of an axis.

        If another writer appends to the tensor first, the commit is a conflict. `Lake.append` takes its turn instead.

        Args:
            value: A dense or sparse array, whose other axes are as long as the tensor's. A sparse array must have the
                tensor's fill value.
            axis: The axis, as a number or as a dimension's name.
        """
        dims = self.dims
        if axis not in (*dims, *range(-len(dims), len(dims))):
            raise InvalidError(f"{self.name!r} has no axis {axis!r}; it has {dims}")
        axis_number = dims.index(axis) if isinstance(axis, str) else axis % len(dims)
        self._native.append(self.name, axis_number, self._data(value))

    def resize(self, shape: Sequence[int]) -> None:
        """Change the tensor's shape. Each cell keeps its coordinates, and new cells hold the fill value.

        Cells that are cut off do not return if the tensor grows again.

        Args:
            shape: The new length of each axis. The number of axes cannot change.
        """
        self._native.resize(self.name, shape)

    def rechunk(self, **options: Unpack[Storing]) -> None:
        """Store the same cells anew, with other chunks, another layout or another codec.

        Args:
            **options: How to store the tensor: `layout`, `chunks`, `axis_order`, `dims`, `codec`, `tolerance` and
                `attrs`, as in `Transaction.write`. `fill` cannot change, and neither can a tolerance that the tensor
                has already.

        Raises:
            InvalidError: This transaction has changed the tensor already. Rechunk it in a transaction of its own.
        """
        storing = _convert.storing(options, _cells.name_of(self.dtype))
        old = self._native.attributes(self.name)
        was_dense = self.layout == "ftsf" and _attributes.note(old, _sparse.NOTE) is None
        self._native.rechunk(self.name, storing)
        if was_dense:
            # `load` goes on giving a dense array, even if the new layout is sparse.
            _notes.set_form(self._native, self.name, _sparse.DENSE)

    def set_attrs(self, attrs: Mapping[str, Any]) -> None:
        """Replace all attributes of the tensor.

        Args:
            attrs: A dict of the new attributes: numbers, text, bytes, lists, dicts and NumPy values. NumPy's dtypes,
                NaN and bytes come back as they were. Times, and whatever is inside a dict, keep their value but not
                their type.
        """
        self._native.set_users_attributes(self.name, _attributes.to_json(attrs), False)

    def __repr__(self) -> str:
        return f"<ndlake.WritableTensor {self.name!r} {self.dtype}>"
