"""Inputs that are corrupt, wide, unsorted or vast give the right cells or an error."""

import gzip
import os
import re
import resource
import struct
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr
from harness import attempt
from zarr.codecs import Crc32cCodec, GzipCodec, ShardingCodec, ZstdCodec

import ndlake

# Evenly spread over 16 values, so that most flipped bits of a compressed stream still decode, to other cells.
CELLS = np.random.default_rng(0).integers(0, 16, (128, 128)).astype("u1")


def assert_flips_are_noticed(path, source, file, expected=CELLS, **storing):
    """Imports `source` as it is, and then with one bit flipped in the middle of `file`, where the cells are."""

    def load():
        with lake.commit() as tx:
            tx.import_files(source, replace=True, **storing)
        [found] = lake.load().values()
        return found

    lake, sound, random, refused = ndlake.open(path), Path(file).read_bytes(), np.random.default_rng(1), 0
    assert np.array_equal(load(), expected)
    for position in random.integers(len(sound) * 0.4, len(sound) * 0.8, 12):
        damaged = bytearray(sound)
        damaged[position] ^= 1 << random.integers(8)
        Path(file).write_bytes(damaged)
        try:
            assert np.array_equal(load(), expected), f"wrong cells from a flip in byte {position}"
        except ndlake.InvalidError:
            refused += 1
    assert refused > 0


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_the_crc_of_an_npz(save, path):
    save("a.npz", v=CELLS)
    assert_flips_are_noticed(path, "a.npz", "a.npz")


@pytest.mark.parametrize("level", [0, 6])
@pytest.mark.parametrize("name", ["a.npy", "a.csv"])
def test_the_crc_of_a_gzipped_file(name, level, path):
    np.save("a.npy", CELLS[:32])
    np.savetxt("a.csv", CELLS[:32], "%d", ",")
    Path(f"{name}.gz").write_bytes(gzip.compress(Path(name).read_bytes(), level))
    assert_flips_are_noticed(path, f"{name}.gz", f"{name}.gz", CELLS[:32])


@pytest.mark.filterwarnings("ignore:Combining")
@pytest.mark.parametrize("cut", [{}, {"chunks": (48, 80)}], ids=["whole", "cut"])
@pytest.mark.parametrize("place", ["chunk", "inside a shard", "around a shard"])
@pytest.mark.parametrize(
    "codec", [Crc32cCodec(), ZstdCodec(checksum=True), GzipCodec()], ids=["crc32c", "zstd", "gzip"]
)
def test_the_checksums_of_zarr(codec, place, cut, path):
    storing = {
        "chunk": {"chunks": (64, 128)},
        "inside a shard": {"chunks": (32, 64), "shards": (64, 128)},
        "around a shard": {"chunks": (64, 128), "serializer": ShardingCodec(chunk_shape=(32, 64))},
    }
    zarr.create_array("a.zarr", data=CELLS, compressors=[codec], **storing[place])
    assert_flips_are_noticed(path, "a.zarr", "a.zarr/c/1/0", **cut)


@pytest.mark.parametrize("cut", [{}, {"chunks": (48, 80)}], ids=["whole", "cut"])
@pytest.mark.parametrize("filters", [{"fletcher32": True}, {"fletcher32": True, "shuffle": True}, {"compression": 4}])
def test_the_checksums_of_hdf5(filters, cut, path):
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("v", data=CELLS.astype("u2"), chunks=(64, 128), **filters)
    assert_flips_are_noticed(path, "a.h5", "a.h5", **cut)


@pytest.mark.parametrize("version", ["1.0", "2.0"])
@pytest.mark.parametrize(("compression", "dictionary"), [("none", False), ("none", True), ("zstd", False)])
def test_the_page_checksums_of_parquet(compression, dictionary, version, path):
    options = {"compression": compression, "use_dictionary": dictionary, "data_page_version": version}
    pq.write_table(pa.table({"v": CELLS.ravel()}), "a.parquet", write_page_checksum=True, **options)
    assert_flips_are_noticed(path, "a.parquet", "a.parquet", CELLS.ravel())


