"""What files have besides arrays of numbers: links, labels, records, ragged rows and sparse groups."""

import os

import anndata
import h5py
import netCDF4
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse
import xarray as xr
from conftest import run, same

import ndlake


def imported(path, *arguments):
    run("import", path, *arguments, "--strict")
    return ndlake.open(path)


def test_other_files_are_named_and_read_only_if_asked(path):
    os.mkdir("in")
    with h5py.File("in/other.h5", "w") as file:
        file["x"] = np.arange(4)
    np.arange(3.0).tofile("in/raw.bin")
    with h5py.File("in/main.h5", "w") as file:
        file["g/own"], file["soft"], file["outer"] = [7, 8], h5py.SoftLink("/g"), h5py.ExternalLink("other.h5", "/x")
        file.create_dataset("raw", (3,), "f8", external="raw.bin")
        for name, source in {
            "near": h5py.VirtualSource(".", "g/own", (2,)),
            "far": h5py.VirtualSource("other.h5", "x", (4,)),
        }.items():
            layout = h5py.VirtualLayout((6,), "i8")
            layout[1 : 1 + source.shape[0]] = source
            file.create_virtual_dataset(name, layout, -1)
    warnings = run("import", path, "in/main.h5").stderr
    assert warnings.count("other.h5") == 2 and "raw.bin" in warnings
    assert ndlake.open(path).keys() == ["g/own", "near", "soft/own"]
    assert "other.h5" in run("import", "strict", "in/main.h5", "--strict", status=1).stderr
    found = {name: cells.tolist() for name, cells in imported(path, "in/main.h5", "--follow-links").load().items()}
    assert (found["near"], found["far"]) == ([-1, 7, 8, -1, -1, -1], [-1, 0, 1, 2, 3, -1])
    assert (found["outer"], found["raw"]) == ([0, 1, 2, 3], [0, 1, 2])
    os.remove("in/other.h5")
    assert '"far"' in run("import", "gone", "in/main.h5", "--follow-links").stderr


@pytest.mark.parametrize("flags", [[], ["--follow-links"], ["--follow-links", "--link"]])
def test_a_virtual_dataset_is_read_beside_its_source(path, flags):
    expected = {}
    with h5py.File("main.h5", "w") as file:
        for index in range(150):
            kinds = [{}, {"compression": "gzip"}, {"external": f"{index}.bin"} if flags else {}]
            cells = expected[f"{index}/own"] = expected[f"{index}/view"] = np.arange(1000) + index
            layout = h5py.VirtualLayout(cells.shape, cells.dtype)
            layout[:] = h5py.VirtualSource(file.create_dataset(f"{index}/own", data=cells, **kinds[index % 3]))
            file.create_virtual_dataset(f"{index}/view", layout)
    run("import", path, os.path.abspath("main.h5"), *flags)
    np.testing.assert_equal(ndlake.open(path, allow_links=["."]).load(), expected)


@pytest.mark.parametrize("bits, offset", [(12, 0), (5, 3), (15, 1)])
def test_narrow_integers_keep_their_sign(path, bits, offset):
    kind, cells = h5py.h5t.STD_I16BE.copy(), np.array([-(2 ** (bits - 1)), -1, 0, 2 ** (bits - 1) - 1], "i2")
    kind.set_precision(bits)
    kind.set_offset(offset)
    with h5py.File("in.h5", "w") as file:
        packed = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        packed.set_chunk((3,))
        packed.set_filter(h5py.h5z.FILTER_NBIT)
        for name, storage in ((b"plain", None), (b"packed", packed)):
            h5py.Dataset(h5py.h5d.create(file.id, name, kind, h5py.h5s.create_simple((4,)), storage))[...] = cells
    assert all(same(found, cells) for found in imported(path, "in.h5").load().values())


def test_enums_records_and_ragged_rows_of_netcdf(path):
    labels, record = {"clear": 0, "cloudy": 3}, np.dtype([("at", "f4"), ("count", "i2")], align=True)
    with netCDF4.Dataset("in.nc", "w") as file:
        file.createDimension("n", 3)
        file.createGroup("empty")
        file.createVariable("sky", file.createEnumType("u1", "sky_type", labels), "n", fill_value=0)[:] = [3, 0, 3]
        file.createVariable("obs", file.createCompoundType(record, "obs_type"), "n")[:] = np.array(
            [(0.5, 1), (1.5, 2), (2.5, 3)], record
        )
        rows = file.createVariable("rows", file.createVLType("i4", "row_type"), "n")
        rows[0], rows[2] = np.int32([1, 2]), np.int32([3])
    lake = imported(path, "in.nc")
    found = {name: cells.tolist() for name, cells in lake.load().items()}
    assert found == {
        "sky": [3, 0, 3],
        "obs/at": [0.5, 1.5, 2.5],
        "obs/count": [1, 2, 3],
        "rows/lengths": [2, 0, 1],
        "rows/values": [1, 2, 3],
    }
    with netCDF4.Dataset("other.nc", "w") as file:
        file.createDimension("n", 1)
        file.createVariable("sky", file.createEnumType("u1", "sky_type", {"cloudy": 0, "clear": 3}), "n", fill_value=0)[
            :
        ] = 3
    assert "_enum" in run("import", path, "other.nc", "--append", "n", status=1).stderr
    lake.export("out.nc")
    with netCDF4.Dataset("out.nc") as file:
        assert file["sky"].datatype.enum_dict == lake["sky"].attrs["_enum"] == labels and "empty" in file.groups


