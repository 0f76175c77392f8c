"""Queries that are too long, too large or endless end in a result or an error."""

import os
import re
import signal
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from harness import NDLAKE, PATIENCE, attempt, calling, isolated, started, wait_until

import ndlake

CHAINS = {
    "sum": lambda n: "SELECT value" + " + value" * n + " FROM x",
    "or": lambda n: "SELECT * FROM x WHERE d0 = 0" + " OR d0 = 1" * n,
    "concatenation": lambda n: "SELECT 'a'" + " || 'a'" * n,
    "cast": lambda n: "SELECT value" + "::INT" * n + " FROM x",
    "is null": lambda n: "SELECT value" + " IS NULL" * n + " FROM x",
    "union": lambda n: "SELECT 1" + " UNION ALL SELECT 1" * n,
    "except": lambda n: "SELECT 1" + " EXCEPT SELECT 2" * n,
    "join": lambda n: "SELECT 1 FROM x" + "".join(f" JOIN x x{index} USING (d0)" for index in range(n)),
    "comma join": lambda n: "SELECT 1 FROM x" + "".join(f", x x{index}" for index in range(n)),
    "argument": lambda n: "SELECT * FROM slice('x', '0', version => 1" + " * 1" * n + ")",
    "insert": lambda n: "INSERT INTO x VALUES (0, 1" + " + 1" * n + ")",
}
NESTS = {
    "parentheses": lambda n: "SELECT " + "(" * n + "1" + ")" * n,
    "unclosed": lambda n: "SELECT " + "(" * n,
    "calls": lambda n: "SELECT " + "abs(" * n + "1" + ")" * n,
    "arrays": lambda n: "SELECT " + "[" * n + "1" + "]" * n,
    "subqueries": lambda n: "SELECT * FROM (" * n + "SELECT 1" + ")" * n,
    "negations": lambda n: "SELECT " + "NOT " * n + "true",
}


@pytest.fixture
def small(path):
    ndlake.open(path).save({"x": np.array([1, 2, 3])})
    return path


@pytest.mark.parametrize(("kind", "length"), [*((kind, 2100) for kind in CHAINS), ("sum", 10**6), ("union", 10**5)])
def test_a_long_chain_is_refused(kind, length, small):
    result = attempt("sql", small, input=CHAINS[kind](length))
    assert result.returncode == 1 and re.search("2,?048", result.stderr), result.stderr[:300]
    assert len(result.stderr) < 2000 and len(ndlake.open(small).log()) == 1


@pytest.mark.parametrize("kind", NESTS)
def test_deep_nesting_is_refused(kind, small):
    result = attempt("sql", small, input=NESTS[kind](20_000))
    assert result.returncode == 1 and re.search("limit|2,?048", result.stderr, re.IGNORECASE), result.stderr[:300]


def ask_too_much(path):
    lake = ndlake.open(path)
    for chain in CHAINS.values():
        with pytest.raises(ndlake.InvalidError, match="2,?048"):
            lake.sql(chain(5000))
    for nest in NESTS.values():
        with pytest.raises(ndlake.InvalidError):
            lake.head().sql(nest(5000))
    assert lake.sql("SELECT sum(value) FROM x")[0].to_pylist() == [6]


def test_python_survives_what_is_refused(small):
    isolated(ask_too_much, small)


LONG_QUERIES = {
    "sum": ("SELECT value" + " + value" * 999 + " AS n FROM x WHERE d0 = 2", 3000),
    "list": (f"SELECT sum(value) AS n FROM x WHERE d0 IN ({', '.join(map(str, range(1, 20_001)))})", 5),
    "negative list": (f"SELECT sum(value) AS n FROM x WHERE -value IN ({', '.join(map(str, range(-3000, -1)))})", 5),
    "rows": (f"SELECT count(*) AS n FROM (VALUES {', '.join(['(1 + 1)'] * 3000)})", 3000),
    "text": (f"SELECT length('{'+(' * 5000}') AS n /* {'UNION ' * 5000} */", 10_000),
}


def ask_a_lot(path, kind):
    query, expected = LONG_QUERIES[kind]
    assert ndlake.open(path).sql(query).to_pylist() == [{"n": expected}]


@pytest.mark.parametrize("kind", LONG_QUERIES)
def test_a_long_query_within_the_limit_works(kind, small):
    isolated(ask_a_lot, small, kind)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """A lake with two million cells, which as rows take more than 32 MiB; and those cells."""
    path, cells = tmp_path_factory.mktemp("large") / "lake", np.random.default_rng(0).integers(2**21, size=(8, 2**18))
    with ndlake.open(path).commit() as tx:
        tx.write("x", cells, chunks=(1, 2**15), codec="raw")
    return path, cells


