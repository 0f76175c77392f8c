"""Thirty everyday questions about the real files of Debian's ferret-datasets, in SQL and in xarray on the same lake."""

import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from statistics import geometric_mean
from typing import Any

import numpy as np
import xarray as xr
from measure import RESULTS, race, report
from real_fields import debian_files

import ndlake

FILES = {
    "navy": "monthly_navy_winds.cdf",
    "coads": "coads_climatology.cdf",
    "ocean": "levitus_climatology.cdf",
    "atlas": "ocean_atlas_subset.nc",
    "relief": "etopo5.cdf",
}
POINT = "PARTITION BY fnocy, fnocx ORDER BY time"
STATIONS = {"fnocy": np.arange(-50, 50, 2.5), "fnocx": np.arange(40, 240, 5.0)}


@dataclass
class Question:
    name: str
    group: str
    sql: str
    xarray: Callable[[xr.Dataset], Any]


def _cosine(latitudes: xr.DataArray) -> Any:
    return np.cos(np.radians(latitudes))


def _trend(navy: xr.Dataset) -> xr.DataArray:
    steps = navy.UWND.assign_coords(TIME=np.arange(navy.TIME.size))
    return steps.polyfit("TIME", 1).polyfit_coefficients.sel(degree=1)


def _anomaly(navy: xr.Dataset) -> xr.DataArray:
    by_month = navy.UWND.load().groupby("TIME.month")
    return by_month - by_month.mean()


def _extremes(navy: xr.Dataset) -> xr.DataArray:
    wind = navy.UWND.load()
    return (wind > wind.mean() + 3 * wind.std()).sum()


def _highest(relief: xr.Dataset) -> np.ndarray:
    return np.sort(np.partition(relief.ROSE.values.ravel(), -10)[-10:])[::-1]


def _at_stations(navy: xr.Dataset) -> xr.DataArray:
    places = {name.upper(): xr.DataArray(labels, dims="station") for name, labels in STATIONS.items()}
    return navy.UWND.sel(places).mean("station")


