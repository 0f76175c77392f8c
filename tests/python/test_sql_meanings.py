"""What a query means: values and not cells, labels and not indices, and the answers of NumPy and DuckDB."""

import datetime

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse
import xarray as xr
from conftest import run
from numpy.testing import assert_allclose, assert_array_equal

import ndlake

PACKING = {"dtype": "i2", "scale_factor": 0.5, "add_offset": 100.0, "_FillValue": -99}


def column(lake, query, **tables):
    return lake.sql(query, tables=tables).columns[-1].to_pylist()


@pytest.fixture
def lake(path):
    return ndlake.open(path)


@pytest.fixture
def sea(lake):
    """Packed temperatures with one missing cell, a field with depths, and a bottom without time."""
    heat = np.array([[101.0, np.nan, 103], [104, 105, 106.5]])
    variables = {
        "heat": (("time", "lat"), heat, {"units": "K"}),
        "Salt": (("time", "depth", "lat"), np.arange(24.0).reshape(2, 4, 3)),
        "bottom": ("lat", [10, 20, 40]),
    }
    data = xr.Dataset(
        variables, {"time": pd.to_datetime(["2024-02-28", "2024-03-02"]), "lat": np.float32([50.1, 2, 0])}
    )
    ndlake.xarray.write(data, lake, "sea", encoding={"heat": PACKING})
    return data


@pytest.mark.parametrize(
    "source",
    [
        '"sea/heat"',
        "slice('sea/heat', ':, :')",
        "history('sea/heat')",
        "cells('sea/h*')",
        "shift('sea/heat', [0, 0])",
        "moving('sea/heat', 'avg', [1, 1])",
        "(SELECT heat AS value FROM sea)",
    ],
)
def test_every_table_has_values(lake, sea, source):
    assert column(lake, f"SELECT avg(value) FROM {source}") == [pytest.approx(float(sea.heat.mean()))]


@pytest.mark.parametrize(
    "source", ["stored('sea/heat')", "history('sea/heat', stored => true)", "cells('sea/h*', stored => true)"]
)
def test_the_stored_cells_can_be_asked_for(lake, sea, source):
    assert sorted(column(lake, f"SELECT value FROM {source}")) == [-99, 2, 6, 8, 10, 13]


def test_files_and_versions_with_other_packings_agree(lake, sea, tmp_path):
    for number, scale in enumerate([0.5, 0.25]):
        encoding = {"heat": PACKING | {"scale_factor": scale}}
        sea[["heat"]].to_netcdf(tmp_path / f"{number}.nc", encoding=encoding)
        run("import", lake.location, tmp_path / f"{number}.nc", "--prefix", "copy", "--replace")
    lake.refresh()
    assert column(lake, f"SELECT max(value) FROM files('{tmp_path}/*.nc', 'heat') GROUP BY file") == [106.5] * 2
    with pytest.raises(ndlake.InvalidError, match=r"index\(lat\).*import"):
        lake.sql(f"SELECT * FROM files('{tmp_path}/*.nc', 'heat') WHERE lat > 30")
    assert column(lake, "SELECT count(*) FROM diff('copy/heat', 2, 3)") == [0]
    assert column(lake, "SELECT count(*) FROM diff('copy/heat', 2, 3, stored => true)") == [5]
    assert column(lake, "SELECT value FROM scan('sea/heat', 'time', 'sum') WHERE time = '1' AND index(lat) = 1") == [
        105
    ]


def test_no_variable_is_counted_for_a_dimension_that_it_lacks(lake, sea):
    totals = lake.sql("SELECT sum(heat), sum(bottom), sum(salt), count(heat) FROM sea").to_pylist()[0]
    assert list(totals.values()) == [sea.heat.sum(), 70, sea.Salt.sum(), 5]
    assert column(lake, "SELECT bottom FROM sea ORDER BY 1") == [10, 20, 40]
    assert column(lake, "SELECT sum(heat * salt) FROM sea") == [(sea.heat * sea.Salt).sum()]
    assert len(lake.sql("SELECT * FROM sea")) == 24


