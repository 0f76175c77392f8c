"""A user's function on NumPy arrays, as the native module calls it: with an Arrow table of the arguments."""

import traceback
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from ndlake.errors import InvalidError, QueryError


def _arrow_type(dtype: Any) -> pa.DataType:
    if dtype is str or (isinstance(dtype, str) and dtype == "string"):
        return pa.string()
    try:
        return pa.from_numpy_dtype(np.dtype(dtype))
    except (TypeError, pa.ArrowException):
        raise InvalidError(f"SQL has no type for {dtype!r}; give a NumPy dtype of numbers or times, or str") from None


def _plain(column: pa.ChunkedArray) -> pa.Array:
    """Returns a column as one array, of a type that NumPy has. A bare NULL counts as a float."""
    values = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    is_number = pa.types.is_null(values.type) or pa.types.is_decimal(values.type)
    return values.cast(pa.float64()) if is_number else values


def _is_null(values: pa.Array) -> np.ndarray:
    return values.is_null().to_numpy(zero_copy_only=False)


def _ones(of_type: pa.DataType) -> pa.Array:
    """Returns two rows of a type, from which a function's result type can be learnt."""
    if pa.types.is_temporal(of_type):
        return pa.array([0, 0], pa.int32() if of_type.bit_width == 32 else pa.int64()).view(of_type)
    return pa.array(["1", "1"]).cast(of_type)


class Function:
    """One function that `Lake.register_function` has added."""

    def __init__(self, name: str, body: Callable[..., Any], returns: Any) -> None:
        if not callable(body):
            raise TypeError(f"register_function takes a name and a function, and not {type(body).__name__}")
        self._name = name
        self._body = body
        self._declared = None if returns is None else _arrow_type(returns)
        #: The result's type for each tuple of argument types that has been seen.
        self._inferred: dict[tuple[pa.DataType, ...], pa.DataType] = {}

    def __call__(self, rows: Any) -> pa.Table:
        columns = [_plain(column) for column in pa.RecordBatchReader.from_stream(rows).read_all().columns]
        result_type = self._declared or self._infer(tuple(column.type for column in columns))
        return pa.table([self._evaluate(columns, result_type)], names=["value"])

    def _infer(self, types: tuple[pa.DataType, ...]) -> pa.DataType:
        if types not in self._inferred:
            try:
                with np.errstate(all="ignore"):
                    self._inferred[types] = pa.array(self._apply([_ones(each) for each in types])).type
            except (QueryError, pa.ArrowException) as error:
                raise QueryError(f"{error}; it was called on ones to learn its type, which returns= avoids") from None
        return self._inferred[types]

    def _apply(self, columns: list[pa.Array]) -> np.ndarray:
        """Calls the user's function. It gets arrays of its own, since those of the query may be shared."""
        arrays = [column.to_numpy(zero_copy_only=False, writable=True) for column in columns]
        try:
            result = np.asanyarray(self._body(*arrays))
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[1:2]
            where = "".join(f" ({frame.filename}, line {frame.lineno})" for frame in place)
            raise QueryError(f"the function {self._name!r} raised {type(error).__name__}: {error}{where}") from None
        if result.shape != arrays[0].shape:
            raise QueryError(
                f"the function {self._name!r} must give one value for each of {len(arrays[0])} rows, "
                f"and gave the shape {result.shape}"
            )
        return result

    def _evaluate(self, columns: list[pa.Array], result_type: pa.DataType) -> pa.Array:
        """Applies the function to the rows that NumPy can hold. The others give NULL."""
        length = len(columns[0])
        unfit = [_is_null(column) for column in columns if column.null_count and not pa.types.is_floating(column.type)]
        if not length or (unfit and np.any(unfit, axis=0).all()):
            return pa.nulls(length, result_type)
        if unfit:
            is_skipped = np.any(unfit, axis=0)
            values = self._evaluate([column.filter(~is_skipped) for column in columns], result_type)
            return values.take(pa.array(np.cumsum(~is_skipped) - 1, mask=is_skipped))

        result = self._apply(columns)
        missing = [_is_null(column) for column in columns if column.null_count]
        if missing and result.dtype.kind == "f":
            result = np.ma.masked_where(np.any(missing, axis=0) & np.isnan(result), result)
        try:
            return pa.array(result).cast(result_type)
        except pa.ArrowException as error:
            raise QueryError(f"the function {self._name!r} gave values that are no {result_type}: {error}") from None
