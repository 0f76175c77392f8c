"""Adding days to a cube or to counts, and correcting them, by every route."""

from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from conftest import report, run

import ndlake


def day(number, value=280.0, units="K"):
    cells = np.full((1, 3), value, np.float32)
    coords = {"time": xr.date_range(f"2025-01-0{number}", periods=1), "lat": np.float32([50.3, 50.2, 50.1])}
    return xr.Dataset({"t": (("time", "lat"), cells, {"units": units})}, coords)


def saved(dataset, name):
    dataset.to_netcdf(name)
    return name


@pytest.mark.parametrize("begun_by", ["import", "xarray"])
def test_files_append_and_back_fill_by_label(begun_by, path):
    if begun_by == "xarray":
        ndlake.xarray.write(day(1), path, "era")
    else:
        run("import", path, saved(day(1), "1.nc"), "--prefix", "era")
    run("import", path, saved(day(2, np.nan), "2.nc"), saved(day(4), "4.nc"), "--prefix", "era", "--append", "time")
    query = "SELECT count(t), avg(t) FROM dataset('era') WHERE lat BETWEEN 50.1 AND 50.3"
    assert list(report("sql", path, query)[0].values()) == [6, 280]
    elsewhere = day(2).assign_coords(lat=[1.0, 2, 3])
    for wrong, cause in [(day(3), "one run"), (day(2, units="C"), "units"), (elsewhere, "misaligned")]:
        assert (
            cause in run("import", path, saved(wrong, "x.nc"), "--prefix", "era", "--region", "time", status=1).stderr
        )
    assert "units" in run("write", path, "era/t", saved(day(2, units="C"), "x.nc"), "--at", "1,0", status=1).stderr
    with (lake := ndlake.open(path)).commit() as tx:
        tx.import_files(saved(day(2, 290), "late.nc"), prefix="era", region="time")
    assert xr.open_dataset(lake, engine="ndlake", group="era").identical(
        xr.concat([day(1), day(2, 290), day(4)], "time")
    )
    assert "out of order" in run("import", path, saved(day(3), "3.nc"), "--prefix", "era", "--append", "time").stderr
    assert "is replaced by [1, 3]" in run("import", path, "3.nc", "--prefix", "era").stderr


def test_a_dataset_neither_loses_variables_nor_its_order_unnoticed(path):
    lake = ndlake.open(path)
    ndlake.xarray.write(xr.concat([day(1), day(3)], "time"), lake)
    assert np.isnan(lake["t"].fill)
    with pytest.warns(match="out of order"):
        ndlake.xarray.write(day(2), lake, append_dim="time")
    with pytest.raises(ndlake.InvalidError, match="lacks the stored 't'"):
        ndlake.xarray.write(day(1).rename(t="u"), lake)
    ndlake.xarray.write(day(1).rename(t="u"), lake, replace=True)
    assert lake.keys() == ["lat", "time", "u"]


def test_listed_cells_are_never_shifted_or_swapped(path):
    for name, text in {
        "a": "day,user,value\n0,1,5",
        "b": "day,user,value\n1,0,7",
        "c": "user,hour,value\n0,0,9",
        "d": "user,day,value\n0,2,9",
    }.items():
        Path(f"{name}.csv").write_text(text)
    run("write", path, "x", "a.csv")
    for file, flag, cause in [
        ("b", "--append", "index 1"),
        ("b", "--update", "resize"),
        ("c", "--update", "dimensions"),
    ]:
        assert cause in run("write", path, "x", f"{file}.csv", flag, status=1).stderr
    run("resize", path, "x", "2,2")
    run("write", path, "x", "b.csv", "--update")
    run("write", path, "x", "a.csv", "--append")
    assert ndlake.open(path)["x"][...].tolist() == [[0, 5], [7, 0], [0, 5]]
    run("write", path, "x", "d.csv", "--update")
    assert ndlake.open(path)["x"][2, 0] == 9
    run("expire", path, "--keep-last", "1")
    assert report("vacuum", path)["files_spared"] == report("vacuum", path, "--grace", "0")["files_deleted"] > 0


def test_a_region_is_found_by_its_labels(path):
    lake = ndlake.open(path)
    days = xr.Dataset({"u": (("x", "time"), np.zeros((2, 4)))}, {"time": xr.date_range("2025-01-01", periods=4)})
    ndlake.xarray.write(days, lake)
    ndlake.xarray.write(days.isel(time=[1, 2]).transpose() + 1, lake, region_dim="time")
    assert lake["u"][...].tolist() == [[0, 1, 1, 0]] * 2
    for wrong in (days.isel(time=[0, 2]), days.isel(time=[1, 1]), days.isel(x=[0]), days.drop_vars("time")):
        with pytest.raises(ndlake.InvalidError):
            ndlake.xarray.write(wrong, lake, region_dim="time")
