"""Statements that write, views, parameters, the user's tables, and results as arrays or batches."""

import datetime

import deltalake
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import xarray as xr
from conftest import run, same
from numpy.testing import assert_allclose, assert_array_equal

import ndlake


@pytest.fixture(params=["ftsf", "bsgs", "csf"])
def counts(request, path):
    lake, cells = ndlake.open(path), np.arange(1, 1601, dtype="f4").reshape(40, 40)
    with lake.commit() as tx:
        tx.write("x", cells, layout=request.param, fill=-1, chunks=None if request.param == "csf" else (10, 10))
    return lake, cells


@pytest.fixture
def weather(path):
    times = pd.date_range("2020-01-01", periods=400)
    cells = np.random.default_rng(0).normal(280, 9, (400, 12, 20)).astype("f4")
    cells[:, 0, 0] = cells[5, 3, 3] = np.nan
    coords = {"time": times, "lat": np.linspace(55.1, 0.1, 12, dtype="f4"), "lon": np.arange(20) * 0.5}
    dataset = xr.Dataset({"t": (("time", "lat", "lon"), cells)}, coords)
    ndlake.xarray.write(dataset, path, "era", chunks={"time": 100, "lat": 4, "lon": 5})
    return ndlake.open(path), dataset


def opened(lake, group):
    return xr.open_dataset(lake, engine="ndlake", group=group)


def test_update_and_delete_are_a_version_each(counts):
    lake, cells = counts
    assert lake.sql("UPDATE x SET value = value * 2 + d1 WHERE d0 BETWEEN 3 AND 12")[0].to_pylist() == [400]
    cells[3:13] = cells[3:13] * 2 + np.arange(40)
    lake.sql("UPDATE x SET value = 0.5 WHERE value > 1590")
    cells[cells > 1590] = 0.5
    assert lake.sql("DELETE FROM x WHERE d1 = 7")[0].to_pylist() == [40]
    cells[:, 7] = -1
    lake.sql("DELETE FROM x WHERE value BETWEEN 20 AND 50")
    cells[(cells >= 20) & (cells <= 50)] = -1
    assert same(lake["x"][...], cells) and len(lake.log()) == 5


def test_an_update_costs_the_chunks_that_it_changes(path):
    with ndlake.open(path).commit() as tx:
        tx.write("x", np.arange(1600.0).reshape(40, 40), chunks=(10, 10))
    for where in ("d0 = 3 AND d1 < 5", "value = 1599"):
        lake = ndlake.open(path)
        lake.sql(f"UPDATE x SET value = -value WHERE {where}")
        assert lake.stats()["chunks_read"] <= 3
    assert [change["cells_changed"] for change in lake.diff(1)] == [6]


@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        ("UPDATE x SET d0 = 1", "only value"),
        ("UPDATE x SET value = NULL", "(?i)null"),
        ("CREATE TABLE x AS SELECT * FROM x", "OR REPLACE"),
        ("CREATE TABLE y AS SELECT value, value AS v FROM x", "same coordinates"),
        ("CREATE TABLE y (a INT)", "from a query"),
        ("CREATE VIEW x AS SELECT 1", "there is a tensor"),
    ],
)
def test_a_refused_statement_changes_nothing(counts, statement, cause):
    lake, _ = counts
    with pytest.raises(ndlake.InvalidError, match=cause):
        lake.sql(statement)
    assert len(lake.log()) == 1


def test_a_past_version_is_read_only(counts):
    for statement in ("DELETE FROM x", "UPDATE x SET value = 1", "CREATE TABLE y AS SELECT * FROM x"):
        with pytest.raises(ndlake.InvalidError, match="read-only"):
            counts[0].at(1).sql(statement)


def test_create_table(counts):
    lake, cells = counts
    lake.sql("CREATE TABLE y AS SELECT d1, d0, value * 2::float FROM x")
    lake.sql("CREATE TABLE p AS SELECT * FROM einsum('ij,kj->ik', 'x', 'x')")
    lake.sql("CREATE TABLE IF NOT EXISTS y AS SELECT * FROM x")
    assert same(lake["y"][...], cells.T * 2) and lake["p"].dims == ("i", "k")
    assert_allclose(lake["p"][...], cells @ cells.T, rtol=1e-5)
    lake.sql("CREATE OR REPLACE TABLE y AS SELECT d0, sum(value) FROM x GROUP BY d0")
    assert same(lake["y"][...], cells.sum(1, "f8")) and len(lake.log()) == 4


