"""What stored cells stand for, beside netCDF4 and cftime."""

import random
import warnings
from datetime import datetime

import cftime
import netCDF4
import numpy as np
import pytest
import xarray as xr
from conftest import run

import ndlake


def save(file, cells, fill=None, form="NETCDF4", name="v", **attributes):
    with netCDF4.Dataset(file, "w", format=form) as dataset:
        dataset.createDimension("time", None)
        variable = dataset.createVariable(name, cells.dtype, ("time",), fill_value=fill)
        variable.set_auto_maskandscale(False)
        variable.setncatts(attributes)
        variable[:] = cells
    return file


def imported(path, *files, **options):
    lake = ndlake.open(path)
    with lake.commit() as tx:
        tx.import_files(*files, **options)
    return lake


def values(lake, name="v"):
    return lake.sql(f"SELECT {name} FROM dataset('')")[0].to_pylist()


def by_netcdf4(file):
    with warnings.catch_warnings(action="ignore"), netCDF4.Dataset(file) as dataset:
        return dataset["v"][:].tolist()


def drawn_attributes(draw, cells):
    dtype = cells.dtype
    low, high = sorted(draw.sample(list(cells[:-1]), 2))
    choices = {
        "missing_value": [cells[:1], cells[1:3]],
        "valid_range": [np.array([low, high], dtype), np.array([0.1, 20.3])],
        "valid_min": [low, np.float64(0.1)],
        "valid_max": [high],
        "scale_factor": [np.float32(0.5), np.float64(-0.25)],
        "add_offset": [np.float32(8), np.float64(100)],
        "_Unsigned": ["true", "True"],
    }
    return {key: draw.choice(options) for key, options in choices.items() if draw.random() < 0.3}


@pytest.mark.parametrize("seed", range(120))
def test_cells_are_masked_and_unpacked_as_by_netcdf4(seed, path):
    draw = random.Random(seed)
    form = draw.choice(["NETCDF4", "NETCDF3_64BIT_DATA"])
    code = draw.choice(["i1", "u1", "i2", "u2", "i4", "f4", "f8"])
    numbers = draw.sample(range(0 if code[0] == "u" else -100, 100), 12)
    cells = np.array([*numbers, netCDF4.default_fillvals[code]], code)
    fill = draw.choice([None, None, cells[3], *[False] * (form == "NETCDF4")])
    attributes = drawn_attributes(draw, cells)
    save("a.nc", cells, fill, form, **attributes)
    found = np.array(values(imported(path, "a.nc")), float)
    np.testing.assert_allclose(found, np.array(by_netcdf4("a.nc"), float), 1e-6, err_msg=str(attributes))


def test_a_plain_array_has_no_default_fill_value(path):
    lake = ndlake.open(path)
    ndlake.xarray.write(xr.Dataset({"v": ("x", np.uint16([1, 65535]))}), lake)
    assert values(lake) == [1, 65535]


def test_nan_does_not_become_the_default_fill_value(path):
    lake = imported(path, save("a.nc", np.float32([1])))
    ndlake.xarray.write(xr.Dataset({"v": ("time", [np.nan])}), lake, append_dim="time")
    assert np.isnan(xr.load_dataset(lake, engine="ndlake").v[1])


@pytest.mark.parametrize("unit", ["d", "Days", "h", "hr", "hrs", "min", "mins", "s", "sec", "SECONDS", "ms", "msec"])
@pytest.mark.parametrize("epoch", ["1-1-1 00:00:0.0", "1990-2-3T04:05:06Z", "2000-01-01 12:00 -03:30"])
def test_times_are_those_of_cftime(unit, epoch, path):
    units = f"{unit} since {epoch}"
    dates = [datetime(2001, 2, 3, 4, 5, 6), datetime(1899, 12, 31)]
    numbers = np.round(netCDF4.date2num(dates, units)).astype("i8")
    expected = [date.isoformat() for date in netCDF4.num2date(numbers, units)]
    assert [date.isoformat() for date in values(imported(path, save("a.nc", numbers, units=units)))] == expected


@pytest.mark.parametrize("calendar", ["standard", "proleptic_gregorian", "julian", "noleap", "all_leap", "360_day"])
def test_labels_are_dates_in_every_calendar(calendar, path):
    units = "hours since 1500-02-01 06:00"
    numbers = np.sort(np.random.default_rng(0).choice(5_000_000, 40, replace=False))
    lake = imported(path, save("a.nc", numbers, name="time", units=units, calendar=calendar))
    with lake.commit() as tx:
        tx.drop("time", labels=cftime.num2date(numbers[::2], units, calendar))
    assert lake["time"][...].tolist() == numbers[1::2].tolist()


