"""DataFrames from and to a lake by `mapInArrow`, which every Spark from 3.5 on has."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession, functions
from pyspark.sql.pandas.types import from_arrow_schema

from ndlake._handle import allowed
from ndlake._version import Version
from ndlake.errors import InvalidError
from ndlake.spark._group import GroupReader
from ndlake.spark._options import snapshot_of
from ndlake.spark._tensor import TensorReader
from ndlake.spark._writer import Writer

#: The options that every read takes, and those that a write takes.
_OF_READS = {"branch", "version", "versionasof", "timestampasof", "partitionbytes", "allowlinks"}
_OF_WRITES = {"branch", "shape", "chunks", "layout", "dtype", "message", "allowlinks"}


def register(spark: SparkSession) -> None:
    """Make the data source `format("ndlake")` available in a session.

    Args:
        spark: A `SparkSession` of Spark 4.0 or later.

    Raises:
        InvalidError: This Spark is too old for Python data sources. Use `read` and `write`.
    """
    if not hasattr(spark, "dataSource"):
        raise InvalidError("this Spark has no Python data sources; use ndlake.spark.read and ndlake.spark.write")
    from ndlake.spark._source import Source

    class InSessionZone(Source):
        zone = spark.conf.get("spark.sql.session.timeZone")

    spark.dataSource.register(InSessionZone)


def by_chunk(cells: DataFrame, chunks: Sequence[int]) -> DataFrame:
    """Repartition rows so that no two tasks write the same chunk.

    Call this before you write with the data source `format("ndlake")`. `write` does so by itself.

    Args:
        cells: A DataFrame with a column of coordinates for each axis, and then a column of values.
        chunks: The tensor's chunk shape.

    Returns:
        A DataFrame with the same rows.
    """
    names = ["`{}`".format(name.replace("`", "``")) for name in cells.columns[:-1]]
    return cells.repartition(*[cells[name] - cells[name] % length for name, length in zip(names, chunks, strict=True)])


def _options(
    url: str | os.PathLike[str], tensor: str, storage: Mapping[str, str] | None, given: Mapping[str, Any]
) -> dict[str, str]:
    """Converts the arguments of `read` or `write` to options as the data source gets them: text by lower-case names."""
    options = {f"storage.{key}": value for key, value in (storage or {}).items()}
    for key, value in given.items():
        name = key.lower().replace("_", "")
        if name == "allowlinks":
            options[name] = json.dumps(dict(allowed(value)))
        elif isinstance(value, list | tuple):
            options[name] = ",".join(map(str, value))
        elif value is not None:
            # A `Version` is given by its number.
            options[name] = str(getattr(value, "number", value))
    return options | {"path": os.fspath(url), "tensor": tensor}


def _check(options: Iterable[str], known: set[str]) -> None:
    if unknown := {key for key in options if not key.startswith("storage.")} - known - {"path", "tensor"}:
        raise InvalidError(f"the options {sorted(unknown)} do not apply here; there are {sorted(known)}")


def _in_utc(spark: SparkSession, time: str) -> str:
    """Has Spark parse a time, so that one without a zone is in the session's zone, as it is for Delta Lake."""
    parsed = functions.unix_micros(functions.to_timestamp(functions.lit(time)))
    (micros,) = spark.range(1).select(parsed).collect()[0]
    if micros is None:
        raise InvalidError(f"Spark cannot read the time {time!r}")
    return (datetime.fromtimestamp(0, UTC) + timedelta(microseconds=micros)).isoformat()


