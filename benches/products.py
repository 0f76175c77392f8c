"""The products of an archive, beside xarray: refreshing materialized views, and values at stations."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import dask
import numpy as np
import pandas as pd
import xarray as xr
from measure import durable, race, report

import ndlake

# The new days are then the last of a month, which cost a monthly mean most.
DAYS = 3650
LAT, LON = np.linspace(90, -90, 181), np.arange(360.0)
LEVELS = (1, 2, 3)
VIEWS = {
    "monthly/t": "SELECT date_trunc('month', time) AS time, lat, lon, CAST(avg(t) AS REAL) FROM obs GROUP BY ALL",
    "smooth/t": "SELECT time, lat, lon, "
    "CAST(avg(t) OVER (PARTITION BY lat, lon ORDER BY time ROWS 29 PRECEDING) AS REAL) FROM obs",
}


def maps(first: int, count: int, seed: int = 0) -> xr.Dataset:
    noise = np.random.default_rng([first, seed]).standard_normal((count, len(LAT), len(LON)), np.float32)
    cells = noise + (250 + 50 * np.cos(np.radians(LAT))).astype("f4")[:, None]
    time = pd.date_range("2015-01-01", periods=first + count)[first:]
    return xr.Dataset({"t": (("time", "lat", "lon"), cells)}, {"time": time, "lat": LAT, "lon": LON})


def archive(days_in_chunk: int) -> ndlake.Lake:
    """Writes the same ten years to a lake and to Zarr."""
    days = maps(0, DAYS)
    days.to_zarr("obs.zarr", encoding={"t": {"chunks": (days_in_chunk, len(LAT), len(LON))}}, consolidated=False)
    ndlake.xarray.write(days, "lake", "obs", chunks={"time": days_in_chunk})
    return ndlake.open("lake")


def recompute(_: int) -> None:
    """Writes all products anew, in one pass of Dask over the source."""
    source = xr.open_zarr("obs.zarr", chunks={"time": 128}, consolidated=False).drop_encoding()
    results = {
        "monthly": source.resample(time="MS").mean(),
        "smooth": source.rolling(time=30, min_periods=1).mean(),
        **{f"level{n}": source.coarsen(lat=2**n, lon=2**n, boundary="pad").mean() for n in LEVELS},
    }
    writes = [
        own.chunk(time=128).to_zarr(f"{name}.zarr", mode="w", consolidated=False, compute=False)
        for name, own in results.items()
    ]
    dask.compute(writes)


def check_products() -> None:
    groups = {"monthly": "monthly", "smooth": "smooth", **{f"level{n}": f"pyramids/obs/{n}" for n in LEVELS}}
    for name, group in groups.items():
        ours = xr.open_dataset("lake", engine="ndlake", group=group)
        xr.testing.assert_allclose(ours, xr.open_zarr(f"{name}.zarr", consolidated=False), rtol=1e-4)


def products() -> None:
    lake = archive(1)
    for name, query in VIEWS.items():
        lake.sql(f'CREATE MATERIALIZED VIEW "{name}" AS {query}')
    lake.pyramid("obs", levels=len(LEVELS))
    source_bytes = lake["obs/t"].usage()["stored_bytes"]

    changes: dict[str, Callable[[int], tuple[xr.Dataset, dict[str, Any]]]] = {
        "one new day": lambda turn: (maps(DAYS + turn, 1), {"append_dim": "time"}),
        "one corrected day": lambda turn: (maps(900 + 700 * turn, 1, seed=1), {"region": "auto"}),
    }
    for work, change in changes.items():
        fetched: list[int] = []

        def refresh(_: int, fetched: list[int] = fetched) -> None:
            fresh = ndlake.open("lake")
            fresh.refresh_views()
            fetched.append(fresh.stats()["bytes_fetched"])

        def prepare(turn: int, change: Callable[[int], tuple[xr.Dataset, dict[str, Any]]] = change) -> None:
            day, way = change(turn)
            day.to_zarr("obs.zarr", consolidated=False, **way)
            ndlake.xarray.write(day, lake, "obs", **way)
            os.sync()

        race(f"refresh after {work}", {"ndlake": durable(refresh), "xarray": durable(recompute)}, prepare=prepare)
        report(
            f"refresh after {work}: all bytes read", "% of the source", {"ndlake": 100 * max(fetched) / source_bytes}
        )
        check_products()


def stations() -> None:
    lake = archive(4)
    random = np.random.default_rng(0)
    sites = pd.DataFrame({"site": range(200), "lat": random.uniform(-90, 90, 200), "lon": random.uniform(0, 359, 200)})
    points = {name: xr.DataArray(sites[name].to_numpy(), dims="site") for name in ("lat", "lon")}

    def ours(method: str, _: int) -> np.ndarray:
        query = f"SELECT time, site, t FROM sample('obs', 'sites', method => '{method}')"
        return ndlake.open(lake.location).sql_array(query, tables={"sites": sites})

    def theirs(method: str, chunks: dict[str, int] | None, _: int) -> np.ndarray:
        source = xr.open_zarr("obs.zarr", chunks=chunks, consolidated=False).t
        return (source.interp(points) if method == "linear" else source.sel(points, method="nearest")).to_numpy()

    for method in ("nearest", "linear"):
        runs = {
            "ndlake": partial(ours, method),
            "xarray": partial(theirs, method, None),
            "xarray with Dask": partial(theirs, method, {"time": 128}),
        }
        is_right = partial(lambda expected, found, _: np.allclose(found, expected, rtol=1e-6), theirs(method, None, 0))
        race(f"ten years at 200 stations, {method}", runs, is_right)
