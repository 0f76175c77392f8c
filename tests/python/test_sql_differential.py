"""Random queries on random lakes, beside DuckDB over the same rows. `NDLAKE_SQL_SEEDS=0:5000` tries more."""

import math
import os

import numpy as np
import pytest
from sql_worlds import world

FIRST, END = map(int, os.environ.get("NDLAKE_SQL_SEEDS", "0:48").split(":"))


class Draw:
    """Each method whose name begins with `query` makes one kind of query."""

    def __init__(self, random, table, other):
        self.random, self.table, self.other = random, table, other
        self.name, self.dims = table.name, table.dims

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def value(self):
        return self.pick(*self.table.values)

    def tame(self, value):
        """DuckDB's moments refuse NaN and infinities."""
        return f"{value} BETWEEN -999 AND 999"

    def expression(self):
        x, y = self.value(), self.value()
        return self.pick(
            *[x] * 4,
            f"{x} - 2 * {y}",
            f"abs({x})",
            f"-{x}",
            f"coalesce({x}, 3)",
            f"CASE WHEN {x} > 10 THEN {y} END",
            f"greatest({x}, 7)",
            f"nullif({x}, 0)",
        )

    def condition(self, depth=2, prefix=""):
        operator = self.pick("=", "<", "<=", ">", ">=", "<>")
        kind = self.random.integers(7 if depth else 5)
        if kind == 5:
            return f"NOT ({self.condition(depth - 1, prefix)})"
        if kind == 6:
            return f"({self.condition(depth - 1, prefix)} {self.pick('AND', 'OR')} {self.condition(depth - 1, prefix)})"
        if kind < 2 or not self.dims:
            value = prefix + self.pick(*self.table.values[:3])
            return self.pick(*[f"{value} {operator} {self.pick(0, 5, 12.25, 30, -3)}"] * 4, f"{value} IS NOT NULL")
        axis = self.random.integers(len(self.dims))
        dim, negation = prefix + self.dims[axis], self.pick("", "", "NOT ")
        low, high = (self.pick(*self.table.literals[axis]) for _ in range(2))
        return self.pick(
            f"{dim} {operator} {low}",
            f"{dim} {negation}BETWEEN {low} AND {high}",
            f"{dim} {negation}IN ({low}, {high}{self.pick('', '', '', ', NULL')})",
        )

    def where(self):
        return self.pick("true", self.condition(), self.condition())

    def keys(self):
        axes = self.random.permutation(len(self.dims))[: self.random.integers(len(self.dims) + 1)]
        return [self.pick(self.dims[axis], self.dims[axis], *self.table.keys[axis]) for axis in axes]

    def aggregate(self):
        call = f"{self.pick('sum', 'avg', 'min', 'max', 'count')}({self.expression()})"
        return self.pick(call, call, call, f"{call} FILTER (WHERE {self.condition(0)})")

    def grouped(self, keys, calls, where):
        by = f"GROUP BY {', '.join(keys)}" if keys else ""
        return f"SELECT {', '.join(keys + calls)} FROM {self.name} WHERE {where} {by}"

    def cells(self, *more):
        return ", ".join([*self.dims, *more])

    def query_rows(self):
        return f"SELECT {self.cells(self.expression())} FROM {self.name} WHERE {self.where()}"

    def query_totals(self):
        calls = [f"{self.aggregate()} AS c{number}" for number in range(2)]
        return self.grouped(self.keys(), [*calls, "count(*)"], self.where())

    def query_histogram(self):
        key = self.pick(self.value(), f"floor({self.value()} / 8.0)", f"{self.value()} > 9")
        return self.grouped([key, *self.keys()[:1]], ["count(*)", self.aggregate()], self.where())

    def query_statistics(self):
        x, y = self.value(), self.value()
        other = f"{y} * {y} - 3 * {x}"
        call = self.pick(
            *(f"{name}({x})" for name in ("var_samp", "stddev_pop", "median", "skewness", "kurtosis")),
            *(f"{name}({other}, {x})" for name in ("covar_pop", "corr", "regr_slope", "regr_intercept")),
            f"quantile_cont({x}, 0.25)",
            f"quantile_disc({x}, 0.75)",
            f"count(DISTINCT {x})",
        )
        # Where a statistic is undefined, DuckDB gives NaN for some and NULL for others.
        defined = f"CASE WHEN var_pop({x}) > 1e-9 AND var_pop({other}) > 1e-9 AND count({other}) > 3 THEN {call} END"
        return self.grouped(self.keys()[:1], [defined], f"{self.tame(x)} AND {self.tame(y)} AND {self.where()}")

    def query_top(self):
        order = f"{self.pick('ASC', 'DESC')} {self.pick('', '', 'NULLS FIRST')}"
        return f"SELECT {self.expression()} AS x FROM {self.name} WHERE {self.where()} ORDER BY x {order} LIMIT 3"

    def query_partitions(self):
        keys = self.keys()
        total = f"{self.aggregate()} OVER ({'PARTITION BY ' + ', '.join(keys) if keys else ''})"
        return f"SELECT {self.cells(f'{self.value()} - {total}')} FROM {self.name} WHERE {self.where()}"

    def over(self):
        along = self.pick(*self.dims)
        others = [dim for dim in self.dims if dim != along]
        return f"{'PARTITION BY ' + ', '.join(others) if others else ''} ORDER BY {along} {self.pick('', '', 'DESC')}"

    def query_frames(self):
        if not self.dims:
            return self.query_rows()
        ends = [
            "UNBOUNDED PRECEDING",
            "3 PRECEDING",
            "1 PRECEDING",
            "CURRENT ROW",
            "2 FOLLOWING",
            "UNBOUNDED FOLLOWING",
        ]
        start = self.random.integers(5)
        frame = f"ROWS BETWEEN {ends[start]} AND {ends[self.random.integers(max(start, 1), 6)]}"
        x = self.value()
        call = self.pick(
            *[f"{self.aggregate()} OVER ({self.over()} {self.pick(frame, frame, '')})"] * 4,
            f"{self.pick('first_value', 'last_value')}({x}) OVER ({self.over()} {frame})",
            f"{x} - {self.pick('lag', 'lead')}({x}{self.pick('', ', 2', ', 1, 7')}) OVER ({self.over()})",
            f"{self.pick('row_number', 'rank')}() OVER ({self.over()})",
        )
        query = f"SELECT {self.cells(f'{call} AS x', f'{x} AS y')} FROM {self.name} WHERE {self.where()}"
        return self.pick(query, query, f"SELECT {self.dims[0]}, max(x), count(y) FROM ({query}) GROUP BY 1")

    def query_scalar_subquery(self):
        x = self.value()
        column = self.pick(x, *self.dims)
        inner = f"SELECT {self.pick('min', 'max')}({column}) FROM {self.name} WHERE {x} > 3 AND {self.where()}"
        return f"SELECT {self.cells(x)} FROM {self.name} WHERE {column} {self.pick('=', '<', '>=')} ({inner})"

    def query_among(self):
        x = self.value()
        column = self.pick(x, *self.dims * 3)
        inner = f"SELECT {column} FROM {self.name} WHERE {x} > 20 AND {self.where()}"
        test = self.pick("IN", "IN", "NOT IN", ">= ALL", "< ANY", "= ANY")
        return f"SELECT count({x}), sum({x}) FROM {self.name} WHERE {column} {test} ({inner})"

    def query_totals_of_totals(self):
        keys = self.keys()
        named = [f"{key} AS k{number}" for number, key in enumerate(keys)]
        columns = ", ".join([*named, f"{self.aggregate()} AS x"])
        inner = f"SELECT {columns} FROM {self.name} WHERE {self.where()} GROUP BY ALL"
        return f"SELECT {'k0, ' if keys else ''}max(x), avg(x), count(*) FROM ({inner}) GROUP BY ALL"

    def query_join(self):
        if not self.dims:
            return self.query_totals()
        x, y = self.pick(*self.table.values[:3]), self.pick(*self.table.values[:3])
        offset = self.pick("", "", " + 1", " - 2") if self.dims[-1] in ("d0", "d1", "d2", "d3", "d4", "n") else ""
        on = " AND ".join(f"p.{dim} = q.{dim}" for dim in self.dims) + offset
        joined = f"{self.name} p {self.pick('', '', 'LEFT')} JOIN {self.other} q ON {on}"
        where = f"{self.pick('true', self.condition(1, 'p.'))} AND {self.pick('true', self.condition(0, 'q.'))}"
        selected = self.pick(f"p.{self.dims[0]}, sum(p.{x} * q.{y}), count(*)", f"q.{self.dims[-1]}, p.{x}, q.{y}")
        return f"SELECT {selected} FROM {joined} WHERE {where} {'GROUP BY 1' if 'sum' in selected else ''}"

    def query_anomaly(self):
        keys, x = self.keys(), self.value()
        if not keys:
            return self.query_partitions()
        named = ", ".join(f"{key} AS k{number}" for number, key in enumerate(keys))
        normals = f"SELECT {named}, max({x}) AS m FROM {self.name} WHERE {self.where()} GROUP BY ALL"
        on = " AND ".join(f"({key}) = k{number}" for number, key in enumerate(keys))
        return f"SELECT {self.cells(f'{x} - m')} FROM {self.name} JOIN ({normals}) normals ON {on}"

    def query_ranges(self):
        if not self.dims:
            return self.query_rows()
        axis, x = self.random.integers(len(self.dims)), self.value()
        cast = "::timestamp" if self.dims[axis] == "time" else "::double" if self.dims[axis] == "lat" else ""
        ends = [[self.pick(*self.table.literals[axis]) + cast for _ in range(2)] for _ in range(3)]
        ranges = ", ".join(f"({number}, {low}, {high})" for number, (low, high) in enumerate(ends))
        joined = f"{self.name} JOIN (VALUES {ranges}) r(id, low, high) ON {self.dims[axis]} BETWEEN low AND high"
        return f"SELECT id, sum({x}), count({x}) FROM {joined} GROUP BY id"

    def query_lists(self):
        if not self.dims:
            return self.query_rows()
        along = self.pick(*self.dims)
        call = f"array_agg({self.value()} ORDER BY {along} {self.pick('', 'DESC')})"
        return self.grouped([dim for dim in self.dims if dim != along], [call], self.where())


