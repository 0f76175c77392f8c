"""Pyramids, against xarray's `coarsen`."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from conftest import run, same
from view_checks import stale

import ndlake


def maps(first, count):
    cells = np.random.default_rng(first).normal(280, 5, (count, 19, 36)).astype("f4")
    cells[:, 3, 4:7] = np.nan
    time = pd.date_range("2020-01-01", periods=first + count)[first:]
    coordinates = {"time": time, "lat": np.linspace(90, -90, 19), "lon": np.arange(0.0, 360, 10)}
    return xr.Dataset(
        {"t": (("time", "lat", "lon"), cells, {"units": "K"}), "u": (("time", "lat", "lon"), -cells)}, coordinates
    )


def assert_levels(lake, group, levels, names):
    source = xr.open_dataset(lake.head(), engine="ndlake", group="obs")[names]
    for level in range(levels + 1):
        own = xr.open_dataset(lake.head(), engine="ndlake", group=f"{group}/{level}")
        expected = source.astype("f8").coarsen(lat=2**level, lon=2**level, boundary="pad").mean()
        xr.testing.assert_allclose(own, expected, rtol=1e-7)
        assert own.t.dtype == "f4" and own.t.attrs["units"] == "K"


@pytest.mark.parametrize(("name", "variables"), [("obs", ["t", "u"]), ("obs/t", ["t"])])
def test_a_pyramid_follows_its_source(path, name, variables):
    lake = ndlake.open(path)
    ndlake.xarray.write(maps(0, 6), lake, "obs", chunks={"time": 1})
    run("pyramid", path, name, "--levels", "3")
    lake.refresh()
    assert_levels(lake, f"pyramids/{name}", 3, variables)
    assert lake[f"pyramids/{name}/1/t"].chunks == (1, 10, 18)

    ndlake.xarray.write(maps(6, 1), lake, "obs", append_dim="time", keep_last=5, refresh=True)
    assert_levels(lake, f"pyramids/{name}", 3, variables)
    with lake.commit() as tx:
        tx["obs/t"][2, 18, 35] = 0
    refreshed = lake.refresh_views()["views"]
    assert all(view["incremental"] for view in refreshed) and sum(view["cells"] for view in refreshed) <= 180 + 45 + 15
    assert_levels(lake, f"pyramids/{name}", 3, variables)


def test_a_picture_keeps_its_dtype_and_its_channels_and_is_not_stored_twice(path):
    picture = np.random.default_rng(0).integers(0, 256, (600, 1100, 3), dtype="uint8")
    lake = ndlake.open(path)
    with lake.commit() as tx:
        tx.write("picture", picture, dims=["y", "x", "c"])
    assert lake.pyramid("picture", to="small").bytes_added < picture.nbytes / 2
    run("export", path, "small", "-o", "small.zarr")

    for group in (zarr.open_group("small.zarr"), zarr.open_group(ndlake.zarr.Store(lake), path="small", mode="r")):
        (scales,) = group.attrs["multiscales"]
        assert [axis["name"] for axis in scales["axes"]] == ["y", "x", "c"] and len(scales["datasets"]) == 4
        for level, entry in enumerate(scales["datasets"]):
            assert entry["coordinateTransformations"][0]["scale"] == [2**level, 2**level, 1]
            means = xr.DataArray(picture).coarsen(dim_0=2**level, dim_1=2**level, boundary="pad").mean()
            assert same(group[entry["path"]][...], np.floor(means.values + 0.5).astype("uint8"))


def test_a_new_pyramid_replaces_the_old_one(path):
    lake = ndlake.open(path)
    lake.save({"scan": np.ones((16, 16, 16), "f4")})
    lake.pyramid("scan", levels=3)
    lake.pyramid("scan", levels=1, dims=["d0", "d1", "d2"])
    assert {name: lake[name].shape[0] for name in lake} == {"pyramids/scan/0": 16, "pyramids/scan/1": 8, "scan": 16}
    assert stale(lake) == []
    for options, cause in (({"levels": 9}, "1 to 4"), ({"dims": ["z"]}, "no dimension"), ({"to": ""}, "own")):
        with pytest.raises(ndlake.InvalidError, match=cause):
            lake.pyramid("scan", **options)


def test_longitudes_that_jump_classes_and_sparse_tensors(path):
    flags = {"flag_values": [1, 2, 3], "flag_meanings": "sea ice land"}
    surface = (("lat", "lon"), np.int8([[1, 3, 1, 1, 2, 1]] * 2), flags)
    lake = ndlake.open(path)
    ndlake.xarray.write(xr.Dataset({"kind": surface}, {"lat": [0, 5], "lon": [345, 350, 355, 0, 5, 10]}), lake, "map")
    lake.pyramid("map", levels=1)
    kind = lake["pyramids/map/1/kind"]
    assert lake["pyramids/map/1/lon"][...].tolist() == [347.5, 357.5, 7.5]
    assert same(kind[...], np.int8([[3, 1, 2]])) and kind.attrs["flag_meanings"] == "sea ice land"

    with lake.commit() as tx:
        tx.write("links", np.eye(8), layout="csf")
    lake.pyramid("links", levels=1)
    assert same(lake["pyramids/links/1"][...], np.eye(4) / 2)


def test_a_pyramid_of_linked_files(path, tmp_path):
    maps(0, 2).to_netcdf(tmp_path / "maps.nc")
    run("import", path, tmp_path / "maps.nc", "--link", "--prefix", "obs")
    with pytest.raises(ndlake.Error, match="allow"):
        ndlake.open(path).pyramid("obs", levels=1)
    lake = ndlake.open(path, allow_links=[tmp_path])
    lake.pyramid("obs", levels=1)
    assert_levels(lake, "pyramids/obs", 1, ["t", "u"])
