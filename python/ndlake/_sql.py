"""The SQL calls, and the conversion of their parameters and of the caller's own tables."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from ndlake import _cells
from ndlake import _native as native
from ndlake._handle import Handle
from ndlake.errors import InvalidError

if TYPE_CHECKING:
    from ndlake._native import _Query, _QueryResult

Parameters = Mapping[str, Any] | Sequence[Any] | None
Tables = Mapping[str, Any] | None


@dataclass
class _Request:
    """A query as the native module takes it."""

    text: str
    #: An Arrow table of one row, or None.
    parameters: Any
    #: The name and the path of each table that is a file.
    files: list[tuple[str, str]]
    #: The name and the Arrow table of each table that is in memory.
    tables: list[tuple[str, Any]]
    #: The name and the `Function` of each function that the user has registered.
    functions: list[tuple[str, object]]


def _parameter_row(parameters: Parameters) -> Any:
    if parameters is None or len(parameters) == 0:
        return None
    import pyarrow

    if isinstance(parameters, str | bytes):
        raise InvalidError("give the parameters as a list or a dict")
    named = parameters.items() if isinstance(parameters, Mapping) else enumerate(parameters, 1)

    def plain(value: Any) -> Any:
        if isinstance(value, np.datetime64):
            return value.astype("M8[us]").item()
        return value.tolist() if hasattr(value, "tolist") else value

    try:
        return pyarrow.table({str(name): [plain(value)] for name, value in named})
    except (pyarrow.ArrowException, OverflowError) as error:
        raise InvalidError(f"a parameter is no number, text, time or list of one of these: {error}") from None


def _arrow_table(name: str, table: Any) -> Any:
    from ndlake._tables import as_arrow

    return as_arrow(name, table)


def request(query: str, parameters: Parameters, tables: Tables, functions: Mapping[str, object]) -> _Request:
    given = (tables or {}).items()
    files = {name: os.fspath(table) for name, table in given if isinstance(table, str | os.PathLike)}
    in_memory = [(name, _arrow_table(name, table)) for name, table in given if name not in files]
    return _Request(query, _parameter_row(parameters), list(files.items()), in_memory, list(functions.items()))


def as_table(rows: "_QueryResult") -> Any:
    import pyarrow

    return pyarrow.RecordBatchReader.from_stream(rows).read_all()


def sql(
    query: str,
    params: Parameters = None,
    *,
    tables: Tables = None,
    storage_options: Mapping[str, str] | None = None,
    memory_budget: int | None = None,
) -> Any:
    """Run a SQL query without a lake, over files or tables of your own.

    The table function `files(pattern, variable)` reads NetCDF, HDF5, Zarr and other array files where they lie.

    Args:
        query: The SQL text.
        params: A list of values for the placeholders `$1` or `?`, or a dict of values for `$name`.
        tables: A dict from table names to DataFrames, Arrow tables, dicts of columns, or the paths of files or Delta
            tables.
        storage_options: A dict of settings for the object store that has the files, as in `ndlake.open`.
        memory_budget: How many bytes ndlake's buffers and caches may take, as in `ndlake.open`.

    Returns:
        A `pyarrow.Table`.

    Example:
        >>> ndlake.sql("SELECT sum(x) AS total FROM t", tables={"t": {"x": [1, 2, 3]}}).to_pylist()
        [{'total': 6}]
    """
    no_lake = native.Lake(None, (dict(storage_options or {}), None), memory_budget, None, None, [])
    return as_table(no_lake.sql(request(query, params, tables, {}), None).table())


class Queries:
    """The SQL calls that `Lake` and `Snapshot` share."""

    _handle: Handle

    def _queried(self) -> tuple[str, str | None]:
        """Returns the version or the branch that queries run on."""
        raise NotImplementedError

    def _query(self, query: str, parameters: Parameters, tables: Tables) -> "_Query":
        return self._handle._native.sql(request(query, parameters, tables, self._handle.functions), self._queried())

    def sql(self, query: str, params: Parameters = None, *, tables: Tables = None) -> Any:
        """Run a SQL query or statement, in which tensors and groups are tables.

        A tensor's table has a column for each axis and the column `value`. On a `Lake`, a query reads the branch's
        head, and a statement that writes makes one version. A `Snapshot` is read-only. `TEMP` views last as long as the
        lake's handle.

        Args:
            query: The SQL text.
            params: A list of values for the placeholders `$1` or `?`, or a dict of values for `$name`.
            tables: Further tables for the query, as a dict from their names to DataFrames, Arrow tables, dicts of
                columns, or the paths of files or Delta tables.

        Returns:
            A `pyarrow.Table`.

        Raises:
            QueryError: The statement is wrong, or names a table that does not exist.
            NotFoundError: The argument of a table function names no tensor, or there is no such version.
            OutOfRangeError: A selection lies outside its tensor.
            InvalidError: Any other argument or value does not fit.

        Example:
            >>> lake = ndlake.open("lake")
            >>> version = lake.save({"x": np.array([[1, 2], [3, 4]])})
            >>> lake.sql("SELECT max(value) AS top FROM x WHERE d0 = $1", [0]).to_pylist()
            [{'top': 2}]
        """
        return as_table(self._query(query, params, tables).table())

    def sql_array(self, query: str, params: Parameters = None, *, tables: Tables = None) -> np.ndarray:
        """Run a SQL query, and arrange its result as a NumPy array.

        The last column gives the cells, and each other column gives an axis. An axis runs over the column's labels, or
        over its indices from the least to the greatest. The axis of a sparse tensor is whole unless the query filters
        it. Labels are in the order of their coordinate, whatever `ORDER BY` says.

        A cell that has no row, or is NULL, becomes NaN, and integers become float64 for that. Such a cell is 0 instead
        for counts, for sums and products of sparse tensors, and for integers from a table of your own.

        Args:
            query: The SQL text.
            params: The values of the placeholders, as in `sql`.
            tables: Further tables for the query, as in `sql`.

        Returns:
            A NumPy array.

        Example:
            >>> lake = ndlake.open("lake")
            >>> version = lake.save({"x": np.array([[1.0, 2.0], [3.0, 4.0]])})
            >>> lake.sql_array("SELECT d1, avg(value) FROM x GROUP BY d1")
            array([2., 3.])
        """
        dtype, shape, cells = self._query(query, params, tables).array()
        return _cells.view(np.asarray(cells), _cells.dtype_named(dtype)).reshape(shape)

    def sql_batches(self, query: str, params: Parameters = None, *, tables: Tables = None) -> Any:
        """Run a SQL query, and stream its result. Use this call for a result that may not fit in memory.

        Args:
            query: The SQL text.
            params: The values of the placeholders, as in `sql`.
            tables: Further tables for the query, as in `sql`.

        Returns:
            A `pyarrow.RecordBatchReader`. The query runs only a little ahead of the reader.
        """
        import pyarrow

        parts = iter(self._query(query, params, tables).batches().next, None)

        def batches() -> Iterator[Any]:
            for part in parts:
                yield from pyarrow.RecordBatchReader.from_stream(part)

        # The first part only carries the schema.
        schema = pyarrow.RecordBatchReader.from_stream(next(parts)).schema
        return pyarrow.RecordBatchReader.from_batches(schema, batches())
