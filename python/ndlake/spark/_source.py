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


class _Reader(TensorReader, datasource.DataSourceReader):
    def partitions(self) -> list[datasource.InputPartition]:
        return [datasource.InputPartition(part) for part in self.parts()]

    def read(self, partition: datasource.InputPartition) -> Iterator[pa.RecordBatch]:
        return self.batches(partition.value)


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
        return (_FilteringReader if self.options.get("pushfilters", "").lower() == "true" else _Reader)(
            self.tensor, self.options
        )

    def schema(self) -> StructType:
        return from_arrow_schema(self._reader().schema())

    def reader(self, schema: StructType) -> _Reader:
        return self._reader()

    def writer(self, schema: StructType, overwrite: bool) -> _Writer:
        return _Writer(self.options, schema, overwrite)
