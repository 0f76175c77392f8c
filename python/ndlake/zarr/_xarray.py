"""Lets `to_zarr` add dates and durations to a tensor of times.

xarray turns each time into a count of the units that it has decoded the stored array by. An array of `datetime64` needs
no decoding, so xarray picks units of its own, and Zarr then takes those counts for ticks. Showing the tensor as
integers would fail the other way: Zarr casts an assigned date to the ticks of that date's unit. Either way the unit is
lost before a store sees the chunk. So two methods of xarray's Zarr backend are wrapped, to act on a transaction only.

A *tick* is the unit of a dtype of times, such as the second of `datetime64[s]`.
"""

import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from ndlake import _cells
from ndlake.zarr._documents import tick_attributes

_lock = threading.Lock()


def _is_on_transaction(backend: Any) -> bool:
    return getattr(backend.zarr_group.store, "_is_ndlake_transaction", False)


def _opening(original: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `open_store_variable`, so that a tensor of times has its ticks as the units of its encoding."""

    @functools.wraps(original)
    def open_store_variable(backend: Any, *arguments: Any, **options: Any) -> Any:
        variable = original(backend, *arguments, **options)
        if _is_on_transaction(backend) and variable.dtype.kind in "Mm":
            # As xarray's decoder would. Dates of cftime are then encoded as the tensor's ticks.
            for key, value in tick_attributes(variable.dtype.name).items():
                if variable.attrs.get(key) == value:
                    del variable.attrs[key]
                variable.encoding[key] = np.dtype("int64") if key == "dtype" else value
        return variable

    return open_store_variable


def _as_stored(variable: Any, dtype: np.dtype) -> Any:
    """A variable of times as the ticks of `dtype`. Refuses times that lie between two ticks."""
    if variable.chunks is None:
        cells = _cells.exact(variable.values, dtype)
    else:
        cells = variable.data.map_blocks(functools.partial(_cells.exact, dtype=dtype), meta=np.empty(0, dtype))
    # As integers, which xarray leaves alone and Zarr takes for ticks.
    return sys.modules["xarray"].Variable(variable.dims, cells.astype("int64"), encoding=variable.encoding)


def _encoding(original: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `encode`, so that times which go to a stored tensor of times bypass xarray's choice of units."""

    @functools.wraps(original)
    def encode(backend: Any, variables: Any, attributes: Any) -> Any:
        times = {}
        for name, variable in variables.items() if _is_on_transaction(backend) else ():
            if variable.dtype.kind in "Mm":
                stored = getattr(backend.zarr_group.get(str(name)), "dtype", None)
                if stored is not None and stored.kind == variable.dtype.kind:
                    times[name] = _as_stored(variable, stored)
        others = {name: variable for name, variable in variables.items() if name not in times}
        encoded, attributes = original(backend, others, attributes)
        return {**encoded, **times}, attributes

    return encode


def prepare() -> None:
    """Wraps the two methods of xarray's Zarr backend once, if this process has imported it."""
    backend = getattr(sys.modules.get("xarray.backends.zarr"), "ZarrStore", None)
    with _lock:
        if backend is not None and not hasattr(backend, "_knows_ndlake_times"):
            backend.open_store_variable = _opening(backend.open_store_variable)
            backend.encode = _encoding(backend.encode)
            backend._knows_ndlake_times = True
