"""Strings, bytes and narrow floats have all that other cells have; attributes keep their types."""

import ml_dtypes
import numpy as np
import pyarrow as pa
import pytest
import reader
import safetensors.torch
import torch
from conftest import run, same

import ndlake

WORDS = ["", "a", "zero\0", "Zürich", "日本語", "🙂" * 40, "line\nbreak", "'; DROP"]


def texts(random, shape, dtype):
    words = np.array(WORDS if dtype == "string" else [b"\xff\0", *(word.encode() for word in WORDS)], object)
    return words[random.integers(len(words), size=shape)]


@pytest.mark.parametrize("dtype", ["string", "bytes"])
def test_every_version_equals_numpy_before_and_after_compaction(path, dtype):
    random, lake = np.random.default_rng(1), ndlake.open(path)
    model, empty, states = texts(random, (9, 40), dtype), "" if dtype == "string" else b"", {}
    for step in range(25):
        with lake.commit() as tx:
            if step == 0:
                tx.write("t", model, chunks=(4, 32))
            elif step % 4 == 0:
                tx["t"].append(new := texts(random, (2, model.shape[1]), dtype))
                model = np.concatenate([model, new])
            elif step % 7 == 0:
                tx["t"].resize((len(model), 30))
                tx["t"].resize(model.shape)
                model[:, 30:] = empty
            else:
                key = (slice(random.integers(5), None, 3), random.integers(40))
                tx["t"][key] = model[key] = texts(random, model[key].shape, dtype)
            assert tx["t"][...].tolist() == model.tolist()
        states[tx.version.number] = model.copy()
    assert lake["t"].usage()["max_chain"] > 0 and lake.features()["used"] == ["textCells"]
    for _ in range(2):
        plain = reader.Lake(path)
        for version, cells in states.items():
            assert lake.at(version)["t"][::-2, 3:].tolist() == cells[::-2, 3:].tolist()
            expected = [text.encode() if dtype == "string" else text for text in cells.flat]
            assert plain.read(version, "t").ravel().tolist() == expected
        assert lake.verify()["damage"] == []
        lake.compact()
    assert lake.diff(1, 2)[0]["cells_changed"] == (states[1] != states[2]).sum()
    table = lake.sql("SELECT value FROM t ORDER BY d0, d1")
    assert table.schema.types == [pa.utf8() if dtype == "string" else pa.binary()]
    assert table["value"].to_pylist() == model.ravel().tolist()


def test_all_of_numpys_spellings_are_accepted(path):
    lake, words = ndlake.open(path), ["ab", "", "ü"]
    kinds = {"fixed": np.array(words), "objects": np.array(words, object), "own": np.array(words, "T"), "list": words}
    with lake.commit() as tx:
        for name, value in {**kinds, "scalar": np.array("one")}.items():
            tx[name] = value
        with pytest.raises(ndlake.InvalidError, match="str"):
            tx["mixed"] = np.array(["a", 1], object)
    for name in kinds:
        assert lake[name].dtype == np.dtypes.StringDType() and lake[name][...].tolist() == words
    assert lake["scalar"][()] == "one" and "ü" in run("slice", path, "own", ":").stdout


def test_branches_of_text_merge_and_long_texts_get_smaller_chunks(path):
    lake = ndlake.open(path)
    with lake.commit() as tx:
        tx.write("t", np.array(list("abcd")), chunks=(2,))
        tx["documents"] = np.array(["short"])
    with lake.create_branch("other").commit() as tx:
        tx["t"][0] = "A"
    long = [letter * (3 << 20) for letter in "abcdefghijklmnopqrstuvwxyz"]
    with lake.commit() as tx:
        tx["t"][3] = "D"
        tx["documents"].append(long)
    lake.merge("other")
    assert lake["t"][...].tolist() == list("AbcD") and lake["documents"][...].tolist() == ["short", *long]


def test_text_labels_a_dataset_in_sql(path):
    lake = ndlake.open(path)
    with lake.commit() as tx:
        tx.write("g/station", ["Oslo", "Bern"], dims=["station"])
        tx.write("g/rain", [[1.0, 2.0], [3.0, 5.0]], dims=["day", "station"])
    assert lake.sql("SELECT sum(rain) FROM dataset('g') WHERE station = 'Bern'")[0][0].as_py() == 7


@pytest.mark.parametrize("name", ["float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu", "float4_e2m1fn"])
@pytest.mark.parametrize("layout", ["ftsf", "bsgs"])
def test_every_code_of_a_narrow_float_is_what_ml_dtypes_says(path, name, layout):
    lake, cells = (
        ndlake.open(path),
        np.arange(16 if "4_" in name[:7] else 256, dtype="u1").view(getattr(ml_dtypes, name)),
    )
    with lake.commit() as tx:
        tx.write("x", cells, layout=layout)
    assert same(lake["x"][...], cells) and reader.Lake(path).read(1, "x").tobytes() == cells.tobytes()
    table = lake.sql("SELECT d0, CAST(value AS DOUBLE) FROM x")
    np.testing.assert_array_equal(table[1], cells.astype("f8")[table[0]])


def test_narrow_floats_of_safetensors_come_in_and_go_out(path):
    names, codes = (
        ["float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu", "float4_e2m1fn_x2"],
        torch.arange(256).byte(),
    )
    safetensors.torch.save_file(
        {name: codes.reshape(4, 64).clone().view(getattr(torch, name)) for name in names}, "in.safetensors"
    )
    run("import", path, "in.safetensors", "--strict")
    lake = ndlake.open(path)
    lake.export("out.safetensors")
    assert lake["float4_e2m1fn_x2"].shape == (4, 128)
    for tensors in (safetensors.torch.load_file("out.safetensors"), lake.load(torch=True)):
        for name in names:
            assert tensors[name].dtype == getattr(torch, name) and torch.equal(
                tensors[name].view(torch.uint8).ravel(), codes
            )


def test_attributes_keep_their_types(path):
    attrs = {
        "scale": np.float32(0.1),
        "range": np.array([-3, 7], "i2"),
        "one": np.array([5], "u8"),
        "grid": np.eye(2, dtype="f2"),
        "nan": np.float32("nan"),
        "raw": b"\xff\0",
        "word": "NaN",
        "plain": {"a": [1, "b", None]},
    }
    lake = ndlake.open(path)
    with lake.commit() as tx:
        tx.write("g/x", [1], attrs=attrs)
        tx.set_group_attrs("g", attrs)
    for found in (lake["g/x"].attrs, lake.head().group_attrs("g")):
        assert found.keys() == attrs.keys()
        for key, value in attrs.items():
            assert type(found[key]) is type(value), key
            assert same(found[key], value) if hasattr(value, "dtype") else found[key] == value


def test_other_engines_read_a_file_with_deltas_of_both_text_and_numbers(path):
    lake, words = ndlake.open(path), np.array([f"word {number * 7919 % 1000}" for number in range(500)], object)
    numbers = np.random.default_rng(0).random(500)
    for _ in range(2):
        lake.save({"a": numbers, "b": words, "c": numbers * 2})
        numbers[7], words[7] = 0, "new"
    other = reader.Lake(path)
    assert [row.get("codec") for row in other.rows.values()].count("patch") == 3
    assert other.read(2, "b")[7] == b"new" and other.read(2, "a").tobytes() == numbers.tobytes()
