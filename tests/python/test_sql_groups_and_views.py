"""Statements on groups by label, results that are stored, stored views, and SQL inside a transaction."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr
from conftest import run
from numpy.testing import assert_array_equal

import ndlake

DAYS = pd.to_datetime(["2024-01-01", "2024-01-03", "2024-02-01"])


def opened(lake, group):
    return xr.open_dataset(lake.head(), engine="ndlake", group=group).load()


def column(lake, query):
    return lake.sql(query).columns[-1].to_pylist()


@pytest.fixture
def obs(path):
    lake = ndlake.open(path)
    variables = {
        "t": (("time", "lat"), np.arange(6.0).reshape(3, 2), {"units": "K"}),
        "rain": (("time", "lat"), np.ones((3, 2), "f4")),
        "height": ("lat", [7, 8]),
    }
    data = xr.Dataset(variables, {"time": DAYS, "lat": ("lat", np.float32([60.1, 30]), {"units": "degrees_north"})})
    packing = {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -99}
    ndlake.xarray.write(data, lake, "obs", encoding={"t": packing})
    return lake, data


def test_insert_sets_cells_by_label_and_adds_steps_in_their_place(obs):
    lake, data = obs
    rows = "('2024-01-02', 60.1, 1.5), ('2024-02-01', 30, NULL), ('2024-03-01 06:00', 30, 9)"
    assert column(lake, f"INSERT INTO obs (time, lat, t) VALUES {rows}") == [3]
    expected = data.reindex(time=DAYS.union(pd.to_datetime(["2024-01-02 00:00", "2024-03-01 06:00"])))
    expected.t[1, 0], expected.t[3, 1], expected.t[4, 1] = 1.5, np.nan, 9
    xr.testing.assert_equal(opened(lake, "obs"), expected)


def test_a_group_takes_its_own_rows_at_later_times(obs):
    lake, data = obs
    lake.sql("INSERT INTO obs SELECT time + INTERVAL '1 year', lat, rain, t, height FROM obs")
    later = data.assign_coords(time=DAYS + pd.DateOffset(years=1))
    xr.testing.assert_equal(opened(lake, "obs"), xr.concat([data, later], "time", data_vars="minimal"))


def test_a_new_step_of_integers_without_a_mark_needs_its_value(obs):
    lake, data = obs
    with pytest.raises(ndlake.InvalidError, match="obs/height"):
        lake.sql("INSERT INTO obs (time, lat, t) VALUES ('2024-01-01', 45, 1)")
    assert lake.head().version.number == 1
    lake.sql("INSERT INTO obs (lat, height) VALUES (45, 9)")
    found = opened(lake, "obs")
    assert found.height.values.tolist() == [7, 9, 8]
    xr.testing.assert_equal(found.t, data.t.reindex(lat=found.lat))


def test_a_dimension_without_labels_grows_without_gaps(path):
    lake = ndlake.open(path)
    ndlake.xarray.write(xr.Dataset({"a": ("n", [1.0]), "b": ("n", [2.0])}), lake, "g")
    lake.sql("INSERT INTO g (n, a) VALUES (1, 5), (2, 6)")
    assert_array_equal(opened(lake, "g").to_dataarray(), [[1, 5, 6], [2, np.nan, np.nan]])
    with pytest.raises(ndlake.Error, match="gap"):
        lake.sql("INSERT INTO g (n, a, b) VALUES (1000000000000, 1, 1)")


@pytest.mark.parametrize(
    "statement, cause",
    [
        ("INSERT INTO obs (time, lat, t) VALUES ('2024-01-01', 30, 1), ('2024-01-01', 30.0, 2)", "more than once"),
        ("INSERT INTO obs (time, lat, t) VALUES ('2024-01-01', 30, 1e9)", "range|hold|fit"),
        ("INSERT INTO obs (time, lat, t) VALUES ('2024-02-30', 30, 1)", "2024-02-30"),
        ("INSERT INTO obs (time, lat, t) VALUES (5, 30, 1)", "labels are"),
        ("INSERT INTO obs (time, lat, t) VALUES (NULL, 30, 1)", "NULL"),
        ("INSERT INTO obs (time, t) VALUES ('2024-01-01', 1)", '"lat"'),
        ("INSERT INTO obs VALUES ('2024-01-01', 30, 1)", "3 columns"),
        ("UPDATE obs SET lat = 1", "only variables"),
        ("UPDATE obs SET height = t", "more than once"),
        ("CREATE TABLE obs AS SELECT 1", "OR REPLACE"),
        ("CREATE TABLE x AS SELECT lat, t FROM obs", "same coordinates"),
        ("CREATE TABLE x AS SELECT avg(t), lat FROM obs GROUP BY lat", "come first"),
        ('CREATE TABLE "x/t" AS SELECT lat, min(t), max(t) FROM obs GROUP BY lat', "name the group"),
        ("CREATE TABLE \"obs/c\" AS SELECT * FROM regrid('obs/t', 'avg', [2, 1])", "not those of"),
        ('DELETE FROM "obs/lat" WHERE value = 30', "coordinate"),
        ("DROP TABLE nothing", "nothing"),
        ("CREATE VIEW obs AS SELECT 1", "there is"),
        ("CREATE VIEW v AS SELECT * FROM files('*.npy')", "TEMP|match"),
    ],
)
def test_a_refusal_names_its_cause_and_changes_nothing(obs, statement, cause):
    lake, _ = obs
    with pytest.raises(ndlake.Error, match=cause):
        lake.sql(statement)
    assert lake.head().version.number == 1


def test_update_packs_and_goes_by_label(obs):
    lake, data = obs
    assert column(lake, "UPDATE obs SET t = t + rain, rain = t WHERE lat > 45 AND time >= '2024-01-02'") == [2]
    data.t[1:, 0], data.rain[1:, 0] = [3, 5], [2, 4]
    assert column(lake, "UPDATE obs SET height = 7") == [data.height.size]
    data.height[:] = 7
    lake.sql("UPDATE obs SET height = 0 WHERE t > 4.5 AND time > '2024-01-10' AND lat > 45")
    data.height[0] = 0
    lake.sql('UPDATE "obs/t" SET value = NULL WHERE value = 1')
    data.t[0, 1] = np.nan
    xr.testing.assert_equal(opened(lake, "obs"), data)
    assert lake["obs/t"][0].tolist() == [0, -99]


def test_delete_drops_steps_or_empties_cells(obs):
    lake, data = obs
    lake.sql("DELETE FROM obs WHERE day(time) = 3")
    data = data.isel(time=[0, 2]).copy(deep=True)
    xr.testing.assert_equal(opened(lake, "obs"), data)
    lake.sql("DELETE FROM obs WHERE t > 4.5")
    lake.sql('DELETE FROM "obs/t" WHERE time = 0')
    data.t[1, 1] = data.rain[1, 1] = data.t[0] = np.nan
    xr.testing.assert_equal(opened(lake, "obs"), data)


def test_delete_by_a_variable_of_one_dimension_drops_its_steps(obs):
    lake, data = obs
    lake.sql("DELETE FROM obs WHERE height = 7")
    xr.testing.assert_equal(opened(lake, "obs"), data.isel(lat=[1]))


def test_delete_by_chance_empties_the_same_few_cells_of_each_variable(path):
    lake = ndlake.open(path)
    ndlake.xarray.write(xr.Dataset({name: (("t", "x"), np.ones((10, 200))) for name in "ab"}), lake, "g")
    lake.sql("DELETE FROM g WHERE random() < 0.1")
    found = opened(lake, "g")
    assert found.a.shape == (10, 200) and 1600 < found.a.count() < 1950
    assert_array_equal(found.a, found.b)


def test_a_new_step_needs_its_bounds(path):
    lake = ndlake.open(path)
    with lake.commit() as tx:
        tx.write("g/time", np.zeros(1), dims=["time"], attrs={"units": "days since 2020-01-01", "bounds": "edges"})
        tx.write("g/edges", np.array([[0.0, 1]]), dims=["time", "side"])
        tx.write("g/v", np.ones(1), dims=["time"])
    with pytest.raises(ndlake.InvalidError, match="g/edges"):
        lake.sql("INSERT INTO g VALUES ('2020-01-02', 2)")
    lake.sql(
        "INSERT INTO g (time, side, edges, v) SELECT time + INTERVAL '1 day', side, edges + INTERVAL '1 day', 2 FROM g"
    )
    assert (lake["g/edges"][...].tolist(), lake["g/v"][...].tolist()) == ([[0, 1], [1, 2]], [1, 2])


def test_one_variable_that_replaces_a_group_stays_in_it(obs):
    lake, data = obs
    lake.sql("CREATE OR REPLACE TABLE obs AS SELECT time, lat, t * 2 AS t FROM obs")
    xr.testing.assert_equal(opened(lake, "obs"), data[["t"]] * 2)


def test_each_aggregate_is_a_variable_with_its_units(obs):
    lake, data = obs
    lake.sql("CREATE TABLE stats AS SELECT lat, min(t) AS low, max(t), count(t) AS n FROM obs GROUP BY lat")
    found = opened(lake, "stats")
    expected = xr.Dataset({"low": data.t.min("time"), "max_t": data.t.max("time"), "n": data.t.count("time")})
    xr.testing.assert_equal(found, expected)
    assert [found[name].attrs.get("units") for name in ("low", "n", "lat")] == ["K", None, "degrees_north"]


def test_a_copy_of_a_group_keeps_the_dimensions_of_each_variable(obs):
    lake, data = obs
    lake.sql("CREATE TABLE copied AS SELECT * FROM obs WHERE time < '2024-02'")
    xr.testing.assert_equal(opened(lake, "copied"), data.isel(time=[0, 1]))
    lake.sql("CREATE OR REPLACE TABLE copied AS SELECT time, lat, t, rain FROM obs WHERE t > 2")
    xr.testing.assert_equal(opened(lake, "copied"), data[["t", "rain"]].where(data.t > 2, drop=True))


def test_a_cell_without_a_row_is_nan_unless_it_counts_as_zero(path):
    lake = ndlake.open(path)
    lake.save({"w": np.array([[9, 9], [1, 1], [8, 6]]), "s": scipy.sparse.coo_array(([4], ([1], [1])), (3, 2))})
    answers = {
        "SELECT d0, max(value) FROM w WHERE value > 5 GROUP BY d0": [9, np.nan, 8],
        "SELECT d0, count(*) FROM w WHERE value > 6 GROUP BY d0": [2, 0, 1],
        "SELECT d0, sum(value) FROM s GROUP BY d0": [0, 4, 0],
    }
    for query, answer in answers.items():
        lake.sql(f"CREATE OR REPLACE TABLE made AS {query}")
        assert_array_equal(lake["made"][...], answer)
    assert "same coordinates" in run("write", path, "y", "--sql", "SELECT d0, value FROM w", status=1).stderr
    run("write", path, "y", "--sql", "SELECT d0, value FROM w", "--duplicates", "sum")
    assert ndlake.open(path)["y"][...].tolist() == [18, 2, 14]


def test_a_product_follows_its_source(obs):
    lake, _ = obs
    monthly = "SELECT date_trunc('month', time) AS time, lat, max(t) FROM obs {} GROUP BY ALL"
    lake.sql('CREATE TABLE "monthly/t" AS ' + monthly.format(""))
    lake.sql("INSERT INTO obs (time, lat, t) VALUES ('2024-03-05', 30, 7)")
    lake.sql('INSERT INTO "monthly/t" ' + monthly.format("WHERE month(time) = 3"))
    inserted = opened(lake, "monthly")
    assert_array_equal(inserted.t, [[2, 3], [4, 5], [np.nan, 7]])
    lake.sql('CREATE OR REPLACE TABLE "monthly/t" AS ' + monthly.format(""))
    xr.testing.assert_identical(opened(lake, "monthly"), inserted)


def test_drop_table(obs):
    lake, _ = obs
    lake.sql('CREATE TABLE "obs/inner/t" AS SELECT month(time) AS month, avg(t) FROM obs GROUP BY 1')
    lake.sql('DROP TABLE "obs/rain"')
    with pytest.raises(ndlake.InvalidError, match="CASCADE"):
        lake.sql("DROP TABLE obs")
    lake.sql('DROP TABLE "obs/inner/t"')
    assert lake.keys() == ["obs/height", "obs/lat", "obs/t", "obs/time"]
    for _ in range(2):
        lake.sql("DROP TABLE IF EXISTS OBS")
    assert (lake.keys(), lake.head().version.number) == ([], 5)


def test_explaining_a_statement_changes_nothing(obs):
    lake, _ = obs
    for statement in (
        "CREATE TABLE x AS SELECT 1",
        "DELETE FROM obs",
        "INSERT INTO obs SELECT * FROM obs",
        "DROP TABLE obs",
    ):
        assert len(lake.sql(f"EXPLAIN {statement}")) > 0
    assert lake.head().version.number == 1


def test_a_stored_view_is_versioned_and_is_no_group(obs, path, tmp_path):
    lake, _ = obs
    lake.sql("CREATE VIEW warm AS SELECT count(*) FROM obs WHERE t > $1 AND 'it''s' <> ''", [3])
    lake.sql("UPDATE obs SET t = 9")
    other = ndlake.open(path)
    assert [column(other, f"SELECT * FROM warm {when}") for when in ("", "VERSION AS OF 2")] == [[6], [2]]
    assert column(other, "SELECT name FROM ndlake.views") == ["warm"]
    assert list(xr.open_datatree(other, engine="ndlake").children) == ["obs"]
    run("export", path, "-o", tmp_path / "out.zarr")
    assert not (tmp_path / "out.zarr/warm").exists()
    with pytest.raises(ndlake.InvalidError, match="itself"):
        lake.sql("CREATE OR REPLACE VIEW warm AS SELECT * FROM warm")
    lake.sql("DROP VIEW warm")
    assert column(lake, "SELECT name FROM ndlake.views") == []


def test_a_stored_view_reads_only_its_lake(obs, path, tmp_path):
    lake, _ = obs
    np.save(tmp_path / "a.npy", np.ones(2))
    lake.sql("CREATE TEMP VIEW mine AS SELECT 1")
    for source in (f"files('{tmp_path}/a.npy')", f"cells('**/t', lakes => ['{path}'])", "mine", "given"):
        with pytest.raises(ndlake.InvalidError, match="TEMP"):
            lake.sql(f"CREATE VIEW v AS SELECT * FROM {source}", tables={"given": {"a": [1]}})
    lake.sql("CREATE VIEW v AS SELECT max(t) FROM obs")
    assert lake.sql("SELECT * FROM v", tables={"obs": {"t": [99]}})[0].to_pylist() == [5]


def test_sql_in_a_transaction_sees_and_joins_its_changes(path):
    lake = ndlake.open(path)
    with lake.commit() as tx:
        tx["x"] = np.arange(4.0)
        tx.sql("UPDATE x SET value = value * 10 WHERE d0 >= ?", [2])
        tx["x"][0] = 5
        tx.sql("CREATE TABLE y AS SELECT d0, -value FROM x")
        tx.sql("CREATE VIEW total AS SELECT sum(value) FROM y")
        assert column(tx, "SELECT * FROM total") == [-56]
        assert not lake.keys()
    assert (lake["y"][...].tolist(), lake.head().version.number) == ([-5, -1, -20, -30], 1)
    with pytest.raises(KeyError), lake.commit() as tx:
        tx.sql("DROP TABLE y")
        assert column(tx, "SELECT name FROM ndlake.tensors") == ["x"]
        raise KeyError
    assert column(lake, "SELECT * FROM total") == [-56]
    run("verify", path)


def test_a_transaction_outlives_a_refused_statement_and_meets_conflicts(obs):
    lake, _ = obs
    with pytest.raises(ndlake.ConflictError), lake.commit() as tx:
        with pytest.raises(ndlake.InvalidError):
            tx.sql("UPDATE obs SET nothing = 1")
        tx.sql("INSERT INTO obs (time, lat, t) VALUES ('2024-01-02', 30, 1)")
        assert column(tx, "SELECT count(DISTINCT time) FROM obs") == [4]
        lake.sql("UPDATE obs SET t = 0")
    assert column(lake, "SELECT count(t) FROM obs WHERE t = 0") == [6]
