"""Parts of a variable: selected by label, saved with their coordinates, and drawn."""

import netCDF4
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from conftest import report, run
from PIL import Image

import ndlake

COORDS = {
    "time": pd.date_range("2025-01-30", periods=8, freq="12h"),
    "lat": np.float32([60.1, 50.1, 40.1, 30.1]),
    "step": pd.to_timedelta([0, 6], "h"),
    "place": ["Oslo", "Paris, Texas", "a:b"],
}
CUBE = xr.DataArray(np.arange(384).reshape(8, 4, 2, 3, 2), COORDS, [*COORDS, "member"], "u")


@pytest.fixture(scope="module", params=["xarray", "import"])
def cube(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cube")
    if request.param == "xarray":
        ndlake.xarray.write(CUBE, folder / "lake", "era")
    else:
        CUBE.to_netcdf(folder / "cube.nc")
        run("import", folder / "lake", folder / "cube.nc", "--prefix", "era")
    return folder / "lake"


@pytest.mark.parametrize(
    "text, expected",
    [
        ("time=2025-01-31T12:00", CUBE.sel(time="2025-01-31T12:00")),
        ("time=2025-01-31", CUBE.sel(time="2025-01-31")),
        ("time=2025-02", CUBE.sel(time="2025-02")),
        ("time=2025-01-30T12:00:2025-02-01", CUBE.sel(time=slice("2025-01-30T12:00", "2025-02-01"))),
        ("time=2025-01-30 12:00:00:", CUBE.sel(time=slice("2025-01-30T12:00", None))),
        ("time=:2025-01", CUBE.sel(time=slice(None, "2025-01"))),
        ("lat=50.1", CUBE.isel(lat=1)),
        ("lat=30.1:55", CUBE.isel(lat=[1, 2, 3])),
        ("lat=55:35", CUBE.isel(lat=[1, 2])),
        ("lat=:45, step=6h", CUBE.isel(lat=[2, 3], step=1)),
        ("place=Paris, Texas,member=-1", CUBE.sel(place="Paris, Texas", member=-1)),
        ("place=a:b,member=0:1", CUBE.sel(place="a:b", member=slice(0, 1))),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_labels_select_what_they_do_in_xarray(text, expected, cube, tmp_path):
    assert report("slice", cube, "era/u", text)["values"] == expected.values.tolist()
    for name in ("part.nc", "part.zarr"):
        run("slice", cube, "era/u", text, "-o", tmp_path / name)
        options = {"engine": "zarr", "consolidated": False} if name.endswith("zarr") else {}
        xr.testing.assert_equal(xr.load_dataset(tmp_path / name, **options).u, expected)


@pytest.mark.parametrize(
    "text, cause",
    [
        ("time=2024-01-01", "no label"),
        ("lat=inf", "no label"),
        ("time=soon", "cannot read"),
        ("lat=70:80", "no label in the range"),
        ("depth=1", "no dimension"),
        ("0,lat=50.1", "names no dimension"),
        ("member=first", "has no labels"),
        ("lat=50.1,lat=40.1", "twice"),
    ],
)
def test_a_wrong_selection_names_its_cause(text, cause, cube):
    assert cause in run("slice", cube, "era/u", text, status=1).stderr


def test_a_part_has_its_grid_bounds_and_inherited_coordinates(path):
    root = xr.Dataset({"x_bnds": (("x", "side"), [[0, 2], [2, 4], [4, 6]])}, {"x": [1, 3, 5]})
    root.x.attrs["bounds"] = "x_bnds"
    cells = np.arange(6.0).reshape(2, 3)
    ocean = xr.Dataset({"sst": (("y", "x"), cells, {"grid_mapping": "crs"}), "crs": 0, "other": ("y", [1, 2])})
    ocean = ocean.assign_coords(lat=(("y", "x"), cells + 50))
    ndlake.xarray.write(xr.DataTree.from_dict({"/": root, "ocean": ocean}), path)
    run("slice", path, "ocean/sst", "x=3:5", "-o", "part.nc")
    expected = xr.merge([root, ocean.drop_vars("other")]).sel(x=[3, 5])
    xr.testing.assert_equal(xr.load_dataset("part.nc"), expected)
    run("export", path, "ocean", "-o", "ocean.nc")
    xr.testing.assert_equal(xr.load_dataset("ocean.nc"), xr.merge([root, ocean]))


def test_a_part_keeps_its_fill_value_and_can_grow(path):
    data = CUBE.isel(place=0, drop=True).to_dataset().assign_attrs(source="model")
    data.to_netcdf("in.nc", unlimited_dims=["time"], encoding={"u": {"_FillValue": -9}})
    run("import", path, "in.nc", "--prefix", "era")
    run("slice", path, "era/u", "time=2025-02", "-o", "part.nc")
    with netCDF4.Dataset("part.nc") as file:
        assert (file.dimensions["time"].isunlimited(), file["u"].get_fill_value(), file.source) == (True, -9, "model")


@pytest.mark.parametrize("units", ["hours since 1900-01-01", None])
def test_an_export_keeps_the_units_of_times_while_they_fit(units, path):
    def exported():
        run("export", path, "-o", "out.nc")
        with netCDF4.Dataset("out.nc") as file:
            time = file["time"]
            return time.units, [str(date) for date in netCDF4.num2date(time[:], time.units, time.calendar)]

    days = pd.date_range("2020-01-01", periods=2, unit="ns")
    data = xr.Dataset(coords={"time": days})
    data.time.encoding.update({"units": units, "calendar": "gregorian", "dtype": "i4"} if units else {})
    ndlake.xarray.write(data, path)
    assert exported() == (units or "days since 1970-01-01", [str(day) for day in days])
    later = days[1:] + pd.Timedelta("90s")
    ndlake.xarray.write(xr.Dataset(coords={"time": later}), path, append_dim="time")
    assert exported() == ("seconds since 1970-01-01", [str(day) for day in days.append(later)])


def picture(data, path, **encoding):
    data.to_dataset(name="v").to_netcdf("in.nc", encoding={"v": encoding})
    run("import", path, "in.nc", "--replace")
    run("slice", path, "v", "-o", "out.png")
    return Image.open("out.png")


NORTH_UP = xr.DataArray(
    np.arange(12.0)[::-1].reshape(3, 4), {"lat": [60.0, 0, -60], "lon": [0.0, 90, 180, 270]}, attrs={"units": "K"}
)
CURVILINEAR = xr.DataArray(
    NORTH_UP.values,
    {name: (("j", "i"), NORTH_UP[name].broadcast_like(NORTH_UP).values) for name in ("lat", "lon")},
    ["j", "i"],
)
SECTION = NORTH_UP.rename(lat="depth").assign_coords(depth=("depth", [0, 10, 20], {"positive": "down"}))


@pytest.mark.parametrize("upright", [NORTH_UP, CURVILINEAR, SECTION], ids=["regular", "curvilinear", "section"])
@pytest.mark.parametrize("turn", [lambda data: data[::-1], lambda data: data[:, ::-1], lambda data: data[::-1].T])
def test_a_picture_has_north_up(upright, turn, path):
    brightness = np.asarray(picture(turn(upright), path).convert("L")).astype(int)
    assert (np.diff(brightness[:, :4].ravel()) < 0).all()


def test_a_picture_is_decoded_and_has_a_colour_bar(path):
    sea = xr.DataArray(np.linspace(300, 270, 200)[:, None].repeat(10, 1), dims=["row", "column"], attrs={"units": "K"})
    sea[5, 0] = np.nan
    image = picture(sea, path, dtype="i2", scale_factor=-0.01, add_offset=280.0, _FillValue=-32768)
    pixels = np.asarray(image).astype(int)
    assert image.text["Description"] == "v from 270 to 300 K"
    assert np.argwhere(pixels[..., 3] == 0).tolist() == [[5, 0]]
    # The map falls evenly, so the bar beside it has its colours. The labels are the only black.
    assert np.abs(pixels[:, 18] - pixels[:, 9]).max() <= 1
    assert (pixels[:, 26:, :3].sum(axis=2) == 0).any()
