"""The data source `format("ndlake")`, for Spark 4.0 and later without the JAR."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
from pyspark.sql import datasource
from pyspark.sql.types import LongType, StructField, StructType

from ndlake import _native
from ndlake._lake import Lake
from ndlake._snapshot import Snapshot
from ndlake.errors import ConflictError, InvalidError
from ndlake.spark import _options
from ndlake.spark._connector import ASK_VERSION
from ndlake.spark._read import batches_of, schema_of
from ndlake.spark._write import empty_table

_OF_STORAGE = ("storage.", "secret.")


def _open(given: Mapping[str, str], known: Sequence[str]) -> tuple[Lake, dict[str, str]]:
    """Returns the lake that the data source's options name, and the other options."""
    storage = {key.split(".", 1)[1]: value for key, value in given.items() if key.startswith(_OF_STORAGE)}
    others = {key: value for key, value in given.items() if not key.startswith(_OF_STORAGE)}
    options = _options.checked(others, ("path", "tensor", *known))
    if "path" not in options or "tensor" not in options:
        raise InvalidError('give the lake to load() or save(), and the tensor with .option("tensor", NAME)')
    return _options.open_lake(options["path"], options, storage), options


class _Reader(datasource.DataSourceReader):
    def __init__(self, snapshot: Snapshot, options: dict[str, str]) -> None:
        self.snapshot = snapshot
        self.reading, self.parts = _native.plan_read(snapshot._native, options["tensor"], options)

    def partitions(self) -> list[datasource.InputPartition]:
        return [datasource.InputPartition(part) for part in self.parts or [None]]  # type: ignore[list-item]

    def read(self, partition: datasource.InputPartition) -> Iterator[pa.RecordBatch]:
        return iter(()) if partition.value is None else batches_of(self.snapshot, self.reading, partition.value)


@dataclass
class _Report(datasource.WriterCommitMessage):
    #: What one task has uploaded. It is empty if the write's idempotency key has been committed already.
    report: bytes


class _Writer(datasource.DataSourceArrowWriter):
    def __init__(self, given: Mapping[str, str], schema: StructType, overwrite: bool) -> None:
        self.lake, options = _open(given, _options.OF_WRITES)
        empty = empty_table(schema)
        self.earlier, self.plan, _ = _native.plan_write(
            self.lake._native, options["tensor"], empty, options, overwrite, None
        )

    def write(self, iterator: Iterator[pa.RecordBatch]) -> _Report:
        if self.earlier is not None:
            return _Report(b"")
        writing = _native.Writing(self.plan)
        keys, values = writing.columns()
        return _Report(writing.run(self.lake._native, (batch.select(keys + values) for batch in iterator)))

    def commit(self, messages: list[Any]) -> None:
        if self.earlier is not None:
            return
        try:
            _native.Writing(self.plan).commit(self.lake._native, [message.report for message in messages])
        except ConflictError as error:
            if "two workers" not in str(error):
                raise
            raise ConflictError(f"{error}; partition the rows with ndlake.spark.by_chunk(rows, chunks)") from None


class Source(datasource.DataSource):
    #: The session's time zone when the source was registered, since Spark does not tell it to a source.
    zone = "UTC"
    _planned: _Reader | None = None

    @classmethod
    def name(cls) -> str:
        return "ndlake"

    def _snapshot(self) -> tuple[Snapshot, dict[str, str]]:
        lake, options = _open(self.options, (*_options.OF_READS, ASK_VERSION))
        return _options.snapshot_of(lake, options, self.zone), options

    def _reader(self) -> _Reader:
        # Spark keeps this object from `schema` on, so the version is settled once.
        if self._planned is None:
            self._planned = _Reader(*self._snapshot())
        return self._planned

    def schema(self) -> StructType:
        if ASK_VERSION in self.options:
            snapshot, _ = self._snapshot()
            return StructType([StructField(str(snapshot.version.number), LongType())])
        return schema_of(self._reader().reading)

    def reader(self, schema: StructType) -> _Reader:
        return self._reader()

    def writer(self, schema: StructType, overwrite: bool) -> _Writer:
        return _Writer(self.options, schema, overwrite)
