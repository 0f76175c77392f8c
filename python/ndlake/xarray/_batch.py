"""What the groups of one write leave to be done for all of them at once."""

import warnings
from collections.abc import Mapping

import numpy as np
import xarray as xr

from ndlake import _cells, _convert
from ndlake._convert import Storing
from ndlake._transaction import Transaction
from ndlake.xarray._blocks import Placed


def is_lazy(variable: xr.Variable) -> bool:
    return variable.chunks is not None and not _cells.is_text(variable.dtype)


def is_time(variable: xr.Variable) -> bool:
    return variable.dtype.kind in "Mm" or "since" in str(variable.attrs.get("units"))


class Batch:
    def __init__(self, tx: Transaction) -> None:
        self.tx = tx
        #: Dask's arrays, whose cells are still to be written.
        self.placed: list[Placed] = []
        #: By the names of their tensors, the variables that join along a dimension, which groups may share.
        self.queued: dict[str, tuple[xr.Variable, Storing]] = {}

    def join(self, variables: Mapping[str, tuple[xr.Variable, Storing]], how: str, starts: Mapping[str, int]) -> None:
        """By the rules that imports follow. Only what is compared, converted or moved is computed here."""
        if not variables:
            return
        deferred = {
            name
            for name, (variable, _) in variables.items()
            if how != "insert"
            and is_lazy(variable)
            and not is_time(variable)
            and (not starts or starts.keys() & set(variable.dims))
        }
        arrays = {
            name: variable.data if variable.chunks else variable.values
            for name, (variable, _) in variables.items()
            if name not in deferred
        }
        if any(variables[name][0].chunks for name in arrays):
            import dask

            (arrays,) = dask.compute(arrays)
        described = []
        for name, (variable, storing) in variables.items():
            cells = _cells.dense(
                np.asarray(arrays[name])
                if name in arrays
                else np.broadcast_to(np.zeros((), variable.dtype), variable.shape)
            )
            described.append((name, cells, _convert.storing(storing, cells.dtype), name in deferred))
        notes, placements = self.tx._native.join(described, how, list(starts.items()))
        self.placed += [
            Placed(name, variables[name][0].data.transpose(order), origin) for name, order, origin in placements
        ]
        for note in notes:
            warnings.warn(note, stacklevel=4)