def test_bounds_have_the_units_of_their_coordinate(path):
    data = xr.Dataset({"edges": (("time", "side"), [[0, 1]])}, {"time": [0]})
    data.time.attrs.update(units="days since 2020-01-01", bounds="edges")
    data.to_netcdf("a.nc")
    assert values(imported(path, "a.nc"), "edges") == [datetime(2020, 1, 1), datetime(2020, 1, 2)]


def ranged(low, high, cells):
    limits = np.float32([low, high])
    return save(f"{low}.nc", np.float32(cells), valid_range=limits, actual_range=limits)


def test_a_valid_range_is_widened_where_no_cell_changes_its_meaning(path):
    files = [ranged(1, 2, [1, 2, -5]), ranged(7, 8, [7, 8, 99])]
    lake = imported(path, *files, append="time")
    lake.export("out.nc")
    assert by_netcdf4("out.nc") == values(lake) == by_netcdf4(files[0]) + by_netcdf4(files[1])
    assert lake["v"].attrs["actual_range"].tolist() == [1, 8]
    with pytest.raises(ndlake.InvalidError, match="valid_range"):
        imported(path, ranged(90, 100, [95]), append="time")


@pytest.mark.parametrize(
    "values, meanings, is_taken", [([2, 1], "sea land", True), ([1, 2], "sea land", False), ([1, 3], "land sea", False)]
)
def test_flags_are_compared_by_what_they_say(values, meanings, is_taken, path):
    cells = np.int8([1, 2])
    save("a.nc", cells, flag_values=cells, flag_meanings="land sea")
    save("b.nc", cells, flag_values=np.int8(values), flag_meanings=meanings)
    done = run("import", path, "a.nc", "b.nc", "--append", "time", status=0 if is_taken else 1)
    assert is_taken or "flag_" in done.stderr


def test_a_tolerance_moves_no_cell_out_of_its_valid_range(path):
    save("a.nc", np.float64([0.97, 1.02, 0.3]), valid_max=0.99)
    found = values(imported(path, "a.nc", tolerance=0.1))
    assert found[1] is None and [found[0], found[2]] == pytest.approx([0.97, 0.3], abs=0.1)


def test_a_tolerance_spares_labels_and_goes_with_its_group(path):
    data = xr.Dataset({"u": ("lev", [1.01, 2.01]), "b": ("lev", [0.99, 0.98])}, {"lev": [0.11, 0.12]})
    data.lev.attrs["formula_terms"] = "b: b ps: ps"
    data.to_netcdf("a.nc")
    lake = imported(path, "a.nc", tolerance=0.5)
    assert [lake[name].tolerance for name in ("u", "b", "lev")] == [0.5, None, None]
    with pytest.raises(ndlake.InvalidError, match="add up"), lake.commit() as tx:
        tx["u"].add(np.full(2, 0.1))
    assert xr.load_dataset(imported(path, "a.nc", replace=True), engine="ndlake").identical(data)


def test_a_value_is_never_packed_as_the_mark_of_a_missing_one(path):
    encoding = {"v": {"dtype": "i1", "scale_factor": 0.5, "_FillValue": -128}}
    with pytest.raises(ndlake.InvalidError, match="marks a missing cell"):
        ndlake.xarray.write(xr.Dataset({"v": ("x", [-64.0])}), path, encoding=encoding)


@pytest.mark.parametrize(
    "scale, cell, expected", [(0.1, 900, 90), (0.001, 500, 0.5), (0.001, 5000, ndlake.InvalidError), (None, 90, 90)]
)
def test_a_valid_range_is_converted_with_the_values_that_xarray_has_decoded(scale, cell, expected, path):
    limits = np.int16([0, 1000])
    lake = imported(path, save("a.nc", np.int16([100]), scale_factor=0.01, valid_range=limits))
    save("b.nc", np.int16([cell]), **({"scale_factor": scale, "valid_range": limits} if scale else {}))
    if expected is ndlake.InvalidError:
        pytest.raises(expected, ndlake.xarray.write, xr.load_dataset("b.nc"), lake, append_dim="time")
        return
    ndlake.xarray.write(xr.load_dataset("b.nc"), lake, append_dim="time")
    assert values(lake) == pytest.approx([1, expected])


def test_a_field_that_each_file_repeats_may_have_been_rounded(path):
    for day in (1, 2):
        xr.Dataset({"u": ("time", [1.0]), "height": ("x", [0.123, 4.567])}, {"time": [day]}).to_netcdf(f"{day}.nc")
    assert imported(path, "1.nc", "2.nc", append="time", tolerance=0.1)["u"].shape == (2,)
