"""Queries, with their parameters and the user's own tables."""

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
    text: str
    parameters: Any
    files: list[tuple[str, str]]
    tables: list[tuple[str, Any]]


def _row(parameters: Parameters) -> Any:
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


def _rows(name: str, table: Any) -> Any:
    import pyarrow

    try:
        return pyarrow.table(table)
    except (TypeError, ValueError, pyarrow.ArrowException) as error:
        raise InvalidError(
            f"the table {name!r} is no path, DataFrame, Arrow table or dict of columns: {error}"
        ) from None


def request(query: str, parameters: Parameters, tables: Tables) -> _Request:
    given = (tables or {}).items()
    files = {name: os.fspath(table) for name, table in given if isinstance(table, str | os.PathLike)}
    held = [(name, _rows(name, table)) for name, table in given if name not in files]
    return _Request(query, _row(parameters), list(files.items()), held)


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
    """`Lake.sql` without a lake, for `files(...)` and tables of your own."""
    nowhere = native.Lake(None, dict(storage_options or {}), memory_budget, None, None, [])
    return as_table(nowhere.sql(request(query, params, tables), None).table())


class Queries:
    """SQL on one version or branch. Its `TEMP` views last as long as the handle."""

    _handle: Handle

    def _queried(self) -> tuple[str, str | None]:
        raise NotImplementedError

    def _query(self, query: str, parameters: Parameters, tables: Tables) -> "_Query":
        return self._handle._native.sql(request(query, parameters, tables), self._queried())

    def sql(self, query: str, params: Parameters = None, *, tables: Tables = None) -> Any:
        """The query's result as a `pyarrow.Table`.

        `params` has the values of `$1`, `?` or `$name`. `tables` names files, Delta tables, DataFrames or Arrow tables.
        """
        return as_table(self._query(query, params, tables).table())

    def sql_array(self, query: str, params: Parameters = None, *, tables: Tables = None) -> np.ndarray:
        """The result's last column as a NumPy array, with an axis for each other column."""
        dtype, shape, cells = self._query(query, params, tables).array()
        return _cells.view(np.asarray(cells), _cells.dtype_named(dtype)).reshape(shape)

    def sql_batches(self, query: str, params: Parameters = None, *, tables: Tables = None) -> Any:
        """The result as a `pyarrow.RecordBatchReader`. The query runs just ahead of it."""
        import pyarrow

        parts = iter(self._query(query, params, tables).batches().next, None)

        def batches() -> Iterator[Any]:
            for part in parts:
                yield from pyarrow.RecordBatchReader.from_stream(part)

        return pyarrow.RecordBatchReader.from_batches(
            pyarrow.RecordBatchReader.from_stream(next(parts)).schema, batches()
        )