KINDS = [name for name in vars(Draw) if name.startswith("query")]


def comparable(item):
    """A key by which equal rows sort alike."""
    if isinstance(item, list):
        return (4, [comparable(inner) for inner in item])
    if item is None:
        return (0, 0)
    if isinstance(item, str) or hasattr(item, "year"):
        return (3, str(item)[:10] if hasattr(item, "year") else item)
    return (2, 0) if math.isnan(item) else (1, float(f"{float(item):.6g}"))


def are_close(ours, theirs):
    if ours[0] == theirs[0] == 1:
        return math.isclose(ours[1], theirs[1], rel_tol=2e-5, abs_tol=1e-6)
    return ours == theirs


def rows_of(table):
    return sorted(
        [comparable(item) for item in row] for row in zip(*(own.to_pylist() for own in table.columns), strict=True)
    )


@pytest.mark.parametrize("seed", range(FIRST, END))
def test_random_queries_equal_duckdb(path, seed):
    random = np.random.default_rng(seed)
    lake, reference, tables = world(random, path, rank=seed % 6)
    for kind in KINDS:
        for table, other in zip(tables, "bag", strict=True):
            query = getattr(Draw(random, table, other), kind)()
            expected = rows_of(reference.sql(query).to_arrow_table())
            try:
                found = rows_of(lake.sql(query))
            except Exception as error:
                raise AssertionError(f"{query}: {error}") from None
            pairs = zip(found, expected, strict=False)
            differing = next(((a, b) for a, b in pairs if not all(map(are_close, a, b))), None)
            assert (len(found), differing) == (len(expected), None), query
