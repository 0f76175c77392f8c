"""Files written by h5py, netCDF4, zarr and pyarrow with options drawn at random, against what each reads back."""

import os
import random
import warnings

import h5py
import hdf5plugin
import netCDF4
import numcodecs
import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
import zarr
from conftest import same

import ndlake

SEEDS = range(12 * int(os.environ.get("NDLAKE_TEST_EFFORT", 1)))
ARRAYS_PER_FILE = 12
NUMBERS = ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f4", "f8"]
WORDS = ["", "a", "north", "ünï 文字", " padded ", "x" * 40]


class Draw(random.Random):
    """Tiny arrays are never linked, so those for links are larger."""

    def __init__(self, seed, link=False):
        super().__init__(seed)
        self.lengths = [5, 33, 47, 64] if link else [1, 2, 5, 8, 13, 33]
        self.ranks = [1, 2, 2, 3, 3] if link else [0, 1, 2, 3]


def draw_shape(draw):
    return tuple(draw.choice(draw.lengths) for _ in range(draw.choice(draw.ranks)))


def draw_cells(draw, dtype, shape):
    dtype, numbers = np.dtype(dtype), np.random.default_rng(draw.getrandbits(32))
    if dtype.names:
        cells = np.zeros(shape, dtype)
        for name in dtype.names:
            cells[name] = draw_cells(draw, dtype[name].base, shape + dtype[name].shape)
        return cells
    if dtype.kind in "OSUT":
        words = [word.encode() for word in WORDS] if dtype.kind == "S" else WORDS
        return np.array(np.array(words, object)[numbers.integers(len(words), size=shape)], dtype)
    if dtype.kind == "b" or draw.random() < 0.6:
        return np.asarray(numbers.integers(0, 2 if dtype.kind == "b" else 90, shape)).astype(dtype)
    return np.frombuffer(numbers.bytes(dtype.itemsize * int(np.prod(shape))), dtype).reshape(shape).copy()


def draw_box(draw, shape):
    """All of it, or a part, so that some chunks are never written."""
    return tuple(slice(0, length if draw.random() < 0.7 else draw.randint(1, length)) for length in shape)


def check(lake, name, expected):
    expected = np.asarray(expected)
    if expected.dtype.names:
        for field in expected.dtype.names:
            check(lake, f"{name}/{field}", expected[field])
    elif expected.dtype.kind in "OSUT":
        found, wanted = (
            [cell.encode() if isinstance(cell, str) else cell for cell in cells.ravel().tolist()]
            for cells in (lake[name][...], expected)
        )
        assert (lake[name].shape, found) == (expected.shape, wanted), name
    else:
        expected, part = expected.astype(expected.dtype.newbyteorder("=")), (np.s_[2::3],) * expected.ndim or ...
        assert same(lake[name][...], expected) and same(lake[name][part], expected[part]), name


def imported(path, file, link=False):
    lake = ndlake.open(path, allow_links=[file])
    with lake.commit() as tx, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*cannot be linked")
        tx.import_files(file, strict=True, link=link)
    assert link == ("linkedChunks" in lake.features()["used"])
    return lake


