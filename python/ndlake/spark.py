"""The PySpark data source `format("ndlake")`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession, datasource
from pyspark.sql.pandas.types import from_arrow_schema, to_arrow_type
from pyspark.sql.types import StructType

from ndlake import _cells, _indexing, _lake
from ndlake._lake import Lake
from ndlake._tensor import Tensor
from ndlake._transaction import Transaction
from ndlake.errors import ConflictError, InvalidError

__all__ = ["by_chunk", "register"]

#: The decoded bytes that one task reads, and that it holds at once.
_PARTITION_BYTES = 32 << 20
_BATCH_BYTES = 4 << 20
_BATCH_ROWS = 1 << 16


def register(spark: SparkSession) -> None:
    """Make `format("ndlake")` available in a session."""
    spark.dataSource.register(_Source)


def by_chunk(cells: DataFrame, chunks: Sequence[int]) -> DataFrame:
    """Repartition rows of coordinates and a value so that no two tasks write the same chunk."""
    names = cells.columns[:-1]
    return cells.repartition(*[cells[name] - cells[name] % length for name, length in zip(names, chunks, strict=True)])


def _open(options: Mapping[str, str]) -> Lake:
    if "path" not in options or "tensor" not in options:
        raise InvalidError('give the lake to load() or save(), and the tensor with .option("tensor", NAME)')
    storage = {key.removeprefix("storage."): value for key, value in options.items() if key.startswith("storage.")}
    return _lake.open(options["path"], branch=options.get("branch", "main"), storage_options=storage)


def _numbers(text: str | None) -> list[int] | None:
    return None if text is None else [int(part) for part in text.split(",") if part.strip()]


def _to_arrow(values: np.ndarray) -> pa.Array:
    """In the narrowest type of Spark's that holds them. Times are their ticks."""
    dtype = values.dtype
    if _cells.is_text(dtype):
        return pa.array(values.tolist(), pa.string() if _cells.name_of(dtype) == "string" else pa.binary())
    if dtype.kind == "c":
        return pa.StructArray.from_arrays([pa.array(values.real.copy()), pa.array(values.imag.copy())], ["re", "im"])
    if dtype.kind == "u":
        return pa.array(values).cast(
            pa.decimal128(20, 0) if dtype.itemsize == 8 else pa.from_numpy_dtype(f"i{2 * dtype.itemsize}")
        )
    if dtype.kind in "Mm":
        return pa.array(values.view(np.int64))
    return pa.array(values.astype(np.float32) if "float" in dtype.name and dtype.itemsize < 4 else values)


def _from_arrow(column: pa.Array, dtype: np.dtype) -> np.ndarray:
    if column.null_count:
        raise InvalidError("a coordinate or value is NULL, which a tensor cannot hold")
    if dtype.kind == "c":
        return (
            np.stack([part.to_numpy() for part in column.flatten()], axis=1)
            .astype(f"f{dtype.itemsize // 2}")
            .view(dtype)
            .ravel()
        )
    if dtype.kind in "iu":
        column = column.cast(pa.from_numpy_dtype(dtype))
    return column.to_numpy(zero_copy_only=False).astype(dtype, copy=False)


def _runs(sizes: Iterable[int], limit: int) -> Iterator[tuple[int, int]]:
    """Consecutive ranges of indices whose sizes add up to about `limit`."""
    start = stop = total = 0
    for stop, size in enumerate(sizes, 1):
        total += size
        if total >= limit:
            yield start, stop
            start, total = stop, 0
    if start < stop:
        yield start, stop


