"""Converts sparse arrays of SciPy, PyTorch and pydata/sparse to lists of cells, and back.

A tensor's layout does not tell what the caller gave, since either kind of array can be stored in any layout. A note,
which is a hidden attribute, does tell. It is the tensor's *form*, and has the `library`, the `rank`, and what that
library needs to make the same type again.
"""

import importlib
from typing import Any, NamedTuple

import numpy as np

from ndlake import _cells, _sparse_torch
from ndlake.errors import InvalidError

NOTE = "sparse"

Form = dict[str, Any]
#: The form of a dense array that is stored in a sparse layout.
DENSE: Form = {"library": "numpy"}


class CellList(NamedTuple):
    """A whole tensor, as the cells that differ from its fill value."""

    #: Of shape (rank, n).
    coords: np.ndarray
    values: np.ndarray
    shape: tuple[int, ...]
    fill: Any
    form: Form


def form_of(value: Any) -> Form:
    """Returns the form of a sparse array."""
    form: Form = {"rank": value.ndim}
    if _cells.is_instance(value, "torch", "Tensor"):
        return form | {"library": "torch"} | _sparse_torch.form_of(value)
    if _cells.is_instance(value, "sparse", "SparseArray"):
        axes = getattr(value, "compressed_axes", None) or ()
        return form | {"library": "sparse", "format": value.format, "axes": [*map(int, axes)]}
    kind = "matrix" if _cells.is_instance(value, "scipy.sparse", "spmatrix") else "array"
    form |= {"library": "scipy.sparse", "format": value.format, "kind": kind}
    if value.format == "bsr":
        form["block"] = [*map(int, value.blocksize)]
    return form


def own_fill(value: Any) -> Any:
    """Returns the fill value of an array of pydata/sparse, or None for any other value, which states none."""
    return value.fill_value if _cells.is_instance(value, "sparse", "SparseArray") else None


def is_filled_with(value: Any, fill: bytes, dtype: np.dtype) -> bool:
    """Whether the cells that a sparse array does not list have these bytes, in `dtype`."""
    own = own_fill(value)
    return not any(fill) if own is None else _cells.cell(_cells.exact(own, dtype), dtype) == fill


def _listed(value: Any) -> tuple[list[np.ndarray], np.ndarray]:
    if _cells.is_instance(value, "torch", "Tensor"):
        return _sparse_torch.listed(value)
    if _cells.is_instance(value, "sparse", "DOK"):
        coords = np.array(list(value.data), np.int64).reshape(len(value.data), value.ndim)
        return list(coords.T), np.array(list(value.data.values()), value.dtype)
    cells = value.asformat("coo")
    return list(cells.coords), cells.data


def to_dense(value: Any) -> np.ndarray:
    """Converts a sparse array to a dense NumPy array."""
    if _cells.is_instance(value, "torch", "Tensor"):
        return _cells.as_array(value.to_dense())
    return np.asarray(value.todense())


def data(value: Any, dtype: np.dtype | None = None) -> _cells.Data:
    """Converts a dense or a sparse array for the native module, with a cast to `dtype` if that is given."""
    if _cells.is_sparse(value) and value.ndim:
        coords, values = _listed(value)
        return _cells.listed(coords, values if dtype is None else _cells.exact(values, dtype), tuple(value.shape))
    if _cells.is_sparse(value):
        # The array has rank 0, and a list of cells needs an axis.
        value = to_dense(value)
    return _cells.dense(_cells.as_array(value) if dtype is None else _cells.exact(value, dtype))


def _as_dense(cells: CellList) -> np.ndarray:
    array = np.full(cells.shape, cells.fill, cells.values.dtype)
    # The extra first axis lets this work for rank 0 too.
    array[None][(np.zeros(len(cells.values), int), *cells.coords)] = cells.values
    return array


def _as_scipy(module: Any, cells: CellList) -> Any:
    array = module.coo_array((cells.values, tuple(cells.coords)), shape=cells.shape)
    layout = cells.form.get("format", "coo")
    if layout == "bsr":
        block = tuple(cells.form["block"])
        # The tensor may have been resized since it was saved.
        tiles_the_shape = not np.remainder(cells.shape, block).any()
        array = array.tobsr(block if tiles_the_shape else (1, 1))
    return getattr(module, f"{layout}_{cells.form.get('kind', 'array')}")(array)


def _as_pydata(module: Any, cells: CellList) -> Any:
    if cells.shape:
        array = module.COO(cells.coords, cells.values, cells.shape, has_duplicates=False, fill_value=cells.fill)
    else:
        array = module.COO.from_numpy(_as_dense(cells), fill_value=cells.fill)
    layout = cells.form.get("format", "coo")
    if layout == "gcxs":
        return array.asformat(layout, compressed_axes=tuple(cells.form["axes"]) or None)
    return array.asformat(layout)


def build(cells: CellList, *, torch: bool) -> Any:
    """Builds an array of the cells' form, or with `torch` a tensor. It is dense if the library lacks the fill value."""
    library = cells.form["library"]
    is_zero_filled = not any(_cells.cell(cells.fill, cells.values.dtype))
    takes_any_fill = library == "sparse" and not torch
    if library == DENSE["library"] or not (is_zero_filled or takes_any_fill):
        array = _as_dense(cells)
        return _cells.to_torch(array) if torch else array
    try:
        module = importlib.import_module("torch" if torch else library)
    except ImportError as error:
        raise InvalidError(f"a sparse array needs {error.name}; install it, or read the tensor's cells()") from error
    if torch or library == "torch":
        return _sparse_torch.build(cells.coords, cells.values, cells.shape, cells.form if library == "torch" else {})
    return _as_pydata(module, cells) if library == "sparse" else _as_scipy(module, cells)
