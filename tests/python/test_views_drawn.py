"""Draws materialized views and histories of their sources. Hypothesis shrinks a failure to its shortest history."""

import os
import tempfile
from collections import Counter

import numpy as np
import pandas as pd
import xarray as xr
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st
from view_checks import check, create, stale

import ndlake

EFFORT = int(os.environ.get("NDLAKE_TEST_EFFORT", 1))
LAT, LON = np.array([60.0, 30, 0, -30, -60]), np.arange(0.0, 360, 60)
DAY_0 = pd.Timestamp("2020-01-20")
CELLS = "(SELECT time, lat, lon, t FROM obs)"
SITES = "(SELECT * FROM (VALUES ('a', 31.0, 100.0), ('b', -5.0, 350.0)) AS p(name, lat, lon))"
MONTH = "date_trunc('month', time)"

# The order of summing is fixed in these.
EXACT = {
    "obs/celsius": "SELECT time, lat, lon, t - 273.15 FROM obs",
    "wind/speed": "SELECT time, lat, lon, sqrt(t * t + u * u) * height FROM obs",
    "north/t": "SELECT time, lat, lon, t FROM obs WHERE lat > 0 AND time >= '2020-01-25'",
    "warm/t": "SELECT time, lat, lon, t FROM obs WHERE t > 291",
    "turned/t": "SELECT lon, lat, time, t FROM obs",
    "joined/t": "SELECT time, lat, lon, t - bias FROM obs JOIN fixed USING (lat, lon)",
    "extremes": f"SELECT {MONTH} AS time, lat, lon, min(t) AS low, max(t) AS high, count(t) AS n FROM obs GROUP BY ALL",
    "weekday/t": "SELECT dayofweek(time) AS weekday, lat, max(t) FROM obs GROUP BY ALL",
    "hot/days": "SELECT lat, lon, count_if(t > 285) FROM obs GROUP BY ALL",
    "middle/t": "SELECT time, lat, quantile(t, 0.5) FROM obs GROUP BY ALL",
    "change/t": "SELECT time, lat, lon, t - lag(t) OVER (PARTITION BY lat, lon ORDER BY time) FROM obs",
    "peak/t": f"SELECT * FROM moving({CELLS}, 'max', [5, 1, 3])",
    "slope/t": f"SELECT * FROM stencil({CELLS}, [[0, 1, 0], [1, -4, 1], [0, 1, 0]], edge => 'wrap')",
    "later/t": f"SELECT * FROM shift({CELLS}, [2, 0, 1])",
    "coarse/t": f"SELECT * FROM regrid({CELLS}, 'avg', [3, 2, 2])",
    "sites/t": f"SELECT time, name, t FROM sample('obs', {SITES}, 'linear')",
    "top/t": "SELECT time, lat, lon, t FROM obs ORDER BY t DESC, time, lat, lon LIMIT 7",
    "twice": "SELECT d0, d1, 2 * value FROM plain",
    "edges": "SELECT * FROM stencil('plain', [[1], [-2], [1]], edge => 'nearest')",
    "doubled": "SELECT d0, d1, 2 * value FROM counts",
    "totals": "SELECT d0, sum(value) FROM counts GROUP BY d0",
    # Views on views. They follow those that they read.
    "range/t": "SELECT time, lat, lon, high - low FROM extremes",
    "peaks/t": "SELECT * FROM regrid((SELECT * FROM peak), 'max', [2, 1, 1])",
}
SUMMED = {
    "monthly/t": f"SELECT {MONTH} AS time, lat, lon, avg(t) FROM obs GROUP BY ALL",
    "monthly/u": f"SELECT {MONTH} AS time, lat, lon, stddev(u) FROM obs GROUP BY ALL",
    "zonal/t": "SELECT time, sum(t * cos(radians(lat))) FROM obs GROUP BY time",
    "anomaly/t": "SELECT time, lat, lon, t - avg(t) OVER (PARTITION BY month(time), lat, lon) FROM obs",
    "smooth/t": "SELECT time, lat, lon, avg(t) OVER (PARTITION BY lat, lon ORDER BY time ROWS 4 PRECEDING) FROM obs",
    "centred/t": f"SELECT * FROM moving({CELLS}, 'avg', [4, 1, 1])",
    "running/u": "SELECT * FROM scan((SELECT time, lat, lon, u FROM obs), 'time')",
    "departure/t": "SELECT o.time, o.lat, o.lon, o.t - m.t FROM obs o JOIN monthly m "
    "ON m.time = date_trunc('month', o.time) AND m.lat = o.lat AND m.lon = o.lon",
}
VIEWS = EXACT | SUMMED
NEEDS = {"range/t": "extremes", "peaks/t": "peak/t", "departure/t": "monthly/t"}