@pytest.mark.parametrize(
    "formula",
    [
        "sum(bottom)",
        "sum(bottom * cos(lat)) / sum(cos(lat))",
        "count_if(bottom > 15) * 1.0 / count(*)",
        "sum(heat * bottom) / sum(bottom)",
    ],
)
def test_a_formula_gives_the_same_beside_others(lake, sea, formula):
    alone = column(lake, f"SELECT {formula} FROM sea")
    assert column(lake, f"SELECT avg(salt), max(salt * bottom), {formula} FROM sea") == pytest.approx(alone)


@pytest.mark.parametrize("calendar, year", [("standard", "0001"), ("standard", "2299"), ("noleap", "2299")])
def test_dates_far_from_now(lake, calendar, year):
    attributes = {"units": f"days since {year}-01-01", "calendar": calendar}
    with lake.commit() as tx:
        tx.write("g/time", np.array([0.0, 30, 31]), dims=["time"], attrs=attributes)
        tx.write("g/v", np.array([1.0, 2, 4]), dims=["time"])
    lake.sql(f"INSERT INTO g VALUES ('{year}-03-01', 8)")
    assert lake["g/time"][...].tolist() == [0, 30, 31, 59]
    for literal in (f"'{year}-02'", f"DATE '{year}-02-01'", f"TIMESTAMP '{year}-01-31 12:00:00'"):
        assert column(lake, f"SELECT sum(v) FROM g WHERE time < {literal}") == [3]
    assert column(lake, "SELECT date_trunc('month', time), sum(v) FROM g GROUP BY 1 ORDER BY 1") == [3, 4, 8]


def test_characters_are_text(lake, tmp_path):
    xr.Dataset({"v": ("s", [1.0, 2])}, {"s": ["ab", "cd"]}).to_netcdf(tmp_path / "c.nc", format="NETCDF3_CLASSIC")
    run("import", lake.location, tmp_path / "c.nc", "--prefix", "c")
    lake.refresh()
    assert lake.sql("SELECT * FROM c WHERE s = 'cd'").to_pylist() == [{"s": "cd", "v": 2}]


def test_variables_that_make_no_table_are_named(lake):
    ndlake.xarray.write(xr.Dataset({"a": ("x", [1, 2]), "b": ("y", [3, 4, 5])}), lake, "g")
    assert [column(lake, f"SELECT sum({name}) FROM g") for name in "ab"] == [[3], [12]]
    with pytest.raises(ndlake.InvalidError, match=r"b \(y\), a \(x\)"):
        lake.sql("SELECT * FROM g")


@pytest.mark.parametrize(
    "statement",
    [
        'SELECT * FROM "sea/heat" WHERE lat BETWEEN 1 AND 60',
        'SELECT * FROM "sea/heat" WHERE abs(lat) IN (2)',
        'SELECT cos(radians(lat)) FROM "sea/heat"',
        "SELECT * FROM moving('sea/heat', 'avg', [1, 1]) WHERE lat > 1",
        'SELECT * FROM "sea/heat" JOIN sea USING (lat)',
        'UPDATE "sea/heat" SET value = 100 WHERE lat = 2',
        'DELETE FROM "sea/heat" WHERE lat < 2',
        'INSERT INTO "sea/heat" VALUES (0, 2, 100)',
        'INSERT INTO sea (lat, bottom) SELECT * FROM "sea/bottom"',
    ],
)
def test_an_index_is_not_taken_for_a_label(lake, sea, statement):
    with pytest.raises(ndlake.InvalidError, match=r"index\(.*dataset\('sea'\)"):
        lake.sql(statement)
    assert lake.head().version.number == 1


def test_both_ways_out(lake, sea):
    assert column(lake, 'SELECT value FROM "sea/bottom" WHERE index(lat) = 2') == [40]
    assert column(lake, "SELECT bottom FROM sea WHERE lat = 2") == [20]
    assert column(lake, "SELECT bottom FROM sea WHERE index(lat) = 2") == [40]


