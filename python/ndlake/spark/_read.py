"""Reading with tasks that open the lake themselves."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.types import StructType

from ndlake import _native
from ndlake._handle import CredentialsFunction
from ndlake._snapshot import Snapshot
from ndlake.spark import _arrow, _connector, _options


def schema_of(reading: bytes) -> StructType:
    return _arrow.spark_schema(_arrow.as_table(_native.Reading(reading).empty()).schema)


def batches_of(snapshot: Snapshot, reading: bytes, part: bytes) -> Iterator[pa.RecordBatch]:
    return _arrow.each_batch(_native.Reading(reading).run(snapshot._native, part))


def read(
    spark: SparkSession,
    url: str | os.PathLike[str],
    tensor: str = "",
    *,
    storage_options: Mapping[str, str] | None = None,
    credentials: CredentialsFunction | None = None,
    **options: Any,
) -> DataFrame:
    """Read a tensor or a group as a DataFrame, with tasks that open the lake themselves.

    A tensor gives a row for each cell, with its coordinates and its stored value. A group gives the same rows as its
    table in SQL: labels, values that are decoded by the CF conventions, and NULL for missing values.

    If the session has the JAR of the connector and there is no function for `credentials`, the rows do not pass through
    Python, and filters and aggregates on the DataFrame are pushed down.

    Args:
        spark: The `SparkSession`.
        url: The lake's location, which the executors must be able to reach.
        tensor: The name of a tensor or a group. The default is the root group.
        storage_options: A dict of settings for the object store, as in `ndlake.open`.
        credentials: A function that gives keys to the object store, as in `ndlake.open`. The executors call it too.
        **options: What to read. Case and underscores in the names do not matter, so `versionAsOf` works too.
            - `branch`: The branch to read. The default is "main".
            - `version`, `version_as_of`: A version number, a `Version`, a tag or a branch. The default is the head.
            - `timestamp_as_of`: A time whose version is read. A time without a zone is in the session's zone.
            - `variables`: For a group, a list of the variables to read.
            - `slice`: An index or a range for each leading axis, such as "0,10:20", or labels, such as
              "time=2025-01-02,lat=30:60". Only those chunks are read. In a group it selects as in the largest variable.
            - `rows`: "cells" for a row for each cell. "vectors" for a row for each step of the first axis, with its
              cells as an array. For a tensor also "chunks", for the origin, the extent and the cells of each chunk.
            - `partition_bytes`: The decoded bytes that one task reads. The default is 32 MiB.
            - `allow_links`: The prefixes under which linked files may be read, as in `ndlake.open`.

    Returns:
        A `pyspark.sql.DataFrame`.
    """
    settings = _options.checked(options, _options.OF_READS)
    lake = _options.open_lake(url, settings, storage_options, credentials)
    snapshot = _options.snapshot_of(lake, settings, spark)
    reading, parts = _native.plan_read(snapshot._native, tensor, settings)
    if credentials is None and _connector.is_in(spark):
        pinned = _options.at_version(settings, snapshot.version.number)
        return _connector.load(spark, lake.location, pinned | {"tensor": tensor}, storage_options)

    def batches(numbers: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in numbers:
            for number in batch[0].to_pylist():
                yield from batches_of(snapshot, reading, parts[number])

    return spark.range(len(parts), numPartitions=max(len(parts), 1)).mapInArrow(batches, schema_of(reading))