MONTHLY = "SELECT date_part('month', time) AS month, lat, lon, avg(t) AS normal FROM dataset('era') GROUP BY ALL"


@pytest.mark.parametrize(
    "anomaly",
    [
        "t - avg(t) OVER (PARTITION BY date_part('month', time), lat, lon) FROM dataset('era') e",
        "t - normal FROM dataset('era') e JOIN dataset('monthly') m"
        " ON date_part('month', time) = month AND e.lat = m.lat AND e.lon = m.lon",
        f"t - normal FROM dataset('era') e JOIN ({MONTHLY}) m"
        " ON extract(month FROM time) = month AND e.lat = m.lat AND e.lon = m.lon",
    ],
)
def test_a_climatology_and_its_anomaly_equal_xarrays(weather, anomaly):
    lake, dataset = weather
    by_month = dataset.t.astype("f8").groupby("time.month")
    lake.sql(f'CREATE TABLE "monthly/normal" AS {MONTHLY}')
    xr.testing.assert_allclose(opened(lake, "monthly").normal, by_month.mean())
    query = f"SELECT time, e.lat, e.lon, {anomaly}"
    assert "Join" not in str(lake.sql(f"EXPLAIN {query}")["plan"].to_pylist())
    lake.sql(f'CREATE TABLE "out/anomaly" AS {query}')
    xr.testing.assert_allclose(opened(lake, "out").anomaly, (by_month - by_month.mean()).drop_vars("month"))


def test_a_weighted_mean_equals_xarrays(weather):
    lake, dataset = weather
    weight = "cos(radians(lat))"
    query = f"SELECT time, sum(t * {weight}) / sum({weight}) FROM dataset('era') WHERE t IS NOT NULL GROUP BY time"
    expected = dataset.t.weighted(np.cos(np.radians(dataset.lat.astype("f8")))).mean(["lat", "lon"])
    assert_allclose(lake.sql_array(query), expected, rtol=1e-6)


def test_a_filtered_dataset_is_stored_with_its_labels(weather):
    lake, dataset = weather
    lake.sql("""CREATE TABLE "warm/t" AS SELECT * FROM dataset('era') WHERE t > 290 AND lon < 2""")
    found = opened(lake, "warm").t
    expected = dataset.t.where(dataset.t > 290).sel(time=found.time, lat=found.lat, lon=found.lon, method="nearest")
    assert_array_equal(found, expected)
    assert found.count() == (dataset.t[..., :4] > 290).sum()


def test_bounds_do_not_lead_a_curvilinear_dataset(path):
    grid = np.arange(12.0).reshape(3, 4)
    lat = xr.Variable(("y", "x"), grid, {"bounds": "lat_corners"})
    corners = (("y", "x", "corner"), np.ones((3, 4, 4)))
    ocean = xr.Dataset({"tos": (("time", "y", "x"), grid[None] + 270), "lat_corners": corners}, {"lat": lat})
    ndlake.xarray.write(ocean, path)
    assert ndlake.open(path).sql("SELECT sum(tos - lat) FROM dataset('')")[0].to_pylist() == [12 * 270]


STATIONS = pd.DataFrame({"name": ["a", "b'; --", "nowhere"], "lat": [50.1, 0.1, 7.0], "lon": [0.5, 9.5, 1.0]})
JOIN = "SELECT name, avg(t) FROM stations JOIN dataset('era') USING (lat, lon) GROUP BY name ORDER BY name"


@pytest.mark.parametrize("kind", ["csv", "german", "parquet", "delta", "pandas", "arrow"])
def test_stations_read_only_their_chunks(weather, kind):
    lake, dataset = weather
    STATIONS.to_csv("csv", index=False)
    with open("german", "w") as file:
        file.write("Stationen;;\n\n" + STATIONS.rename(columns=str.title).to_csv(index=False, sep=";", decimal=","))
    STATIONS.to_parquet("parquet")
    deltalake.write_deltalake("delta", STATIONS)
    rows = lake.sql(JOIN, tables={"stations": {"pandas": STATIONS, "arrow": pa.table(STATIONS)}.get(kind, kind)})
    assert rows["name"].to_pylist() == ["a", "b'; --"]
    assert_allclose(rows[1], dataset.t.values[:, [1, 11], [1, 19]].mean(0, "f8"))
    # Two columns of four chunks, and the three coordinates.
    assert lake.stats()["chunks_read"] == 2 * 4 + 3