@pytest.mark.parametrize("calendar", ["standard", "noleap", "360_day", "all_leap", "julian"])
def test_dates_of_every_calendar(lake, calendar):
    time = xr.date_range("2003-12-01", periods=500, calendar=calendar, use_cftime=True)
    data = xr.Dataset({"v": ("time", np.arange(500.0))}, {"time": time})
    ndlake.xarray.write(data, lake, "run")
    assert column(lake, "SELECT count(v) FROM run WHERE time >= '2004-02' AND time < '2004-03'") == [
        data.sel(time="2004-02").v.size
    ]
    for part in ("month", "dayofyear"):
        found = lake.sql_array(f"SELECT {part}(time), avg(v) FROM run GROUP BY 1")
        assert_allclose(found, data.v.groupby(f"time.{part}").mean())
    lake.sql("""CREATE TABLE "monthly/v" AS SELECT date_trunc('month', time) AS time, avg(v) FROM run GROUP BY 1""")
    decoding = xr.coders.CFDatetimeCoder(use_cftime=True)
    stored = xr.open_dataset(lake, engine="ndlake", group="monthly", decode_times=calendar == "standard" or decoding).v
    expected = data.v.resample(time="MS").mean()
    assert_allclose(stored, expected)
    assert_array_equal(stored.time.dt.strftime("%Y-%m-%d"), expected.time.dt.strftime("%Y-%m-%d"))


@pytest.mark.parametrize(
    "expression",
    [
        "1 + 2 * 3 ^ 2",
        "2 ** 3",
        "sum(value ^ 2)",
        "sum(value > 2)",
        "min(-value)",
        "max(value * value)",
        "min(value - 200)",
        "mode(value)",
        "variance(value)",
        "skewness(value)",
        "kurtosis(value)",
        "product(value)",
        "count_if(value = 7)",
        "quantile_cont(value, 0.3)",
        "arg_min(d0, value)",
        "dayofyear(DATE '2024-03-01')",
    ],
)
def test_functions_agree_with_duckdb(lake, expression):
    cells = np.uint8([7, 250, 7, 3, 90])
    lake.save({"x": cells})
    x = pd.DataFrame({"d0": range(5), "value": cells.astype(int)})  # noqa: F841
    expected = duckdb.sql(f"SELECT {expression} FROM x").fetchall()[0][0]
    assert column(lake, f"SELECT {expression} FROM x")[0] == pytest.approx(expected)


@pytest.mark.parametrize("expression", ["sum(value)", "max(value + value)", "max(sum(value)) OVER ()"])
def test_an_overflow_is_an_error(lake, expression):
    lake.save({"x": np.int64([2**62, 2**62, 5])})
    with pytest.raises(ndlake.InvalidError, match="(?i)overflow"):
        lake.sql(f"SELECT {expression} FROM x")


@pytest.mark.parametrize("source", ["x", "(SELECT * FROM x LIMIT 99)", "given"])
def test_nan_is_above_every_number_in_every_plan(lake, source):
    cells = np.array([2, -np.nan, -np.inf, np.nan, 5, 6])
    lake.save({"x": cells})
    given = pa.table({"d0": range(6), "value": pa.array(cells, from_pandas=False)})
    answers = {
        "SELECT value FROM {} ORDER BY value": [-np.inf, 2, 5, 6, np.nan, np.nan],
        "SELECT count(*) FROM {} WHERE value < 0": [1],
        "SELECT max(value) FROM {} GROUP BY d0 / 2 ORDER BY d0 / 2": [np.nan, np.nan, 6],
        "SELECT min(value) FROM {} GROUP BY d0 / 2 ORDER BY d0 / 2": [2, -np.inf, 5],
        "SELECT count(DISTINCT value) FROM {}": [5],
        "SELECT sum(value) OVER (ORDER BY d0 ROWS 1 PRECEDING) FROM {} ORDER BY d0": [2, *[np.nan] * 4, 11],
    }
    for query, answer in answers.items():
        assert_array_equal(column(lake, query.format(source), given=given), answer, query)