@pytest.mark.parametrize("compression", [None, "lz4", "zstd"])
@pytest.mark.parametrize("writer", [pa.ipc.new_file, pa.ipc.new_stream], ids=["file", "stream"])
def test_a_corrupt_length_in_arrow_is_an_error(writer, compression, path):
    table = pa.table({"v": np.arange(777.0)})
    with writer("a.arrow", table.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as file:
        file.write(table)
    sound = Path("a.arrow").read_bytes()
    messages = pa.ipc.MessageReader.open_stream(sound.removeprefix(b"ARROW1\0\0"))
    _, batch = messages.read_next_message(), messages.read_next_message()

    def places(form, *numbers):
        patterns = [re.escape(struct.pack(form, number)) for number in set(numbers)]
        return [found.start() for pattern in patterns for found in re.finditer(pattern, sound)]

    # The rows, the buffer before compression and the body; then the message's metadata, and the footer.
    wide = places("<q", 777, 777 * 8, batch.body.size)
    narrow = places("<i", batch.metadata.size) + [len(sound) - 10] * (writer is pa.ipc.new_file)
    changes = [(at, struct.pack("<q", length)) for at in wide for length in (2**46, -8)]
    changes += [(at, struct.pack("<i", length)) for at in narrow for length in (2**31 - 8, -8)]
    refused = 0
    for at, length in changes:
        Path("a.arrow").write_bytes(sound[:at] + length + sound[at + len(length) :])
        result = attempt("import", path, "a.arrow")
        refused += result.returncode == 1
        if result.returncode == 0:
            # A file states some lengths twice, and a reader needs only one.
            assert np.array_equal(ndlake.open(path)["v"][...], table["v"]), at
        else:
            assert result.returncode == 1 and "a.arrow" in result.stderr, (at, length, result.stderr[:200])
    assert refused > len(changes) / 2


def succeed(*arguments, **options):
    result = attempt(*arguments, **options)
    assert result.returncode == 0, result.stderr


def few_files():
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))


def test_a_wide_parquet_file_needs_few_open_files(path):
    columns = {f"c{index}": np.arange(6) + index for index in range(600)}
    pq.write_table(pa.table(columns), "wide.parquet", row_group_size=3)
    succeed("import", path, "wide.parquet", preexec_fn=few_files)
    found = ndlake.open(path).load()
    assert found.keys() == columns.keys() and all(np.array_equal(found[name], columns[name]) for name in columns)


def test_sorting_many_runs_needs_few_open_files(path):
    # Many axes make a cell large, so that few cells fill the budget hundreds of times.
    shape, count = (4,) * 28, 330_000
    flat = np.random.default_rng(0).choice(4**28, count, replace=False)
    axes = {f"d{axis}": index.astype("i1") for axis, index in enumerate(np.unravel_index(flat, shape))}
    pq.write_table(pa.table({**axes, "value": np.arange(1, count + 1)}), "cells.parquet")
    succeed("write", path, "x", "cells.parquet", "--layout", "csf", "--memory", "1MiB", preexec_fn=few_files)
    coords, values = ndlake.open(path)["x"].cells()
    assert len(values) == count and np.array_equal(np.ravel_multi_index(coords.T, shape), flat[values - 1])


SIDE = 10**7 + 1
POINTS = {(0, 0): 1, (300, 5_000_000): 2, (SIDE - 1, SIDE - 1): 3}


def vast(name, points, **options):
    array = zarr.create_array(
        name, shape=(SIDE, SIDE), dtype="i2", chunks=(128, 512), dimension_names=["t", "x"], **options
    )
    for point, value in points.items():
        array[point] = value


def set_cells(path):
    coords, values = ndlake.open(path)["a"].cells()
    return dict(zip(map(tuple, coords.tolist()), values.tolist(), strict=True))


@pytest.mark.parametrize(
    ("options", "flags"),
    [
        ({}, ()),
        ({"fill_value": -9}, ()),
        ({"shards": (256, 1024)}, ()),
        ({}, ("--layout", "csf")),
        ({"fill_value": -9, "shards": (256, 1024)}, ("--layout", "bsgs")),
        ({"fill_value": -9}, ("--layout", "ftsf", "--chunks", "100,300")),
    ],
    ids=["plain", "fill", "shards", "csf", "bsgs", "other chunks"],
)
def test_a_vast_and_nearly_empty_zarr_array(options, flags, path):
    vast("a.zarr", POINTS, **options)
    succeed("import", path, "a.zarr", *flags)
    tensor, fill = ndlake.open(path)["a"], options.get("fill_value", 0)
    assert set_cells(path) == POINTS and tensor.shape == (SIDE, SIDE)
    assert tensor[0, :2].tolist() == [1, fill] and tensor[SIDE // 2, 7] == fill


@pytest.mark.parametrize("layout", ["ftsf", "csf"])
def test_a_vast_zarr_array_replaces_and_extends_a_tensor(layout, path):
    later = {(0, 1): 4, (9_000_000, 77): 5}
    for folder, points in (("first", POINTS), ("later", later)):
        os.mkdir(folder)
        vast(f"{folder}/a.zarr", points, fill_value=-9)
    succeed("import", path, "first/a.zarr", "--layout", layout)
    succeed("import", path, "later/a.zarr")
    assert set_cells(path) == later
    succeed("import", path, "first/a.zarr", "--append", "t", "--prefix", "a")
    assert set_cells(path) == later | {(SIDE + t, x): value for (t, x), value in POINTS.items()}
    assert ndlake.open(path)["a"].shape == (2 * SIDE, SIDE)
