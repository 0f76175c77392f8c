"""The connector's JAR beside a plain Delta table of the same cells, and what planning costs the driver."""

import math
import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import xarray
from measure import durable, race, report, size
from pyspark.sql import SparkSession

import ndlake

#: Only Spark can compute this, so every selected cell has to reach it.
CHECKSUM = "SELECT count(*), bit_xor(hash(time, lat, lon, u)) FROM {}"
BAND = "lat BETWEEN 30 AND 60"
QUERIES = {
    "mean by time, between two latitudes": "SELECT time, avg(u) FROM {} WHERE lat BETWEEN 30 AND 60 GROUP BY time",
    "mean by latitude": "SELECT lat, avg(u) FROM {} GROUP BY lat",
    "mean by month": "SELECT month(time), avg(u) FROM {} GROUP BY 1",
    "slice of 20 days and 30 degrees": f"{CHECKSUM} WHERE {BAND} AND time BETWEEN '2020-03-01' AND '2020-03-20'",
    "slice of 30 degrees": f"{CHECKSUM} WHERE {BAND}",
    "series of a point": f"{CHECKSUM} WHERE lat = 30 AND lon = 10",
    "full scan": CHECKSUM,
}


def _catalog(session: SparkSession, name: str, **settings: str) -> None:
    session.conf.set(f"spark.sql.catalog.{name}", "ndlake.spark.LakeCatalog")
    for key, value in {"location": os.path.abspath(name), **settings}.items():
        session.conf.set(f"spark.sql.catalog.{name}.{key}", value)


def cells(session: SparkSession) -> None:
    """Writes 52 million cells from Parquet in both ways, and queries those tables."""
    field = datasets.field(50).reshape(200, 512, 512)
    coords = {
        "time": xarray.date_range("2020", periods=200),
        "lat": np.arange(-256, 256) / 4,
        "lon": np.arange(512) / 4,
    }
    ndlake.xarray.write(xarray.Dataset({"u": (list(coords), field)}, coords), ndlake.open("origin"), "era")
    _catalog(session, "origin")
    session.table("origin.era").write.parquet(os.path.abspath("cells.parquet"))
    source = f"SELECT * FROM parquet.`{os.path.abspath('cells.parquet')}`"

    _catalog(session, "nd")
    writes = {
        "ndlake": lambda turn: session.sql(f"CREATE TABLE nd.era_{turn} AS {source}"),
        "Delta": lambda turn: session.sql(f"CREATE TABLE era_{turn} USING delta AS {source}"),
    }
    race("cells: CREATE TABLE AS", {name: durable(write) for name, write in writes.items()})
    sizes = {"ndlake": size("nd") / 3, "Delta": size("warehouse/era_0")}
    report("cells: size", "% of raw", {name: 100 * own / field.nbytes for name, own in sizes.items()})

    def answer(query: str, _: int = 0) -> list[float]:
        return [row[-1] for row in sorted(session.sql(query).collect())]

    def is_close(expected: list[float], found: list[float], _: int) -> bool:
        return len(found) == len(expected) and all(map(partial(math.isclose, rel_tol=1e-10), found, expected))

    for work, query in QUERIES.items():
        runs = {"ndlake": partial(answer, query.format("nd.era_0")), "Delta": partial(answer, query.format("era_0"))}
        runs["ndlake"]()
        race(f"cells: {work}", runs, partial(is_close, runs["Delta"]()), rounds=7)


def _growth(session: SparkSession, work: Callable[[], Any]) -> tuple[float, float, float]:
    """The seconds that `work` takes, and the MB by which it raises the driver's peak of memory, and its heap."""
    java: Any = session._jvm
    process = Path(f"/proc/{java.java.lang.ProcessHandle.current().pid()}")

    def resident(name: str) -> float:
        lines = dict(line.split(":") for line in (process / "status").read_text().splitlines())
        return int(lines[name].split()[0]) / 1000

    def heap() -> float:
        java.System.gc()
        runtime = java.Runtime.getRuntime()
        return float(runtime.totalMemory() - runtime.freeMemory()) / 1e6

    heap_before = heap()
    (process / "clear_refs").write_text("5")
    before, start = resident("VmRSS"), time.perf_counter()
    kept = work()
    seconds, peak = time.perf_counter() - start, resident("VmHWM") - before
    held = heap() - heap_before
    del kept
    return seconds, peak, held


def planning(session: SparkSession) -> None:
    """The chunks are small, and the bytes of a task are lowered alike, so that it has 32 of them as by default."""
    lake, count = ndlake.open("many"), 1_000_000
    with lake.commit() as tx:
        tx["warm"] = np.ones(4)
        tx.write("dense", np.ones((1000, 1000, 6), "f4"), layout="ftsf", chunks=(1, 1, 6))
        tx.write("sparse", np.ones((count, 1), "f8"), layout="bsgs", chunks=(1, 1))
        tx.create("vast", (32_000, 1000, 6), "f4", layout="ftsf", chunks=(1, 1, 6))
    _catalog(session, "many", partitionBytes=str(32 * 24))

    def plan(name: str) -> Any:
        node = session.table(f"many.{name}")._jdf.queryExecution().sparkPlan().collectLeaves().head()
        tasks[name] = node.inputPartitions().size()
        return node

    tasks: dict[str, int] = {}
    plan("warm")
    for name, chunks in (("dense", "a million"), ("sparse", "a million sparse"), ("vast", "32 million")):
        seconds, peak, held = _growth(session, partial(plan, name))
        figures = {"(tasks)": tasks[name], "(ms)": 1000 * seconds, "(peak MB)": peak, "(heap MB)": held}
        report(f"planning {chunks} chunks", "as named", figures)