def test_nulls_sort_last_and_names_match_in_any_case(lake, sea):
    assert column(lake, "SELECT HEAT FROM Sea ORDER BY heat DESC")[::5] == [106.5, None]
    assert column(lake, "SELECT max(SALT) + max(salt) + max(Salt) FROM sea") == [69]
    lake.save({"Ab": np.ones(1), "aB": np.zeros(1)})
    assert column(lake, "SELECT value FROM Ab") == [1]
    with pytest.raises(ndlake.Error, match="ab"):
        lake.sql("SELECT value FROM ab")


def test_using_joins_names_that_differ_in_case(lake, sea):
    ndlake.xarray.write(xr.Dataset({"ZONE": ("LAT", [1, 1, 2])}, {"LAT": sea.lat.values}), lake, "mask")
    for mask in ("mask", "dataset('mask')"):
        query = f"SELECT zone, sum(bottom) FROM sea JOIN {mask} USING (lat) GROUP BY zone ORDER BY zone"
        assert column(lake, query) == [30, 40]
    assert column(lake, "SELECT lat, zone FROM mask JOIN sites USING (LAT)", sites={"lat": [0.0]}) == [2]


def test_a_float32_equals_its_spelling(lake, sea):
    lake.save({"x": np.float32([0.1, 0.7])})
    assert column(lake, "SELECT d0 FROM x WHERE value IN (0.1) OR value >= 0.7 ORDER BY d0") == [0, 1]
    for lat in (np.float32([50.1]), [50.1], np.float32([50.1]).astype(float)):
        assert column(lake, "SELECT bottom FROM sea JOIN sites USING (lat)", sites={"lat": lat}) == [10]


def test_a_time_with_a_zone_is_an_instant(lake, sea):
    events = pd.DataFrame({"at": pd.to_datetime(["2024-03-02 09:00"]).tz_localize("Asia/Tokyo")})
    assert column(lake, "SELECT min(heat) FROM sea JOIN events ON time = events.at", events=events) == [104]


def test_subqueries_and_functions_need_no_aliases(lake, sea):
    assert column(lake, "SELECT max(heat) FROM (SELECT min(time) AS time FROM sea) JOIN sea USING (time)") == [103]
    assert column(
        lake, "SELECT count(*) FROM slice('sea/bottom', ':2') JOIN slice('sea/bottom', '1:') USING (lat)"
    ) == [1]


def test_a_subquery_and_a_table_choose_the_chunks(lake):
    data = xr.Dataset({"v": ("time", np.arange(100.0))}, {"time": pd.date_range("2024-01-01", periods=100)})
    ndlake.xarray.write(data, lake, "g", chunks={"time": 10})
    spans = {"low": [datetime.datetime(2024, 1, 12)], "high": [datetime.datetime(2024, 1, 13)]}
    for query, answer in [
        ("SELECT sum(v) FROM g WHERE time = (SELECT max(time) FROM g)", 99),
        ("SELECT sum(v) FROM g JOIN spans ON time BETWEEN low AND high", 23),
    ]:
        plan = lake.sql(f"EXPLAIN ANALYZE {query}", tables={"spans": spans})["plan"][0].as_py()
        assert column(lake, query, spans=spans) == [answer]
        assert "chunks_read=1," in plan and "chunks_skipped=9" in plan, plan


