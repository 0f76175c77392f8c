"""A tolerance holds for every cell, whatever is done to the tensor afterwards."""

import numpy as np
import pytest
import samples
import xarray as xr
from conftest import report, run, same

import ndlake


def within(found, cells, tolerance):
    with np.errstate(invalid="ignore"):
        found_wide, wide = found.astype("c16"), cells.astype("c16")
        is_near = np.abs(found_wide - wide) <= tolerance
    is_odd = ~np.isfinite(wide)
    return (is_near | is_odd).all() and (cells.dtype.kind == "c" or same(found[is_odd], cells[is_odd]))


@pytest.mark.parametrize("tolerance", [1e-320, 1e-7, 0.01, 0.25, 3.9, 1e38, 1e308])
def test_the_bound_holds_for_any_bits(tolerance, path):
    random, lake = np.random.default_rng(0), ndlake.open(path)
    arrays = {dtype.name: samples.noise(random, dtype, (50, 100)) for dtype in samples.DTYPES}
    with lake.commit() as tx:
        for name, cells in arrays.items():
            tx.write(name, cells, tolerance=tolerance)
    for name, cells in arrays.items():
        is_float = "float" in name or "complex" in name
        assert lake[name].tolerance == (tolerance if is_float else None)
        assert within(lake[name][...], cells, tolerance) if is_float else same(lake[name][...], cells), name


@pytest.mark.parametrize("layout", ["ftsf", "bsgs", "csf"])
def test_error_never_adds_up_and_markers_stay(layout, path):
    lake, cells = ndlake.open(path), np.random.default_rng(0).normal(0, 3, (40, 200)).astype("f4")
    cells[0, :4] = -2.3, 4, 4.01, np.nan
    with lake.commit() as tx:
        tx.write("x", cells, layout=layout, tolerance=0.3, attrs={"_FillValue": -2.3, "missing_value": 4})
    first = lake["x"][...]
    assert within(first, cells, 0.3) and same(first[0, :4], cells[0, :4]) and np.count_nonzero(first == 4) == 1
    assert len(np.unique(first)) < 300 and lake["x"].attrs.keys() == {"_FillValue", "missing_value"}
    assert lake.save({"x": first}).bytes_added == 0
    with lake.commit() as tx:
        tx["x"][3, 3] = 1.1
    with lake.commit() as tx:
        tx["x"].rechunk(layout="ftsf", chunks=(7, 90))
    lake.compact()
    first[3, 3] = 1
    assert same(lake["x"][...], first) and lake["x"].tolerance == 0.3 and not lake.verify()["damage"]
    assert lake.sql("SELECT min(value) FROM x")[0][0].as_py() == np.nanmin(first)
    with pytest.raises(ndlake.InvalidError, match=r"only known within 0\.3"), lake.commit() as tx:
        tx["x"].rechunk(tolerance=1)
    with lake.commit() as tx:
        tx.write("x", cells, tolerance=0)
    assert same(lake["x"][...], cells) and "tolerance" in lake.features()["used"]


def test_a_file_and_a_dataset_keep_their_coordinates(path):
    random = np.random.default_rng(0)
    coords = {"y": random.random(5), "lon": (("y", "x"), random.random((5, 6)))}
    dataset = xr.Dataset({"t": (("y", "x"), random.random((5, 6)))}, coords)
    dataset.to_netcdf("a.nc")
    run("import", path, "a.nc", "--prefix", "file", "--tolerance", 0.1)
    ndlake.xarray.write(dataset, path, "memory", encoding={"t": {"tolerance": 0.1}})
    for group in ("file", "memory"):
        found = xr.open_dataset(path, engine="ndlake", group=group)
        assert found.coords.equals(dataset.coords) and same(found.t.values, np.round(dataset.t.values * 8) / 8)
    assert report("info", path, "file/t")["tolerance"] == 0.1
    for wrong in (-1, "nan", "inf"):
        assert "a tolerance must be" in run("import", path, "a.nc", "--tolerance", wrong, status=1).stderr
