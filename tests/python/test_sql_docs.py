"""The SQL pages: both sides of the table for xarray's users agree, and the list of functions is complete."""

import re

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from conftest import ROOT
from doc_examples import examples

import ndlake

SQL = ROOT / "docs/sql.md"
FUNCTIONS = ROOT / "docs/sql-functions.md"
SOURCE = ROOT / "datafusion-provider/src"


def translations():
    """The task, the Python and the SQL of each row of the table."""
    section = SQL.read_text().split("\n## From xarray and NumPy to SQL\n")[1].split("\n## ")[0]
    _header, _rule, *rows = [line for line in section.splitlines() if line.startswith("|")]
    cells = [re.fullmatch(r"\| (.+) \| `(.+)` \| `(.+)` \|", row).groups() for row in rows]
    return [pytest.param(python, sql, id=task) for task, python, sql in cells]


@pytest.fixture
def names(path):
    """The variables of the page's first example, which makes the lake, and the array `w`."""
    names = {}
    exec(examples(SQL)[0].code, names)
    return names | {"w": names["lake"]["weights"][...].copy()}


def assert_same_cells(table, expected):
    """The table has a column for each dimension and then the values. A NumPy array has no labels to compare."""
    frame = table.rename_columns([f"c{number}" for number in range(table.num_columns)]).to_pandas()
    *dims, value = frame.columns
    found = xr.DataArray.from_series(frame.set_index(dims)[value].sort_index())
    assert len(frame) == expected.size and found.shape == expected.shape
    if isinstance(expected, xr.DataArray):
        for own, other in zip(found.dims, expected.dims, strict=True):
            np.testing.assert_array_equal(found[own], expected[other])
    if pd.api.types.is_datetime64_dtype(expected.dtype):
        np.testing.assert_array_equal(found, expected)
    else:
        np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize(("python", "sql"), translations())
def test_sql_gives_what_xarray_and_numpy_give(python, sql, names):
    lake = names["lake"]
    if sql.startswith("SELECT"):
        assert_same_cells(lake.sql(sql), eval(python, names))
        return
    before = lake.head().version.number
    lake.sql(sql)
    exec(python, names)
    assert lake.head().version.number == before + 1
    assert_same_cells(lake.sql("SELECT * FROM air"), names["ds"].t)
    assert_same_cells(lake.sql("SELECT * FROM weights"), names["w"])


def quoted_in(pattern, file):
    return {name for found in re.findall(pattern, file.read_text()) for name in re.findall(r'"(\w+)"', found)}


def test_every_table_function_has_a_signature_and_an_example():
    registered = quoted_in(r"const NAMES[^=]*=[^;]*", SOURCE / "functions/call.rs")
    assert registered == set(re.findall(r"^#+ `(\w+)\(", FUNCTIONS.read_text(), re.M))
    shown = "".join(example.code for example in examples(FUNCTIONS) if example.language == "sql" and example.output)
    assert [name for name in registered if f"FROM {name}(" not in shown] == []


def test_every_other_function_is_listed():
    """DataFusion describes each of its own functions, so one without a description is ndlake's."""
    query = (
        "SELECT routine_name FROM information_schema.routines WHERE description IS NULL AND function_type <> 'TABLE'"
    )
    own = set(ndlake.sql(query)[0].to_pylist())
    aliases = {name for file in SOURCE.rglob("*.rs") for name in quoted_in(r"with_aliases\([^)]*", file)}
    first_cells = "".join(re.findall(r"^\| (`.*?) \|", FUNCTIONS.read_text(), re.M))
    # The parser calls `ndlake_signed` for a minus sign, and users do not.
    assert (own | aliases) - {"ndlake_signed"} == set(re.findall(r"`(\w+)\(", first_cells))