@pytest.mark.parametrize("layout", ["csf", "bsgs"])
def test_a_sparse_product_equals_numpy_and_keeps_its_shape(lake, layout):
    random = np.random.default_rng(0)
    x = random.random((9, 6, 7)) * (random.random((9, 6, 7)) < 0.2)
    x[[0, -1]] = 0
    b, c = random.random((6, 3)), random.random((7, 3))
    with lake.commit() as tx:
        tx.write("x", scipy.sparse.coo_array(x), layout=layout)
        tx["b"], tx["c"] = b, c
    for formula, names in [("ijk,jr,kr->ir", "xbc"), ("ijk,kr->ijr", "xc"), ("ijk,ljk->il", "xx"), ("ijk->", "x")]:
        query = f"SELECT * FROM einsum('{formula}', {', '.join(map(repr, names))})"
        expected = np.einsum(formula, *({"x": x, "b": b, "c": c}[name] for name in names))
        lake.sql(f"CREATE OR REPLACE TABLE product AS {query}")
        assert_allclose(lake.sql_array(query), expected, err_msg=formula)
        assert_allclose(lake["product"][...], expected, err_msg=formula)


def test_nearest_takes_a_filter_and_many_vectors(lake):
    vectors = np.random.default_rng(0).standard_normal((200, 8))
    lake.save({"e": vectors, "wanted": vectors[:3], "kind": np.arange(200) % 2})
    scores = vectors[:3] @ vectors.T
    found = column(lake, "SELECT query, d0 FROM nearest('e', 'wanted', 4) ORDER BY query, score DESC")
    assert found == np.argsort(-scores)[:, :4].ravel().tolist()
    odd = (2 * np.argsort(-scores[0, 1::2])[:4] + 1).tolist()
    for condition in ("d0 % 2 = 1", "(SELECT d0 FROM kind WHERE value = 1)"):
        query = f"SELECT d0 FROM nearest('e', $1, 4, filter => {condition})"
        assert lake.sql(query, [vectors[0]])[0].to_pylist() == odd


def test_diff_of_a_group_passes_over_its_dates(lake, sea):
    lake.sql("UPDATE sea SET salt = 0 WHERE salt = 7")
    assert column(lake, "SELECT name, old FROM diff('sea', 1, 2)") == [7]


def test_an_array_of_a_sparse_tensor_is_whole(lake):
    cells = scipy.sparse.coo_array(([1, 2], ([1, 2], [1, 2])), (5, 4))
    lake.save({"s": cells})
    assert_array_equal(lake.sql_array("SELECT * FROM s"), cells.toarray())
    assert_array_equal(lake.sql_array("SELECT d1, sum(value) FROM s GROUP BY d1"), cells.sum(0))


def test_diff_takes_a_pattern(lake):
    for step in (0, 1):
        lake.save({"w": np.full((2, 3), 2.0 * step), "b": np.full(4, 1.0 * step), "same": np.ones(())}, group="net")
    for pattern in ("net/*", "net"):
        assert column(lake, f"SELECT name, sum(new - old) FROM diff('{pattern}', 1, 2) GROUP BY 1 ORDER BY 1") == [
            4,
            12,
        ]


@pytest.mark.parametrize(
    "dates, latest",
    [
        (["25/01/2024", "03/02/2024"], datetime.datetime(2024, 2, 3)),
        (["01/25/2024", "03/02/2024 10:30"], datetime.datetime(2024, 3, 2, 10, 30)),
        (["01/02/2024", "03/02/2024"], "03/02/2024"),
    ],
)
def test_dates_with_their_year_last_are_read_if_one_order_fits(tmp_path, dates, latest):
    (tmp_path / "t.csv").write_text("\n".join(["seen", *dates]))
    assert ndlake.sql("SELECT max(seen) FROM t", tables={"t": tmp_path / "t.csv"})[0].to_pylist() == [latest]


def test_years_can_be_a_header(tmp_path):
    (tmp_path / "t.csv").write_text("site,2023,2022\nHill,1,2\n")
    assert ndlake.sql('SELECT "2022" FROM t', tables={"t": tmp_path / "t.csv"})[0].to_pylist() == [2]
    (tmp_path / "t.csv").write_text("Hill,2021,2023\nVale,1999,2004\n")
    with pytest.raises(ndlake.InvalidError, match="header"):
        ndlake.sql("SELECT * FROM t", tables={"t": tmp_path / "t.csv"})
