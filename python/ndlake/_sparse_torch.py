"""Converts PyTorch's sparse layouts to lists of cells, and back.

The work is done in NumPy, since PyTorch's own conversions leave out many dtypes, batches and dense dimensions.

In a compressed layout, a *line* is a row, or a column for the layouts that go by columns. A *position* is an index
along a line. Both count blocks in the blocked layouts.
"""

import contextlib
import importlib
import math
from typing import Any

import numpy as np

from ndlake import _cells
from ndlake.errors import InvalidError

_BY_COLUMNS = ("sparse_csc", "sparse_bsc")
_BLOCKED = ("sparse_bsr", "sparse_bsc")


def _layout(tensor: Any) -> str:
    return str(tensor.layout).removeprefix("torch.")


def _compressed_indices(tensor: Any) -> tuple[Any, Any]:
    if _layout(tensor) in _BY_COLUMNS:
        return tensor.ccol_indices(), tensor.row_indices()
    return tensor.crow_indices(), tensor.col_indices()


def form_of(tensor: Any) -> dict[str, Any]:
    """Returns what `build` needs to make the same layout again."""
    form: dict[str, Any] = {"layout": _layout(tensor), "dense_dims": tensor.dense_dim()}
    if tensor.is_sparse:
        return form
    offsets, positions = _compressed_indices(tensor)
    form["index"] = str(offsets.dtype).removeprefix("torch.")
    if form["layout"] in _BLOCKED:
        form["block"] = list(tensor.values().shape[positions.ndim :][:2])
    return form


def _spread(leading: list[np.ndarray], values: np.ndarray, dense_dims: int) -> tuple[list[np.ndarray], np.ndarray]:
    """Returns a coordinate on every axis for every value, and the values as a vector.

    `leading` has the coordinates on the sparse axes, which broadcast to the values without their dense dimensions.
    """
    coords = [axis.reshape(axis.shape + (1,) * dense_dims) for axis in leading]
    coords += np.indices(values.shape[values.ndim - dense_dims :], sparse=True)
    return [np.broadcast_to(axis, values.shape).reshape(-1) for axis in coords], values.reshape(-1)


def listed(tensor: Any) -> tuple[list[np.ndarray], np.ndarray]:
    """Returns the coordinates on each axis, and the values."""
    if "float4" in str(tensor.dtype):
        raise InvalidError("a sparse tensor cannot hold pairs of float4; make it dense")
    tensor = tensor.detach().cpu()
    if tensor.is_sparse:
        # PyTorch's sums have PyTorch's rounding. For a dtype that it cannot add, the lake adds the duplicates.
        with contextlib.suppress(NotImplementedError):
            tensor = tensor.coalesce()
        return _spread(list(tensor._indices().numpy()), _cells.as_array(tensor._values()), tensor.dense_dim())
    return _listed_compressed(tensor)


def _listed_compressed(tensor: Any) -> tuple[list[np.ndarray], np.ndarray]:
    offsets, positions = (index.numpy().astype(np.int64) for index in _compressed_indices(tensor))
    values = _cells.as_array(tensor.values())
    lengths = np.diff(offsets)
    lines = np.broadcast_to(np.arange(lengths.shape[-1]), lengths.shape)
    lines = np.repeat(lines.ravel(), lengths.ravel()).reshape(positions.shape)
    rows, columns = (positions, lines) if _layout(tensor) in _BY_COLUMNS else (lines, positions)
    batches = list(np.indices(positions.shape, sparse=True)[:-1])
    if _layout(tensor) in _BLOCKED:
        height, width = values.shape[positions.ndim :][:2]
        batches = [axis[..., None, None] for axis in batches]
        rows = rows[..., None, None] * height + np.arange(height)[:, None]
        columns = columns[..., None, None] * width + np.arange(width)
    return _spread([*batches, rows, columns], values, tensor.dense_dim())