def within_budget(large, query, folder):
    """The columns of the result, and whether anything was spilled. Nothing may be left behind."""
    spill = folder / "spill"
    spill.mkdir()
    os.utime(spill, (0, 0))
    flags = ("--memory", "32MiB", "-o", folder / "out.parquet")
    result = attempt("sql", large[0], query, *flags, env={**os.environ, "TMPDIR": str(spill)})
    assert result.returncode == 0 and os.listdir(spill) == [], result.stderr
    return [column.to_numpy() for column in pq.read_table(folder / "out.parquet").columns], spill.stat().st_mtime > 0


def test_a_sort_spills(large, tmp_path):
    (d0, d1, values), has_spilled = within_budget(large, "SELECT * FROM x ORDER BY value", tmp_path)
    assert np.array_equal(values, np.sort(large[1], axis=None)) and np.array_equal(large[1][d0, d1], values)
    assert has_spilled


def test_a_sort_by_wide_keys_spills(large, tmp_path):
    (_, _, values), has_spilled = within_budget(large, "SELECT * FROM x ORDER BY d0 DESC, d1, value", tmp_path)
    assert np.array_equal(values, large[1][::-1].ravel()) and has_spilled


def test_many_groups_spill(large, tmp_path):
    query = "SELECT value, count(*), sum(d1) FROM x GROUP BY value"
    (values, counts, sums), has_spilled = within_budget(large, query, tmp_path)
    cells = large[1].ravel()
    assert np.array_equal(np.sort(values), np.unique(cells)) and np.array_equal(counts, np.bincount(cells)[values])
    assert np.array_equal(sums, np.bincount(cells, np.arange(cells.size) % 2**18)[values]) and has_spilled


def test_a_join_at_an_offset_fits(large, tmp_path):
    query = "SELECT count(*), sum(abs(a.value - b.value)) FROM x a JOIN x b ON a.d0 = b.d0 + 1 AND a.d1 = b.d1"
    [[count], [total]], _ = within_budget(large, query, tmp_path)
    steps = np.diff(large[1], axis=0)
    assert (count, total) == (steps.size, np.abs(steps).sum())


@pytest.mark.parametrize("aggregate", ["array_agg(value)", "median(value)", "array_agg(DISTINCT value)"])
def test_what_cannot_spill_names_the_budget(aggregate, large):
    query = f"SELECT {aggregate} FROM x"
    result = attempt("sql", large[0], query, "--memory", "8MiB")
    assert result.returncode == 1 and "memory budget" in result.stderr, result.stderr[:300]
    with pytest.raises(ndlake.InvalidError, match="memory budget"):
        ndlake.open(large[0], memory_budget=8 << 20).sql(query)


# Each has 2^36 pairs of rows, and gives no row until it has seen them all.
JOINS = {
    "cross": "SELECT max(a.value * b.value) FROM x a CROSS JOIN x b WHERE a.d0 = 0 AND b.d0 = 1",
    "nested loop": "SELECT a.d1 FROM x a JOIN x b ON a.value + b.value < -a.d1 WHERE a.d0 = 0 AND b.d0 = 1",
}


def join_until_interrupted(path, kind):
    lake = ndlake.open(path)
    assert lake.sql("SELECT 1").num_rows == 1
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        print(flush=True)
        lake.sql(JOINS[kind])
    assert lake.sql("SELECT count(*) FROM x")[0].to_pylist() == [2**21]


def interrupt_when_busy(process):
    """Presses Ctrl-C once, after a further second of processor time, and returns the errors."""

    def seconds():
        fields = Path(f"/proc/{process.pid}/stat").read_text().rsplit(")", 1)[1].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    start = seconds()
    wait_until(lambda: process.poll() is not None or seconds() > start + 1)
    process.send_signal(signal.SIGINT)
    return process.communicate(timeout=PATIENCE)[1]


@pytest.mark.parametrize("kind", JOINS)
def test_ctrl_c_stops_a_join_on_the_command_line(kind, large):
    with started(NDLAKE, "sql", large[0], JOINS[kind]) as process:
        assert "interrupted" in interrupt_when_busy(process) and process.returncode == 1


@pytest.mark.parametrize("kind", JOINS)
def test_ctrl_c_stops_a_join_in_python(kind, large):
    with started(*calling(join_until_interrupted, str(large[0]), kind)) as process:
        process.stdout.readline()
        errors = interrupt_when_busy(process)
    assert process.returncode == 0, errors
