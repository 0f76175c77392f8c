"""Cells in memory that know where they were read.

xarray drops `encoding` in many operations, and afterwards nothing tells old cells from fresh ones. It does keep
subclasses of `ndarray`, and computes through NumPy's protocols, by which a result learns the origins of all operands.
"""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn, SupportsIndex

import numpy as np

from ndlake.xarray._origin import Origin

_SCALARS = (np.number, np.bool_, np.datetime64, np.timedelta64)


class TracedArray(np.ndarray):
    """Computes and prints as an `ndarray` does. `np.asarray` and xarray's `.values` give the plain one."""

    origins: frozenset[Origin] = frozenset()

    def __array_finalize__(self, source: Any) -> None:
        if isinstance(source, TracedArray):
            self.origins = source.origins

    def __array_ufunc__(self, ufunc: np.ufunc, method: Any, *inputs: Any, **options: Any) -> Any:
        targets = options.get("out", ())
        origins = origins_in([inputs, targets, options.get("where")])
        plain_options = {key: _plain(value) for key, value in options.items()}
        result = super().__array_ufunc__(ufunc, method, *map(_plain, inputs), **plain_options)
        if len(targets) == 1 and isinstance(targets[0], TracedArray) and result is not NotImplemented:
            targets[0].origins = origins
            return targets[0]
        return traced(result, origins)

    def __array_function__(
        self, function: Callable[..., Any], types: Iterable[type], arguments: Iterable[Any], options: Mapping[str, Any]
    ) -> Any:
        result = super().__array_function__(function, types, arguments, options)
        return traced(result, origins_in([arguments, *options.values()]))

    def __setitem__(self, key: Any, value: Any) -> None:
        super().__setitem__(key, value)
        self.origins |= origins_in([value])

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return traced, (_plain(self), self.origins)

    def __repr__(self) -> str:
        return repr(_plain(self))


def _plain(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_plain, value))
    return value.view(np.ndarray) if isinstance(value, TracedArray) else value


def origins_in(values: Iterable[Any]) -> frozenset[Origin]:
    """The origins of the arrays among some values, also within lists and tuples."""
    found: set[Origin] = set()
    for value in values:
        if isinstance(value, TracedArray):
            found |= value.origins
        elif isinstance(value, list | tuple):
            found |= origins_in(value)
    return frozenset(found)


def traced(result: Any, origins: frozenset[Origin]) -> Any:
    """A view of each array in `result` that has those origins. A scalar becomes an array of rank 0."""
    if type(result) in (list, tuple):
        return type(result)(traced(item, origins) for item in result)
    if type(result) not in (np.ndarray, TracedArray) and not isinstance(result, _SCALARS):
        return result
    view = np.asarray(result).view(TracedArray)
    view.origins = origins
    return view


def _concatenate(arrays: Sequence[np.ndarray], axis: int = 0) -> np.ndarray:
    """Dask joins the blocks of a subclass one axis after another, and would copy them for an axis that is not cut."""
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays, axis)


def _leave_to_pickle(array: TracedArray) -> NoReturn:
    """Declines to serialize an array for a cluster, which then pickles it. Dask's own way would drop its class."""
    raise NotImplementedError


def register_with_dask() -> None:
    """Registers `TracedArray` with the parts of Dask that are imported already."""
    if (dispatch := sys.modules.get("dask.array.dispatch")) is not None:
        dispatch.concatenate_lookup.register(TracedArray, _concatenate)
    if (protocol := sys.modules.get("distributed.protocol")) is not None:
        protocol.dask_serialize.register(TracedArray, _leave_to_pickle)


# A worker imports this module when it unpickles its first task or block.
register_with_dask()
