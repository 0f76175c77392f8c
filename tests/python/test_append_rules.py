"""One table of rules for appends and back-fills, which every route must follow alike."""

import functools
import shutil
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest
import xarray as xr
from conftest import run

import ndlake

START, DAY, BLINK = np.datetime64("2025-01-01", "s"), np.timedelta64(1, "D"), np.timedelta64(500, "ms")
HOURS = "hours since 2024-12-30 06:00:00"


def days(numbers, first_value):
    cells = first_value + np.arange(3 * len(numbers), dtype="f4").reshape(-1, 3)
    variables = {
        "temperature": (("time", "lat"), cells, {"units": "K"}),
        "rain": (("time", "gauge"), cells[:, :2] * 2),
        "height": ("lat", np.float32([7, np.nan, 9])),
    }
    return xr.Dataset(variables, {"time": START + DAY * np.array(numbers), "lat": np.float32([52, 51, 50])})


def encoded(name, **encoding):
    def change(data):
        data[name].encoding.update(encoding)
        return data

    return change


def measured(**attrs):
    return lambda data: data.assign(temperature=data.temperature.drop_attrs().assign_attrs(attrs))


def shifted(name, by):
    return lambda data: data.assign({name: data[name].copy(data=data[name].values + by)})


def without(*names):
    return lambda data: data.drop_vars(names)


def unchanged(data):
    return data


def bounded(data):
    edges = data.time.values[:, None] + DAY * np.arange(2)
    data = data.assign(bounds=(("time", "side"), edges.astype("M8[ms]")))
    return data.assign_coords(time=data.time.assign_attrs(bounds="bounds"))


def timed(data):
    """With times and durations that are no axis."""
    ages = (data.temperature.values.astype(int) * DAY).astype("m8[s]")
    data = data.assign(seen=(("time", "lat"), START + ages), age=(("time", "lat"), ages), issued=START)
    return encoded("age", units="days")(data)


