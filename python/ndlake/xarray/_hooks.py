"""Wraps the functions of xarray in which data would lose its `Origin`, the record of where it was read.

xarray gives a backend no say in them. Each wrapper only passes the call on, unless the data comes from a lake.

A *traced* array is a subclass of `ndarray` that carries its origins. A *state* of a lake is one version of it.
"""

import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import xarray as xr
from xarray.core import duck_array_ops, indexing
from xarray.namedarray.daskmanager import DaskManager

from ndlake.xarray._graph import all_origins
from ndlake.xarray._lazy import DecodedArray, origins_of, unwrapped
from ndlake.xarray._origin import Origin
from ndlake.xarray._traced import register_with_dask, traced

_lock = threading.Lock()


class _Blocks(indexing.ImplicitToExplicitIndexingAdapter):
    """Gives Dask each block as a traced array. Dask would turn a lazy block into a plain one."""

    __slots__ = ()

    def __getitem__(self, key: Any) -> Any:
        block = super().__getitem__(key)
        return block.get_duck_array() if isinstance(block, _Blocks) else block


def _data(value: Any) -> Any:
    variable = value.variable if isinstance(value, xr.DataArray) else value
    return variable._data if isinstance(variable, xr.Variable) else variable


def _is_wrapped(data: Any) -> bool:
    """Whether `data` is a lake's cells inside xarray's wrappers, which NumPy would turn into a plain array."""
    return isinstance(data, indexing.ExplicitlyIndexed) and bool(origins_of(data))


def _add_origins(variable: Any, origins: frozenset[Origin]) -> None:
    """Gives origins to a variable's cells in memory. An index is left alone, and Dask has origins in its graph."""
    if origins and type(variable) is xr.Variable and isinstance(cells := unwrapped(variable._data), np.ndarray):
        variable.data = traced(cells, origins)


def _chunking(original: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `Variable.chunk`, so that blocks are traced and each state of a lake has its own name in Dask.

    xarray names a Dask array after the arguments of `open_dataset`, which all states have in common.
    """

    def chunk(variable: xr.Variable, *arguments: Any, **options: Any) -> Any:
        if not _is_wrapped(variable._data):
            return original(variable, *arguments, **options)
        register_with_dask()
        for_dask = options.get("from_array_kwargs") or {}
        if isinstance(source := unwrapped(variable._data), DecodedArray) and isinstance(for_dask.get("name"), str):
            options["from_array_kwargs"] = for_dask | {"name": f"{for_dask['name']}-{source.digest()}"}
        return original(variable._replace(data=_Blocks(variable._data, indexing.OuterIndexer)), *arguments, **options)

    return functools.update_wrapper(chunk, original)


def _converting(original: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a function that loads lazy cells as a plain array, as xarray does to concatenate, align or broadcast."""

    def convert(array: Any, *arguments: Any, **options: Any) -> Any:
        return original(array.get_duck_array() if _is_wrapped(array) else array, *arguments, **options)

    return functools.update_wrapper(convert, original)


def _assigning(original: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `Variable.__setitem__`, after which a plain or a lazy array would have no origins."""

    def assign(variable: xr.Variable, key: Any, value: Any) -> None:
        origins = all_origins([variable._data, _data(value)]) if variable.chunks is None else set()
        original(variable, key, value)
        _add_origins(variable, frozenset(origins))

    return functools.update_wrapper(assign, original)


def _applying(original: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps the core of `apply_ufunc`, whose function may return a plain array, as SciPy does for `interp`."""

    def apply(function: Any, *arguments: Any, **options: Any) -> Any:
        result = original(function, *arguments, **options)
        origins = frozenset().union(*(origins_of(_data(argument)) for argument in arguments))
        for variable in result if isinstance(result, tuple) else [result]:
            _add_origins(variable, origins)
        return result

    return functools.update_wrapper(apply, original)


def _computing(original: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps xarray's call of Dask's `compute`. A task may return a plain block, and afterwards the graph is gone."""

    def compute(manager: Any, *arrays: Any, **options: Any) -> tuple[Any, ...]:
        results = []
        for array, result in zip(arrays, original(manager, *arrays, **options), strict=True):
            origins = all_origins([array, result], asks_cluster=False)
            results.append(traced(result, frozenset(origins)) if origins else result)
        return tuple(results)

    return functools.update_wrapper(compute, original)


def install() -> None:
    """Installs the wrappers once for a process. This is not done on import, since xarray imports every backend."""
    variable: Any = xr.Variable
    manager: Any = DaskManager
    operations: Any = duck_array_ops
    computation: Any = sys.modules[xr.apply_ufunc.__module__]
    with _lock:
        if not hasattr(variable, "_knows_ndlake_origins"):
            variable.chunk = _chunking(variable.chunk)
            operations.asarray = _converting(operations.asarray)
            operations.broadcast_to = _converting(operations.broadcast_to)
            manager.compute = _computing(manager.compute)
            variable.__setitem__ = _assigning(variable.__setitem__)
            computation.apply_variable_ufunc = _applying(computation.apply_variable_ufunc)
            variable._knows_ndlake_origins = True
