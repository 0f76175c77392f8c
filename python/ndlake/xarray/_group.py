"""One dataset on its way to one group of a transaction: how its variables are stored, and the group's attributes.

The *join* is the later step that adds the variables of all groups to the lake. `request.dim` is the dimension along
which it does so, if any. `request.if_stored` says what becomes of a stored variable that is not joined along it: it
must "agree" with the new one, or the write will "keep", "update" or "replace" it. An encoding is *asked for* (`ASKED`)
if the caller gave it to this write.
"""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import xarray as xr

from ndlake import _attributes, _cells, _convert
from ndlake._convert import Storing
from ndlake._transaction import Transaction
from ndlake._writable import WritableTensor
from ndlake.errors import InvalidError
from ndlake.xarray import _stored, _unlimited, _zarr_notes
from ndlake.xarray._asked import ASKED, asked_chunks, stated_chunks
from ndlake.xarray._batch import Queued
from ndlake.xarray._encode import encode
from ndlake.xarray._request import Request


class GroupWriter:
    """Prepares the write of one dataset to one group."""

    def __init__(self, tx: Transaction, group: str, request: Request, dataset: xr.Dataset) -> None:
        self.tx = tx
        self.group = group
        self.prefix = _convert.prefix(group)
        self.request = request
        self.dataset = dataset
        inside = (name.removeprefix(self.prefix) for name in tx._native.names(group))
        #: The tensors directly in the group, by their names inside it.
        self.stored = {name: tx[self.prefix + name] for name in inside if "/" not in name}

    def _chunks(self, name: str, variable: xr.Variable, is_new: bool) -> list[int] | None:
        """The chunk shape for a variable's tensor, or None to leave it to the lake.

        The encoding that was asked for comes first, and then the request's `chunks`. A new tensor falls back on the
        chunks that the variable was read with, or on Dask's blocks.
        """

        def resolved(lengths: Sequence[int]) -> list[int]:
            sizes = zip(lengths, variable.shape, strict=True)
            return [length if length > 0 else max(size, 1) for length, size in sizes]

        if asked := asked_chunks(name, variable):
            return _convert.cut_up(resolved(asked), variable.dtype.itemsize)
        dim = self.request.dim or ""
        lengths = self.request.chunks or {}
        # A dimension's coordinate is always read whole.
        if name in self.dataset.dims or name == dim:
            return None
        # If the dataset has `dim` only as a scalar, the variable is one step, and its tensor has `dim` as first axis.
        step = [max(lengths[dim], 1)] if dim in lengths and dim not in self.dataset.dims else []
        if step or (lengths and (variable.ndim > 1 or lengths.keys() & set(variable.dims))):
            return step + resolved([lengths.get(str(own), -1) for own in variable.dims])
        if not is_new or _cells.is_text(variable.dtype):
            return None
        stated = stated_chunks(variable)
        if len(stated) != variable.ndim:
            stated = [max(blocks) for blocks in variable.chunks or ()]
        return _convert.cut_up(resolved(stated), variable.dtype.itemsize) if stated else None

    def _storing(self, name: str, variable: xr.Variable) -> Storing:
        old = self.stored.get(name)
        dims = [str(dim) for dim in variable.dims]
        keeps_axes = old is not None and (self.request.if_stored != "replace" or old.dims == tuple(dims))
        is_new = old is None or not keeps_axes or old.dtype != variable.dtype
        fill = None if _cells.is_text(variable.dtype) else variable.attrs.get("_FillValue")
        asked: Any = {key: variable.encoding[key] for key in ("codec", "tolerance") if key in variable.encoding}
        if variable.encoding.get(ASKED) and variable.encoding.get("fill_value") is not None:
            fill = variable.encoding["fill_value"]
        if self.request.replace:
            asked.setdefault("tolerance", 0.0)
        chunks = self._chunks(name, variable, is_new)
        return asked | Storing(layout="ftsf", dims=dims, attrs=variable.attrs, fill=fill, chunks=chunks)

    def _remove_others(self, variables: Mapping[str, xr.Variable]) -> None:
        """Removes the stored tensors that the dataset lacks. Without `replace`, such a tensor is an error."""
        for name in sorted(self.stored.keys() - variables.keys()):
            if not self.request.replace:
                raise InvalidError(
                    f"the dataset lacks the stored {self.prefix + name!r}; "
                    "replace=True removes that, and mode='a' keeps it"
                )
            del self.tx[self.prefix + name]

    def _warn_of_lost_steps(self, variables: Mapping[str, xr.Variable]) -> None:
        """Warns if a dimension is replaced by a shorter one, which is what a forgotten `append_dim` does."""
        for name in sorted(self.stored.keys() & variables.keys()):
            old = self.stored[name]
            new = variables[name]
            if old.dims == new.dims and any(after < before for before, after in zip(old.shape, new.shape, strict=True)):
                message = f"{old.name!r} had the shape {old.shape} and is replaced by {new.shape}"
                warnings.warn(
                    f"{message}; append_dim adds steps, and mode='w' replaces without this warning", stacklevel=6
                )
                return

    def _set_attributes(self, attrs: dict[Any, Any], keeps: bool) -> None:
        """Sets the group's attributes. With `keeps`, they are laid over the stored ones."""
        is_new = self.request.mode == "w"
        old = self.tx._native.group_attributes(self.group)
        attrs |= _unlimited.note(self.dataset, "{}" if is_new else old, keeps_others=keeps)
        if not keeps:
            old = "{}" if is_new else _zarr_notes.without_attributes(old)
        # A group with neither tensors nor attributes would not exist.
        if self.prefix and not attrs and not self.dataset.variables:
            attrs = {"_ndlake:exists": True}
        self.tx._native.set_attributes(self.group, _attributes.overlaid(old, attrs), True)

    def prepare(self) -> dict[str, Queued]:
        """Does every step but the join. Returns the variables to join, by the names of their tensors."""
        request = self.request
        keeps = request.if_stored != "replace"
        stored: Mapping[str, WritableTensor] = self.stored if keeps else {}
        for name, variable in self.dataset.variables.items():
            if name in stored and variable.encoding.get(ASKED):
                _stored.check_encoding(stored[str(name)], variable)
        variables, attrs = encode(self.dataset, stored)
        for name in stored.keys() & variables.keys():
            if request.if_stored == "agree" or request.dim in stored[name].dims:
                _stored.check_layout(self.tx, stored[name], variables[name], request.chunks or {})
        if not keeps:
            self._remove_others(variables)
        if request.is_whole and request.mode is None and not request.replace:
            self._warn_of_lost_steps(variables)
        if not request.is_region:
            self._set_attributes(attrs, keeps)
        return {
            self.prefix + name: Queued(variable, self._storing(name, variable), request.if_stored)
            for name, variable in variables.items()
        }
