"""The variables of all groups of one write, which are joined to the lake at once.

To *join* is to add variables to the stored ones in a `Way`, such as appending along a dimension. The cells of a Dask
array are *deferred*: the join gets only their dtype and shape, and answers with a *placement* that says where they go.
"""

import warnings
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from ndlake import _cells, _convert
from ndlake._convert import Storing
from ndlake._joining import IfStored, Variable, Way
from ndlake._transaction import Transaction
from ndlake.xarray._blocks import Placed


class Queued(NamedTuple):
    """A variable that waits for the join."""

    #: The variable after encoding.
    variable: xr.Variable
    storing: Storing
    if_stored: IfStored


def _described(name: str, queued: Queued, cells: Any) -> Variable:
    """Describes a variable for the native join. If `cells` is None, the join only says where they will go."""
    is_deferred = cells is None
    if is_deferred:
        cells = np.broadcast_to(np.zeros((), queued.variable.dtype), queued.variable.shape)
    data = _cells.dense(np.asarray(cells))
    return Variable(name, data, _convert.storing(queued.storing, data.dtype), queued.if_stored, is_deferred)


def _arranged(array: Any, order: list[int], steps: list[list[int] | None]) -> Any:
    """Puts the axes of a Dask array in the tensor's `order`, and takes the `steps` of each that the join wants."""
    array = (array[None] if len(order) > array.ndim else array).transpose(order)
    for axis, taken in enumerate(steps):
        if taken is not None:
            array = array[(slice(None),) * axis + (np.asarray(taken),)]
    return array


def _at_hand(tx: Transaction, queued: dict[str, Queued], way: Way) -> dict[str, Any]:
    """The cells that the join gets, by tensor: those in memory, and those of Dask that it cannot do without.

    Dask's cells are computed here if they are text, or must be compared, converted or moved.
    """
    variables = {name: own.variable for name, own in queued.items()}
    arrays = {name: own.values for name, own in variables.items() if own.chunks is None or _cells.is_text(own.dtype)}
    if len(arrays) == len(variables):
        return arrays
    import dask

    described = [_described(name, own, arrays.get(name)) for name, own in queued.items()]
    (computed,) = dask.compute({name: variables[name].data for name in tx._native.cells_needed(described, way)})
    return arrays | computed


def join(tx: Transaction, queued: dict[str, Queued], way: Way, *, compute: bool) -> list[Placed]:
    """Joins the variables to the lake by the rules of imports. Returns the Dask arrays that are still to be written."""
    arrays = _at_hand(tx, queued, way)
    notes, placements = tx._native.join([_described(name, own, arrays.get(name)) for name, own in queued.items()], way)
    placed = []
    for place in placements:
        tensor = tx[place["name"]]
        # A replaced tensor may keep its old cells until the new ones are written. Without `compute` it is committed
        # before that, so the old cells are cleared.
        if place["has_old_cells"] and not compute:
            tensor[...] = _cells.view(np.frombuffer(tensor._fill, np.uint8), tensor.dtype)[0]
        array = _arranged(queued[tensor.name].variable.data, place["order"], place["steps"])
        placed.append(Placed(tensor.name, array, place["origin"]))
    for note in notes:
        warnings.warn(note, stacklevel=4)
    return placed
