"""The specification says what is written, and its rules for growth hold."""

import json
import re

import deltalake
import numpy as np
import pyarrow as pa
import pytest
import reader
import xxhash
from conftest import ROOT

import ndlake


def test_the_codec_examples_decode():
    rows = re.findall(
        r"^\| (?:([\d ]+) to )?([\d ]+) \| `(\w+)` \| `([\da-f ]+)` \|",
        (ROOT / "format-spec/README.md").read_text(),
        re.M,
    )
    assert len(rows) == 5
    for base, cells, codec, payload in rows:
        found = reader.decode_dense(
            {"codec": codec, "chunk": bytes.fromhex(payload)}, np.array(base.split(), "u2"), 3, 2, False
        )
        assert found.tolist() == list(map(int, cells.split()))


def test_the_schema_is_the_one_written(path):
    text = re.search(r"```schema\n(.*?)```", (ROOT / "format-spec/README.md").read_text(), re.S)[1]
    structs = dict(line.split(" = ") for line in re.sub(r"\n +", " ", text).splitlines())

    def stated(kind):
        if kind.startswith("["):
            return [stated(kind[1:-1])]
        if kind in structs:
            return tuple((name, stated(inner)) for name, inner in map(str.split, structs[kind].split(",")))
        return kind

    def written(kind):
        if isinstance(kind, str):
            return kind
        if kind["type"] == "array":
            return [written(kind["elementType"])]
        return tuple((field["name"], written(field["type"])) for field in kind["fields"])

    ndlake.open(path).save({"x": 1})
    assert written(json.loads(deltalake.DeltaTable(path).schema().to_json())) == stated("TABLE")


def test_unknown_columns_fields_and_partitions_are_ignored(path):
    ndlake.open(path).save({"x": np.arange(5)})
    schema, hint = pa.schema(deltalake.DeltaTable(path).schema().to_arrow()), pa.field("hint", pa.string())
    at = schema.get_field_index("version")
    schema = schema.set(at, pa.field("version", pa.struct([*schema[at].type, hint]))).append(hint)
    rows = [
        row | {"kind": "ftsf" if row["tensor_id"] else "meta", "hint": "later"}
        for row in reader.Lake(path).rows.values()
    ]
    next(row["version"] for row in rows if row.get("version"))["hint"] = "later"
    rows = pa.Table.from_pylist([*rows, rows[0] | {"kind": "later"}], schema)
    deltalake.write_deltalake(path, rows, mode="overwrite", schema_mode="merge")
    lake = ndlake.open(path)
    lake.save({"y": 2})
    lake.compact()
    assert lake["x"][...].tolist() == [0, 1, 2, 3, 4] and lake.verify()["damage"] == []
    assert sum("kind=later" in file for file in deltalake.DeltaTable(path).file_uris()) == 1


def test_another_writers_sums_and_a_later_dtype_leave_the_rest_readable(path):
    def rewrite(change):
        rows = [row | {"kind": "ftsf" if row["tensor_id"] else "meta"} for row in reader.Lake(path).rows.values()]
        (row,) = [row for row in rows if row.get("catalog")]
        change({entry["name"]: entry for entry in row["catalog"]["entries"]})
        covered = {name: 0 if name == "checksum" else row.get(name) for name in reader.RECORD}
        row["checksum"] = int(np.uint64(xxhash.xxh3_64_intdigest(reader.canonical(covered))).view(np.int64))
        schema = pa.schema(deltalake.DeltaTable(path).schema().to_arrow())
        deltalake.write_deltalake(path, pa.Table.from_pylist(rows, schema), mode="overwrite")
        return ndlake.open(path)

    def move_sum(steps):
        def change(tensors):
            tensors["old/x"]["map"]["entries"][0]["stats"][5] += steps

        return rewrite(change).verify()["damage"]

    ndlake.open(path).save({"old/x": np.linspace(0, 1, 7), "new": np.ones(2)})
    assert move_sum(1) == [] and "statistics" in move_sum(10**6)[0]["cause"]
    lake = rewrite(lambda tensors: tensors["new"].update(dtype="float128"))
    assert lake.keys() == ["new", "old/x"] and lake.load("old")["x"][-1] == 1
    assert lake.sql("SELECT count(*) FROM cells('old/*')")[0][0].as_py() == 7
    with pytest.raises(ndlake.InvalidError, match="newer ndlake"):
        lake["new"]
