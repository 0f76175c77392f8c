"""Random lakes, and DuckDB tables with the rows that SQL should see in them. NumPy alone works those rows out."""

from dataclasses import dataclass

import duckdb
import numpy as np
import pyarrow as pa

import ndlake

DIMS = ["time", "lat", "level", "site", "n"]


@dataclass
class Table:
    name: str
    dims: list[str]
    #: For each dimension, literals that lie among its steps.
    literals: list[list[str]]
    #: Expressions of each dimension that several steps share.
    keys: list[list[str]]
    values: list[str]


def _quarters(random, shape, dtype):
    """Sums of these are exact in any order."""
    cells = random.integers(0 if dtype == "u1" else -40, 160, shape)
    return np.asarray(cells / 4 if dtype[0] == "f" else cells, dtype)


def _storing(random, shape):
    layout = str(random.choice(["ftsf", "ftsf", "bsgs", "csf", "auto"])) if shape else "ftsf"
    chunks = tuple(int(random.integers(1, max(length, 1) + 1)) for length in shape)
    return {"layout": layout, "chunks": chunks} if layout in ("ftsf", "bsgs") else {"layout": layout}


def _indices(shape):
    return np.indices(shape).reshape(len(shape), int(np.prod(shape)))


def _tensor(random, tx, name, shape):
    dtype = str(random.choice(["f8", "f4", "f4", "i2", "u1", "i8"]))
    cells = _quarters(random, shape, dtype)
    cells[random.random(shape) < random.choice([0, 0.3, 0.9])] = 0
    if dtype[0] == "f" and random.random() < 0.4:
        odd = random.random(shape) < 0.05
        cells[odd] = random.choice([np.nan, -np.nan, np.inf, -np.inf], int(odd.sum()))
    storing = _storing(random, shape)
    tx.write(name, cells, **storing)
    flat = cells.ravel()
    is_listed = flat != 0 if storing["layout"] in ("bsgs", "csf") else np.ones(flat.size, bool)
    columns = {f"d{axis}": index[is_listed] for axis, index in enumerate(_indices(shape))}
    wide = flat if dtype[0] == "f" else flat.astype("i8")
    return pa.table(columns | {"value": pa.array(wide[is_listed], from_pandas=False)})


def _coordinates(random, tx, shape):
    """The labels of each dimension, as SQL shows them."""
    shown = []
    for dim, length in zip(DIMS, shape, strict=False):
        steps = np.arange(length)
        if dim == "time":
            days = np.cumsum(random.integers(1, 40, length))
            tx.write("g/time", days, dims=[dim], attrs={"units": "days since 2023-12-01"})
            shown.append((np.datetime64("2023-12-01") + days).astype("M8[us]"))
        elif dim == "lat":
            tx.write("g/lat", np.float32(60.1 - 10 * steps), dims=[dim])
            shown.append(np.round(60.1 - 10 * steps, 1))
        elif dim == "level":
            shown.append(random.permutation(length) * 100)
            tx.write("g/level", shown[-1], dims=[dim])
        elif dim == "site":
            shown.append(np.array(list("qwertzuiopas"))[:length])
            tx.write("g/site", shown[-1], dims=[dim])
        else:
            shown.append(steps)
    return shown


def _group(random, tx, shape):
    dims = DIMS[: len(shape)]
    shown = _coordinates(random, tx, shape)
    columns = {dim: labels[index] for dim, labels, index in zip(dims, shown, _indices(shape), strict=True)}

    def gaps():
        return np.asarray(random.random(shape) < random.choice([0, 0.2, 0.7]))

    packed, is_missing = _quarters(random, shape, "i2"), gaps()
    packing = {"scale_factor": 0.25, "add_offset": 5.0, "_FillValue": np.int16(-999)}
    tx.write(
        "g/t", np.where(is_missing, -999, packed).astype("i2"), dims=dims, attrs=packing, **_storing(random, shape)
    )
    columns["t"] = pa.array((packed * 0.25 + 5).ravel(), mask=is_missing.ravel())

    floats, is_missing = _quarters(random, shape, "f4"), gaps()
    tx.write("g/u", np.where(is_missing, np.nan, floats).astype("f4"), dims=dims, **_storing(random, shape))
    columns["u"] = pa.array(floats.ravel(), mask=is_missing.ravel())

    counts, is_missing = _quarters(random, shape, "u1"), gaps()
    tx.write("g/k", np.where(is_missing, 255, counts).astype("u1"), dims=dims, attrs={"_FillValue": np.uint8(255)})
    columns["k"] = pa.array(counts.astype("i8").ravel(), mask=is_missing.ravel())

    surface = _quarters(random, shape[1:], "f8")
    tx.write("g/w", surface, dims=dims[1:])
    columns["w"] = np.broadcast_to(surface, shape).ravel()

    def literal(label):
        return f"'{label}'" if label.dtype.kind in "MU" else str(label)

    keys = {
        "time": ["month(time)", "date_trunc('quarter', time)", "year(time)"],
        "lat": ["lat > 45", "floor(lat / 25)"],
        "level": ["level % 300"],
        "site": ["site < 'r'"],
        "n": ["n / 2", "n % 2"],
    }
    literals = [[literal(label) for label in labels] or ["NULL"] for labels in shown]
    return pa.table(columns), Table("g", dims, literals, [keys[dim] for dim in dims], ["t", "u", "k", "(u * w)"])


def world(random, path, rank):
    """A lake with two tensors `a` and `b` of one shape and a group `g`, the same in DuckDB, and their descriptions."""
    longest = [0, 12, 12, 8, 5, 4][rank]
    shape = tuple(int(length) for length in random.integers(random.random() > 0.03, longest + 1, rank))
    lake, reference = ndlake.open(path), duckdb.connect(config={"threads": 1})
    reference.sql("SET integer_division = true")
    with lake.commit() as tx:
        rows = {name: _tensor(random, tx, name, shape) for name in "ab"}
        rows["g"], group = _group(random, tx, shape)
    for name, table in rows.items():
        reference.from_arrow(table).create(name)
    dims = [f"d{axis}" for axis in range(rank)]
    literals = [[str(index) for index in range(-1, length + 1)] for length in shape]
    keys = [[f"{dim} / 2", f"{dim} % 3"] for dim in dims]
    return lake, reference, [Table(name, dims, literals, keys, ["value"]) for name in "ab"] + [group]
