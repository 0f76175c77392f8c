"""Ordinary files with an unusual name, order or mark in them, beside their own libraries."""

import shutil
from pathlib import Path

import h5py
import harness
import netCDF4
import numcodecs
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from conftest import run
from numpy.testing import assert_array_equal

import ndlake


def imported(path, *arguments):
    run("import", path, *arguments)
    return ndlake.open(path)


@pytest.mark.parametrize(
    "text",
    [
        "name,a,b\nsales,1,2\n% change,3,4\n#2 store,5,6\ncost,7,8\n",
        "name,a,b\n#1,1,2\nx,3,4\n%,5,\n",
        'name,a,b\n"#ff0000",1,2\n"#00ff00",3,4\n',
        "name,a\nx,1\n#y,2\n",
        "#OTU ID,a,b\nx,1,2\n#y,3,4\n",
    ],
)
@pytest.mark.parametrize("separator", [",", ";", "\t"])
def test_a_label_may_begin_like_a_comment(text, separator, path):
    Path("t.csv").write_text(text.replace(",", separator))
    expected = pd.read_csv("t.csv", sep=separator, index_col=0)
    found = imported(path, "t.csv")["t"]
    assert_array_equal(found[...], expected)
    assert (list(found.attrs["rows"]), list(found.attrs["columns"])) == (list(expected.index), list(expected.columns))


@pytest.mark.parametrize(
    "text",
    [
        "# version,3,1\nname,a,b\n# in metres, and seconds, too\nx,1,2\n# a note,,\n# 5\ny,3,4\n",
        "name a b\nx 1 2\n# run 5\ny 3 4\n",
        "a,b\n1,2\n#5,6\n3,4\n",
    ],
)
def test_a_comment_stays_a_comment(text, path):
    Path("t.csv").write_text(text)
    assert imported(path, "t.csv")["t"][...].tolist() == [[1, 2], [3, 4]]


@pytest.mark.parametrize("text", ["#tag,a,b\n#a,1,2\nb,3,4\nc,5,6\n", "% pos,% neg\n1,2\n3,4\n", "# x y\n1 2\n3 4\n"])
def test_a_row_does_not_become_the_header_in_place_of_a_comment(text, path):
    Path("t.csv").write_text(text)
    done = harness.attempt("import", path, "t.csv", "--header")
    assert done.returncode == 1 and "begins like a comment" in done.stderr


@pytest.mark.parametrize("text", ["name,a,b\nx,about 1,2\ny,3,4\n", "a,b,c\nlow,high,3\n4,5,6\n"])
def test_a_first_row_with_a_typo_does_not_become_the_header(text, path):
    Path("t.csv").write_text(text)
    done = harness.attempt("import", path, "t.csv")
    assert done.returncode == 1 and "line 2 has both text and numbers" in done.stderr


def test_a_comment_that_may_be_a_row_of_missing_values_is_named(path):
    Path("t.csv").write_text(",a,b\nx,1,2\n#y,,\nz,,\n")
    with pytest.warns(match="line 3 was taken for a comment"), ndlake.open(path).commit() as tx:
        tx.import_files("t.csv")


def test_an_npz_has_the_names_of_the_tensors(path):
    names = ["__header__", "dense/kernel:0", "50%", ".hidden"]
    lake = ndlake.open(path)
    lake.save(dict.fromkeys(names, np.ones(2)))
    lake.export("out.npz")
    assert sorted(np.load("out.npz")) == sorted(names)


def test_the_fields_of_records_may_have_any_name(path):
    records = np.array([(1, 2, 3)], [("O", "f8"), ("CD4/CD25", "i2"), ("é~1", "f4")])
    np.save("r.npy", records)
    zarr.create_array("r.zarr", name="z", shape=(2,), chunks=(1,), dtype=records.dtype, fill_value=records[0])
    lake = imported(path, "r.npy", "r.zarr", "--strict")
    for name in records.dtype.names:
        assert lake[f"r/{name}"][...].tolist() == records[name].tolist() == lake[f"z/{name}"][1:].tolist()


