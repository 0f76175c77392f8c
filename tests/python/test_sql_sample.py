"""`sample`, against xarray's `sel` and `interp`."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import ndlake

RANDOM = np.random.default_rng(0)
TIME = pd.date_range("2020-01-01", periods=6)
OBS = xr.Dataset(
    {
        "t": (("time", "lat", "lon"), RANDOM.normal(280, 5, (6, 19, 36))),
        "height": (("lat", "lon"), RANDOM.integers(0, 900, (19, 36))),
    },
    {"time": TIME, "lat": np.linspace(90, -90, 19), "lon": np.arange(0.0, 360, 10)},
)
OBS.t[:, 4, 5] = np.nan
SITES = pd.DataFrame({"site": range(200), "lat": RANDOM.uniform(-90, 90, 200), "lon": RANDOM.uniform(0, 350, 200)})


@pytest.fixture
def lake(path):
    lake = ndlake.open(path)
    ndlake.xarray.write(OBS, lake, "obs", chunks={"time": 6, "lat": 4, "lon": 4})
    return lake


def at(sites, *names):
    return {name: xr.DataArray(sites[name].to_numpy(), dims="site") for name in names}


def sampled(lake, sites, method, columns="time, site, t"):
    return lake.sql_array(
        f"SELECT {columns} FROM sample('obs', 'sites', method => '{method}')", tables={"sites": sites}
    )


def test_sample_equals_xarray(lake):
    points = at(SITES, "lat", "lon")
    np.testing.assert_array_equal(sampled(lake, SITES, "nearest"), OBS.t.sel(points, method="nearest"))
    np.testing.assert_allclose(sampled(lake, SITES, "linear"), OBS.t.interp(points), rtol=1e-14)
    np.testing.assert_allclose(sampled(lake, SITES, "linear", "site, height"), OBS.height.interp(points), rtol=1e-12)


def test_points_in_time_and_beyond_the_grid(lake):
    track = SITES.assign(time=TIME[0] + pd.to_timedelta(np.arange(200) - 30, "h"))
    points = at(track, "time", "lat", "lon")
    np.testing.assert_array_equal(sampled(lake, track, "nearest", "site, t"), OBS.t.sel(points, method="nearest"))
    np.testing.assert_allclose(sampled(lake, track, "linear", "site, t"), OBS.t.interp(points), rtol=1e-13)


def test_longitudes_wrap(lake):
    sites = pd.DataFrame({"site": range(5), "lat": 33.0, "lon": [-3.0, 357, -170, 723, 352]})
    closed = xr.concat([OBS.t, OBS.t.isel(lon=[0]).assign_coords(lon=[360.0])], "lon")
    points = at(sites.assign(lon=sites.lon % 360), "lat", "lon")
    np.testing.assert_array_equal(sampled(lake, sites, "nearest"), closed.sel(points, method="nearest"))
    np.testing.assert_allclose(sampled(lake, sites, "linear"), closed.interp(points), rtol=1e-14)


def test_other_columns_stand_beside_the_values_and_only_their_chunks_are_read(lake, path):
    with open("sites.csv", "w") as file:
        file.write("Name;Latitude;Lon;Owner\nBergen;60,4;5,3;MET\nNowhere;;;\n")
    fresh = ndlake.open(path)
    rows = fresh.sql("SELECT * FROM sample('obs', 'sites.csv') WHERE time = '2020-01-02' ORDER BY name").to_pylist()
    cell = OBS.sel(time="2020-01-02", lat=60, lon=10)
    assert [list(row.values())[1:] for row in rows] == [
        ["Bergen", 60.4, 5.3, "MET", cell.t.item(), cell.height.item()],
        ["Nowhere", None, None, None, None, None],
    ]
    assert fresh.stats()["payload_bytes"] < OBS.t.nbytes / 15


def test_a_curvilinear_grid_takes_the_nearest_cell_on_the_sphere(path):
    y, x = np.mgrid[0:20, 0:30]
    lat, lon = 55 + y + x / 5, (165 + x - y / 3 + 180) % 360 - 180
    cells = RANDOM.random((2, 20, 30))
    grid = {"lat": (("y", "x"), lat, {"units": "degrees_north"}), "lon": (("y", "x"), lon, {"units": "degrees_east"})}
    lake = ndlake.open(path)
    ndlake.xarray.write(xr.Dataset({"t": (("time", "y", "x"), cells)}, grid | {"time": TIME[:2]}), lake, "obs")
    sites = pd.DataFrame({"site": range(50), "lat": RANDOM.uniform(60, 75, 50), "lon": RANDOM.uniform(165, 190, 50)})

    a, b = np.radians(sites.lat.to_numpy())[:, None], np.radians(lat.ravel())
    turn = np.radians(sites.lon.to_numpy()[:, None] - lon.ravel())
    closest = (np.sin(a) * np.sin(b) + np.cos(a) * np.cos(b) * np.cos(turn)).argmax(axis=1)
    np.testing.assert_array_equal(sampled(lake, sites, "nearest"), cells.reshape(2, -1)[:, closest])
    with pytest.raises(ndlake.QueryError, match="curvilinear"):
        sampled(lake, sites, "linear")


def test_a_group_of_the_lake_can_hold_the_points_of_a_view(lake):
    ndlake.xarray.write(SITES[:5].set_index("site").to_xarray(), lake, "sites")
    lake.sql("""CREATE MATERIALIZED VIEW "at/t" AS SELECT time, site, t FROM sample('obs', 'sites', 'linear')""")
    with lake.commit(refresh=True) as tx:
        tx["sites/lat"][2] = 12.5
    moved = SITES[:5].assign(lat=lake["sites/lat"][...])
    np.testing.assert_allclose(lake["at/t"][...], OBS.t.interp(at(moved, "lat", "lon")), rtol=1e-14)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("'obs', 'nothing'", "no table"),
        ("'obs', 'sites', 'cubic'", "nearest or linear"),
        ("'obs', (SELECT 1 AS x)", "names a coordinate"),
        ("'obs', (SELECT 3 AS time)", "dates"),
        ("'obs', (SELECT 'north' AS lat)", "lat"),
    ],
)
def test_bad_arguments_are_named(lake, arguments, cause):
    with pytest.raises(ndlake.InvalidError, match=cause):
        lake.sql(f"SELECT * FROM sample({arguments})", tables={"sites": SITES})
