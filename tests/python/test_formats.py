"""Imports and exports against the formats' own libraries."""

import gzip
import json
import os
import shutil
import warnings
import zipfile

import h5py
import ml_dtypes
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
import scipy.io
import scipy.sparse
import xarray as xr
import zarr
from conftest import files, run, same
from PIL import Image
from samples import DTYPES, noise

import ndlake

RANDOM = np.random.default_rng(1)


def imported(path, *arguments):
    run("import", path, *arguments, "--replace")
    return ndlake.open(path).load()


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    assert [name for name in expected if not same(np.asarray(found[name]), expected[name])] == []


def test_npy_in_every_version_order_and_byte_order(path):
    cells = noise(RANDOM, "c8", (70, 60, 50))
    for version, array in zip(
        [(1, 0), (2, 0), (3, 0)], [cells, np.asfortranarray(cells), cells.byteswap().view(">c8")], strict=True
    ):
        with open("A.NPY", "wb") as file:
            np.lib.format.write_array(file, array, version)
        # The small budget makes it read the file in many boxes.
        assert_same(imported(path, "A.NPY", "--chunks", "9,8,7", "--memory", "1MiB"), {"A": cells})


def test_a_compressed_zip64_npz_with_text_in_it(path):
    arrays = {"a": np.arange(6.0).reshape(2, 3), "g/b": np.array(7, "i2")}
    with zipfile.ZipFile("many.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, array in {**arrays, "labels": np.array(["x"])}.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)
    found = imported(path, "many.npz")
    assert found.pop("labels").tolist() == ["x"]
    assert_same(found, arrays)


@pytest.mark.parametrize("suffix", ["npz", "safetensors", "zarr"])
def test_exports_read_back_equal(suffix, path):
    def is_known(dtype):
        is_narrow = hasattr(ml_dtypes, dtype.name)
        return (
            (dtype.kind not in "Mm" and dtype != "c16" and not dtype.name.startswith("float8"))
            if suffix == "safetensors"
            else not is_narrow
        )

    arrays = {f"n{index}/x": noise(RANDOM, dtype, (9, 7)) for index, dtype in enumerate(DTYPES) if is_known(dtype)}
    arrays |= {"scalar": np.array(2.5), "empty": np.zeros((3, 0), "i4")}
    ndlake.open(path).save(arrays, group="g")
    run("export", path, "g", "-o", f"out.{suffix}")
    readers = {
        "npz": np.load,
        "safetensors": safetensors.numpy.load_file,
        "zarr": lambda name: {key: zarr.open(name)[key][...] for key in arrays},
    }
    assert_same(dict(readers[suffix](f"out.{suffix}")), arrays)
    assert_same(imported(path, f"out.{suffix}"), arrays)


def test_a_slice_saves_in_every_format(path):
    cells = RANDOM.normal(size=(5, 6, 7)).astype("f4") * (RANDOM.random((5, 6, 7)) < 0.5) + 0
    with ndlake.open(path).commit() as tx:
        tx.write("dense", cells, dims=["t", "y", "x"])
        tx.write("sparse", cells, layout="csf", dims=["t", "y", "x"])
    expected = cells[3, ::-1, 1:]

    def from_table(table):
        found = np.zeros_like(expected)
        found[table["y"].to_numpy(), table["x"].to_numpy()] = table["value"].to_numpy()
        return found

    readers = {
        ("dense", "npy"): np.load,
        ("sparse", "npy"): np.load,
        ("dense", "csv"): lambda name: np.loadtxt(name, "f4", delimiter=","),
        ("sparse", "csv"): lambda name: from_table(pyarrow.csv.read_csv(name)),
        ("dense", "parquet"): lambda name: from_table(pq.read_table(name)),
        ("sparse", "parquet"): lambda name: from_table(pq.read_table(name)),
        ("sparse", "npz"): lambda name: scipy.sparse.load_npz(name).toarray(),
        ("sparse", "mtx.gz"): lambda name: scipy.io.mmread(name, spmatrix=False).toarray().astype("f4"),
        ("sparse", "tns.gz"): lambda name: imported("other", name)["out"],
    }
    for (name, suffix), read in readers.items():
        run("slice", path, name, "3,::-1,1:", "-o", f"out.{suffix}")
        assert same(read(f"out.{suffix}"), expected), (name, suffix)
    run("slice", path, "dense", "3", "-o", "map.png")
    brightness = np.asarray(Image.open("map.png").convert("L"))[:, :7]
    assert (brightness.shape, brightness.argmax(), brightness.argmin()) == (
        (6, 7),
        cells[3].argmax(),
        cells[3].argmin(),
    )
    before = files(".")
    assert "two axes" in run("slice", path, "dense", "-o", "map.png", status=1).stderr and files(".") == before


def test_names_never_become_paths(path, tmp_path):
    safetensors.numpy.save_file({"../../x": np.ones(2), "a/../b": np.ones(1)}, "evil.safetensors")
    run("import", path, "evil.safetensors")
    os.makedirs("deep/er")
    before = set(files(tmp_path))
    run("export", path, "-o", "deep/er/out.zarr")
    assert all("deep/er/out.zarr/" in str(file) for file in set(files(tmp_path)) - before)
    run("export", path, "-o", "out.npz")
    assert not any(".." in name.split("/") for name in zipfile.ZipFile("out.npz").namelist())


def test_sharded_safetensors_keep_their_metadata(path):
    os.mkdir("model")
    arrays = {"a": np.arange(3.0), "b": np.ones((2, 2), ml_dtypes.bfloat16)}
    for name, array in arrays.items():
        safetensors.numpy.save_file({name: array}, f"model/{name}.safetensors", {"format": "pt"})
    with open("model/model.safetensors.index.json", "w") as index:
        json.dump({"weight_map": {name: f"{name}.safetensors" for name in arrays}}, index)
    for source in ("model", "model/model.safetensors.index.json"):
        assert_same(imported(path, source), arrays)
    run("export", path, "-o", "out.safetensors")
    assert safetensors.safe_open("out.safetensors", "np").metadata() == {"format": "pt"}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("version", [2, 3])
def test_zarr_groups_from_a_folder_a_zip_and_a_bucket(version, path, s3):
    import boto3

    dataset = xr.Dataset(
        {"v": (("t", "x"), RANDOM.normal(size=(8, 6)), {"units": "K"})}, {"x": np.arange(6)}, {"title": "T"}
    )
    sharding = {"shards": (4, 6)} if version == 3 else {}
    dataset.to_zarr("store.zarr", group="g", zarr_format=version, encoding={"v": {"chunks": (2, 3), **sharding}})
    shutil.make_archive("store", "zip", ".", "store.zarr")
    for file in files("store.zarr"):
        boto3.client("s3").upload_file(str(file), "ndlake-test", f"{s3.rsplit('/', 1)[1]}/{file}")
    for source in ("store.zarr", "store.zip", f"{s3}/store.zarr"):
        assert_same(imported(path, source), {"g/v": dataset.v.values, "g/x": dataset.x.values})
        lake = ndlake.open(path)
        assert (lake["g/v"].dims, lake["g/v"].attrs["units"], lake.head().group_attrs("g")) == (
            ("t", "x"),
            "K",
            {"title": "T"},
        )


def test_hdf5_with_groups_filters_and_odd_types(path):
    arrays = {
        "g/h/half": noise(RANDOM, "f2", (50, 9)),
        "flags": np.array([True, False]),
        "z": noise(RANDOM, "c16", (3,)),
        "one": np.array(4, "u1"),
    }
    with h5py.File("file.h5", "w") as file:
        for name, array in arrays.items():
            file.create_dataset(
                name,
                data=array,
                **({"chunks": (7, 4), "compression": "gzip", "shuffle": True} if array.ndim == 2 else {}),
            )
        file["big"] = np.arange(4, dtype=">i4")
        file["g"].attrs.update(note="text", sizes=[1, 2])
        file["g/loop"] = file["g"]
    assert_same(imported(path, "file.h5"), {**arrays, "big": np.arange(4, dtype="i4")})
    np.testing.assert_equal(ndlake.open(path).head().group_attrs("g"), {"note": "text", "sizes": np.array([1, 2])})


def test_embeddings_and_coordinates_in_parquet_and_arrow(path):
    vectors = RANDOM.normal(size=(5000, 8)).astype("f4")
    table = pa.table(
        {"id": np.arange(5000), "text": ["x"] * 5000, "vector": pa.FixedSizeListArray.from_arrays(vectors.ravel(), 8)}
    )
    pq.write_table(table, "e.parquet", row_group_size=999)
    for name, writer in (("e.arrow", pa.ipc.new_file), ("e.arrows", pa.ipc.new_stream)):
        with writer(name, table.schema) as file:
            file.write(table)
    for name in ("e.parquet", "e.arrow", "e.arrows"):
        found = imported(path, name)
        assert found.pop("text").tolist() == ["x"] * 5000
        assert_same(found, {"id": np.arange(5000), "vector": vectors})
    pq.write_table(pa.table({"i": [1, 0], "j": [0, 2], "value": np.array([2**64 - 1, 5], "u8")}), "c.parquet")
    assert_same(imported(path, "c.parquet"), {"c": np.array([[0, 0, 5], [2**64 - 1, 0, 0]], "u8")})
    pq.write_table(pa.table({"v": [[1.0], [1.0, 2.0]]}), "ragged.parquet")
    assert_same(imported(path, "ragged.parquet"), {"v/values": np.array([1.0, 1, 2]), "v/lengths": np.array([1, 2])})


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("m.csv", b"1.5,-2\n300,0.25"),
        ("m.CSV", b"\xef\xbb\xbfa,b\r\n1.5,-2\r\n\r\n300,0.25\r\n,\r\n"),
        ("m.csv", b"Results 2024\ra;b\r1,5;-2\r300;0,25\r"),
        ("m.tsv", "x\ty\n1.5D+00\t−2\n3e2\t.25\n".encode("utf-16")),
        ("m.csv", b'"1,5","-2"\n"300","0,25"\n'),
        ("m.txt", b"# note\n  1.5   -2\n300 0.25\n"),
        ("m.csv.gz", gzip.compress(b"i,j,value\n1,1,0.25\n0,0,1.5\n1,0,300\n0,1,-2\n")),
        ("m.csv", b"i,j,value\nrow,column,kg\n1,1,0.25\n0,0,1.5\n1,0,300\n0,1,-2\n"),
        ("m.TNS", b"2\r\n2 2\r\n1 1 1.5\r\n1\t2\t-2\r\n2 1 3d2\r\n2 2 0,25\r\n".replace(b"1.5", b"1,5")),
        ("m.tns", b"2 4\n2 2\n1 1 1.5\n1 2 -2\n2 1 300\n2 2 0.25\n"),
        ("m.mtx", b"%%MatrixMarket matrix array real general\n2 2\n1.5\n300\n-2\n.25\n"),
    ],
)
def test_text_as_people_save_it(name, content, path):
    with open(name, "wb") as file:
        file.write(content)
    assert_same(imported(path, name), {"m": np.array([[1.5, -2], [300, 0.25]])})


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("m.tsv", "1,234\t5\n", "--decimal-comma"),
        ("m.csv", "1.234;2,5\n", "both commas and points"),
        ("m.csv", "1,2\n3\n", "line 2"),
        ("m.csv", "1,2x\n3,4\n", "line 1"),
        ("m.csv", ",0,1\n0,5,6\n", "--header"),
        ("m.csv", "value,i,j\n2.5,0,0\n", "value column last"),
        ("m.csv", "i,j,value\n0,0\n1,2\n", "the header has 3"),
        ("m.tns", "1 1 1\n\n2 x 1\n", "line 3"),
        ("m.tns", "sptensor\n2\n3 3\n2\n1 1 1\n", "announces 2"),
        ("m.mtx", "%%MatrixMarket matrix coordinate real general\n2 2 1\n3 1 1\n", "line 3"),
        ("m.mtx", "%%MatrixMarket matrix array real general\n99999999 99999999\n1\n", "truncated"),
    ],
)
def test_bad_text_names_the_cause(name, content, cause, path):
    with open(name, "w") as file:
        file.write(content)
    assert cause in run("import", path, name, status=1).stderr and not os.path.exists(path)


