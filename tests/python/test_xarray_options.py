"""An option of the xarray adapter is honoured or refused, and a write removes only what it was asked to."""

import numpy as np
import pytest
import xarray as xr
import zarr
from test_xarray import cube, opened
from zarr.core.buffer import cpu
from zarr.core.sync import sync

import ndlake
from ndlake.xarray import write
from ndlake.zarr import Store

PACKED = {"dtype": "i2", "scale_factor": 0.001, "_FillValue": -1, "chunks": (2, 8, 5)}


@pytest.mark.parametrize(
    "options",
    [
        {"storage_options": {"region": "eu-west-1"}},
        {"replace": True, "append_dim": "time"},
        {"replace": True, "mode": "a"},
        {"append_dim": "tiem"},
        {"chunks": {"tiem": 1}},
        {"chunks": {"time": 0}},
        {"zarr_format": 4},
        {"write_empty_chunks": True},
        {"encoding": {"t": {"write_empty_chunks": True}}},
        {"encoding": {"t": {"least_significant_digit": 1}}},
        {"encoding": {"t": {"units": "degC"}}},
        {"encoding": {"t": {"char_dim_name": "n"}}},
        {"encoding": {"x": {"scale_factor": 2}}},
        {"encoding": {"x": {"dtype": "f4"}}},
    ],
    ids=str,
)
def test_what_cannot_be_honoured_is_refused(path, options):
    lake = ndlake.open(path)
    with pytest.raises(ndlake.InvalidError):
        write(cube(), lake, **options)
    assert not lake.exists()


def test_a_tree_and_the_backend_refuse_too(path):
    lake = ndlake.open(path)
    write(xr.DataTree(cube()), lake)
    with pytest.raises(ndlake.InvalidError, match="tiem"):
        write(xr.DataTree(cube(seed=1)), lake, region={"tiem": slice(0, 6)})
    for source in (lake, lake.head()):
        with pytest.raises(ndlake.InvalidError, match="storage_options"):
            opened(source, storage_options={"region": "eu-west-1"})


@pytest.mark.parametrize(
    "options",
    [
        {"encoding": {"t": {"dtype": "f4"}}},
        {"encoding": {"t": PACKED | {"scale_factor": 0.01}}},
        {"encoding": {"t": {"add_offset": 1.0}}},
        {"encoding": {"t": {"chunks": (1, 8, 5)}}},
        {"encoding": {"t": {"codec": "raw"}}},
        {"encoding": {"t": {"fill_value": 3}}},
        {"encoding": {"u": {"tolerance": 0.5}}},
        {"encoding": {"time": {"units": "days since 2000-01-01"}}},
        {"chunks": {"x": 3}},
    ],
    ids=str,
)
def test_an_append_may_repeat_the_options_but_not_change_them(path, options):
    def day(step):
        return cube([step]).assign(u=lambda data: data.t)

    encoding = {"t": PACKED, "u": {"tolerance": 0.01}, "time": {"units": "hours since 2000-1-1 0:0:0"}}
    for step in range(2):
        write(day(step), path, append_dim="time", encoding=encoding, chunks={"time": 4, "y": -1})
    with pytest.raises(ndlake.InvalidError, match="is stored with"):
        write(day(2), path, append_dim="time", **options)
    xr.testing.assert_allclose(opened(path), xr.concat([day(0), day(1)], "time"), atol=0.01)


def test_options_reach_every_kind_of_variable(path):
    data = cube().assign(series=("time", np.arange(6.0)), flag=cube().t > 0.5, issued=cube().time)
    encoding = {
        "t": {"fill_value": -5.0, "preferred_chunks": {"y": 2}, "zlib": True, "compressors": None},
        "flag": {"dtype": "i2"},
        "issued": {"calendar": "standard"},
    }
    write(data, path, encoding=encoding, chunks={"time": 2}, consolidated=False, safe_chunks=False)
    lake = ndlake.open(path)
    assert lake["t"].fill == -5 and lake["t"].chunks == (6, 2, 10)
    assert lake["series"].chunks == (2,) and lake["flag"].dtype == "i2"
    assert lake["issued"].attrs["calendar"] == "standard"
    xr.testing.assert_equal(opened(path), data)


@pytest.mark.parametrize("group", ["", "a/b"])
def test_the_zarr_store_shows_the_format_that_was_asked_for(path, group):
    write(cube(), path, group, zarr_format=2)
    write(cube(seed=1), path, group)
    store = Store(ndlake.open(path))
    assert zarr.open_group(store, mode="r")[f"{group}/t"].metadata.zarr_format == 2
    xr.testing.assert_equal(xr.open_zarr(store, group=group), cube(seed=1))


@pytest.mark.parametrize(
    ("options", "gone"),
    [
        ({"replace": True}, ["a/old"]),
        ({"mode": "w"}, ["a/old", "a/inner/v"]),
        ({"mode": "a"}, []),
        ({"mode": "a-"}, []),
    ],
    ids=str,
)
def test_a_write_removes_only_what_its_mode_says(path, options, gone):
    lake = ndlake.open(path)
    names = {"top", "a/old", "a/inner/v", "ab/v", "a.b/v"}
    lake.save({name: np.ones(2) for name in names})
    write(xr.Dataset({"new": ("n", [1, 2, 3])}), lake, "a", **options)
    assert set(lake.keys()) == names - set(gone) | {"a/new"}


def test_a_write_to_the_root_leaves_the_other_keys_of_the_zarr_store(path):
    lake = ndlake.open(path)
    with lake.commit() as tx:
        sync(Store(tx).set("docs/README", cpu.Buffer.from_bytes(b"hello")))
    write(cube(), lake)
    assert sync(Store(lake).get("docs/README")).to_bytes() == b"hello"


@pytest.mark.parametrize("prepare", [lambda data: data, lambda data: data.chunk()], ids=["numpy", "dask"])
def test_mode_w_keeps_no_tolerance(path, prepare):
    write(cube(), path, encoding={"t": {"tolerance": 0.5}})
    write(prepare(cube(seed=1)), path, mode="w")
    xr.testing.assert_identical(opened(path), cube(seed=1))


def test_an_unlimited_dimension_stays_one(path):
    def unlimited(file):
        with xr.open_dataset(file) as found:
            return found.encoding.get("unlimited_dims") or set()

    def exported():
        lake.export("out.nc", "g")
        return unlimited("out.nc")

    fresh = xr.Dataset({"u": (("time", "x"), np.ones((2, 3)))}, {"time": [0, 1]})
    fresh.to_netcdf("a.nc", unlimited_dims=["time"])
    lake = ndlake.open(path)
    ndlake.xarray.write(xr.load_dataset("a.nc"), lake, "g")
    assert exported() == {"time"}
    ndlake.xarray.write(xr.open_dataset(lake, group="g") + 1, lake, "g")
    ndlake.xarray.write(xr.Dataset({"mask": ("x", [1, 0, 1])}), lake, "g", mode="a")
    xr.open_dataset(lake, group="g").to_netcdf("b.nc")
    assert exported() == unlimited("b.nc") == {"time"} and xr.open_dataset(lake, group="g").attrs == {}
    ndlake.xarray.write(fresh, lake, "g", mode="w")
    assert exported() == set()
