"""SQL beside reading the cells and using NumPy, SciPy or xarray."""

import os
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import datasets
import numpy as np
import pandas as pd
import scipy.ndimage
import scipy.sparse
import xarray as xr
from measure import durable, race, report

import ndlake


def _race(work: str, ours: Callable[[], Any], peer: str, theirs: Callable[[], Any], tolerance: float = 1e-4) -> None:
    expected = np.asarray(theirs())
    race(
        work,
        {"ndlake": lambda _: ours(), peer: lambda _: theirs()},
        lambda found, _: np.allclose(found, expected, rtol=tolerance, atol=tolerance),
        7,
    )


def arrays() -> None:
    lake, random, u = ndlake.open("lake"), np.random.default_rng(0), datasets.field(32)
    a, b = random.standard_normal((2, 2048, 2048), np.float32)
    lake.save({"u": u, "v": u[::-1] - 280, "e": random.standard_normal((100_000, 384), np.float32), "a": a, "b": b})
    vector = random.standard_normal(384, np.float32)

    def nearest() -> np.ndarray:
        scores = lake["e"][...] @ vector
        best = np.argpartition(-scores, 10)[:10]
        return best[np.argsort(-scores[best])]

    def job(work: str, query: str, theirs: Callable[[], Any], *parameters: Any, tolerance: float = 1e-4) -> None:
        _race(f"SQL: {work}", lambda: lake.sql_array(query, parameters), "NumPy", theirs, tolerance)

    job("count over a threshold", "SELECT count(*) FROM u WHERE value > 283", lambda: (lake["u"][...] > 283).sum())
    job(
        "histogram",
        "SELECT floor(value)::int AS bin, count(*) FROM u GROUP BY bin",
        lambda: np.trim_zeros(np.bincount(lake["u"][...].ravel().astype(np.intp))),
    )
    job(
        "mean wind speed",
        "SELECT avg(sqrt(u.value * u.value + v.value * v.value)) FROM u JOIN v USING (d0, d1, d2)",
        lambda: np.sqrt(lake["u"][...] ** 2 + lake["v"][...] ** 2).mean(),
    )
    job("standard deviation", "SELECT stddev_pop(value) FROM u", lambda: lake["u"][...].std())
    job(
        "standard deviation over an axis",
        "SELECT d1, d2, stddev_pop(value) FROM u GROUP BY d1, d2",
        lambda: lake["u"][...].std(0),
    )
    job("nearest vectors", "SELECT d0 FROM nearest('e', ?, 10)", nearest, vector)
    job(
        "moving mean",
        "SELECT * FROM moving('u', 'avg', [1, 5, 5]) WHERE d1 BETWEEN 2 AND 1021 AND d2 BETWEEN 2 AND 1021",
        lambda: scipy.ndimage.uniform_filter(lake["u"][...], (1, 5, 5))[:, 2:-2, 2:-2],
    )
    product = "SELECT * FROM einsum('ij,jk->ik', 'a', 'b')"
    job("matrix product", product, lambda: lake["a"][...] @ lake["b"][...], tolerance=1e-3)