class History:
    """A lake, and the things that can happen to it. Each takes a number from which it draws its details."""

    def __init__(self, folder, names, days_in_chunk):
        self.lake = ndlake.open(folder)
        self.random = np.random.default_rng(0)
        self.names = [name for name in VIEWS if name in names or name in map(NEEDS.get, names)]
        self.methods = Counter()

        first = self.days(range(0, 28, 2)).assign(height=(("lat", "lon"), self.random.random((5, 6))))
        fixed = xr.Dataset({"bias": (("lat", "lon"), self.random.random((5, 6)))}, {"lat": LAT, "lon": LON})
        with self.lake.commit() as tx:
            ndlake.xarray.write(first, tx, "obs", chunks={"time": days_in_chunk, "lat": 3})
            ndlake.xarray.write(fixed, tx, "fixed")
            tx.write("plain", self.random.integers(-9, 9, (9, 4)), chunks=(2, 4))
            tx.write("counts", np.eye(9, 4, dtype="int64"), layout="bsgs", chunks=(2, 2))
        for name in self.names:
            create(self.lake, name, VIEWS[name])
        self.first = self.lake.head().version.number

    def days(self, numbers):
        shape = (len(numbers), len(LAT), len(LON))
        t = self.random.normal(285, 4, shape)
        t[self.random.random(shape) < 0.05] = np.nan
        cells = {"t": t, "u": self.random.normal(size=shape).astype("f4")}
        coordinates = {"time": DAY_0 + pd.to_timedelta(list(numbers), "D"), "lat": LAT, "lon": LON}
        return xr.Dataset({name: (("time", "lat", "lon"), own) for name, own in cells.items()}, coordinates)

    def stored_days(self):
        times = xr.open_dataset(self.lake.head(), engine="ndlake", group="obs").indexes["time"]
        return list((times - DAY_0).days)

    def append(self, tx, number, **options):
        last = self.stored_days()[-1]
        ndlake.xarray.write(self.days([last + 1, last + 2 + number % 20]), tx, "obs", append_dim="time", **options)
        tx["plain"].append(self.random.integers(-9, 9, (1 + number % 3, 4)))
        tx["counts"].append(np.full((1, 4), number % 2))

    def roll(self, tx, number):
        self.append(tx, number, keep_last=8 + number % 7)
        tx.drop("d0", keep_last=6 + number % 3, group="plain")

    def upsert(self, tx, number):
        days = self.stored_days()
        ndlake.xarray.write(self.days([days[0] - 1 + number % (days[-1] - days[0])]), tx, "obs", upsert_dim="time")

    def correct(self, tx, number):
        for name in ("obs/t", "obs/u", "plain", "counts"):
            cell = tuple(number * 7 % length for length in tx[name].shape)
            tx[name][cell] = np.nan if name == "obs/t" and number % 4 == 0 else 3 * (number % 2) + 290 * ("/" in name)

    def recalibrate(self, tx, number):
        tx[["fixed/bias", "obs/height"][number % 2]][number % 5, number % 6] = number

    def drop(self, tx, number):
        if (length := len(self.stored_days())) > 4:
            tx.drop("time", slice(number % (length - 2), number % (length - 2) + 2), group="obs")

    def rechunk(self, tx, number):
        tx["obs/t"].rechunk(chunks=(1 + number % 5, 1 + number % 3, 6))

    def restore(self, number):
        kept = [version for version in self.lake.log() if version.number >= self.first and not version.expired]
        self.lake.restore(kept[number % len(kept)], name=["", "obs", "plain"][number % 3])

    def merge(self, number):
        side = self.lake.create_branch("side")
        for lake, cell in ((side, (0, 0, 0)), (self.lake, (-1, 4, 5))):
            with lake.commit(refresh=bool(number & (1 if lake is side else 2))) as tx:
                tx["obs/t"][cell] = 270 + number % 30
        self.lake.merge("side")
        self.lake.delete_branch("side")

    def expire(self, number):
        self.lake.expire([None, "obs"][number % 2], keep_last=1)
        self.lake.compact()
        self.lake.vacuum(grace=0)
        self.first = self.lake.head().version.number

    def happen(self, event, number, refresh):
        """`refresh` is "never", "after" or "within" the same version."""
        if event in ("restore", "merge", "expire"):
            getattr(self, event)(number)
        else:
            with self.lake.commit(refresh=refresh == "within") as tx:
                getattr(self, event)(tx, number)
            assert refresh != "within" or stale(self.lake) == []
        if refresh != "never":
            self.refresh()

    def refresh(self):
        self.methods.update(view["incremental"] for view in self.lake.refresh_views()["views"])
        assert stale(self.lake) == []
        for name in self.names:
            check(self.lake.head(), name, VIEWS[name], rtol=0 if name in EXACT else 1e-12)