@pytest.mark.parametrize("flags", [[], ["--link"]])
def test_the_zarr_of_an_array_without_a_name(flags, path):
    cells = xr.DataArray(np.arange(4096.0), dims="x")
    cells.to_zarr("a.zarr")
    run("import", path, "a.zarr", *flags)
    assert_array_equal(ndlake.open(path, allow_links=".")["__xarray_dataarray_variable__"][...], cells)


@pytest.mark.parametrize("orders", ["<>", "><", ">>"])
@pytest.mark.parametrize("kind", ["scaled", "delta", "astype"])
def test_a_zarr_filter_has_dtypes_of_either_byte_order(kind, orders, path):
    dtype, stored = f"{orders[0]}f4", f"{orders[1]}i2"
    codec = {
        "scaled": numcodecs.FixedScaleOffset(0, 10, dtype, stored),
        "delta": numcodecs.Delta(dtype, stored),
        "astype": numcodecs.AsType(stored, dtype),
    }[kind]
    array = zarr.create_array("a.zarr", name="v", data=np.array([1, 2, 30], dtype), filters=[codec], zarr_format=2)
    assert imported(path, "a.zarr", "--strict")["v"][...].tolist() == array[...].tolist() == [1, 2, 30]


def test_a_zarr_axis_without_a_name_leaves_the_others_theirs(path):
    zarr.create_array("a.zarr", name="v", data=np.ones((2, 3, 4)), dimension_names=[None, "x", None])
    assert imported(path, "a.zarr")["v"].dims == ("d0", "x", "d2")


def test_a_dimension_scale_shows_only_the_users_attributes_and_stays_a_scale(path):
    with h5py.File("a.h5", "w") as file:
        file["t"] = np.arange(3)
        file["t"].make_scale("elapsed")
        file["t"].attrs["units"] = "s"
    assert imported(path, "a.h5")["t"].attrs == {"units": "s"}
    run("export", path, "-o", "back.h5")
    with h5py.File("back.h5") as file:
        assert file["t"].attrs["CLASS"] == "DIMENSION_SCALE" and file["t"].attrs["NAME"] == "elapsed"


@pytest.mark.parametrize("place, length", [(48, 0), (24, 2**64 - 16)], ids=["free space", "wrapping"])
def test_a_heap_object_that_takes_no_room_is_refused(place, length, path):
    with h5py.File("a.h5", "w") as file:
        file["x"] = np.arange(3)
        file["x"].attrs["units"] = "K"
    content = bytearray(Path("a.h5").read_bytes())
    at = content.index(b"GCOL") + place
    content[at : at + 8] = length.to_bytes(8, "little")
    Path("a.h5").write_bytes(content)
    done = harness.attempt("import", path, "a.h5")
    assert done.returncode == 1 and "global heap" in done.stderr


def test_bit_fields_are_unsigned_integers(path):
    with h5py.File("a.h5", "w") as file:
        bits = h5py.h5t.STD_B64LE.copy()
        space = h5py.h5s.create_simple((2,))
        dataset = h5py.h5d.create(file.id, b"bits", bits, space)
        dataset.write(space, space, np.array([1, 2**40], "u8"), h5py.h5t.STD_B64LE)
    assert imported(path, "a.h5")["bits"][...].tolist() == [1, 2**40]


@pytest.mark.parametrize("form", ["NETCDF4", "NETCDF3_CLASSIC"])
def test_a_netcdf_export_keeps_fill_values_and_can_grow(form, path):
    with netCDF4.Dataset("a.nc", "w", format=form) as file:
        file.createDimension("time", None)
        file.createDimension("x", 2)
        file.createDimension("letters", 3)
        file.createVariable("v", "f4", ("time", "x"), fill_value=-9)[:] = [[1, 2]]
        file.createVariable("label", "S1", ("time", "letters"))[:] = [[b"a", b"b", b"c"]]
    imported(path, "a.nc", "--prefix", "g").export("out.nc", "g")
    with netCDF4.Dataset("out.nc", "a") as file:
        assert [name for name, own in file.dimensions.items() if own.isunlimited()] == ["time"]
        file["v"][2] = [5, 6]
        assert file["v"].get_fill_value() == -9 and file["v"][:].tolist() == [[1, 2], [None, None], [5, 6]]