QUESTIONS = [
    Question("mean with land left out", "coads", "SELECT avg(sst) FROM coads", lambda d: d.SST.mean()),
    Question(
        "map of the mean",
        "navy",
        "SELECT fnocy, fnocx, avg(uwnd) FROM navy GROUP BY ALL",
        lambda d: d.UWND.mean("TIME"),
    ),
    Question(
        "zonal mean by depth",
        "ocean",
        "SELECT zaxlevitr, yaxlevitr, avg(temp) FROM ocean GROUP BY ALL",
        lambda d: d.TEMP.mean("XAXLEVITR"),
    ),
    Question(
        "mean of a region in time",
        "navy",
        "SELECT time, avg(uwnd) FROM navy WHERE fnocy BETWEEN 30 AND 60 AND fnocx BETWEEN 300 AND 350 GROUP BY time",
        lambda d: d.UWND.sel(FNOCY=slice(30, 60), FNOCX=slice(300, 350)).mean(["FNOCY", "FNOCX"]),
    ),
    Question(
        "series at a point",
        "navy",
        "SELECT time, uwnd FROM navy WHERE fnocy = 50 AND fnocx = 200",
        lambda d: d.UWND.sel(FNOCY=50, FNOCX=200),
    ),
    Question(
        "map of the latest month",
        "navy",
        "SELECT fnocy, fnocx, uwnd FROM navy WHERE time = (SELECT max(time) FROM navy)",
        lambda d: d.UWND.sel(TIME=d.TIME.max()),
    ),
    Question(
        "monthly climatology",
        "navy",
        "SELECT month(time), fnocy, fnocx, avg(uwnd) FROM navy GROUP BY ALL",
        lambda d: d.UWND.groupby("TIME.month").mean(),
    ),
    Question(
        "yearly maxima",
        "navy",
        "SELECT date_trunc('year', time), fnocy, fnocx, max(uwnd) FROM navy GROUP BY ALL",
        lambda d: d.UWND.resample(TIME="YS").max(),
    ),
    Question(
        "mean of the winters",
        "navy",
        "SELECT fnocy, fnocx, avg(vwnd) FROM navy WHERE month(time) IN (12, 1, 2) GROUP BY ALL",
        lambda d: d.VWND.sel(TIME=d.TIME.dt.month.isin([12, 1, 2])).mean("TIME"),
    ),
    Question(
        "anomaly",
        "navy",
        "SELECT time, fnocy, fnocx, uwnd - avg(uwnd) OVER (PARTITION BY month(time), fnocy, fnocx) FROM navy",
        _anomaly,
    ),
    Question(
        "area-weighted mean",
        "coads",
        "SELECT time, sum(sst * cos(radians(coadsy))) / sum(cos(radians(coadsy))) FROM coads "
        "WHERE sst IS NOT NULL GROUP BY time",
        lambda d: d.SST.weighted(_cosine(d.COADSY)).mean(["COADSY", "COADSX"]),
    ),
    Question(
        "wind speed",
        "navy",
        "SELECT fnocy, fnocx, avg(sqrt(uwnd^2 + vwnd^2)) FROM navy GROUP BY ALL",
        lambda d: np.sqrt(d.UWND**2 + d.VWND**2).mean("TIME"),
    ),
    Question(
        "standard deviation in time",
        "atlas",
        "SELECT zaxlevit19, yax_subset, xax_subset, stddev_pop(temp) FROM atlas GROUP BY ALL",
        lambda d: d.TEMP.std("TIME"),
    ),
    Question(
        "correlation of two fields",
        "navy",
        "SELECT fnocy, fnocx, corr(uwnd, vwnd) FROM navy GROUP BY ALL",
        lambda d: xr.corr(d.UWND, d.VWND, "TIME"),
    ),
    Question(
        "trend at each point",
        "navy",
        "SELECT fnocy, fnocx, regr_slope(uwnd, index(time)) FROM navy GROUP BY ALL",
        _trend,
    ),
    Question(
        "95th percentile at each point",
        "navy",
        "SELECT fnocy, fnocx, quantile(uwnd, 0.95) FROM navy GROUP BY ALL",
        lambda d: d.UWND.quantile(0.95, "TIME", skipna=False),
    ),
    Question("median", "relief", "SELECT median(rose) FROM relief", lambda d: d.ROSE.median()),
    Question(
        "change from month to month",
        "navy",
        f"SELECT time, fnocy, fnocx, uwnd - lag(uwnd) OVER ({POINT}) FROM navy",
        lambda d: (wind := d.UWND.load()) - wind.shift(TIME=1),
    ),
    Question(
        "running mean of 12 months",
        "navy",
        f"SELECT time, fnocy, fnocx, avg(uwnd) OVER ({POINT} ROWS 11 PRECEDING) FROM navy",
        lambda d: d.UWND.rolling(TIME=12, min_periods=1).mean(),
    ),
    Question(
        "cumulative sum",
        "navy",
        f"SELECT time, fnocy, fnocx, sum(vwnd) OVER ({POINT}) FROM navy",
        lambda d: d.VWND.cumsum("TIME"),
    ),
    Question(
        "cells beyond three deviations",
        "navy",
        "SELECT count(*) FROM navy WHERE uwnd > (SELECT avg(uwnd) + 3 * stddev_pop(uwnd) FROM navy)",
        _extremes,
    ),
    Question(
        "months above a threshold",
        "coads",
        "SELECT coadsy, coadsx, count(*) FILTER (WHERE sst > 28) FROM coads GROUP BY ALL",
        lambda d: (d.SST > 28).sum("TIME"),
    ),
    Question(
        "step of the strongest wind",
        "navy",
        "SELECT fnocy, fnocx, arg_max(index(time), uwnd) FROM navy GROUP BY ALL",
        lambda d: d.UWND.argmax("TIME"),
    ),
    Question("ten highest cells", "relief", "SELECT rose FROM relief ORDER BY rose DESC LIMIT 10", _highest),
    Question(
        "histogram of heights",
        "relief",
        "SELECT index(floor(rose / 500)::int), count(*) FROM relief GROUP BY ALL",
        lambda d: np.trim_zeros(np.bincount((d.ROSE.values.ravel() // 500 + 30).astype(np.intp))),
    ),
    Question(
        "share of land by latitude",
        "relief",
        "SELECT etopo05_y, avg(rose > 0) FROM relief GROUP BY ALL",
        lambda d: (d.ROSE > 0).mean("ETOPO05_X"),
    ),
    Question(
        "a grid of one degree",
        "relief",
        "SELECT index(etopo05_y) / 12, index(etopo05_x) / 12, avg(rose) FROM relief "
        "WHERE etopo05_y < 89.99 GROUP BY ALL",
        lambda d: d.ROSE[:-1].coarsen(ETOPO05_Y=12, ETOPO05_X=12).mean(),
    ),
    Question(
        "means of bands in a table",
        "ocean",
        "SELECT south, avg(salt) FROM ocean JOIN (VALUES (-90, -60), (-60, -20), (-20, 20), (20, 60), (60, 90)) "
        "bands(south, north) ON yaxlevitr > south AND yaxlevitr <= north GROUP BY south",
        lambda d: d.SALT.groupby_bins("YAXLEVITR", [-90, -60, -20, 20, 60, 90]).mean(...),
    ),
    Question(
        "mean at 40 stations",
        "navy",
        "SELECT time, avg(uwnd) FROM navy JOIN stations USING (fnocy, fnocx) GROUP BY time",
        _at_stations,
    ),
    Question(
        "salinity of warm water by depth",
        "ocean",
        "SELECT zaxlevitr, avg(salt) FILTER (WHERE temp > 10) FROM ocean GROUP BY ALL",
        lambda d: d.SALT.where(d.TEMP > 10).mean(["YAXLEVITR", "XAXLEVITR"]),
    ),
]


def ask(lake: ndlake.Lake, question: Question) -> None:
    """Each side begins with the lake's handle, and ends with a NumPy array."""

    def theirs(_: int) -> np.ndarray:
        # xarray cannot decode the year 0, in which the climatologies lie.
        opened = xr.open_dataset(lake, engine="ndlake", group=question.group, decode_times=question.group == "navy")
        return np.asarray(question.xarray(opened))

    tables = {"stations": STATIONS} if "stations" in question.sql else None
    is_right = partial(np.allclose, b=theirs(0), rtol=1e-3, atol=1e-3, equal_nan=True)
    runs = {"ndlake": lambda _: lake.sql_array(question.sql, tables=tables), "xarray": theirs}
    race(f"Question: {question.name}", runs, lambda found, _: is_right(found), 15)


def questions() -> None:
    paths = {file.name: file for file in debian_files()}
    for group, name in FILES.items():
        subprocess.run(["ndlake", "import", "lake", paths[name], "--prefix", group], check=True, capture_output=True)
    lake = ndlake.open("lake")
    for question in QUESTIONS:
        ask(lake, question)
    shares = [times["ndlake"] / times["xarray"] for _, _, times in RESULTS[-len(QUESTIONS) :]]
    report(
        "Questions: SQL's time over xarray's",
        "ratio",
        {"(geometric mean)": geometric_mean(shares), "(worst)": max(shares)},
    )