def numbered(data):
    return data.assign_coords(time=(data.time.values - START) // DAY)


def descending(data):
    return data.assign_coords(time=(START - data.time.values) // DAY)


def finer(name, units):
    return lambda data: encoded(name, units=units)(shifted(name, BLINK)(data))


packed = encoded("temperature", dtype="i2", scale_factor=1.0, add_offset=10.0, _FillValue=-99)
marked = encoded("temperature", missing_value=-99.0, _FillValue=None)
MILLISECONDS = "milliseconds since 2025-01-01"


class Case(NamedTuple):
    """`both` shapes the stored and the new dataset, and `new` then only the new one."""

    name: str
    new: Callable = unchanged
    both: Callable = unchanged
    only: str | None = None
    dim: str = "time"
    warns: str | None = None
    refused: str | None = None
    #: xarray has decoded the file, so its cells get the stored encoding in place of a refusal.
    is_encoded_anew: bool = False


CASES = [
    Case("alike"),
    Case("transposed", lambda data: data.transpose()),
    Case("other dimensions", lambda data: data.rename_dims(gauge="bucket"), refused="dimensions"),
    Case("other length", lambda data: data.isel(gauge=[0]), refused="rain"),
    Case("other dtype", encoded("rain", dtype="f8"), refused="float64", is_encoded_anew=True),
    # Times.
    Case("time in hours", encoded("time", units=HOURS)),
    Case("time in floats", encoded("time", units=HOURS, dtype="f8")),
    Case("time in an equal calendar", encoded("time", calendar="standard")),
    Case("time in another calendar", encoded("time", calendar="noleap"), refused="calendar"),
    Case("bounds alike", both=bounded),
    Case("bounds in hours", encoded("time", units=HOURS), bounded),
    Case("other times alike", both=timed),
    Case("times of two axes in hours", encoded("seen", units=HOURS), timed),
    Case("time of no axis in hours", encoded("issued", units=HOURS), timed),
    Case("time of no axis differs", shifted("issued", DAY), timed, refused="misaligned"),
    Case("durations in hours", encoded("age", units="hours"), timed),
    Case("finer time", finer("time", MILLISECONDS), only="append", warns="cannot hold"),
    Case("finer time and bounds", finer("time", MILLISECONDS), bounded, only="append", warns="cannot hold"),
    Case("finer times of two axes", finer("seen", MILLISECONDS), timed, warns="cannot hold"),
    Case("finer durations", finer("age", "milliseconds"), timed, warns="cannot hold"),
    # What the numbers mean.
    Case("packed alike", both=packed),
    Case("scale of 1 for 1.0", encoded("temperature", scale_factor=1), packed),
    Case("other scale", encoded("temperature", scale_factor=0.5), packed, refused="scale_factor", is_encoded_anew=True),
    Case("other offset", encoded("temperature", add_offset=20.0), packed, refused="add_offset", is_encoded_anew=True),
    Case("other fill", encoded("temperature", _FillValue=-98), packed, refused="_FillValue", is_encoded_anew=True),
    Case("a fill for NaN", encoded("temperature", _FillValue=-99.0), refused="_FillValue", is_encoded_anew=True),
    Case("no fill for NaN", encoded("temperature", _FillValue=None)),
    Case("NaN for no fill", encoded("temperature", _FillValue=np.nan), encoded("temperature", _FillValue=None)),
    Case(
        "other missing value",
        encoded("temperature", missing_value=-98.0),
        marked,
        refused="missing_value",
        is_encoded_anew=True,
    ),
    Case("other units", measured(units="degC"), refused="units"),
    Case("units only stored", measured(), refused="units", is_encoded_anew=True),
    Case("units only new", measured(units="K"), measured(), refused="units"),
    # Variables without the dimension.
    Case("reversed coordinate", lambda data: data.sortby("lat")),
    Case("shuffled coordinate, transposed", lambda data: data.isel(lat=[1, 2, 0]).transpose()),
    Case("other coordinate", shifted("lat", 1), refused="misaligned"),
    Case("part of the coordinate", lambda data: data.isel(lat=[0, 1]), refused="lat"),
    Case("other constant", shifted("height", 1), refused="misaligned"),
    Case("constant with NaN in another dtype", encoded("height", dtype="f8")),
    Case("coordinate in integers", lambda data: data.assign_coords(lat=data.lat.astype("i4"))),
    Case("constant left out", without("height")),
    Case("new constant", lambda data: data.assign(slope=data.height + 1), only="append"),
    Case("new constant", lambda data: data.assign(slope=data.height + 1), only="region", refused="no variable"),
    # Variables along it.
    Case("variable left out", without("rain"), only="append", refused="same variables"),
    Case("variable left out", without("rain"), only="region"),
    Case("new variable", lambda data: data.assign(snow=data.rain), only="append", refused="same variables"),
    Case("new variable", lambda data: data.assign(snow=data.rain), only="region", refused="no variable"),
    Case("unknown dimension", only="append", dim="depth", refused="no variable has"),
    # Labels.
    Case("numbers", both=numbered),
    Case("falling numbers", both=descending),
    Case("repeated time", shifted("time", -DAY), only="append", warns="repeats"),
    Case("repeated number", shifted("time", -1), numbered, only="append", warns="repeats"),
    Case("earlier time", shifted("time", -9 * DAY), only="append", warns="out of order"),
    Case("earlier number", shifted("time", -9), numbered, only="append", warns="out of order"),
    Case("labels past the end", shifted("time", 2 * DAY), only="region", refused="one run"),
    Case("labels between the stored", finer("time", MILLISECONDS), only="region", refused="one run"),
    Case("labels with a gap", shifted("time", DAY * np.arange(2)), only="region", refused="one run"),
    Case("labels reversed", lambda data: data.isel(time=[1, 0]), only="region"),
    Case("no labels", without("time"), only="region", refused="coordinate"),
]


def save(data, file):
    for name, variable in data.variables.items():
        if variable.dtype.kind == "M" and name != "bounds":
            variable.encoding.setdefault("units", "days since 2025-01-01")
    data.to_netcdf(file)
    return xr.load_dataset(file)


@pytest.fixture(scope="module")
def begin(tmp_path_factory):
    """Gives a lake to copy, and the four days that it holds."""

    @functools.cache
    def begin(begun_by, change):
        folder = tmp_path_factory.mktemp("begun")
        stored = save(change(days([0, 1, 2, 3], 20)), folder / "stored.nc")
        if begun_by == "import":
            run("import", folder / "lake", folder / "stored.nc", "--prefix", "era")
        else:
            # In seconds, so that this lake too has units that can be too coarse.
            seconds = xr.coders.CFDatetimeCoder(time_unit="s")
            data = xr.load_dataset(folder / "stored.nc", decode_times=seconds)
            ndlake.xarray.write(data, folder / "lake", "era")
        return folder / "lake", stored

    return begin


def attempt(route, how, dim, refused):
    """Adds `new.nc` to `lake`, and gives the text of the error or of the warnings."""
    if route == "cli":
        return run("import", "lake", "new.nc", "--prefix", "era", f"--{how}", dim, status=int(refused)).stderr

    def add():
        if route == "xarray":
            with xr.open_dataset("new.nc") as data:
                ndlake.xarray.write(data, "lake", "era", **{f"{how}_dim": dim})
        else:
            with ndlake.open("lake").commit() as tx:
                tx.import_files("new.nc", prefix="era", **{how: dim})

    if refused:
        return str(pytest.raises(ndlake.InvalidError, add).value)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        add()
    return "\n".join(str(warning.message) for warning in caught if issubclass(warning.category, UserWarning))


def joined(stored, new, how):
    new = new.sel(lat=stored.lat.values)
    if how == "append":
        return xr.concat([stored, new], "time", data_vars="minimal", coords="minimal", compat="equals", join="exact")
    result = stored.copy(deep=True)
    for name in [name for name in new.data_vars if "time" in new[name].dims]:
        result[name] = result[name].astype(np.result_type(result[name].dtype, new[name].dtype))
        result[name].loc[{"time": new.time}] = new[name]
    return result


@pytest.mark.parametrize("route", ["cli", "python", "xarray"])
@pytest.mark.parametrize("begun_by", ["import", "write"])
@pytest.mark.parametrize(
    "how, case",
    [
        pytest.param(how, case, id=f"{how}-{case.name}")
        for case in CASES
        for how in ([case.only] if case.only else ["append", "region"])
    ],
)
def test_every_route_has_the_same_outcome(how, case, begun_by, route, begin, path):
    source, stored = begin(begun_by, case.both)
    shutil.copytree(source, path)
    new = save(case.new(case.both(days([4, 5] if how == "append" else [1, 2], 60))), "new.nc")
    if route == "xarray" and case.is_encoded_anew:
        assert not attempt(route, how, case.dim, refused=False)
        found = xr.load_dataset(path, engine="ndlake", group="era")
        return xr.testing.assert_allclose(found, joined(stored, new, how))
    said = attempt(route, how, case.dim, refused=case.refused is not None)
    word = case.refused or case.warns
    assert word in said if word else not said
    lake = ndlake.open(path)
    assert lake.head().version.number == (1 if case.refused else 2)
    if not case.refused:
        found = xr.load_dataset(lake, engine=ndlake.xarray.Backend, group="era")
        xr.testing.assert_identical(found, joined(stored, new, how))