def _distinct(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the distinct columns of `keys` in ascending order, and the place of each column among those."""
    count = keys.shape[1]
    order = np.lexsort(keys[::-1]) if len(keys) else np.arange(count)
    ordered = keys[:, order]
    is_first = np.ones(count, bool)
    is_first[1:] = (ordered[:, 1:] != ordered[:, :-1]).any(axis=0)
    places = np.empty(count, np.int64)
    places[order] = np.cumsum(is_first) - 1
    return np.ascontiguousarray(ordered[:, is_first]), places


def _build_coo(coords: np.ndarray, values: np.ndarray, shape: tuple[int, ...], dense_dims: int) -> Any:
    sparse_dims = len(shape) - dense_dims
    indices, places = _distinct(coords[:sparse_dims])
    elements = np.zeros((indices.shape[1], *shape[sparse_dims:]), values.dtype)
    elements[(places, *coords[sparse_dims:])] = values
    return importlib.import_module("torch").sparse_coo_tensor(
        _cells.to_torch(indices), _cells.to_torch(elements), shape, is_coalesced=True, check_invariants=False
    )


def _padding(keys: np.ndarray, batch_count: int, line_length: int) -> np.ndarray:
    """Returns unused keys (batch, line, position) that fill each batch up to the fullest, as PyTorch needs."""
    starts = np.searchsorted(keys[0], np.arange(batch_count + 1))
    counts = np.diff(starts)
    most = counts.max(initial=0)
    parts = [np.empty((3, 0), np.int64)]
    for batch in np.flatnonzero(counts < most):
        _, lines, positions = keys[:, starts[batch] : starts[batch + 1]]
        unused = np.setdiff1d(np.arange(most), lines * line_length + positions)[: most - counts[batch]]
        parts.append(np.stack([np.full_like(unused, batch), *np.divmod(unused, line_length)]))
    return np.concatenate(parts, axis=1)


def _build_compressed(coords: np.ndarray, values: np.ndarray, shape: tuple[int, ...], form: dict[str, Any]) -> Any:
    torch = importlib.import_module("torch")
    row_axis = len(shape) - form["dense_dims"] - 2
    batch_shape = shape[:row_axis]
    batch_count = math.prod(batch_shape)
    height, width = form.get("block", (1, 1))
    rows, inner_rows = np.divmod(coords[row_axis], height)
    columns, inner_columns = np.divmod(coords[row_axis + 1], width)
    if row_axis and len(values):
        batches = np.ravel_multi_index(tuple(coords[:row_axis]), batch_shape)
    else:
        batches = np.zeros_like(rows)
    grid = (shape[row_axis] // height, shape[row_axis + 1] // width)
    if form["layout"] in _BY_COLUMNS:
        keys = np.stack([batches, columns, rows])
        line_length, line_count = grid
    else:
        keys = np.stack([batches, rows, columns])
        line_count, line_length = grid
    if batch_count > 1:
        keys = np.concatenate([keys, _padding(_distinct(keys)[0], batch_count, line_length)], axis=1)
    keys, places = _distinct(keys)

    dense_shape = shape[row_axis + 2 :]
    elements = np.zeros((keys.shape[1], height, width, *dense_shape), values.dtype)
    elements[(places[: len(values)], inner_rows, inner_columns, *coords[row_axis + 2 :])] = values
    lengths = np.bincount(keys[0] * line_count + keys[1], minlength=batch_count * line_count)
    offsets = np.zeros((*batch_shape, line_count + 1), np.int64)
    offsets[..., 1:] = lengths.reshape(*batch_shape, line_count).cumsum(axis=-1)
    positions = keys[2].reshape(*batch_shape, keys.shape[1] // max(batch_count, 1))
    # The tensor may have outgrown narrow indices since it was saved.
    index = form["index"] if max(*grid, keys.shape[1]) < 2**31 else "int64"
    return torch.sparse_compressed_tensor(
        _cells.to_torch(offsets.astype(index)),
        _cells.to_torch(positions.astype(index)),
        _cells.to_torch(elements.reshape(*positions.shape, *form.get("block", ()), *dense_shape)),
        shape,
        layout=getattr(torch, form["layout"]),
        check_invariants=False,
    )


def build(coords: np.ndarray, values: np.ndarray, shape: tuple[int, ...], form: dict[str, Any]) -> Any:
    """Builds a sparse tensor from `coords` of shape (rank, n) and `values`.

    The layout is COO if the form is empty, or if its blocks no longer tile the shape.
    """
    dense_dims = form.get("dense_dims", 0)
    if form.get("layout", "sparse_coo") != "sparse_coo":
        matrix = shape[: len(shape) - dense_dims][-2:]
        if all(length % step == 0 for length, step in zip(matrix, form.get("block", (1, 1)), strict=True)):
            return _build_compressed(coords, values, shape, form)
    return _build_coo(coords, values, shape, dense_dims)
