"""Cells as Spark's columns, and back."""

import numpy as np
import pyarrow as pa

from ndlake import _cells
from ndlake.errors import InvalidError


def to_arrow(values: np.ndarray) -> pa.Array:
    """Converts cells to the narrowest of Spark's types that holds them. Times become their integer ticks."""
    dtype = values.dtype
    if _cells.is_text(dtype):
        return pa.array(values.tolist(), pa.string() if _cells.name_of(dtype) == "string" else pa.binary())
    if dtype.kind == "c":
        return pa.StructArray.from_arrays([pa.array(values.real.copy()), pa.array(values.imag.copy())], ["re", "im"])
    if dtype.kind == "u":
        # Spark has no unsigned types.
        wider = pa.decimal128(20, 0) if dtype.itemsize == 8 else pa.from_numpy_dtype(f"i{2 * dtype.itemsize}")
        return pa.array(values).cast(wider)
    if dtype.kind in "Mm":
        return pa.array(values.view(np.int64))
    return pa.array(values.astype(np.float32) if "float" in dtype.name and dtype.itemsize < 4 else values)


def from_arrow(column: pa.Array, dtype: np.dtype) -> np.ndarray:
    """Converts a column to cells of `dtype`. A complex number is a struct of its two parts."""
    if column.null_count:
        raise InvalidError("a coordinate or value is NULL, which a tensor cannot hold")
    if dtype.kind == "c":
        pairs = np.stack([part.to_numpy() for part in column.flatten()], axis=1)
        return pairs.astype(f"f{dtype.itemsize // 2}").view(dtype).ravel()
    if dtype.kind in "iu":
        column = column.cast(pa.from_numpy_dtype(dtype))
    return column.to_numpy(zero_copy_only=False).astype(dtype, copy=False)