def climate() -> None:
    coords = {"time": pd.date_range("2020-01-01", periods=365), "lat": np.arange(-90, 91.0), "lon": np.arange(360.0)}
    cells = np.random.default_rng(0).normal(280, 9, (365, 181, 360)).astype(np.float32)
    ndlake.xarray.write(xr.Dataset({"t": (tuple(coords), cells)}, coords), "lake", "era")
    lake, month, weight = ndlake.open("lake"), "date_part('month', time)", "cos(radians(lat))"

    def read() -> xr.DataArray:
        return xr.open_dataset(lake, engine="ndlake", group="era").t.load()

    monthly = f"SELECT {month}, lat, lon, avg(t) FROM dataset('era') GROUP BY ALL"
    _race("SQL: climatology", lambda: lake.sql_array(monthly), "xarray", lambda: read().groupby("time.month").mean())
    mean = f"SELECT time, sum(t * {weight}) / sum({weight}) FROM dataset('era') WHERE t IS NOT NULL GROUP BY time"
    weights = xr.DataArray(np.cos(np.radians(coords["lat"])), dims="lat")
    _race(
        "SQL: weighted mean",
        lambda: lake.sql_array(mean),
        "xarray",
        lambda: read().weighted(weights).mean(["lat", "lon"]),
    )

    def ours(turn: int) -> None:
        anomaly = f"(t - avg(t) OVER (PARTITION BY {month}, lat, lon))::float"
        lake.sql(f"""CREATE TABLE "ours{turn}/t" AS SELECT time, lat, lon, {anomaly} FROM dataset('era')""")

    def theirs(turn: int) -> None:
        by_month = read().groupby("time.month")
        ndlake.xarray.write(by_month - by_month.mean(), lake, f"theirs{turn}")

    race("SQL: anomaly, stored", {"ndlake": durable(ours), "xarray": durable(theirs)}, rounds=5)
    if not np.allclose(lake["ours0/t"][...], lake["theirs0/t"][...], atol=1e-3):
        raise AssertionError("the anomalies differ")


def mttkrp() -> None:
    """A step of CP-ALS of rank 16 on 2 million cells, in the shape of FB15k-237."""
    random, shape, count = np.random.default_rng(0), (14541, 237, 14541), 2_000_000
    cells = scipy.sparse.coo_array((random.random(count), tuple(random.integers(0, n, count) for n in shape)), shape)
    for layout in ("csf", "bsgs"):
        lake = ndlake.open(layout)
        with lake.commit() as tx:
            tx.write("x", cells, layout=layout)
            tx["b"], tx["c"] = random.random((shape[1], 16)), random.random((shape[2], 16))

        def theirs(lake: ndlake.Lake = lake) -> np.ndarray:
            x = lake["x"].sparse()
            i, j, k = x.coords
            by_row = scipy.sparse.csr_array((x.data, (i, np.arange(x.nnz))), (shape[0], x.nnz))
            return by_row @ (lake["b"][...][j] * lake["c"][...][k])

        query = "SELECT * FROM einsum('ijk,jr,kr->ir', 'x', 'b', 'c')"
        _race(f"SQL: MTTKRP on {layout}", partial(lake.sql_array, query), "SciPy", theirs)


def large() -> None:
    """Each run is a process of its own, for its peak memory."""
    part = datasets.field(16)
    with ndlake.open("lake").commit() as tx:
        tensor = tx.create("x", (2048, 1024, 1024), np.float32, chunks=(4, 256, 256), dims=("t", "y", "z"))
        for start in range(0, 2048, 16):
            tensor[start : start + 16] = part
    os.sync()
    jobs = {
        "count over a threshold": ("count(*) FROM x WHERE value > 283", "(x > 283).sum()", 128 * (part > 283).sum()),
        "standard deviation": ("stddev_pop(value) FROM x", "x.std()", part.std(dtype=float)),
    }
    opened = "import xarray; x = xarray.open_dataset('lake', engine='ndlake', chunks={'t': 16, 'y': -1, 'z': -1}).x"
    peak = "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    for work, (query, expression, expected) in jobs.items():
        programs = {
            "ndlake": f"import ndlake; print(ndlake.open('lake').sql_array('SELECT {query}'))",
            "xarray with Dask": f"{opened}; print(float({expression}))",
        }
        peaks: dict[str, float] = {}

        def run(name: str, program: str, peaks: dict[str, float] = peaks) -> float:
            found, most = subprocess.check_output([sys.executable, "-c", f"{program}; {peak}"]).split()
            peaks[name] = int(most) / 1024
            return float(found) / expected  # noqa: B023

        runs = {name: lambda _, pair=(name, program): run(*pair) for name, program in programs.items()}
        race(f"SQL on 8 GiB: {work}", runs, lambda ratio, _: abs(ratio - 1) < 1e-4, 1)
        report(f"SQL on 8 GiB: {work}, peak memory", "MiB", peaks)
