"""Tables with awkward values, and seeded queries of them in Spark's SQL."""

import decimal
import math
from datetime import datetime

import numpy as np
import pyarrow as pa

INT64_MAX = 2**63 - 1


def build(lake):
    """Writes the tables, and returns their names."""
    random = np.random.default_rng(0)
    shape, dims = (12, 6, 5), ["time", "lat", "x"]

    def floats(shape):
        cells = random.integers(-40, 40, shape) / 4
        odd = random.choice([np.nan, np.inf, -np.inf, -0.0], shape)
        return np.where(random.random(shape) < 0.04, odd, cells)

    packed = random.integers(-30, 30, shape).astype("i2")
    packed[random.random(shape) < 0.1] = packed[:4, :3] = -999
    sparse = np.where(random.random((30, 40)) < 0.1, random.integers(-9, 9, (30, 40)), 0)
    with lake.commit() as tx:
        tx.write("g/time", np.arange(12) * 500, dims=["time"], attrs={"units": "hours since 1969-09-01"})
        tx.write("g/lat", np.float32([60.1, 30, 0, -0.5, -30, -60.1]), dims=["lat"])
        tx.write("g/u", floats(shape).astype("f4"), dims=dims, chunks=(4, 3, 5))
        tx.write("g/sst", packed, dims=dims, chunks=(4, 3, 2), attrs={"scale_factor": 0.5, "_FillValue": -999})
        tx.write("g/flag", random.integers(0, 256, shape[1:]).astype("u1"), dims=dims[1:])
        tx.write("g/name", np.array(["a", "B", "é", "", "a'b"]), dims=["x"])
        tx.write("floats", floats((20, 9)), chunks=(3, 4))
        tx.write("longs", random.choice([INT64_MAX, INT64_MAX - 5, 3, 0], (8, 6)), chunks=(2, 6))
        tx.write("huge", random.choice(np.uint64([2**64 - 1, 2**63, 7]), (5, 4)), chunks=(2, 2))
        tx.write("bits", random.random((7, 9)) < 0.5, chunks=(2, 9))
        tx.write("stamps", random.choice(np.array(["1960-05-05", "2020", "NaT"], "M8[s]"), (6, 3)), chunks=(2, 3))
        tx.write("blocks", sparse.astype("i4"), layout="bsgs", chunks=(4, 8))
        tx.write("ranges", sparse.astype("f4"), layout="csf", axis_order=(1, 0))
    return ["g", "g", "g", "floats", "longs", "huge", "bits", "stamps", "blocks", "ranges"]


def in_sparks_types(table):
    def wider(kind):
        if pa.types.is_timestamp(kind):
            return pa.timestamp("us")
        return {pa.uint8(): pa.int16(), pa.uint64(): pa.decimal128(20)}.get(kind, kind)

    return table.cast(pa.schema([(field.name, wider(field.type)) for field in table.schema]))


def literal(value, kind):
    if value is None:
        return "NULL"
    if isinstance(value, float):
        return f"CAST('{str(value).replace('inf', 'Infinity').replace('nan', 'NaN')}' AS {kind})"
    if isinstance(value, datetime):
        return f"{kind} '{value}'"
    if isinstance(value, str):
        return "'{}'".format(value.replace("'", "\\'"))
    return str(value)


class Queries:
    """Draws queries of one table. `{}` stands for its name."""

    def __init__(self, random, rows):
        self.random = random
        self.values = rows.to_pydict()
        self.types = dict(zip(rows.column_names, rows.schema.types, strict=True))

    def column(self, *tests):
        names = [name for name, kind in self.types.items() if not tests or any(test(kind) for test in tests)]
        return self.random.choice(names) if names else None

    def value(self, name):
        value = self.random.choice(self.values[name])
        if isinstance(value, float):
            value = self.random.choice([value, value, value, value + 0.1, math.nan, 0.0])
            return literal(value, self.random.choice(["DOUBLE", "FLOAT"]))
        return literal(value, self.random.choice(["TIMESTAMP", "TIMESTAMP_NTZ"]))

    def number(self):
        name = self.column(pa.types.is_integer, pa.types.is_floating)
        forms = ["{}", "{}", "{} * 2", "{} - 3", "abs({})", "{} % 3", "{} / 4", "double({})", "coalesce({}, 1)"]
        # Spark may or may not come to an overflow in a row that another filter rules out.
        is_huge = INT64_MAX in self.values[name]
        return self.random.choice(forms[:1] + forms[3:] if is_huge else forms).format(name)

    def condition(self, depth=2):
        pick, name = self.random.choice, self.column()
        operator = pick(["=", "<>", "<", "<=", ">", ">=", "<=>"])
        forms = [
            lambda: f"{name} {operator} {self.value(name)}",
            lambda: f"{name} {operator} {self.value(name)}",
            lambda: f"{name} BETWEEN {self.value(name)} AND {self.value(name)}",
            lambda: f"{name} IN ({', '.join(self.value(name) for _ in range(pick([2, 3, 30])))})",
            lambda: f"{name} IS {pick(['', 'NOT '])}NULL",
            lambda: f"{self.number()} {operator} {pick([self.number(), '1', '2.5'])}",
            lambda: f"{self.key()} IS NOT NULL AND hash({name}) % 5 <> 0",
        ]
        if depth:
            forms += [lambda: f"({self.condition(depth - 1)}) {pick(['AND', 'OR'])} ({self.condition(depth - 1)})"] * 3
            forms.append(lambda: f"NOT ({self.condition(depth - 1)})")
        return pick(forms)()

    def key(self):
        time = self.column(pa.types.is_timestamp)
        forms = [self.column(), self.column(), f"{self.column(pa.types.is_integer)} % 3"]
        if time:
            forms += [f"{part}({time})" for part in self.random.sample(["month", "year", "to_date", "hour"], 2)]
        return self.random.choice(forms)

    def aggregate(self):
        pick = self.random.choice
        summable = self.column(pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal)
        return pick(
            [
                "count(*)",
                f"{pick(['count', 'min', 'max'])}({self.column()})",
                f"{pick(['sum', 'avg', 'try_sum', 'min', 'max'])}({self.number()})",
                f"{pick(['sum', 'avg'])}({summable})",
                f"sum(CASE WHEN {self.condition(0)} THEN 1 ELSE 0 END)",
            ]
        )

    def draw(self):
        pick = self.random.choice
        where = pick(["", f" WHERE {self.condition()}", f" WHERE {self.condition()}"])
        if self.random.random() < 0.4:
            return f"SELECT {pick(['*', self.column(), f'DISTINCT {self.key()}'])} FROM {{}}{where}"
        keys = [self.key() for _ in range(pick([0, 1, 1, 2]))]
        columns = ", ".join(keys + [self.aggregate() for _ in range(pick([1, 2, 3]))])
        return f"SELECT {columns} FROM {{}}{where}" + (f" GROUP BY {', '.join(keys)}" if keys else "")


def comparable(rows):
    """Rows in one order, with floats rounded, since the order of summing is free."""

    def plain(value):
        if isinstance(value, float | decimal.Decimal):
            return f"{value + 0:.11g}" if isinstance(value, float) else str(value.normalize())
        return repr(value)

    return sorted([plain(value) for value in row] for row in rows)
