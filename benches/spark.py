"""Spark on two local cores, beside a plain Delta table."""

import contextlib
import math
import multiprocessing
import os
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import datasets
import delta
import numpy as np
import peers
import pyarrow as pa
import pyarrow.parquet as pq
import spark_connector
import xarray
from measure import durable, race, report, size
from pyspark.sql import DataFrame, SparkSession

import ndlake

SETTINGS = {
    "spark.sql.extensions": "io.delta.sql.DeltaSparkSessionExtension",
    "spark.sql.catalog.spark_catalog": "org.apache.spark.sql.delta.catalog.DeltaCatalog",
    "spark.driver.host": "127.0.0.1",
    "spark.driver.memory": "6g",
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
    # The defaults, 200 and 50, are meant for a cluster.
    "spark.sql.shuffle.partitions": "4",
    "spark.databricks.delta.snapshotPartitions": "2",
}
#: Hadoop does not count the bytes of vectored reads from a local disk.
VECTORED = "parquet.hadoop.vectored.io.enabled"


@contextlib.contextmanager
def _session() -> Iterator[SparkSession]:
    os.environ.update(PYSPARK_PYTHON=sys.executable, SPARK_LOCAL_IP="127.0.0.1")
    builder = SparkSession.builder.master("local[2]").config(map=dict(SETTINGS))
    builder.config("spark.sql.warehouse.dir", os.path.abspath("warehouse"))
    (jar,) = (Path(__file__).parents[1] / "spark/target").glob("ndlake-spark-*.jar")
    builder.config("spark.jars", str(jar))
    with delta.configure_spark_with_delta_pip(builder).getOrCreate() as session:
        session.sparkContext.setLogLevel("ERROR")
        yield session


def _register(session: SparkSession, folder: str) -> None:
    session.sql(f"CREATE TABLE {folder} USING delta LOCATION '{os.path.abspath(folder)}'")


def _bytes_read(session: SparkSession) -> int:
    statistics = session._jvm.org.apache.hadoop.fs.FileSystem.getAllStatistics()  # type: ignore[union-attr]
    return sum(own.getBytesRead() for own in statistics)


def _slices(session: SparkSession) -> None:
    cells = datasets.field(256)
    peers.Ndlake("field").write(cells, (4, 256, 256))
    _register(session, "field")
    session.conf.set(VECTORED, "false")

    shares = {}
    for name, key in {
        "(steps)": np.s_[100:103, :, :],
        "(box)": np.s_[100:126, 300:624, 300:624],
        "(all steps of a region)": np.s_[:, 300:402, 300:402],
        "(a cell of every chunk)": np.s_[::4, ::256, ::256],
    }.items():
        before = _bytes_read(session)
        (found,) = ndlake.spark.read_table(session, "field", "x", slice=key).selectExpr("sum(value)").collect()[0]
        assert math.isclose(found, cells[key].sum(dtype=float))
        shares[name] = 100 * (_bytes_read(session) - before) / size("field")
    report("1 GiB field: bytes that read_table reads for 1% of the cells", "% of the table", shares)
    session.conf.unset(VECTORED)


def _views(session: SparkSession) -> None:
    cells = datasets.field(12)[:, :90, :180]
    coords = {"time": xarray.date_range("2020", periods=12), "lat": np.arange(90.0), "lon": np.arange(180.0)}
    lake = ndlake.open("small")
    for group, encoding in (("coded", {}), ("open", dict.fromkeys(["u", *coords], {"codec": "open"}))):
        ndlake.xarray.write(xarray.Dataset({"u": (list(coords), cells)}, coords), lake, group, encoding=encoding)
    _register(session, "small")

    views = {"(default codec)": "coded", "(codec open)": "open"}
    for view in views.values():
        command = ["ndlake", "views", "small", "--table", "small", "--tensor", f"{view}/u", "--name", view]
        session.sql(subprocess.run(command, check=True, capture_output=True, text=True).stdout)

    def mean(view: str, turn: int) -> float:
        return float(session.sql(f"SELECT avg(value) FROM {view} WHERE lat >= {turn}").collect()[0][0])

    def is_right(found: float, turn: int) -> bool:
        return math.isclose(found, cells[:, turn:].mean(dtype=float))

    runs = {name: partial(mean, view) for name, view in views.items()}
    race("small table: first query of a view", runs, is_right, rounds=1)
    race("small table: query of a view", runs, is_right, rounds=5)


def _embeddings(session: SparkSession) -> None:
    count, width = 200_000, 768
    cells = np.random.default_rng(0).standard_normal((count, width), "f4")
    vectors = pa.FixedSizeListArray.from_arrays(cells.ravel(), width)
    pq.write_table(pa.table({"id": np.arange(count), "value": vectors}), "source.parquet", row_group_size=10_000)
    source = session.read.parquet(os.path.abspath("source.parquet")).cache()
    source.count()

    writes = {
        "ndlake": lambda turn: source.write.save(os.path.abspath(f"lake_{turn}"), "ndlake", "append", tensor="x"),
        "(through Python)": lambda turn: ndlake.spark.write(source, os.path.abspath(f"python_{turn}"), "x"),
        "Delta": lambda turn: source.write.format("delta").save(os.path.abspath(f"plain_{turn}")),
    }
    race("embeddings: write", {name: durable(write) for name, write in writes.items()})
    source.unpersist()
    sizes = {"ndlake": size("lake_0"), "Delta": size("plain_0")}
    report("embeddings: size", "% of raw", {name: 100 * own / cells.nbytes for name, own in sizes.items()})

    def total(frame: DataFrame) -> float:
        return float(frame.selectExpr("sum(double(array_max(value)) * id)").collect()[0][0])

    _register(session, "lake_0")
    _register(session, "plain_0")
    read = partial(ndlake.spark.read, session, os.path.abspath("lake_0"), "x", rows="vectors")
    reads = {
        "ndlake": lambda _: total(read()),
        # A function for credentials keeps the read in Python.
        "(through Python)": lambda _: total(read(credentials=dict)),
        "(read_table)": lambda _: total(ndlake.spark.read_table(session, "lake_0", "x", rows="vectors")),
        "Delta": lambda _: total(session.table("plain_0")),
    }
    expected = cells.max(axis=1) @ np.arange(count, dtype=float)
    race("embeddings: read", reads, lambda found, _: math.isclose(found, expected), rounds=5)


def _planning() -> None:
    with _session() as session:
        spark_connector.planning(session)


def spark() -> None:
    # In a JVM of its own, since the memory that other work has freed would hide what planning takes.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        process.submit(_planning).result()
    with _session() as session:
        _views(session)
        _slices(session)
        spark_connector.cells(session)
        _embeddings(session)