class _Reader(datasource.DataSourceReader):
    """One partition for each run of chunks."""

    def __init__(self, tensor: Tensor, options: Mapping[str, str]) -> None:
        self.tensor, self.as_chunks = tensor, options.get("rows", "cells") == "chunks"
        self.partition_bytes = int(options.get("partitionbytes", _PARTITION_BYTES))
        parts = [part.split(":") for part in options.get("slice", "").split(",") if part.strip()]
        if len(parts) > tensor.ndim or options.get("rows", "cells") not in ("cells", "chunks"):
            raise InvalidError("slice takes at most one index or range for each axis, and rows is cells or chunks")
        self.axes = [range(length) for length in tensor.shape]
        for axis, part in enumerate(parts):
            index = slice(*[int(bound) if bound.strip() else None for bound in part]) if len(part) > 1 else None
            at = self.axes[axis][int(part[0])] if index is None else 0
            self.axes[axis] = range(at, at + 1) if index is None else self.axes[axis][index]

    def names(self) -> list[str]:
        dims = self.tensor.dims
        return [f"{dim}_{axis}" if dim == "value" or dim in dims[:axis] else dim for axis, dim in enumerate(dims)] + [
            "value"
        ]

    def schema(self) -> pa.Schema:
        value, indices = _to_arrow(np.empty(0, self.tensor.dtype)).type, pa.list_(pa.int64())
        if not self.as_chunks:
            return pa.schema(zip(self.names(), [pa.int64()] * self.tensor.ndim + [value], strict=True))
        sparse = [("coordinates", pa.list_(indices))] if self.tensor.layout != "ftsf" else []
        return pa.schema([("origin", indices), ("extent", indices), ("cells", pa.list_(value)), *sparse])

    def partitions(self) -> list[datasource.InputPartition]:
        sizes = self.tensor._native.chunk_sizes(_indexing.outer(self.axes))
        return [
            datasource.InputPartition((start, sizes[start:stop])) for start, stop in _runs(sizes, self.partition_bytes)
        ] or [datasource.InputPartition((0, []))]

    def read(self, partition: datasource.InputPartition) -> Iterator[pa.RecordBatch]:
        first, sizes = partition.value
        for start, stop in _runs(sizes, _BATCH_BYTES):
            for origin, extent, coords, memory in self.tensor._native.chunks(
                _indexing.outer(self.axes), first + start, first + stop
            ):
                values = _cells.view(memory, self.tensor.dtype)
                points = None if coords is None else _cells.view(coords, np.int64).reshape(len(values), -1)
                if self.as_chunks:
                    columns = [[origin], [extent], pa.ListArray.from_arrays([0, len(values)], _to_arrow(values))]
                    yield pa.record_batch(
                        columns + ([] if points is None else [[points.tolist()]]), schema=self.schema()
                    )
                else:
                    yield from self._cells(
                        np.indices(extent).reshape(len(extent), len(values)).T + origin if points is None else points,
                        values,
                    )

    def _cells(self, points: np.ndarray, values: np.ndarray) -> Iterator[pa.RecordBatch]:
        inside = np.ones(len(values), bool)
        for column, axis in zip(points.T, self.axes, strict=True):
            low, high = sorted((axis[0], axis[-1]))
            inside &= (column >= low) & (column <= high) & ((column - low) % axis.step == 0)
        batch = pa.record_batch(
            [*[pa.array(column[inside]) for column in points.T], _to_arrow(values[inside])], schema=self.schema()
        )
        return (batch.slice(start, _BATCH_ROWS) for start in range(0, batch.num_rows, _BATCH_ROWS))


class _FilteringReader(_Reader):
    """Also narrows the chunks by the query's filters on dimensions.

    It is opt-in: Spark reuses the narrowed reader for a later query without filters on the same
    DataFrame, and gives a reader no way to notice.
    """

    def pushFilters(self, filters: "list[datasource.Filter]") -> "Iterable[datasource.Filter]":
        dims = [] if self.as_chunks else self.names()[:-1]
        for condition in filters:
            attribute: Sequence[str] = getattr(condition, "attribute", ())
            value: Any = getattr(condition, "value", None)
            values = value if isinstance(value, tuple) else (value,)
            if (
                len(attribute) != 1
                or attribute[0] not in dims
                or not values
                or not all(isinstance(item, int) for item in values)
            ):
                continue
            least, most, axis = min(values), max(values), dims.index(attribute[0])
            bounds = {
                datasource.EqualTo: (least, most),
                datasource.In: (least, most),
                datasource.GreaterThan: (least + 1, 2**63),
                datasource.GreaterThanOrEqual: (least, 2**63),
                datasource.LessThan: (0, most - 1),
                datasource.LessThanOrEqual: (0, most),
            }
            low, high = bounds.get(type(condition), (0, 2**63))
            old = self.axes[axis] if self.axes[axis].step > 0 else self.axes[axis][::-1]
            self.axes[axis] = old[
                len(range(old.start, min(low, old.stop), old.step)) : len(
                    range(old.start, min(high + 1, old.stop), old.step)
                )
            ]
        # Spark checks them all again.
        return filters


