"""Lazy cells that know which state of a lake they come from.

A *state* is a version's number and time. An `Origin` records from which lake, group and version some cells were read,
so that a write can refuse stale data. `traced` attaches origins to an array in memory.
"""

import asyncio
import hashlib
from typing import Any

import numpy as np
import xarray as xr
from xarray.backends import BackendArray
from xarray.core import indexing

from ndlake.xarray._origin import Origin
from ndlake.xarray._traced import origins_in, traced


class DecodedArray(BackendArray):
    """A lazy variable that gives cells with their origin. It wraps xarray's decoders, which return plain arrays."""

    def __init__(self, decoded: xr.Variable, origin: Origin) -> None:
        self.shape = decoded.shape
        self.dtype = decoded.dtype
        # The dimensions are named by their positions, since a variable may have one dimension twice.
        self.decoded = xr.Variable([f"d{axis}" for axis in range(decoded.ndim)], decoded._data)
        self.origin = origin

    def __getitem__(self, key: indexing.ExplicitIndexer) -> np.ndarray:
        cells = indexing.explicit_indexing_adapter(key, self.shape, indexing.IndexingSupport.OUTER, self._read)
        return traced(np.asarray(cells), frozenset([self.origin]))

    async def async_getitem(self, key: indexing.ExplicitIndexer) -> np.ndarray:
        return await asyncio.to_thread(self.__getitem__, key)

    def _read(self, key: tuple[Any, ...]) -> np.ndarray:
        return np.asarray(self.decoded[key].data)

    def digest(self) -> str:
        """A hash of the state and the group, which xarray's name for a Dask array does not tell apart."""
        return hashlib.sha256(repr((self.origin.state, self.origin.group)).encode()).hexdigest()[:32]


def unwrapped(data: Any) -> Any:
    """What lies within xarray's wrappers for lazy indexing and caching."""
    wrappers = (indexing.ExplicitlyIndexed, indexing.ImplicitToExplicitIndexingAdapter)
    while isinstance(data, wrappers) and hasattr(data, "array"):
        data = data.array
    return data


def origins_of(data: Any) -> frozenset[Origin]:
    """The origins of a variable's data, lazy or loaded."""
    source = unwrapped(data)
    return frozenset([source.origin]) if isinstance(source, DecodedArray) else origins_in([source])
