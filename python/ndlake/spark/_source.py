"""The data source `format("ndlake")`, for Spark 4.0 and later."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
from pyspark.sql import datasource
from pyspark.sql.pandas.types import from_arrow_schema
from pyspark.sql.types import StructType

from ndlake.spark._options import snapshot_of
from ndlake.spark._tensor import TensorReader
from ndlake.spark._writer import Writer

_NO_LIMIT = 2**63


class _Reader(TensorReader, datasource.DataSourceReader):
    def partitions(self) -> list[datasource.InputPartition]:
        return [datasource.InputPartition(part) for part in self.parts()]

    def read(self, partition: datasource.InputPartition) -> Iterator[pa.RecordBatch]:
        return self.batches(partition.value)


def _bounds(condition: "datasource.Filter") -> tuple[int, int] | None:
    """The least and the greatest index that a filter may let through. None unless it compares with integers."""
    value: Any = getattr(condition, "value", None)
    values = value if isinstance(value, tuple) else (value,)
    if not values or not all(isinstance(item, int) for item in values):
        return None
    least = min(values)
    most = max(values)
    bounds = {
        datasource.EqualTo: (least, most),
        datasource.In: (least, most),
        datasource.GreaterThan: (least + 1, _NO_LIMIT),
        datasource.GreaterThanOrEqual: (least, _NO_LIMIT),
        datasource.LessThan: (0, most - 1),
        datasource.LessThanOrEqual: (0, most),
    }
    return bounds.get(type(condition), (0, _NO_LIMIT))


def _narrowed(indices: range, low: int, high: int) -> range:
    """The indices from `low` to `high` inclusive, in ascending order."""
    ascending = indices if indices.step > 0 else indices[::-1]

    def count_below(limit: int) -> int:
        return len(range(ascending.start, min(limit, ascending.stop), ascending.step))

    return ascending[count_below(low) : count_below(high + 1)]


class _FilteringReader(_Reader):
    """Also narrows `axes`, the selected indices of each axis, by the query's filters on dimensions.

    It is opt-in: Spark reuses the narrowed reader for a later query without filters on the same
    DataFrame, and gives a reader no way to notice.
    """

    def pushFilters(self, filters: "list[datasource.Filter]") -> "Iterable[datasource.Filter]":
        dims = [] if self.as_chunks else self.names()[:-1]
        for condition in filters:
            attribute: Sequence[str] = getattr(condition, "attribute", ())
            if len(attribute) == 1 and attribute[0] in dims and (bounds := _bounds(condition)) is not None:
                axis = dims.index(attribute[0])
                self.axes[axis] = _narrowed(self.axes[axis], *bounds)
        # Spark applies the filters that are returned, so the narrowing need not be exact.
        return filters


@dataclass
class _Receipt(datasource.WriterCommitMessage):
    #: What `Transaction.stage` returned for the chunks that one task has uploaded.
    receipt: bytes


class _Writer(Writer, datasource.DataSourceArrowWriter):
    def write(self, iterator: Iterator[pa.RecordBatch]) -> _Receipt:
        return _Receipt(self.stage(iterator))

    def commit(self, messages: list[Any]) -> None:
        self.absorb(message.receipt for message in messages)


class Source(datasource.DataSource):
    #: The session's time zone when the source was registered, since Spark does not tell it to a source.
    zone: str | None = "UTC"

    @classmethod
    def name(cls) -> str:
        return "ndlake"

    def _reader(self) -> _Reader:
        # Spark keeps this object from `schema` on, so the version is settled once, at load().
        if not hasattr(self, "tensor"):
            self.tensor = snapshot_of(self.options, self.zone or "UTC")[self.options["tensor"]]
        if self.options.get("pushfilters", "").lower() == "true":
            return _FilteringReader(self.tensor, self.options)
        return _Reader(self.tensor, self.options)

    def schema(self) -> StructType:
        return from_arrow_schema(self._reader().schema())

    def reader(self, schema: StructType) -> _Reader:
        return self._reader()

    def writer(self, schema: StructType, overwrite: bool) -> _Writer:
        return _Writer(self.options, schema, overwrite)
