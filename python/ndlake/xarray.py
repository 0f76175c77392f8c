"""xarray: `open_dataset(url, engine="ndlake", group=...)`, and writing a Dataset."""

import os
import warnings
from collections.abc import Iterable, Mapping
from functools import partial
from itertools import accumulate, product
from typing import Any

import numpy as np
import xarray as xr
from xarray.backends import BackendArray, BackendEntrypoint
from xarray.core import indexing

from ndlake import _convert, _indexing, _lake
from ndlake._convert import Storing, When
from ndlake._lake import Lake
from ndlake._snapshot import Snapshot
from ndlake._tensor import Tensor
from ndlake._transaction import Transaction
from ndlake._version import Version
from ndlake.errors import InvalidError, NotFoundError

__all__ = ["Backend", "write"]

#: A larger Dask variable is appended block by block.
_LOADED_BYTES = 16 << 20


class _LazyTensor(BackendArray):
    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.shape, self.dtype = tensor, tensor.shape, tensor.dtype

    def __getitem__(self, key: indexing.ExplicitIndexer) -> np.ndarray:
        return indexing.explicit_indexing_adapter(key, self.shape, indexing.IndexingSupport.OUTER, self._read)

    def _read(self, key: tuple[Any, ...]) -> np.ndarray:
        return self.tensor._read(_indexing.outer(key))


def _revived(attrs: dict[str, Any]) -> dict[str, Any]:
    """JSON keeps NaN and the infinities as text."""

    def revive(value: Any) -> Any:
        if isinstance(value, list):
            items = [revive(item) for item in value]
            return value if any(isinstance(item, str) for item in items) else items
        return float(value) if value in ("NaN", "Infinity", "-Infinity") else value

    return {key: revive(value) for key, value in attrs.items()}


def _stored(snapshot: Snapshot, group: str) -> xr.Dataset:
    """The tensors directly in `group`, lazy and not decoded."""
    variables = {}
    for name in snapshot:
        if name.startswith(_convert.prefix(group)) and "/" not in (short := name.removeprefix(_convert.prefix(group))):
            tensor = snapshot[name]
            dims = tensor._description["dims"] or [f"{short}_{dim}" for dim in tensor.dims]
            chunks = (
                dict(zip(dims, map(min, tensor.chunks, tensor.shape), strict=True))
                if tensor.chunks and tensor.size
                else {}
            )
            data = indexing.LazilyIndexedArray(_LazyTensor(tensor))
            variables[short] = xr.Variable(dims, data, _revived(tensor.attrs), {"preferred_chunks": chunks})
    if not variables:
        groups = sorted({name.rpartition("/")[0] for name in snapshot})
        raise NotFoundError(f"there is no tensor in the group {group!r}; the lake has the groups {groups[:10]}")
    return xr.Dataset(variables, attrs=_revived(snapshot.group_attrs(group)))


class Backend(BackendEntrypoint):
    """Reads a group lazily. `chunks={}` gives Dask one chunk for each of the tensor's."""

    description = "Open a group of an ndlake lake"

    def open_dataset(  # type: ignore[override]
        self,
        filename_or_obj: str | os.PathLike[str] | Lake | Snapshot,
        *,
        group: str = "",
        version: When | None = None,
        storage_options: Mapping[str, str] | None = None,
        drop_variables: str | Iterable[str] | None = None,
        mask_and_scale: bool = True,
        decode_times: Any = True,
        decode_coords: Any = True,
        decode_timedelta: Any = None,
        use_cftime: bool | None = None,
        concat_characters: bool = True,
    ) -> xr.Dataset:
        source = filename_or_obj
        if not isinstance(source, Lake | Snapshot):
            source = _lake.open(source, storage_options=storage_options)
        if isinstance(source, Lake):
            source = source.head() if version is None else source.at(version)
        elif version is not None:
            raise InvalidError("a snapshot has its version already")
        return xr.decode_cf(
            _stored(source, group),
            mask_and_scale=mask_and_scale,
            decode_times=decode_times,
            decode_coords=decode_coords,
            decode_timedelta=decode_timedelta,
            use_cftime=use_cftime,
            concat_characters=concat_characters,
            drop_variables=drop_variables,
        )


def _check_packing(cells: np.ndarray, name: str, encoding: Mapping[str, Any]) -> np.ndarray:
    """Refuses what a cast to the encoding's integers would turn into another number."""
    dtype = np.dtype(encoding["dtype"])
    limits = np.iinfo({"true": "u", "false": "i"}.get(encoding.get("_Unsigned", ""), dtype.kind) + str(dtype.itemsize))
    known = cells[~np.isnan(cells)]
    if known.size < cells.size and encoding.get("_FillValue") is None and encoding.get("missing_value") is None:
        raise InvalidError(
            f"{name!r} has NaN, and its encoding as {dtype} no _FillValue; add one, or drop the encoding"
        )
    for end in (known.min().item(), known.max().item()) if known.size else ():
        if "add_offset" in encoding or "scale_factor" in encoding:
            end = (end - float(encoding.get("add_offset", 0))) / float(encoding.get("scale_factor", 1))
        if not limits.min <= (np.round(end).item() if isinstance(end, float) else end) <= limits.max:
            raise InvalidError(f"{name!r} has values beyond the range of its encoding as {dtype}; drop the encoding")
    return cells


def _checked(name: str, variable: xr.Variable) -> xr.Variable:
    """Dask's blocks are checked as they are computed."""
    dtype = np.dtype(variable.encoding.get("dtype", variable.dtype))
    if dtype.kind not in "iu" or dtype == variable.dtype or variable.dtype.kind not in "iuf":
        return variable
    check = partial(_check_packing, name=name, encoding=dict(variable.encoding))
    if variable.chunks is not None:
        return variable.copy(deep=False, data=variable.data.map_blocks(check, dtype=variable.dtype))
    check(variable.values)
    return variable


