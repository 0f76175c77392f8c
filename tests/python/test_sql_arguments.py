"""What the arguments of table functions select, and the columns of results."""

import json

import numpy as np
import pytest
from conftest import run

import ndlake


def values(lake, query):
    return lake.sql(query)["value"].to_pylist()


def test_a_time_is_looked_up_in_each_lake(path):
    lake, other = ndlake.open(path), ndlake.open("other")
    lake.save({"x": 0})
    for step in (1, 2, 3):
        other.save({"x": step})
    assert values(lake, "SELECT value FROM cells('x', lakes => ['other'], as_of => '2999-01-01')") == [3]


def test_history_has_the_cells_that_were_cut_off(path):
    lake = ndlake.open(path)
    lake.save({"t": np.arange(1, 5)})
    with lake.commit() as tx:
        tx["t"].resize([2])
    assert sorted(values(lake, "SELECT value FROM history('t')")) == [1, 1, 2, 2, 3, 4]
    assert values(lake, "SELECT value FROM history('t', '3')") == [4]


def test_named_arguments_and_arrays(path):
    lake = ndlake.open(path)
    for step in (1, 2):
        with lake.commit() as tx:
            tx.write("value", np.full((2, 2), step), dims=["y", "x"])
    assert values(lake, "SELECT value FROM slice(tensor => 'value', selection => '0, 0', version => 1)") == [1]
    assert lake.sql("SELECT * FROM dataset(version => 1)")[2].to_pylist() == [1] * 4
    for array in ("[]", "[[0, 1], [1, 0]]"):
        with pytest.raises(ndlake.InvalidError, match="must have items"):
            lake.sql(f"SELECT * FROM slice('value', {array})")


def test_no_column_of_a_join_is_lost(path):
    ndlake.open(path).save({"a": [1], "b": [2]})
    rows = json.loads(run("sql", path, "SELECT * FROM a JOIN b USING (d0)", "--json").stdout)
    assert rows == [{"d0": 0, "value": 1, "value_2": 2}]