EVENTS = ["append", "correct", "upsert", "roll", "drop", "recalibrate", "rechunk", "restore", "merge", "expire"]
STEPS = st.tuples(st.sampled_from(EVENTS), st.integers(0, 200), st.sampled_from(["after", "never", "within"]))


def test_a_view_equals_its_query_after_each_refresh(same_examples):
    methods = Counter()

    @seed(int(os.environ.get("NDLAKE_TEST_SEED", 0)))
    @settings(max_examples=20 * EFFORT, deadline=None, database=None, suppress_health_check=list(HealthCheck))
    @given(
        st.sets(st.sampled_from(list(VIEWS)), min_size=1, max_size=4),
        st.integers(1, 5),
        st.lists(STEPS, min_size=1, max_size=8),
    )
    def run(names, days_in_chunk, steps):
        with tempfile.TemporaryDirectory() as folder:
            history = History(folder, names, days_in_chunk)
            for step in steps:
                history.happen(*step)
            history.refresh()
            methods.update(history.methods)
            del history

    run()
    assert methods[True] > methods[False]


def test_every_view_follows_every_event(path):
    history = History(path, list(VIEWS), 3)
    for number, event in enumerate(EVENTS):
        history.happen(event, number + 5, "after")
    assert history.lake.verify()["damage"] == []


def test_sums_do_not_drift(path):
    """A refresh that added differences to the stored sums would keep a trace of the huge values."""
    random = np.random.default_rng(0)
    cells = random.normal(size=(12, 3))
    query = "SELECT d0 / 4 AS block, d1, sum(value) FROM x GROUP BY ALL"
    lake = ndlake.open(path)
    with lake.commit() as tx:
        tx.write("x", cells, chunks=(2, 3))
    create(lake, "sums/x", query)
    before = lake["sums/x"][...]

    for turn in range(1000):
        if turn % 2 == 0:
            cell = (random.integers(12), random.integers(3))
        with lake.commit(refresh=True) as tx:
            tx["x"][cell] = cells[cell] if turn % 2 else random.normal() * 1e18
        assert (abs(lake["sums/x"][...] - before) > 1e-15).sum() == 1 - turn % 2
    check(lake.head(), "sums/x", query, rtol=1e-14)