@dataclass
class _Receipt(datasource.WriterCommitMessage):
    receipt: bytes


class _Writer(datasource.DataSourceArrowWriter):
    """Each task uploads its chunks. Nothing is visible until the driver commits their receipts."""

    def __init__(self, options: Mapping[str, str], schema: StructType, overwrite: bool) -> None:
        self.lake, self.name, self.options = _open(options), options["tensor"], dict(options)
        self.base = self.lake.head().version.number if self.lake.exists() else None
        self.creates, self.dims = overwrite or self.name not in self.lake, schema.names[:-1]
        if not self.creates:
            self.dtype, stored = self.lake[self.name].dtype, self.lake[self.name].dims
            if any(name in stored and name != own for name, own in zip(self.dims, stored, strict=False)):
                raise InvalidError(f"the columns {self.dims} are not in the order of the dimensions {list(stored)}")
        elif "shape" not in options or options.get("layout", "ftsf") not in ("ftsf", "bsgs"):
            raise InvalidError('a new tensor needs .option("shape", "5,4,3"), and the layout ftsf or bsgs')
        else:
            kind = to_arrow_type(schema[-1].dataType)
            text = {pa.string(): "string", pa.binary(): "bytes"}.get(kind)
            self.dtype = _cells.dtype_named(options.get("dtype") or text or np.dtype(kind.to_pandas_dtype()).name)

    def _begin(self) -> Transaction:
        tx = self.lake.commit(self.options.get("message", f"write {self.name} from Spark"), base=self.base)
        if self.creates:
            shape, chunks = _numbers(self.options["shape"]) or [], _numbers(self.options.get("chunks"))
            tx.create(
                self.name, shape, self.dtype, dims=self.dims, chunks=chunks, layout=self.options.get("layout", "ftsf")
            )
        return tx

    def write(self, iterator: Iterator[pa.RecordBatch]) -> _Receipt:
        with self._begin() as tx:
            held: list[pa.RecordBatch] = []
            for batch in iterator:
                held.append(batch)
                if sum(batch.nbytes for batch in held) > 4 * _PARTITION_BYTES:
                    self._put(tx, held)
            self._put(tx, held)
            return _Receipt(tx.stage())

    def _put(self, tx: Transaction, batches: list[pa.RecordBatch]) -> None:
        if batches:
            *axes, values = (column.combine_chunks() for column in pa.Table.from_batches(batches).columns)
            batches.clear()
            coords = np.array([_from_arrow(axis, np.dtype(np.int64)) for axis in axes], np.int64).reshape(
                len(axes), len(values)
            )
            tx[self.name].set_cells(coords.T, _from_arrow(values, self.dtype), duplicates="error")

    def commit(self, messages: list[Any]) -> None:
        with self._begin() as tx:
            try:
                for message in messages:
                    tx.absorb(message.receipt)
            except ConflictError as error:
                raise ConflictError(f"{error}; partition the rows with ndlake.spark.by_chunk(rows, chunks)") from None


def _version(options: Mapping[str, str]) -> str | datetime | None:
    given = [key for key in ("version", "versionasof", "timestampasof") if key in options]
    if len(given) > 1:
        raise InvalidError("give only one of the options version, versionAsOf and timestampAsOf")
    if given == ["timestampasof"]:
        return datetime.fromisoformat(options["timestampasof"])
    return options[given[0]] if given else None


class _Source(datasource.DataSource):
    @classmethod
    def name(cls) -> str:
        return "ndlake"

    def _reader(self) -> _Reader:
        # Spark keeps this object from `schema` on, so the version is settled once, at load().
        if not hasattr(self, "tensor"):
            lake, version = _open(self.options), _version(self.options)
            self.tensor = (lake.head() if version is None else lake.at(version))[self.options["tensor"]]
        return (_FilteringReader if self.options.get("pushfilters", "").lower() == "true" else _Reader)(
            self.tensor, self.options
        )

    def schema(self) -> StructType:
        return from_arrow_schema(self._reader().schema())

    def reader(self, schema: StructType) -> _Reader:
        return self._reader()

    def writer(self, schema: StructType, overwrite: bool) -> _Writer:
        return _Writer(self.options, schema, overwrite)
