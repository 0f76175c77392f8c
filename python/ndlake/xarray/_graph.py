"""Finding the origins of cells, also of those that Dask has still to compute.

An `Origin` records from which lake, group and version some cells were read, so that a write can refuse stale data.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from ndlake import _cells
from ndlake.xarray._lazy import origins_of
from ndlake.xarray._origin import Origin
from ndlake.xarray._traced import origins_in


def _leaves(values: Iterable[Any]) -> Iterator[Any]:
    """The data within the tasks of a graph."""
    for value in values:
        if isinstance(value, list | tuple):
            yield from _leaves(value)
        elif _cells.is_instance(value, "dask._task_spec", "Task"):
            yield from _leaves([*value.args, *value.kwargs.values()])
        elif _cells.is_instance(value, "dask._task_spec", "DataNode"):
            yield from _leaves([value.value])
        else:
            yield value


def _graph_data(arrays: list[Any]) -> Iterator[Any]:
    """The data in the graphs of Dask arrays. A layer that only describes its tasks is not expanded."""
    from dask.blockwise import Blockwise
    from dask.highlevelgraph import HighLevelGraph

    layers = HighLevelGraph.merge(*(array.dask for array in arrays)).layers
    for layer in layers.values():
        if isinstance(layer, Blockwise):
            yield from _leaves([layer.indices, getattr(layer, "task", None)])
        elif layer.is_materialized():
            yield from _leaves(layer.values())


def all_origins(arrays: list[Any], *, asks_cluster: bool = True) -> set[Origin]:
    """The origins of some arrays, whether lazy, loaded or of Dask. The cost grows with Dask's graphs."""
    if chunked := [array for array in arrays if _cells.is_instance(array, "dask.array", "Array")]:
        arrays = [*arrays, *_graph_data(chunked)]
    found: set[Origin] = set()
    futures = []
    for array in arrays:
        found |= origins_of(array)
        if _cells.is_instance(array, "distributed", "Future"):
            futures.append([array])
    # Blocks that were persisted in a cluster are inspected on the workers that hold them.
    if futures and asks_cluster:
        client = futures[0][0].client
        found.update(*client.gather(client.map(origins_in, futures, pure=False)))
    return found
