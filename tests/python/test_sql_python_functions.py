"""Python functions in SQL."""

import pickle

import numpy as np
import pytest
import scipy.special
import xarray as xr

import ndlake

CELLS = np.random.default_rng(0).normal(size=(40, 50, 60))


@pytest.fixture
def lake(path):
    lake = ndlake.open(path)
    with lake.commit() as tx:
        tx.write("x", CELLS, chunks=(10, 50, 60))
    return lake


def test_a_function_gets_whole_blocks_inside_the_scan(lake):
    lengths = []

    def erf(values):
        lengths.append(len(values))
        return scipy.special.erf(values)

    lake.register_function("Erf", erf, returns="float64")
    query = "SELECT d0, max(ERF(value) * 2) FROM x WHERE d0 < 20 GROUP BY d0"
    np.testing.assert_array_equal(lake.sql_array(query), 2 * scipy.special.erf(CELLS[:20]).max(axis=(1, 2)))
    assert sum(lengths) == CELLS.size // 2 and len(lengths) <= 20
    plan = lake.sql(f"EXPLAIN {query}")["plan"][-1].as_py()
    assert "AggregateExec" not in plan


def test_types_are_learnt_or_given(lake):
    lake.register_function("same", lambda values: values)
    lake.register_function("positive", lambda values: values > 0)
    lake.register_function("word", lambda values: np.where(values > 0, "up", "down"))
    lake.register_function("small", np.rint, returns="int8")
    query = "SELECT same(CAST(1.5 AS REAL)), same(7), same('a'), same(DATE '2020-01-02'), word(-1.0), small(2.2)"
    row = lake.sql(query)
    assert [str(column.type) for column in row] == ["float", "int64", "string", "date32[day]", "string", "int8"]
    assert [str(column[0]) for column in row] == ["1.5", "7", "a", "2020-01-02", "down", "2"]
    assert lake.sql("SELECT count(*) FROM x WHERE positive(value)")[0][0].as_py() == (CELLS > 0).sum()


def test_null_and_nan_stay_apart(lake):
    lake.register_function("plus", np.add)
    lake.register_function("filled", np.nan_to_num)
    lake.register_function("masked", lambda values: np.ma.masked_less(values, 2))
    table = {"t": {"f": [1.0, None, np.nan, 4.0], "i": [1, 2, 3, None]}}
    rows = lake.sql("SELECT plus(f, i) AS a, filled(f) AS b, masked(i) AS c, plus(i, i) AS d FROM t", tables=table)
    assert str(list(rows.to_pydict().values())) == str(
        [[2.0, None, np.nan, None], [1.0, 0.0, 0.0, 4.0], [None, 2, 3, None], [2, 4, 6, None]]
    )

    ndlake.xarray.write(xr.Dataset({"t": ("lat", [1.0, np.nan, 3.0])}, {"lat": [0.0, 1, 2]}), lake, "air")
    assert lake.sql("SELECT avg(plus(t, lat)) FROM air")[0][0].as_py() == 3


def test_a_function_may_change_its_arguments(lake):
    lake.register_function("zeroed", lambda values: np.multiply(values, 0, out=values))
    np.testing.assert_array_equal(lake.sql_array("SELECT d0, d1, d2, zeroed(value) + value FROM x"), CELLS)


def test_snapshots_transactions_and_streams_have_the_function_and_pickles_do_not(lake):
    lake.register_function("twice", lambda values: 2 * values)
    with lake.commit() as tx:
        tx.sql("UPDATE x SET value = twice(value) WHERE d0 = 0")
    np.testing.assert_array_equal(lake["x"][0], 2 * CELLS[0])
    assert lake.at(1).sql_batches("SELECT twice(value) FROM x").read_all().num_rows == CELLS.size
    with pytest.raises(ndlake.QueryError, match="twice"):
        pickle.loads(pickle.dumps(lake)).sql("SELECT twice(1)")
    with pytest.raises(ndlake.QueryError, match="TEMP VIEW"):
        lake.sql("CREATE VIEW v AS SELECT twice(value) FROM x")


def test_failures_name_the_function_and_change_nothing(lake):
    lake.register_function("broken", lambda values: 1 // 0, returns=float)
    lake.register_function("short", np.sum)
    with pytest.raises(ndlake.QueryError, match=r"'broken' raised ZeroDivisionError.*test_sql_python_functions"):
        lake.sql("UPDATE x SET value = broken(value)")
    with pytest.raises(ndlake.QueryError, match="one value for each"):
        lake.sql("SELECT short(value) FROM x")
    with pytest.raises(ndlake.QueryError, match="cannot use a transaction"), lake.commit() as tx:
        lake.register_function("nosy", lambda values: values + tx["x"][0, 0, 0], returns=float)
        tx.sql("UPDATE x SET value = nosy(value)")
    assert lake.head().version.number == 1
    for name in ("avg", "sqrt", "two words"):
        with pytest.raises(ndlake.Error, match=name):
            lake.register_function(name, np.sum)