def test_a_skipped_cell_is_missing_as_in_the_original_netcdf_file(path):
    kinds = "i1 u1 i2 u2 i4 u4 i8 u8 f4 f8".split()
    with netCDF4.Dataset("a.nc", "w") as file:
        file.createDimension("time", None)
        for kind in kinds:
            file.createVariable(kind, kind, ("time",))[:] = [1]
    imported(path, "a.nc", "--prefix", "g").export("out.nc", "g")

    def grown(name):
        with netCDF4.Dataset(name, "a") as file:
            for kind in kinds:
                file[kind][2] = 3
            return {kind: file[kind][:].tolist() for kind in kinds}

    original = grown("a.nc")
    assert grown("out.nc") == original and original["f4"] == [1, None, 3]


def test_the_fill_value_of_an_enum_has_its_type(path):
    with netCDF4.Dataset("a.nc", "w") as file:
        file.createDimension("x", 2)
        kind = file.createEnumType("u1", "cloud", {"clear": 0, "missing": 255})
        file.createVariable("sky", kind, ("x",), fill_value=255)[0] = 0
    imported(path, "a.nc").export("out.nc")
    with h5py.File("out.nc") as file:
        assert h5py.check_enum_dtype(file["sky"].attrs.get_id("_FillValue").dtype) == {"clear": 0, "missing": 255}
    with netCDF4.Dataset("out.nc") as file:
        assert file["sky"][:].tolist() == [0, None]


@pytest.mark.parametrize(
    "name, options, cause",
    [
        ("n" * 256, {"dims": ["x"]}, "256 bytes"),
        ("n" * 254, {}, "257 bytes"),
        ("n" * 300 + "/v", {}, "300 bytes"),
        ("v", {"attrs": {"n" * 300: 1}}, "300 bytes"),
        ("v", {"dims": ["ocean"]}, "both a dimension and a group"),
    ],
    ids=["tensor", "its dimension", "group", "attribute", "dimension like a group"],
)
def test_a_name_that_netcdf_cannot_hold_is_refused(name, options, cause, path):
    lake = ndlake.open(path)
    with lake.commit() as tx:
        tx.write("ocean/" + "n" * 255, np.ones(1), dims=["y"])
    lake.export("longest.nc")
    with netCDF4.Dataset("longest.nc") as file:
        assert list(file["ocean"].variables) == ["n" * 255]
    with lake.commit() as tx:
        tx.write(name, np.ones(2), **options)
    with pytest.raises(ndlake.InvalidError, match=cause):
        lake.export("out.nc")
    assert not Path("out.nc").exists()


def test_an_empty_list_is_exported_as_one(path):
    with ndlake.open(path).commit() as tx:
        tx.write("v", np.zeros(1), attrs={"numbers": np.zeros(0), "names": np.array([], "T"), "text": ""})
    ndlake.open(path).export("out.h5")
    with h5py.File("out.h5") as file:
        assert [np.shape(file["v"].attrs[key]) for key in ("numbers", "names", "text")] == [(0,), (0,), ()]


def test_a_file_that_is_linked_again_is_read_though_its_first_link_was_moved(path):
    cells = np.random.default_rng(0).random(3000)
    Path("first").mkdir()
    np.save("first/x.npy", cells)
    shutil.copytree("first", "second")
    run("import", path, "first/x.npy", "--link")
    run("relink", path, "first", "second")
    run("branch", path, "side")
    run("import", path, "first/x.npy", "--link", "--branch", "side")
    run("write", path, "other", "first/x.npy")
    run("merge", path, "side")
    shutil.rmtree("second")
    run("import", path, "first/x.npy", "--link")
    lake = ndlake.open(path, allow_links=".")
    assert lake.head().version.bytes_added == 0
    assert_array_equal(lake.at(lake.head().version.number - 1)["x"][...], cells)
