"""Writing one dataset to one group of a transaction."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import xarray as xr

from ndlake import _attributes, _cells, _convert
from ndlake._convert import Storing
from ndlake._writable import WritableTensor
from ndlake.errors import InvalidError
from ndlake.xarray import _stored, _unlimited, _zarr_notes
from ndlake.xarray._asked import ASKED, PACKING, asked_chunks
from ndlake.xarray._batch import Batch, is_lazy, is_time
from ndlake.xarray._blocks import Placed
from ndlake.xarray._encode import encode

Mode = Literal["w", "w-", "a", "a-", "r+"]
Region = Mapping[str, slice | Literal["auto"]] | Literal["auto"]


@dataclass(frozen=True)
class Request:
    """The arguments of `write` that hold for every group."""

    mode: Mode | None
    append_dim: str | None
    insert_dim: str | None
    region_dim: str | None
    region: Region | None
    keep_last: int | None
    replace: bool
    chunks: Mapping[str, int] | None
    compute: bool
    zarr_format: int | None

    @property
    def is_whole(self) -> bool:
        """Whether each variable that is given replaces all cells of the stored one."""
        return all(how is None for how in (self.append_dim, self.insert_dim, self.region_dim, self.region))

    @property
    def is_partial(self) -> bool:
        return self.mode == "r+" or not self.is_whole

    def within(self, dataset: xr.Dataset) -> "Request":
        """For a group of a tree, which may have none of the dimensions concerned."""
        if isinstance(self.region, Mapping):
            region = {dim: place for dim, place in self.region.items() if dim in dataset.dims}
            return replace(self, region=region) if region else replace(self, region=None, mode="a-")
        if (dim := self.append_dim or self.insert_dim or self.region_dim) is None or dim in dataset.dims:
            return self
        mode: Mode = "a" if self.mode == "a" else "a-"
        return replace(self, mode=mode, append_dim=None, insert_dim=None, region_dim=None)


def _chunks(name: str, variable: xr.Variable, request: Request, is_new: bool) -> list[int] | None:
    def resolved(lengths: Sequence[int]) -> list[int]:
        return [length if length > 0 else max(size, 1) for length, size in zip(lengths, variable.shape, strict=True)]

    if asked := asked_chunks(name, variable):
        return _convert.cut_up(resolved(asked), variable.dtype.itemsize)
    # A dimension's coordinate is always read whole.
    if variable.dims == (name,):
        return None
    if request.chunks and (variable.ndim > 1 or request.chunks.keys() & set(variable.dims)):
        return resolved([request.chunks.get(str(dim), -1) for dim in variable.dims])
    if not is_new or _cells.is_text(variable.dtype):
        return None
    stated = variable.encoding.get("chunks") or variable.encoding.get("chunksizes")
    if isinstance(stated, int):
        stated = [stated] * variable.ndim
    if not stated or len(stated) != variable.ndim:
        stated = [max(lengths) for lengths in variable.chunks or ()]
    return _convert.cut_up(resolved(stated), variable.dtype.itemsize) if stated else None


class GroupWriter:
    """`indexes` are those of the dataset and of the groups around it in its tree."""

    def __init__(self, batch: Batch, group: str, request: Request, indexes: Mapping[Any, Any]) -> None:
        tx, self.batch, self.indexes = batch.tx, batch, indexes
        self.tx, self.group, self.prefix, self.request = tx, group, _convert.prefix(group), request
        inside = (name.removeprefix(self.prefix) for name in tx if name.startswith(self.prefix))
        self.stored = {name: tx[self.prefix + name] for name in inside if "/" not in name}

    def _storing(self, name: str, variable: xr.Variable) -> Storing:
        old, dims = self.stored.get(name), [str(dim) for dim in variable.dims]
        is_new = old is None or old.dims != tuple(dims) or old.dtype != variable.dtype
        fill = None if _cells.is_text(variable.dtype) else variable.attrs.get("_FillValue")
        asked: Any = {key: variable.encoding[key] for key in ("codec", "tolerance") if key in variable.encoding}
        if variable.encoding.get(ASKED) and variable.encoding.get("fill_value") is not None:
            fill = variable.encoding["fill_value"]
        if self.request.mode == "w" and old is not None and self.tx._native.has_tolerance(old.name):
            asked.setdefault("tolerance", 0.0)
        return asked | Storing(
            layout="ftsf",
            dims=dims,
            attrs=variable.attrs,
            fill=fill,
            chunks=_chunks(name, variable, self.request, is_new),
        )

    def _put_whole(self, name: str, variable: xr.Variable) -> None:
        storing, old, path = self._storing(name, variable), self.stored.get(name), self.prefix + name
        if not is_lazy(variable):
            return self.tx.write(path, variable.values, **storing)
        # A tensor that is stored alike stays, so that its unchanged chunks cost nothing.
        if (
            old is not None
            and (old.dtype, old.dims, old.layout) == (variable.dtype, variable.dims, "ftsf")
            and not storing.keys() & {"codec", "tolerance"}
            and old.chunks == tuple(storing["chunks"] or old.chunks or ())
            and (storing["fill"] is None or old._fill == _cells.cell(storing["fill"], old.dtype))
        ):
            old.resize(variable.shape)
            old.set_attrs(variable.attrs)
            if not self.request.compute:
                old[...] = _cells.view(np.frombuffer(old._fill, np.uint8), old.dtype)[0]
        else:
            self.tx.create(path, variable.shape, variable.dtype, **storing)
        self.batch.placed.append(Placed(path, variable.data, [0] * variable.ndim))

    def _described(self, variables: Mapping[str, xr.Variable]) -> dict[str, tuple[xr.Variable, Storing]]:
        """For a join, in which the stored tensors stay as they are laid out."""
        described = {}
        for name, variable in variables.items():
            if name in self.stored:
                _stored.check_layout(self.tx, self.stored[name], variable, self.request.chunks or {})
            described[self.prefix + name] = (variable, self._storing(name, variable))
        return described

    def _coordinate(self, dim: str) -> WritableTensor | None:
        """The stored one of this group, or of the nearest around it."""
        names = (_convert.prefix(group) + dim for group in reversed(_convert.groups_around([self.prefix])))
        stored = set(self.tx.keys())
        return next((self.tx[name] for name in names if name in stored), None)

    def _start(self, dataset: xr.Dataset, dim: str, place: slice | str) -> int:
        """Where the dataset begins along a dimension of a region."""
        length = next((own.shape[own.dims.index(dim)] for own in self.stored.values() if dim in own.dims), None)
        if length is None or dim not in dataset.dims:
            raise InvalidError(f"the region's {dim!r} must be a dimension of both the dataset and the stored group")
        if isinstance(place, slice) and place.step in (None, 1):
            steps = range(length)[place]
        elif place != "auto":
            raise InvalidError(f"a region takes 'auto' or a slice without a step, not {place!r}")
        elif dim not in self.indexes or (coordinate := self._coordinate(dim)) is None:
            steps = range(length)
        else:
            labels = xr.decode_cf(xr.Dataset({dim: (dim, coordinate[...], coordinate._attrs(revive=True))}))
            found = labels.indexes[dim].get_indexer(self.indexes[dim])
            if (found < 0).any() or (np.diff(found) != 1).any():
                raise InvalidError(
                    f"the labels of {dim!r} must be one run of the stored ones; a new step is appended or inserted"
                )
            steps = range(int(found[0]), int(found[-1]) + 1) if len(found) else range(0)
        if len(steps) != dataset.sizes[dim]:
            raise InvalidError(f"the region has {len(steps)} steps of {dim!r}, and the dataset {dataset.sizes[dim]}")
        return steps.start

    def _check_sizes(self, variables: Mapping[str, xr.Variable], but: str | None = None) -> None:
        for other, stored in self.stored.items():
            lengths = dict(zip(stored.dims, stored.shape, strict=True)) if stored._names_axes else {}
            for name, variable in variables.items():
                if other == name and lengths and set(variable.dims) != set(lengths):
                    raise InvalidError(f"{name!r} already exists with different dimension names, {stored.dims}")
                for dim, length in variable.sizes.items():
                    if dim != but and lengths.get(str(dim), length) != length:
                        raise InvalidError(
                            f"{name!r} has {length} steps of {dim!r}, and the stored {other!r} {lengths[str(dim)]}; "
                            "mode='w' replaces the group"
                        )

    def _overwrite(self, name: str, variable: xr.Variable) -> None:
        """As `mode="a"` does: the stored attributes stay, unless they say how other cells were encoded."""
        if (old := self.stored.get(name)) is None:
            return self._put_whole(name, variable)
        attrs = old._attrs(revive=True)
        if is_time(variable) and (old.dtype.kind in "Mm" or "units" in attrs):
            self.batch.join(self._described({name: variable}), "overwrite", {})
            new = {
                key: value
                for key, value in variable.attrs.items()
                if key not in (*PACKING, "units", "calendar", "_ndlake:xarray")
            }
            if new:
                self.tx._native.set_attributes(
                    old.name, _attributes.overlaid(self.tx._native.attributes(old.name), new), False
                )
            return None
        variable = variable.transpose(*old.dims) if old._names_axes else variable
        variable.attrs = {key: value for key, value in attrs.items() if key not in PACKING} | variable.attrs
        return self._put_whole(name, variable)

    def _grow(self, variables: dict[str, xr.Variable], dim: str) -> None:
        request, others = self.request, {name: own for name, own in variables.items() if dim not in own.dims}
        if request.mode in ("a", "a-"):
            self._check_sizes(others, but=dim)
            variables = {name: own for name, own in variables.items() if name not in others}
        self.batch.queued |= self._described(variables)
        for name, variable in others.items():
            if request.mode == "a" or (request.mode == "a-" and name not in self.stored):
                self._overwrite(name, variable)

    def write(self, dataset: xr.Dataset) -> None:
        request, dim = self.request, self.request.append_dim or self.request.insert_dim
        keeps = request.is_partial or request.mode in ("a", "a-")
        stored: Mapping[str, WritableTensor] = self.stored if keeps else {}
        for name, variable in dataset.variables.items():
            if name in stored and variable.encoding.get(ASKED):
                _stored.check_encoding(stored[str(name)], variable)
        variables, attrs = encode(dataset, stored)
        if request.region_dim is not None:
            return self.batch.queued.update(self._described(variables))
        if request.region is not None or request.mode == "r+":
            region = dict.fromkeys(map(str, dataset.dims), "auto") if request.region == "auto" else request.region or {}
            starts = {name: self._start(dataset, name, place) for name, place in region.items()}
            # The labels of a region say where it is, and stay as they are.
            cells = {name: own for name, own in variables.items() if name not in starts}
            return self.batch.join(self._described(cells), "overwrite", starts)
        if dim is not None and self.stored:
            self._grow(variables, dim)
        elif keeps:
            self._check_sizes(variables)
            for name, variable in variables.items():
                if request.mode != "a-" or name not in self.stored:
                    self._overwrite(name, variable)
        else:
            for name in sorted(self.stored.keys() - variables.keys()):
                if not request.replace:
                    raise InvalidError(
                        f"the dataset lacks the stored {self.prefix + name!r}; "
                        "replace=True removes that, and mode='a' keeps it"
                    )
                del self.tx[self.prefix + name]
            for name, variable in variables.items():
                self._put_whole(name, variable)
        old = self.tx._native.group_attributes(self.group)
        attrs |= _unlimited.note(dataset, "{}" if request.mode == "w" else old, keeps_others=keeps)
        if not keeps:
            old = "{}" if request.mode == "w" else _zarr_notes.without_attributes(old)
        # A group with neither tensors nor attributes would not be there.
        attrs = attrs if attrs or variables or not self.prefix else {"_ndlake:exists": True}
        return self.tx._native.set_attributes(self.group, _attributes.overlaid(old, attrs), True)
