"""Materialized views: what a refresh reads, who may write them, and how they meet the older features."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from conftest import report, run, same
from view_checks import check, create, method, stale

import ndlake

MONTHLY = "SELECT date_trunc('month', time) AS time, lat, lon, avg(t) FROM obs GROUP BY ALL"
MOVING = "SELECT time, lat, lon, avg(t) OVER (PARTITION BY lat, lon ORDER BY time ROWS 4 PRECEDING) FROM obs"
CELLS = "(SELECT time, lat, lon, t FROM obs)"


def days(first, count, seed=0):
    cells = np.random.default_rng([first, seed]).normal(280, 5, (count, 4, 6))
    time = pd.date_range("2020-01-01", periods=first + count)[first:]
    coordinates = {"time": time, "lat": [45.0, 15, -15, -45], "lon": np.arange(0.0, 360, 60)}
    return xr.Dataset({"t": (("time", "lat", "lon"), cells, {"units": "K"})}, coordinates)


def opened(lake, group):
    return xr.open_dataset(lake.head() if isinstance(lake, ndlake.Lake) else lake, engine="ndlake", group=group)


def assert_monthly(lake):
    xr.testing.assert_allclose(opened(lake, "monthly").t, opened(lake, "obs").t.resample(time="MS").mean(), rtol=1e-13)


def append(lake, first, count=1, **options):
    return ndlake.xarray.write(days(first, count), lake, "obs", append_dim="time", **options)


@pytest.fixture
def lake(path):
    lake = ndlake.open(path)
    ndlake.xarray.write(days(0, 100), lake, "obs", chunks={"time": 1})
    create(lake, "monthly/t", MONTHLY)
    return lake


def test_a_view_is_an_ordinary_tensor_to_readers(lake, path):
    assert_monthly(lake)
    monthly = lake["monthly/t"]
    assert monthly.dims == ("time", "lat", "lon") and monthly.attrs["units"] == "K"
    assert same(zarr.open_group(ndlake.zarr.Store(lake), mode="r")["monthly/t"][...], monthly[...])
    run("export", path, "monthly", "-o", "monthly.nc")
    xr.testing.assert_identical(xr.load_dataset("monthly.nc"), opened(lake, "monthly"))
    assert "derivedTensors" in lake.features()["used"]


def test_views_list_their_query_and_their_source_version(lake, path):
    (row,) = lake.sql("SELECT * FROM ndlake.views").to_pylist()
    assert (row["name"], row["materialized"], row["stale"], row["source_version"]) == ("monthly/t", True, False, 1)
    assert row["statement"].endswith(MONTHLY)

    lake.save({"other": np.ones(2)})
    assert stale(lake) == [] and lake.refresh_views() == {"version": None, "views": []}
    append(lake, 100)
    assert stale(lake) == ["monthly/t"] and stale(lake.at(3)) == []
    for name in ([], ["monthly"], ["monthly/t"]):
        assert [(view["name"], view["stale"]) for view in report("info", path, *name)["views"]] == [("monthly/t", True)]
        assert "monthly/t, stale, from version 1" in run("info", path, *name).stdout


@pytest.mark.parametrize(
    ("query", "after_append", "after_correction"),
    [
        ("SELECT time, lat, lon, 2 * t FROM obs", 1, 1),
        (MONTHLY, 10, 29),
        (MOVING, 5, 9),
        (f"SELECT * FROM moving({CELLS}, 'avg', [3, 1, 1])", 3, 5),
        (f"SELECT * FROM stencil({CELLS}, [[0, 1, 0], [1, -4, 1], [0, 1, 0]])", 1, 1),
        (f"SELECT * FROM regrid({CELLS}, 'avg', [4, 2, 2])", 1, 4),
        ("SELECT time, lat, lon, a.t - b.t FROM obs a JOIN obs b USING (time, lat, lon)", 2, 2),
        ("SELECT time, lat, lon, t - avg(t) OVER (PARTITION BY month(time), lat, lon) FROM obs", 10, 29),
        ("SELECT time, avg(t) FROM obs GROUP BY time", 1, 1),
    ],
)
def test_a_refresh_reads_only_the_days_that_a_change_can_reach(path, query, after_append, after_correction):
    lake = ndlake.open(path)
    wide = days(0, 100).isel(lon=np.arange(600) % 6).assign_coords(lon=np.arange(600.0))
    wide["t"] += np.random.default_rng(0).random(wide.t.shape)
    ndlake.xarray.write(wide, lake, "obs", chunks={"time": 1})
    create(lake, "out/t", query, "WITH (chunks = '1')" if "GROUP BY time" in query else "WITH (chunks = '1,4,600')")
    day_bytes = lake["obs/t"].usage()["stored_bytes"] / 100
    assert method(lake, "out/t") == "incremental"

    for change, most in (({"append_dim": "time"}, after_append), ({"region": "auto"}, after_correction)):
        time = wide.time[[-1]] + np.timedelta64(1, "D") if "append_dim" in change else wide.time[[40]]
        ndlake.xarray.write(wide.isel(time=[3]).assign_coords(time=time), lake, "obs", **change)
        fresh = ndlake.open(path)
        assert fresh.refresh_views()["views"][0]["incremental"]
        assert fresh.stats()["payload_bytes"] < (most + 0.9) * day_bytes
        check(fresh.head(), "out/t", query, rtol=1e-12)


def test_compaction_makes_deltas_of_the_chunks_that_a_refresh_has_replaced(path):
    lake = ndlake.open(path)
    lake.save({"x": np.random.default_rng(0).random(50_000)})
    create(lake, "twice", "SELECT d0, 2 * value FROM x", "WITH (chunks = '50000')")
    before = lake.usage()["data_bytes"]
    for cell in range(5):
        with lake.commit(refresh=True) as tx:
            tx["x"][cell] = 7
    lake.compact()
    assert lake.usage()["data_bytes"] < 1.05 * before
    assert [(lake.at(version)["twice"][:5] == 14).sum() for version in range(2, 8)] == list(range(6))


def test_explain_says_when_a_view_is_computed_whole(lake):
    create(lake, "top/t", "SELECT time, lat, lon, t FROM obs ORDER BY t DESC LIMIT 3")
    assert (method(lake, "monthly/t"), method(lake, "top/t")) == ("incremental", "whole")
    plan = lake.sql(f"EXPLAIN CREATE MATERIALIZED VIEW other AS {MOVING}").to_pydict()
    assert plan["plan"][0].startswith("incremental") and "obs/t" in plan["plan"][1] and "other" not in lake
    append(lake, 100)
    assert {view["name"]: view["incremental"] for view in lake.refresh_views()["views"]} == {
        "monthly/t": True,
        "top/t": False,
    }


def test_options_say_how_a_view_is_stored(lake):
    create(lake, "series/t", "SELECT time, lat, lon, t FROM obs", "WITH (chunks = '365,2,2', codec = 'raw')")
    append(lake, 100, refresh=True)
    assert lake["series/t"].chunks == (365, 2, 2) and same(lake["series/t"][...], lake["obs/t"][...])
    for options, cause in (("chunks = '1,2'", "each of"), ("chunks = 'x'", "cannot read"), ("speed = 1", "no option")):
        with pytest.raises(ndlake.InvalidError, match=cause):
            create(lake, "bad/t", MONTHLY, f"WITH ({options})")
    assert "bad/t" not in lake


WRITES = {
    "cells": lambda tx: tx["monthly/t"].__setitem__(0, 1.0),
    "whole": lambda tx: tx.write("monthly/t", np.ones(3)),
    "coordinate": lambda tx: tx["monthly/lat"].__setitem__(0, 1.0),
    "resize": lambda tx: tx["monthly/t"].resize((9, 4, 6)),
    "copy over": lambda tx: tx.copy("obs/t", "monthly/t"),
    "steps": lambda tx: tx.drop("time", 0, group="monthly"),
    "packing": lambda tx: tx["monthly/t"].set_attrs({"scale_factor": 2.0}),
    "xarray": lambda tx: ndlake.xarray.write(days(200, 1), tx, "monthly", append_dim="time"),
    "xarray anew": lambda tx: ndlake.xarray.write(days(0, 2), tx, "monthly", mode="w"),
    "zarr": lambda tx: zarr.open_group(ndlake.zarr.Store(tx))["monthly/t"].__setitem__(0, 1.0),
    "update": lambda tx: tx.sql("UPDATE monthly SET t = 0"),
    "replace": lambda tx: tx.sql('CREATE OR REPLACE TABLE "monthly/t" AS SELECT lat, max(t) FROM obs GROUP BY lat'),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_view_refuses_direct_writes(lake, write):
    with pytest.raises(ndlake.InvalidError, match="materialized view"), lake.commit() as tx:
        WRITES[write](tx)
    assert lake.head().version.number == 2


def test_a_copy_of_a_view_is_an_ordinary_tensor_and_a_description_stays(lake):
    with lake.commit() as tx:
        tx.copy("monthly/t", "mine")
        tx["mine"][0] = 0
        tx["monthly/t"].set_attrs(lake["monthly/t"].attrs | {"long_name": "monthly mean"})
    append(lake, 100, refresh=True)
    assert lake["monthly/t"].attrs["long_name"] == "monthly mean" and not lake["mine"][0].any()
    assert_monthly(lake)


def test_data_and_products_land_as_one_version(lake, path):
    create(lake, "yearly/t", "SELECT year(time) AS year, lat, lon, max(t) FROM monthly GROUP BY ALL")
    days(100, 30).to_netcdf("days.nc")
    for change in (
        lambda: run("import", path, "days.nc", "--prefix", "obs", "--append", "time", "--refresh"),
        lambda: run("sql", path, "UPDATE obs SET t = 400 WHERE time = '2020-02-02'", "--refresh"),
        lambda: run("drop", path, "obs", "time", "--keep-last", "90", "--refresh"),
        lambda: append(lake, 130, keep_last=60, refresh=True),
    ):
        before = lake.head().version.number
        change()
        lake.refresh()
        assert lake.head().version.number == before + 1 and stale(lake) == []
        assert_monthly(lake)
        assert same(lake["yearly/t"][0], lake["monthly/t"][...].max(axis=0))

    run("sql", path, "SELECT max(t) FROM obs", "--refresh")
    assert report("refresh", path) == {"version": None, "views": []}


def test_a_commit_whose_view_fails_changes_nothing(lake):
    with pytest.raises(ndlake.Error, match="monthly/t"), lake.commit(refresh=True) as tx:
        del tx["obs/t"]
    assert "obs/t" in lake


def test_one_broken_view_does_not_stop_the_others(lake, path):
    lake.save({"x": np.ones(2)})
    create(lake, "a", "SELECT d0, value + 1 FROM x")
    with lake.commit() as tx:
        del tx["x"]
    append(lake, 100)
    assert 'materialized view "a"' in run("maintain", path, status=1).stderr
    lake.refresh()
    assert stale(lake) == ["a"]
    assert_monthly(lake)


def test_every_way_to_refresh(lake, path):
    create(lake, "smooth/t", MOVING)
    ways = [
        (lambda: lake.sql('REFRESH MATERIALIZED VIEW "monthly/t"'), ["smooth/t"]),
        (lambda: run("refresh", path, "monthly"), ["smooth/t"]),
        (lambda: lake.refresh_views("monthly/t"), ["smooth/t"]),
        (lambda: run("refresh", path), []),
        (lambda: run("maintain", path), []),
        (lake.maintain, []),
    ]
    for day, (refresh, left) in enumerate(ways, 100):
        append(lake, day)
        assert lake.maintain(dry_run=True)["refreshed"] == stale(lake) == ["monthly/t", "smooth/t"]
        refresh()
        lake.refresh()
        assert stale(lake) == left
        assert_monthly(lake)


def test_a_writer_that_overtakes_a_refreshing_commit_leaves_no_wrong_view(lake, path):
    tx = lake.commit(refresh=True)
    tx["obs/t"][0] = 0
    with ndlake.open(path).commit() as other:
        other["obs/t"][50] = 0
    with pytest.raises(ndlake.ConflictError, match="source"):
        tx.commit()


def test_views_follow_branches_merges_and_time(lake):
    side = lake.create_branch("side")
    append(side, 100, 30, refresh=True)
    assert lake["monthly/t"].shape[0] == 4 and side["monthly/t"].shape[0] == 5
    with lake.commit(refresh=True) as tx:
        tx["obs/t"][3] = 0
    lake.merge("side")
    assert stale(lake) == ["monthly/t"]
    lake.refresh_views()
    assert_monthly(lake)
    assert_monthly(lake.at(2))

    with lake.commit(refresh=True) as tx:
        tx["obs/t"][40] = 0
    lake.revert(tx.version)
    lake.refresh_views()
    assert_monthly(lake)


def test_a_view_refreshes_after_its_source_version_has_expired(lake):
    lake.expire(keep_last=1)
    append(lake, 100)
    assert lake.refresh_views()["views"][0]["incremental"]
    append(lake, 101, 40)
    lake.expire(keep_last=1)
    lake.vacuum(grace=0)
    assert method(lake, "monthly/t") == "whole"
    lake.refresh_views()
    assert_monthly(lake)


def test_packed_sources_and_object_stores(location):
    lake = ndlake.open(location)
    packing = {"t": {"dtype": "int16", "scale_factor": 0.01, "add_offset": 280.0, "_FillValue": -999}}
    ndlake.xarray.write(days(0, 40), lake, "obs", encoding=packing)
    create(lake, "monthly/t", MONTHLY)
    append(lake, 40, 30, refresh=True)
    assert_monthly(lake)
    with lake.commit() as tx:
        tx["obs/t"].set_attrs(lake["obs/t"].attrs | {"add_offset": 7.0, "units": "degC"})
    lake.refresh_views()
    assert_monthly(lake)
    assert lake["monthly/t"].attrs["units"] == "degC"


def test_dropping_and_replacing(lake):
    create(lake, "yearly/t", "SELECT year(time) AS year, lat, lon, max(t) FROM monthly GROUP BY ALL")
    with pytest.raises(ndlake.ExistsError):
        create(lake, "monthly/t", MONTHLY)
    with pytest.raises(ndlake.QueryError, match="read itself"):
        lake.sql('CREATE OR REPLACE MATERIALIZED VIEW "monthly/t" AS SELECT year, lat, lon, t FROM yearly')
    lake.sql(f'CREATE OR REPLACE MATERIALIZED VIEW "monthly/t" AS {MONTHLY.replace("avg", "min")}')
    assert stale(lake) == ["yearly/t"]
    with pytest.raises(ndlake.QueryError, match="CASCADE"):
        lake.sql('DROP MATERIALIZED VIEW "monthly/t"')
    lake.sql('DROP MATERIALIZED VIEW "monthly/t" CASCADE')
    assert lake.keys() == ["obs/lat", "obs/lon", "obs/t", "obs/time"]


def test_a_view_reads_only_its_lake(lake):
    days(0, 1).to_netcdf("day.nc")
    lake.register_function("mine", np.negative)
    lake.sql("CREATE TEMP VIEW passing AS SELECT * FROM obs")
    for query in (
        "SELECT lat, max(value) FROM files('day.nc', 't') GROUP BY lat",
        "SELECT lat, max(mine(t)) FROM obs GROUP BY lat",
        "SELECT lat, max(t) FROM passing GROUP BY lat",
        "SELECT x, y FROM own",
    ):
        with pytest.raises(ndlake.InvalidError):
            lake.sql(f'CREATE MATERIALIZED VIEW "bad/t" AS {query}', tables={"own": {"x": [0], "y": [1]}})
    assert "bad/t" not in lake


def test_a_new_view_must_fit_the_labels_of_its_group(lake):
    create(lake, "daily/t", MOVING)
    for name, query in (("monthly/daily", MOVING), ("daily/monthly", MONTHLY), ("obs/monthly", MONTHLY)):
        with pytest.raises(ndlake.InvalidError, match="another group"):
            create(lake, name, query)
    assert_monthly(lake)

    fitting = {
        "monthly/high": MONTHLY.replace("avg", "max"),
        "daily/north": "SELECT time, lat, lon, t FROM obs WHERE lat > 0",
        "obs/warm": "SELECT time, lat, lon, (t > 285) IS TRUE FROM obs",
    }
    for name, query in fitting.items():
        create(lake, name, query)
    append(lake, 100, 30, refresh=True)
    for name, query in fitting.items():
        check(lake.head(), name, query)
    assert lake["obs/warm"].dtype == bool


@pytest.mark.parametrize("kind", ["TABLE", "MATERIALIZED VIEW"])
def test_stored_points_are_one_dimension(lake, kind):
    sites = "WITH sites(name, lat, lon, height) AS (VALUES ('a', 45.0, 60.0, 7), ('b', -15.0, 60.0, 9))"
    lake.sql(f"CREATE {kind} stations AS {sites} SELECT * FROM sample('obs', 'sites')")
    if kind != "TABLE":
        append(lake, 100)
        assert {view["name"]: view["cells"] for view in lake.refresh_views()["views"]}["stations"] == 2
    stations = opened(lake, "stations")
    assert stations.t.dims == ("time", "name") and stations.lat.dims == stations.height.dims == ("name",)
    assert stations.lat.values.tolist() == [45, -15] and stations.height.values.tolist() == [7, 9]
    assert same(stations.t.values, lake["obs/t"][:, ::2, 1])