@pytest.mark.parametrize("symmetry", ["symmetric", "skew-symmetric", "hermitian"])
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.coo_array])
def test_matrix_market_symmetries(symmetry, form, path):
    half = RANDOM.integers(1, 9, (4, 4)) + 1j * RANDOM.integers(1, 9, (4, 4))
    matrix = half + {"symmetric": half.T, "skew-symmetric": -half.T, "hermitian": half.conj().T}[symmetry]
    scipy.io.mmwrite("m.mtx", form(matrix), symmetry=symmetry)
    assert np.array_equal(imported(path, "m.mtx")["m"], matrix)


def day(name, times, levels=(1000, 500), scale=0.5):
    values = np.arange(len(times) * 2.0).reshape(-1, 2)
    dataset = xr.Dataset({"t": (("time", "level"), values)}, {"time": np.array(times, "M8[ns]"), "level": list(levels)})
    dataset.t.encoding = {"dtype": "int16", "scale_factor": scale, "_FillValue": -1}
    dataset.to_netcdf(name)
    return dataset


def test_appending_files_keeps_their_meaning(location):
    first = day("a.nc", ["2020-01-01"])
    second = day("b.nc", np.datetime64("2020-01-01T06") + np.arange(7) * np.timedelta64(6, "h"))
    third = day("c.nc", ["2020-01-05"])
    run("import", location, "a.nc", "--append", "time")
    assert "hours since" in run("import", location, "b.nc", "c.nc", "--append", "time").stderr, (
        "the units change, but not silently"
    )
    day("lower.nc", ["2020-01-06"], levels=(1000, 850))
    day("scaled.nc", ["2020-01-06"], scale=0.25)
    assert '"level"' in run("import", location, "lower.nc", "--append", "time", status=1).stderr
    assert "scale_factor" in run("import", location, "scaled.nc", "--append", "time", status=1).stderr
    xr.testing.assert_equal(xr.open_dataset(location, engine="ndlake"), xr.concat([first, second, third], "time"))
    lake = ndlake.open(location)
    assert len(lake.log()) == 2
    assert lake.sql("SELECT count(*) FROM dataset('') WHERE time > '2020-01-02 12:00:00'")[0][0].as_py() == 4