def hdf5_filters(draw, dtype, chunks):
    options = [{}, {"compression": "gzip"}, {"compression": "lzf"}]
    if dtype.kind != "O":
        options += [hdf5plugin.Zstd(), hdf5plugin.BZip2(), hdf5plugin.LZ4()]
        options += [hdf5plugin.Blosc(draw.choice(["lz4", "blosclz", "zstd", "zlib"]), shuffle=draw.randrange(3))]
        options += [hdf5plugin.Bitshuffle(cname=draw.choice(["none", "lz4", "zstd"]))]
    if dtype.kind in "iuf":
        options += [{"compression": "szip", "compression_opts": (draw.choice(["ec", "nn"]), 8)}] * int(
            np.prod(chunks) > 7
        )
        if draw.random() < 0.15:
            return dict(hdf5plugin.Blosc2(draw.choice(["lz4", "blosclz", "zstd"]), filters=draw.randrange(3)))
    if dtype.kind in "iu" and draw.random() < 0.1:
        return {"scaleoffset": 0}
    return {
        **draw.choice(options),
        "shuffle": draw.random() < 0.4,
        "fletcher32": dtype.kind != "O" and draw.random() < 0.3,
    }


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("link", [False, True])
def test_h5py(link, seed, path, capfd):
    hdf5plugin.register(force=True)  # netCDF4 offers filters of the same numbers
    draw = Draw(seed, link)
    record = [("n", ">i2"), ("at", "<f8", (2,)), ("tag", "S5"), ("inner", [("flag", "?"), ("z", "c8")])]
    oldest = ["earliest", "v108", "v110", "v114", "latest"][seed % 5]
    with h5py.File("in.h5", "w", libver=(oldest, "latest"), userblock_size=draw.choice([0, 512, 8192])) as file:
        for number in range(2 * ARRAYS_PER_FILE):
            other = ["f2", "?", "c8", ">c16", "S7", h5py.string_dtype(), record]
            dtype = np.dtype(draw.choice(other) if draw.random() < 0.4 else draw.choice("<>") + draw.choice(NUMBERS))
            shape, options = draw_shape(draw), {}
            if shape and draw.random() < 0.8:
                options["chunks"] = tuple(draw.randint(1 + length // 5, length) for length in shape)
                options["maxshape"] = tuple(draw.choice([length, length, 3 * length, None]) for length in shape)
                options |= hdf5_filters(draw, dtype, options["chunks"])
            if dtype.kind in "iuf" and draw.random() < 0.5:
                options["fillvalue"] = 7
            dataset, box = (
                file.create_dataset(f"g{number % 3}/x{number}", shape, dtype, **options),
                draw_box(draw, shape),
            )
            dataset[box] = draw_cells(draw, dtype, shape)[box]
            if "maxshape" in options:
                dataset.resize([draw.randint(1, most or 40) for most in options["maxshape"]])
    lake = imported(path, "in.h5", link)
    with h5py.File("in.h5") as file:
        for group in file.values():
            for dataset in group.values():
                check(lake, dataset.name[1:], dataset[...])
    assert "HDF5-DIAG" not in capfd.readouterr().err


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("link", [False, True])
def test_netcdf4(link, seed, path):
    draw = Draw(seed)
    kind = ["NETCDF4", "NETCDF3_CLASSIC", "NETCDF4", "NETCDF3_64BIT_OFFSET", "NETCDF4_CLASSIC", "NETCDF3_64BIT_DATA"][
        seed % 6
    ]
    dtypes = NUMBERS if kind in ("NETCDF4", "NETCDF3_64BIT_DATA") else ["i1", "i2", "i4", "f4", "f8"]
    lengths = {"time": 6, "y": 70 if link else 5, "x": 63 if link else 13, "z": 1}
    with netCDF4.Dataset("in.nc", "w", format=kind) as file, warnings.catch_warnings(action="ignore"):
        # netCDF4 misplaces cells of a variable that is short of a second unlimited dimension.
        unlimited = ["time", "y"] if seed % 6 == 2 and not link else ["time"]
        for name, length in lengths.items():
            file.createDimension(name, None if name in unlimited else length)
        file.createDimension("letters", 41)
        for number in range(draw.choice([2 * ARRAYS_PER_FILE] if link else [1, ARRAYS_PER_FILE, ARRAYS_PER_FILE])):
            dims = [dim for dim in lengths if draw.random() < 0.6]
            shape, dtype = (
                tuple(lengths[dim] for dim in dims),
                draw.choice([*dtypes, "S1", *[str] * (kind == "NETCDF4")]),
            )
            options = {"fill_value": draw.choice([None, 7])} if dtype in dtypes else {}
            if dims and dtype in dtypes and kind.startswith("NETCDF4"):
                options |= {"compression": draw.choice([None, "zlib"]), "shuffle": draw.random() < 0.5}
                options |= {"endian": draw.choice(["little", "big"]), "fletcher32": draw.random() < 0.3}
                options["chunksizes"] = draw.choice([None, [draw.randint(1, length) for length in shape]])
            name = f"inner/v{number}" if kind == "NETCDF4" and number % 4 == 1 else f"v{number}"
            variable = file.createVariable(name, dtype, dims + ["letters"] * (dtype == "S1"), **options)
            variable.set_auto_maskandscale(False)
            cells, box = draw_cells(draw, {"S1": "S41", str: object}.get(dtype, dtype), shape), draw_box(draw, shape)
            variable[box or ...] = cells[..., None].view("S1")[box] if dtype == "S1" else cells[box]
            if dtype in dtypes:
                variable.setncatts(
                    {"one": draw_cells(draw, dtype, ()), "many": draw_cells(draw, dtype, (3,)).clip(0, 9)}
                )
    lake = imported(path, "in.nc", link)
    with netCDF4.Dataset("in.nc") as file:
        file.set_auto_maskandscale(False)
        for prefix, group in [("", file), *(("inner/", group) for group in file.groups.values())]:
            for name, variable in group.variables.items():
                tensor, cells = lake[prefix + name], np.asarray(variable[...])
                check(lake, prefix + name, cells.view("S41")[..., 0] if cells.dtype == "S1" else cells)
                assert tensor.dims == variable.dimensions[: tensor.ndim]
                for key in variable.ncattrs():
                    np.testing.assert_array_equal(tensor.attrs[key], variable.getncattr(key), strict=key != "one")


def zarr_codecs(draw, version, dtype):
    plain = dtype.kind in "iuf" and dtype.byteorder != ">"
    if version == 2:
        compressors = [None, numcodecs.LZ4(), numcodecs.LZMA(), numcodecs.BZ2(), numcodecs.Zlib(), numcodecs.GZip()]
        compressors += [numcodecs.Zstd(), numcodecs.Blosc(draw.choice(["lz4", "zstd"]), shuffle=draw.randrange(3))]
        compressors += [numcodecs.CRC32()]
        filters = []
        if plain:
            filters += [[numcodecs.Delta(dtype)], [numcodecs.Shuffle(dtype.itemsize)], [numcodecs.AsType("i2", dtype)]]
        if plain and dtype.kind == "f":
            filters += [[numcodecs.FixedScaleOffset(3, 10, dtype, "i2")], [numcodecs.Quantize(2, dtype, "f4")]]
        filters += [[numcodecs.PackBits()]] * (dtype.kind == "b")
        return {
            "compressors": draw.choice(compressors),
            "order": draw.choice("CF"),
            "filters": draw.choice([*filters, "auto"]),
        }
    own = zarr.codecs
    compressors = [
        None,
        own.GzipCodec(),
        own.ZstdCodec(checksum=True),
        own.BloscCodec(),
        [own.ZstdCodec(), own.Crc32cCodec()],
    ]
    if draw.random() < 0.3:
        filters = [own.Delta(dtype=dtype.str)] if plain and draw.random() < 0.5 else "auto"
        return {"compressors": draw.choice([own.LZ4(), own.LZMA(), own.BZ2(), own.Zlib()]), "filters": filters}
    return {"compressors": draw.choice(compressors), "shards": draw.random() < 0.4}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("link", [False, True])
def test_zarr(link, seed, path):
    draw, version = Draw(seed, link), 2 + seed % 2
    root = zarr.open_group("in.zarr", mode="w", zarr_format=version)
    for number in range(2 * ARRAYS_PER_FILE):
        other = ["f2", "?", "c8", "M8[s]", "S7", "U9", "T", [("n", "<i2"), ("tag", "U4"), ("x", "<f8")]]
        dtype = np.dtype(draw.choice(other) if draw.random() < 0.5 else draw.choice("<<>") + draw.choice(NUMBERS))
        shape, options = draw_shape(draw), zarr_codecs(draw, version, dtype)
        chunks = tuple(draw.randint(1 + length // 4, length) for length in shape)
        if options.pop("shards", False) and shape:
            options["shards"] = tuple(2 * length for length in chunks)
        if draw.random() < 0.5 and dtype.kind in "iufSUT":
            options["fill_value"] = {"S": b"no", "U": "nö", "T": "nö"}.get(dtype.kind, 7)
        keys = {"name": "v2" if version == 2 or draw.random() < 0.3 else "default", "separator": draw.choice("./")}
        array = root.create_array(
            f"x{number}", shape=shape, dtype=dtype, chunks=chunks, chunk_key_encoding=keys, **options
        )
        cells, box = draw_cells(draw, dtype, shape), draw_box(draw, shape)
        is_lossy = options.get("filters", "auto") != "auto" and dtype.kind == "f"
        array[box] = (np.nan_to_num(cells).clip(-99, 99) if is_lossy else cells)[box]
    lake = imported(path, "in.zarr", link)
    for name, array in zarr.open_group("in.zarr", mode="r").arrays():
        check(lake, name, array[...])


@pytest.mark.parametrize("seed", SEEDS)
def test_pyarrow(seed, path):
    draw = random.Random(seed)
    rows, columns = draw.choice([1, 70, 5000]), {}
    for number in range(ARRAYS_PER_FILE):
        dtype, form = (
            draw.choice([*NUMBERS, "?", "M8[us]", "O", "S7"]),
            draw.choice(["plain", "list", "ragged", "struct"]),
        )
        lengths = [draw.randrange(4) if form == "ragged" else 3 for _ in range(rows)]
        cells = draw_cells(draw, dtype, (sum(lengths) if form in ("list", "ragged") else rows,))
        values = pa.array(cells, pa.string() if dtype == "O" else None)
        if form == "plain" and dtype == "O":
            values = draw.choice([values, values.dictionary_encode(), values.cast(pa.large_string())])
        elif form == "struct":
            values = pa.StructArray.from_arrays([values], ["field"])
        elif form != "plain":
            values = pa.ListArray.from_arrays(np.cumsum([0, *lengths]), values)
        columns[f"c{number}"] = values
    if seed % 3:
        options = {
            "compression": draw.choice(["none", "snappy", "zstd", "gzip"]),
            "use_dictionary": draw.random() < 0.5,
        }
        pq.write_table(pa.table(columns), "in.table", row_group_size=draw.choice([64, 10**6]), **options)
    else:
        pa.feather.write_feather(
            pa.table(columns), "in.table", draw.choice(["uncompressed", "lz4", "zstd"]), chunksize=999
        )
    lake, table = imported(path, "in.table"), (pq.read_table if seed % 3 else pa.feather.read_table)("in.table")
    for name, column in zip(table.column_names, table.columns, strict=True):
        values = column.combine_chunks()
        if pa.types.is_struct(values.type):
            check(lake, f"{name}/field", values.field(0).to_numpy(zero_copy_only=False))
        elif not pa.types.is_list(values.type):
            check(lake, name, values.to_numpy(zero_copy_only=False))
        elif len(set(lengths := values.value_lengths().to_pylist())) == 1:
            check(lake, name, values.flatten().to_numpy(zero_copy_only=False).reshape(rows, lengths[0]))
        else:
            check(lake, f"{name}/lengths", np.int64(lengths))
            check(lake, f"{name}/values", values.flatten().to_numpy(zero_copy_only=False))
