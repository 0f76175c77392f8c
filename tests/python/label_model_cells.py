"""Between the model's cells and the arrays that a lake takes and gives: packings, times, datasets and tables."""

import itertools
import math
from dataclasses import dataclass

import numpy as np
import xarray as xr
from label_model import DIMS, Group

DAY_ZERO = np.datetime64("2025-01-01", "ns")
DAY = np.timedelta64(1, "D")
# Each counts whole days exactly, in the dtype beside it.
TIME_UNITS = {
    "days since 2025-01-01": "int32",
    "days since 2024-12-20 12:00:00": "float64",
    "hours since 1900-01-01": "int32",
    "hours since 2025-01-10 06:00:00": "int64",
    "seconds since 1970-01-01": "float64",
}


@dataclass(frozen=True)
class Packing:
    dtype: str
    fill: float | None = None
    scale_factor: float | None = None
    add_offset: float | None = None

    @classmethod
    def of(cls, tensor):
        """The packing of a stored tensor. A `_FillValue` of NaN counts as none."""
        attrs = tensor.attrs
        fill = none_for_nan(attrs.get("_FillValue"))
        return cls(tensor.dtype.name, fill, attrs.get("scale_factor"), attrs.get("add_offset"))

    def attrs(self):
        attrs = {}
        if self.fill is not None:
            attrs["_FillValue"] = np.dtype(self.dtype).type(self.fill)
        if self.scale_factor is not None:
            attrs["scale_factor"] = self.scale_factor
            attrs["add_offset"] = self.add_offset
        return attrs

    def encoding(self):
        return {"dtype": self.dtype, "_FillValue": None} | self.attrs()

    def pack(self, values):
        if self.scale_factor is not None:
            values = (values - self.add_offset) / self.scale_factor
        if self.fill is not None:
            values = np.where(np.isnan(values), self.fill, values)
        return values.astype(self.dtype)


# Each holds the multiples of 0.5 from -100 to 16,000 exactly.
PACKINGS = {
    "float64": Packing("float64"),
    "float32": Packing("float32", -999),
    "int16": Packing("int16", -32768, 0.5, 100.0),
    "int16 falling": Packing("int16", -32768, -0.5, 100.0),
    "int16 shifted": Packing("int16", -32768, 0.5, 2000.0),
    "int16 high fill": Packing("int16", 32767, 0.5, 100.0),
}


def none_for_nan(value):
    return None if value is None or math.isnan(value) else float(value)


def dates(days):
    return DAY_ZERO + np.array(days, "int64") * DAY


def days(dates):
    return ((dates - DAY_ZERO) / DAY).tolist()


def time_encoding(units):
    return {"units": units, "dtype": TIME_UNITS[units], "_FillValue": None}


def keys_in_order(dims, labels):
    """The (time, lat) of each cell of an array with these axes, in C order."""
    for point in itertools.product(*(labels[dim] for dim in dims)):
        place = dict(zip(dims, point, strict=True))
        yield place.get("time"), place.get("lat")


def to_array(group, name, dims):
    """The decoded values of a variable, with its axes in the order of `dims`."""
    values = [group.variables[name][key] for key in keys_in_order(dims, group.labels)]
    shape = [len(group.labels[dim]) for dim in dims]
    return np.array(values, "float64").reshape(shape)


def to_dataset(group, lat_first):
    """A dataset of decoded values, in which the variables of `lat_first` have their axes transposed."""
    variables = {}
    for name in group.variables:
        dims = DIMS[name][::-1] if name in lat_first else DIMS[name]
        variables[name] = (dims, to_array(group, name, dims))
    coordinates = {}
    if group.along("time"):
        coordinates["time"] = dates(group.labels["time"])
    if group.along("lat"):
        coordinates["lat"] = group.labels["lat"]
    return xr.Dataset(variables, coordinates)


def from_dataset(dataset):
    times = [int(day) if day.is_integer() else day for day in days(dataset["time"].values)]
    labels = {"time": times, "lat": dataset["lat"].values.tolist()}
    variables = {}
    for name, variable in dataset.data_vars.items():
        values = map(none_for_nan, variable.values.ravel())
        variables[name] = dict(zip(keys_in_order(variable.dims, labels), values, strict=True))
    return Group(labels, variables)


def variables_from_table(table):
    """The variables in the rows of SQL's `dataset()`, each repeated along the dimension that it lacks."""
    keys = list(zip(days(table["time"].to_numpy()), table["lat"].to_pylist(), strict=True))
    variables = {}
    for name in set(table.column_names) - {"time", "lat"}:
        values = map(none_for_nan, table[name].to_pylist())
        variables[name] = dict(zip(keys, values, strict=True))
    return variables