def _encoded(dataset: xr.Dataset) -> tuple[dict[Any, xr.Variable], dict[Any, Any]]:
    """Packed as each variable's encoding says. Times and booleans have dtypes of their own here."""
    variables, attrs = xr.conventions.encode_dataset_coordinates(dataset)
    for name, variable in variables.items():
        if variable.dtype.kind == "O":
            variable = variables[name] = xr.coders.CFDatetimeCoder().encode(variable, name)
        if variable.dtype.kind in "OSUT":
            raise InvalidError(f"{name!r} has the unsupported dtype {variable.dtype}; drop it, or turn it into numbers")
        if variable.dtype.kind not in "Mmb":
            if name in dataset.coords:
                variable.encoding = {"_FillValue": None, **variable.encoding}
            variables[name] = xr.conventions.encode_cf_variable(_checked(name, variable), name=name)
    return variables, attrs


def _put(tx: Transaction, name: str, variable: xr.Variable, origin: list[int]) -> None:
    """One Dask block at a time, so that it need not fit in memory."""
    lengths = variable.chunks or [(length,) for length in variable.shape]
    blocks = [
        [slice(end - length, end) for length, end in zip(axis, accumulate(axis), strict=True)] for axis in lengths
    ]
    for block in product(*blocks):
        target = tuple(slice(low + part.start, low + part.stop) for low, part in zip(origin, block, strict=True))
        tx[name][target] = variable[block].values


def _prepare(tx: Transaction, lake: Lake, name: str, variable: xr.Variable, storing: Storing) -> None:
    """Makes room for `_put`. A tensor that is stored alike stays, so that its unchanged chunks cost nothing."""
    old = lake[name] if name in lake else None
    if (
        old is not None
        and (old.dtype, old.dims, old.layout) == (variable.dtype, tuple(storing["dims"] or ()), "ftsf")
        and old.chunks == tuple(storing.get("chunks") or old.chunks or ())
        and (storing["fill"] is None or old.fill.tobytes() == _convert.cast(storing["fill"], old.dtype).tobytes())
    ):
        tx[name].resize(variable.shape)
        tx[name].set_attrs(variable.attrs)
    else:
        tx.create(name, variable.shape, variable.dtype, **storing)


def _storing(variable: xr.Variable, chunks: Mapping[str, int] | None) -> Storing:
    dims = [str(dim) for dim in variable.dims]
    storing = Storing(layout="ftsf", dims=dims, attrs=variable.attrs, fill=variable.attrs.get("_FillValue"))
    if chunks and variable.ndim > 1:
        storing["chunks"] = [chunks.get(dim, max(variable.sizes[dim], 1)) for dim in dims]
    return storing


def _join(
    tx: Transaction, variables: dict[str, xr.Variable], dim: str, appends: bool, chunks: Mapping[str, int] | None
) -> None:
    """Appends or back-fills by the rules that imports follow."""
    described = []
    for name, variable in variables.items():
        is_plain = dim in variable.dims and variable.dtype.kind not in "Mm"
        is_deferred = is_plain and variable.chunks is not None and variable.nbytes > _LOADED_BYTES
        cells = np.broadcast_to(np.zeros((), variable.dtype), variable.shape) if is_deferred else variable.values
        described.append(
            (name, _convert.dense(cells), _convert.storing(_storing(variable, chunks), variable.dtype), is_deferred)
        )
    notes, placements = tx._native.join(described, dim, appends)
    for name, order, origin in placements:
        _put(tx, name, variables[name].transpose(*[variables[name].dims[axis] for axis in order]), origin)
    for note in notes:
        warnings.warn(note, stacklevel=3)


def write(
    dataset: xr.Dataset,
    lake: Lake | str | os.PathLike[str],
    group: str = "",
    *,
    append_dim: str | None = None,
    region_dim: str | None = None,
    replace: bool = False,
    chunks: Mapping[str, int] | None = None,
    message: str = "",
) -> Version:
    """Store a Dataset as a group, as one version. Stored variables that it lacks go only with `replace`.

    With `append_dim` it is appended along that dimension. With `region_dim` it overwrites the steps of
    that dimension that have its labels. `chunks` gives new tensors' chunk lengths; other axes stay whole.
    """
    if append_dim is not None and region_dim is not None:
        raise InvalidError("give append_dim or region_dim, not both")
    lake = lake if isinstance(lake, Lake) else _lake.open(lake)
    variables, attrs = _encoded(dataset)
    prefix = _convert.prefix(group)
    with lake.commit(message) as tx:
        present = {name for name in tx if name.startswith(prefix) and "/" not in name.removeprefix(prefix)}
        if (dim := append_dim if present and region_dim is None else region_dim) is not None:
            _join(
                tx,
                {f"{prefix}{name}": variable for name, variable in variables.items()},
                dim,
                region_dim is None,
                chunks,
            )
            return tx.commit()
        for name in sorted(present - {f"{prefix}{name}" for name in variables}):
            if not replace:
                raise InvalidError(f"the dataset lacks the stored {name!r}; replace=True removes that")
            del tx[name]
        for name, variable in variables.items():
            storing = _storing(variable, chunks)
            if variable.chunks is None:
                tx.write(f"{prefix}{name}", variable.values, **storing)
            else:
                _prepare(tx, lake, f"{prefix}{name}", variable, storing)
                _put(tx, f"{prefix}{name}", variable, [0] * variable.ndim)
        tx.set_group_attrs(group, attrs)
        return tx.commit()
