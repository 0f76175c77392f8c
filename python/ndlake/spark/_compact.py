"""Compaction as Spark tasks."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
from pyspark.sql import SparkSession

from ndlake import _lake
from ndlake._convert import When
from ndlake._handle import AllowLinks, CredentialsFunction


@dataclass
class _Executor:
    """An executor for `Lake.compact`. It uses no RDDs, since Spark Connect and shared clusters lack them."""

    spark: SparkSession

    def map(self, work: Callable[[bytes], bytes], tasks: list[bytes]) -> list[bytes]:
        def run(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            for batch in batches:
                results = pa.array([work(task) for task in batch["data"].to_pylist()], pa.binary())
                yield pa.record_batch([batch["number"], results], names=["number", "data"])

        schema = "number long, data binary"
        rows = self.spark.createDataFrame(list(enumerate(tasks)), schema).repartition(max(len(tasks), 1))
        return [bytes(result) for _, result in sorted(rows.mapInArrow(run, schema).collect())]


def compact(
    spark: SparkSession,
    url: str | os.PathLike[str],
    *,
    storage_options: Mapping[str, str] | None = None,
    credentials: CredentialsFunction | None = None,
    link: Sequence[When] | None = None,
    tasks: int = 8,
    materialize: bool = False,
    full: bool = False,
    allow_links: AllowLinks = None,
) -> dict[str, Any]:
    """Compact a lake as `Lake.compact` does, with Spark's executors rewriting the data.

    Args:
        spark: The `SparkSession`.
        url: The lake's location, which the executors must be able to reach.
        storage_options: A dict of settings for the object store, as in `ndlake.open`.
        credentials: A function that gives keys to the object store, as in `ndlake.open`. The executors call it too.
        link: A list of versions to store as a single delta from the head. The default is the tagged versions.
        tasks: About how many tasks the work is cut into. A task rewrites up to 1 GiB.
        materialize: Whether to copy the cells of linked files into the lake.
        full: Whether to look at the whole lake, and rewrite every file that could be improved, however large.
        allow_links: The prefixes under which linked files may be read, which `materialize` needs.

    Returns:
        The same report as `Lake.compact`.
    """
    lake = _lake.open(url, storage_options=storage_options, credentials=credentials, allow_links=allow_links)
    return lake.compact(link=link, materialize=materialize, full=full, executor=_Executor(spark), tasks=tasks)