def test_stacking_files(path):
    frames = RANDOM.integers(0, 9, (3, 4, 5))
    for index, frame in enumerate(frames):
        np.save(f"f{index}.npy", frame)
    assert_same(imported(path, "f0.npy", "f1.npy", "f2.npy", "--stack", "t", "--prefix", "frames"), {"frames": frames})


def test_mutated_files_give_errors_only(path):
    """In this process, where a panic would surface as an exception of another kind."""
    cells = RANDOM.integers(0, 3, (6, 5)).astype("f4")
    with ndlake.open(path).commit() as tx:
        tx.write("x", cells, layout="csf")
    for suffix in ("npy", "safetensors", "tns", "mtx", "csv"):
        run("export", path, "-o", f"seed.{suffix}")
    for kind in ("coo", "csr", "bsr", "dia"):
        scipy.sparse.save_npz(f"{kind}.npz", scipy.sparse.coo_array(cells).asformat(kind), compressed=False)
    lake, random, refused = ndlake.open(path), np.random.default_rng(2), 0

    def mutated(content):
        content, at = bytearray(content), random.integers(min(len(content), random.choice([128, 10**6])))
        content[at : at + random.choice([0, 1, 1, 10**6])] = [b"", b"9" * 18, b"-", bytes([random.integers(256)])][
            random.integers(4)
        ]
        return content

    for seed in [name for name in sorted(os.listdir()) if "." in name]:
        for _ in range(150):
            if seed.endswith(".npz"):
                with zipfile.ZipFile(seed) as source, zipfile.ZipFile(f"m-{seed}", "w") as target:
                    victim = random.choice(source.namelist())
                    for name in source.namelist():
                        target.writestr(
                            name, bytes(mutated(source.read(name))) if name == victim else source.read(name)
                        )
            else:
                with open(seed, "rb") as source, open(f"m-{seed}", "wb") as target:
                    target.write(mutated(source.read()))
            tx = lake.commit()
            try:
                with warnings.catch_warnings(action="ignore"):
                    tx.import_files(f"m-{seed}")
            except (ndlake.InvalidError, ndlake.OutOfRangeError):
                refused += 1
            tx.abort()
    assert refused > 700