def read(
    spark: SparkSession,
    url: str | os.PathLike[str],
    tensor: str = "",
    *,
    storage_options: Mapping[str, str] | None = None,
    **options: Any,
) -> DataFrame:
    """Read a tensor or a group as a DataFrame.

    A tensor gives a row for each cell, with its coordinates and its stored value. A group gives the same rows as its
    table in SQL: labels, values that are decoded by the CF conventions, and NULL for missing values.

    Args:
        spark: The `SparkSession`.
        url: The lake's location, which the executors must be able to reach.
        tensor: The name of a tensor or a group. The default is the root group.
        storage_options: A dict of settings for the object store, as in `ndlake.open`.
        **options: What to read. Case and underscores in the names do not matter, so `versionAsOf` works too.
            - `branch`: The branch to read. The default is "main".
            - `version`, `version_as_of`: A version number, a `Version`, a tag or a branch. The default is the head.
            - `timestamp_as_of`: A time whose version is read. A time without a zone is in the session's zone.
            - `variables`: For a group, a list of the variables to read.
            - `slice`: For a tensor, an index or a range for each leading axis, such as "0,10:20". Only those chunks are
              read.
            - `rows`: For a tensor, "cells" for a row for each cell, or "chunks" for a row with the origin, the extent
              and the cells of each chunk.
            - `partition_bytes`: The decoded bytes that one task reads. The default is 32 MiB.
            - `allow_links`: The prefixes under which linked files may be read, as in `ndlake.open`.

    Returns:
        A `pyspark.sql.DataFrame`.
    """
    settings = _options(url, tensor, storage_options, options)
    if "timestampasof" in settings:
        settings["timestampasof"] = _in_utc(spark, settings["timestampasof"])
    snapshot = snapshot_of(settings)
    is_tensor = bool(tensor.strip("/")) and tensor in snapshot
    _check(settings, _OF_READS | ({"slice", "rows"} if is_tensor else {"variables"}))
    reader: Any = TensorReader(snapshot[tensor], settings) if is_tensor else GroupReader(snapshot, settings)
    parts = reader.parts()

    def batches(numbers: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in numbers:
            for number in batch[0].to_pylist():
                yield from reader.batches(parts[number])

    schema = from_arrow_schema(reader.schema(), prefer_timestamp_ntz=True)
    return spark.range(len(parts), numPartitions=len(parts)).mapInArrow(batches, schema)


def write(
    cells: DataFrame,
    url: str | os.PathLike[str],
    tensor: str,
    *,
    mode: str = "append",
    storage_options: Mapping[str, str] | None = None,
    **options: Any,
) -> Version:
    """Write the rows of a DataFrame to a tensor, as one version.

    The tasks upload chunks and the driver commits once, so a failed or repeated task changes nothing.

    Args:
        cells: A DataFrame with a column of integer coordinates for each axis, in the order of the axes, and then a
            column of values.
        url: The lake's location, which the executors must be able to reach.
        tensor: The tensor's full name.
        mode: "append" sets the listed cells and keeps all others. "overwrite" replaces the tensor.
        storage_options: A dict of settings for the object store, as in `ndlake.open`.
        **options: How to write. Case and underscores in the names do not matter.
            - `branch`: The branch to commit to. The default is "main".
            - `message`: The commit message.
            - `shape`: The shape of a tensor that is new or overwritten. Such a tensor needs this option.
            - `chunks`: The chunk shape of such a tensor.
            - `layout`: The layout of such a tensor: "ftsf" for dense chunks, which is the default, or "bsgs" for sparse
              blocks.
            - `dtype`: The name of such a tensor's dtype. The default follows the column of values.
            - `allow_links`: The prefixes under which linked files may be read, as in `ndlake.open`.

    Returns:
        The new `Version`.
    """
    if mode not in ("append", "overwrite"):
        raise InvalidError(f"unknown mode {mode!r}; use 'append' or 'overwrite'")
    settings = _options(url, tensor, storage_options, options)
    _check(settings, _OF_WRITES)
    writer = Writer(settings, cells.schema, mode == "overwrite")
    chunks = writer.chunks()
    if chunks is not None and len(chunks) != len(cells.columns) - 1:
        raise InvalidError(
            f"{tensor!r} has {len(chunks)} axes, so it takes as many columns of coordinates and then a value"
        )

    def stage(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        yield pa.record_batch([pa.array([writer.stage(batches)], pa.binary())], ["receipt"])

    rows = by_chunk(cells, chunks) if chunks else cells.repartition(1)
    # Spark 3.5 cannot map a column that has a dot in its name.
    rows = rows.toDF(*(f"c{number}" for number in range(len(rows.columns))))
    return writer.absorb(bytes(row[0]) for row in rows.mapInArrow(stage, "receipt binary").collect())