def test_what_pandas_types_say_is_kept_or_named(path):
    times = pd.date_range("2024-06-01", periods=2, tz="Europe/Berlin")
    pd.DataFrame(
        {"at": times, "month": pd.period_range("2020-01", periods=2, freq="M")}, pd.RangeIndex(10, 14, 2)
    ).to_parquet("in.parquet")
    assert "index" in run("import", path, "in.parquet").stderr
    lake = ndlake.open(path)
    assert lake["at"].attrs == {"timezone": "Europe/Berlin"} and lake["at"][0] == np.datetime64("2024-05-31T22")
    assert lake["month"].attrs["arrow_extension"] == "pandas.period"


def test_nulls_of_text_and_integers_become_no_values_silently(path):
    pq.write_table(pa.table({"name": ["a", None, ""], "count": [1, None, 3]}), "in.parquet")
    warnings = run("import", path, "in.parquet").stderr
    assert "name_is_null" in warnings and '"count"' in warnings
    assert {name: cells.tolist() for name, cells in ndlake.open(path).load().items()} == {
        "name": ["a", "", ""],
        "name_is_null": [False, True, False],
    }


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("form, file", [("csr", "in.h5ad"), ("csc", "in.zarr")])
def test_anndata_is_a_sparse_tensor_with_its_labels(path, form, file):
    counts = scipy.sparse.random_array((20, 7), density=0.3, format=form, dtype="f4", rng=0)
    data = anndata.AnnData(
        counts,
        pd.DataFrame({"kind": pd.Categorical(["T", "B"] * 10)}, [f"c{n}" for n in range(20)]),
        pd.DataFrame(index=list("abcdefg")),
    )
    data.write_zarr(file) if file.endswith("zarr") else data.write_h5ad(file)
    lake = imported(path, file)
    assert same(lake["X"][...], counts.toarray()) and lake["X"].dims == ("obs", "var")
    assert lake["obs/kind/categories"][...][lake["obs/kind/codes"][...]].tolist() == list(data.obs.kind)
    (genes,) = [lake[name] for name in lake if name.startswith("var/") and lake[name].dtype.kind == "T"]
    assert genes[...].tolist() == list("abcdefg") and genes.dims == ("var",)


def test_a_10x_matrix(path):
    counts = scipy.sparse.csc_array(np.int32([[0, 2], [1, 0], [0, 5]]))
    with h5py.File("in.h5", "w") as file:
        for name in ("data", "indices", "indptr", "shape"):
            file[f"matrix/{name}"] = getattr(counts, name)
        file["matrix/barcodes"], file["matrix/features/id"] = np.array([b"AC", b"GT"]), np.array([b"g1", b"g2", b"g3"])
    lake = imported(path, "in.h5")
    assert same(lake["matrix"][...], counts.toarray()) and lake["matrix/features/id"].dims == lake["matrix"].dims[:1]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name, engine", [("out.nc", "netcdf4"), ("out.nc", "h5netcdf"), ("out.zarr", "zarr")])
def test_an_export_is_the_dataset_that_was_written(path, name, engine):
    data = xr.Dataset(
        {
            "t": (
                ("time", "station"),
                np.float32([[0.5, np.nan], [1, 2]]),
                {"units": "K"},
                {"dtype": "i2", "scale_factor": np.float32(0.5), "_FillValue": -1},
            ),
            "ok": ("time", [True, False]),
            "lead": ("time", np.array([1, "NaT"], "m8[s]")),
            "scalar": 3,
        },
        {
            "time": xr.date_range("2024-02-28", periods=2),
            "station": ["Zürich", "Oslo"],
            "height": ("station", [1.0, 2.0]),
        },
        {"title": "two stations"},
    )
    ndlake.xarray.write(data, path, "g")
    ndlake.open(path).export(name, "g")
    xr.testing.assert_identical(xr.open_dataset(name, engine=engine), data)


def test_an_export_to_hdf5_and_that_of_a_slice(path):
    tensors = {
        "g/z": np.array([1 + 2j], "c8"),
        "b": np.array([[True, False]]),
        "h": np.float16([0.5]),
        "none": np.ones((0, 2)),
    }
    lake = ndlake.open(path)
    with lake.commit() as tx:
        tx.save(tensors)
        tx.write("s", ["é", ""], attrs={"range": np.int16([1, 2])})
    lake.export("out.h5")
    lake["b"].export("part.npy", np.s_[0, ::-1])
    with h5py.File("out.h5") as file:
        assert all(same(file[name][...], cells) for name, cells in tensors.items())
        assert file["s"].asstr()[...].tolist() == ["é", ""] and same(file["s"].attrs["range"], np.int16([1, 2]))
    assert np.load("part.npy").tolist() == [False, True]