def test_the_command_takes_tables_and_parameters(weather):
    STATIONS.to_csv("s.csv", index=False)
    query = "SELECT count(t) AS n FROM s JOIN dataset('era') USING (lat, lon) WHERE name = $name AND time < $end"
    flags = ["--table", "s=s.csv", "--param", "name=b'; --", "--param", "end=2020-01-08", "--format", "csv"]
    assert run("sql", "lake", query, *flags).stdout.split() == ["n", "7"]
    assert "missing.csv" in run("sql", "lake", "SELECT 1", "--table", "s=missing.csv", status=1).stderr


@pytest.mark.parametrize(
    "value", ["it's'; DROP TABLE x; --", "$1 \\", -5, 2**63 - 1, -0.1, np.inf, True, None, b"\0'", [1.5, -2.0]]
)
def test_a_parameter_stays_a_value(counts, value):
    lake, _ = counts
    for query, given in (("SELECT ?", [value]), ("SELECT $1", [value]), ("SELECT $v", {"v": value})):
        assert lake.sql(query, given)[0].to_pylist() == [value]


def test_parameters_stand_wherever_constants_do(counts):
    lake, _ = counts
    assert lake.sql("SELECT 1 -?, value FROM x VERSION AS OF ? WHERE d0 = ? AND d1 = 0", [-1, 1, 2]).to_pylist() == [
        dict(zip(["Int64(1) - Int64(-1)", "value"], [2, 81], strict=True))
    ]
    assert lake.sql("SELECT ?", [when := datetime.datetime(2020, 1, 2, 3)])[0].to_pylist() == [when]
    for given, cause in (([1], r"\$2 has no value"), ([1, 2, 3], r"no parameter \$3")):
        with pytest.raises(ndlake.InvalidError, match=cause):
            lake.sql("SELECT $1, $2", given)


def test_a_temporary_view_follows_the_lake_and_lasts_as_long_as_the_handle(counts):
    lake, _ = counts
    lake.sql("CREATE TEMP VIEW top AS SELECT * FROM x WHERE d0 = 0")
    lake.sql("CREATE TEMP VIEW most AS SELECT max(value) FROM top")
    lake.sql("UPDATE x SET value = 99 WHERE d1 = 1")
    assert [on.sql_array("SELECT * FROM most") for on in (lake, lake.at(1))] == [99, 40]
    lake.sql("DROP VIEW top")
    for handle in (lake, ndlake.open(lake.location)):
        with pytest.raises(ndlake.Error, match="top|most"):
            handle.sql("SELECT * FROM most")


def test_results_as_arrays_and_batches(counts):
    lake, cells = counts
    assert same(lake.sql_array("SELECT d1, d0, value FROM x WHERE d0 >= 35"), cells[35:].T)
    assert same(lake.sql_array("SELECT value FROM x WHERE d1 = 0 ORDER BY d0 DESC"), cells[::-1, 0])
    with pytest.raises(ndlake.InvalidError, match="same coordinates"):
        lake.sql_array("SELECT d0, value FROM x")
    assert lake.sql_batches("SELECT * FROM x ORDER BY value").read_all() == lake.sql("SELECT * FROM x ORDER BY value")


def test_batches_stream(path):
    lake = ndlake.open(path)
    with lake.commit() as tx:
        tx.create("vast", (1 << 20, 1 << 20), "i1")
    assert lake.sql_batches("SELECT * FROM vast").read_next_batch()["value"][0].as_py() == 0


def test_several_variables_are_never_matched_by_position_alone(path):
    lake = ndlake.open(path)
    lake.save({"x": np.arange(2)})
    lake.sql("CREATE TABLE ends AS SELECT d0, min(value) AS low, max(value) + 1 AS high FROM x GROUP BY d0")
    for rows in ["VALUES (1, 5, 9)", "SELECT 1, 5 AS low, 9 AS high"]:
        with pytest.raises(ndlake.QueryError, match='list the columns.*"high", "low"'):
            lake.sql(f"INSERT INTO ends {rows}")
    lake.sql("INSERT INTO ends (d0, low, high) VALUES (1, 5, 9)")
    lake.sql("INSERT INTO ends SELECT * REPLACE (0 AS d0) FROM ends WHERE d0 = 1")
    assert (lake["ends/low"][...].tolist(), lake["ends/high"][...].tolist()) == ([5, 5], [9, 9])
