"""The decoder without I/O, on rows that delta-rs has read."""

import json

import numpy as np
import pyarrow as pa
import pytest
import reader
import samples
from conftest import run, same
from deltalake import DeltaTable

import ndlake


class Rows:
    """A lake's table in memory, and its trees, followed as the specification says."""

    def __init__(self, path):
        self.table = DeltaTable(path).to_pyarrow_table()
        keys = zip(self.table["write_id"].to_pylist(), self.table["ordinal"].to_pylist(), strict=True)
        self.numbers = {key: number for number, key in enumerate(keys)}

    def number(self, key):
        return self.numbers[key["write_id"], key["ordinal"]]

    def entries(self, node, column):
        pages = (self.table[column][self.number(child["page"])].as_py() for child in node["pages"] or [])
        return (node["entries"] or []) + [entry for page in pages for entry in self.entries(page, column)]

    def tensors(self, number):
        (version,) = [row for row in self.table["version"].drop_null().to_pylist() if row["number"] == number]
        catalog = self.table["catalog"][self.number(version["catalog"])].as_py()
        return {entry["name"]: entry for entry in self.entries(catalog, "catalog")}

    def chunks(self, tensor):
        """The origin of each chunk, and its rows with the newest first."""
        for entry in self.entries(tensor["map"], "chunk_map"):
            origin = reader.unshifted(tensor, entry["origin"] or [])
            own = self.number(entry["row"])
            bases = map(self.number, self.table["chain"][own].as_py() or [])
            yield origin, self.table.take([own, *bases])

    def read(self, tensor):
        """The tensor's cells as Arrow has them, by their indices."""
        parts = [ndlake.decoder.decode_chunk(tensor, rows, origin) for origin, rows in self.chunks(tensor)]
        return pa.concat_tables(parts)


def check(rows, version, arrays):
    tensors = rows.tensors(version)
    for name, expected in arrays.items():
        cells = rows.read(tensors[name])
        values = cells["value"].combine_chunks()
        at = tuple(column.to_numpy() for column in cells.columns[:-1])
        wanted = np.atleast_1d(expected[at])
        if expected.dtype.kind == "c":
            assert same(values.field("re").to_numpy(), wanted.real) and same(values.field("im").to_numpy(), wanted.imag)
        elif expected.dtype == "m8[6h]":
            # Arrow has seconds, and NULL for what those cannot hold.
            ticks = wanted.view("i8").tolist()
            assert values.cast("int64").to_pylist() == [t * 21600 if abs(t * 21600) < 2**63 else None for t in ticks]
        elif values.type == pa.float32() and expected.dtype != "f4":
            assert np.array_equal(values.to_numpy(), wanted.astype("f4"), equal_nan=True), name
        else:
            assert same(values.to_numpy(zero_copy_only=False), wanted), name
        unlisted = np.ones(expected.shape, bool)
        unlisted[at] = False
        assert {cell.tobytes() for cell in expected[unlisted]} <= {tensors[name]["fill"]}, name


@pytest.mark.parametrize("build", [samples.build, samples.build_open])
def test_every_codec_and_layout_before_and_after_compaction(build, path):
    states, codecs = build(path), set()
    for _ in range(2):
        rows = Rows(path)
        codecs |= set(rows.table["codec"].drop_null().to_pylist())
        for version, arrays in states.items():
            check(rows, version, arrays)
        ndlake.open(path).compact()
    dense = (
        {"values", "updates"}
        if build is samples.build_open
        else {"raw", "tiles", "patch", "subtract", "cells", "changes"}
    )
    assert codecs >= dense


@pytest.fixture
def chain(path):
    """A tensor's entry, and the rows of its one chunk: a delta, and the whole row that it stands on."""
    lake, cells = ndlake.open(path), np.random.default_rng(0).random(500)
    lake.save({"x": cells})
    with lake.commit() as tx:
        tx["x"][3] = 7
    rows = Rows(path)
    tensor = rows.tensors(2)["x"]
    ((_, own),) = rows.chunks(tensor)
    assert own.num_rows == 2 and ndlake.decoder.decode_chunk(tensor, own, [0])["value"][3].as_py() == 7
    return tensor, own


def replaced(table, name, values):
    return table.set_column(table.column_names.index(name), name, pa.array(values, table[name].type))


def test_damage_is_an_error(chain):
    tensor, rows = chain
    delta, whole = rows["chunk"].to_pylist()
    for damaged, message in [
        (rows.slice(0, 1), "missing"),
        (rows.slice(0, 0), "no row"),
        (replaced(rows, "chunk", [delta, whole[:-1] + bytes([whole[-1] ^ 1])]), "checksum"),
        (replaced(rows, "extent", [[499], [500]]), "checksum"),
        (rows.drop_columns("checksum"), "checksum"),
    ]:
        with pytest.raises(ndlake.DamagedError, match=message):
            ndlake.decoder.decode_chunk(tensor, damaged, [0])
    for wrong in ({"dtype": "int8"}, {"layout": "bsgs"}, {"grid": [7]}, {"shape": [2, 250]}):
        with pytest.raises(ndlake.Error):
            ndlake.decoder.decode_chunk(tensor | wrong, rows, [0])
    with pytest.raises(ndlake.InvalidError, match="begins at"):
        ndlake.decoder.decode_chunk(tensor, rows, [1])


def test_a_linked_chunk_is_an_error(path):
    np.save("x.npy", np.arange(3000.0))
    run("import", path, "x.npy", "--link")
    rows = Rows(path)
    with pytest.raises(ndlake.InvalidError, match="linked.*materialize"):
        rows.read(rows.tensors(1)["x"])


def test_the_command_answers_each_line_even_if_it_is_no_request():
    answers = run("decode", input="{}\nnonsense\n").stdout.splitlines()
    assert ["no request of a view" in json.loads(line)["error"] for line in answers] == [True, True]
