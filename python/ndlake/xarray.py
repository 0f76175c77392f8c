"""xarray: `open_dataset(url, engine="ndlake", group=...)`, and writing a Dataset."""

import os
import warnings
from collections.abc import Iterable, Mapping
from itertools import accumulate, product
from typing import Any

import numpy as np
import xarray as xr
from xarray.backends import BackendArray, BackendEntrypoint
from xarray.core import indexing

import ndlake
from ndlake import InvalidError, Lake, NotFoundError, Snapshot, Tensor, Transaction, Version, _convert, _indexing
from ndlake._convert import Storing, When
from ndlake._native import MEANING

__all__ = ["Backend", "write"]


class _LazyTensor(BackendArray):
    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.shape, self.dtype = tensor, tensor.shape, tensor.dtype

    def __getitem__(self, key: indexing.ExplicitIndexer) -> np.ndarray:
        return indexing.explicit_indexing_adapter(key, self.shape, indexing.IndexingSupport.OUTER, self._read)

    def _read(self, key: tuple[Any, ...]) -> np.ndarray:
        return self.tensor._read(_indexing.outer(key))


def _revived(attrs: dict[str, Any]) -> dict[str, Any]:
    """JSON keeps NaN and the infinities as text."""
    return {key: float(value) if value in ("NaN", "Infinity", "-Infinity") else value for key, value in attrs.items()}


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
    ) -> xr.Dataset:
        source = filename_or_obj
        if not isinstance(source, Lake | Snapshot):
            source = ndlake.open(source, storage_options=storage_options)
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
            drop_variables=drop_variables,
        )


def _encoded(dataset: xr.Dataset) -> tuple[dict[Any, xr.Variable], dict[Any, Any]]:
    """Packed as each variable's encoding says. Times and booleans have dtypes of their own here."""
    variables, attrs = xr.conventions.encode_dataset_coordinates(dataset)
    for name, variable in variables.items():
        if variable.dtype.kind in "OSUT":
            raise InvalidError(f"{name!r} has the unsupported dtype {variable.dtype}; drop it, or turn it into numbers")
        if variable.dtype.kind not in "Mmb":
            if name in dataset.coords:
                variable.encoding = {"_FillValue": None, **variable.encoding}
            variables[name] = xr.conventions.encode_cf_variable(variable, name=name)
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
        tx.create(name, variable.shape, variable.dtype, **(storing | Storing(layout="ftsf")))


def _in_stored_units(name: str, variable: xr.Variable, stored: xr.Variable) -> xr.Variable:
    """Times as the stored axis has them, if it can hold them exactly."""
    if stored.dtype.kind in "Mm":
        converted, back = variable.astype(stored.dtype), variable.values.astype(stored.dtype)
    else:
        units = {key: stored.attrs[key] for key in ("units", "calendar") if key in stored.attrs}
        numbers = xr.conventions.encode_cf_variable(
            xr.Variable(variable.dims, variable.values, encoding={**units, "dtype": "float64"})
        )
        converted = xr.Variable(variable.dims, numbers.values.astype(stored.dtype), stored.attrs)
        back = xr.conventions.decode_cf_variable(name, converted).values
    if not np.array_equal(back, variable.values, equal_nan=True):
        raise InvalidError(
            f"{name!r}: the stored units ({stored.attrs.get('units', stored.dtype)}) cannot hold the new times"
        )
    return converted


def _setting(variable: xr.Variable, key: str) -> Any:
    """An attribute as a plain value. A NaN fill value means nothing that NaN itself does not."""
    value = np.asarray(variable.attrs.get(key)).tolist()
    return None if value != value else value


def _aligned(name: str, variable: xr.Variable, stored: xr.Dataset, dim: str) -> xr.Variable:
    """`variable` in the stored one's axis order and units. It may differ from that only along `dim`."""
    if name not in stored.variables:
        raise InvalidError(f"the stored group has no variable {name!r}")
    old = stored.variables[name]
    if set(variable.dims) != set(old.dims):
        raise InvalidError(f"{name!r} has the dimensions {variable.dims}, and the stored one {old.dims}")
    variable = variable.transpose(*old.dims)
    if variable.dtype.kind in "Mm":
        variable = _in_stored_units(name, variable, old)
    for key in MEANING:
        ours, theirs = _setting(old, key), _setting(variable, key)
        if ours != theirs:
            raise InvalidError(f"{name!r}: the attribute {key} is {theirs} in the dataset but {ours} in the lake")
    if dim not in old.dims:
        if not xr.Variable(old.dims, variable.values).equals(xr.Variable(old.dims, old.values)):
            raise InvalidError(f"{name!r} differs from the stored values, so the dataset would be misaligned")
    elif variable.dtype != old.dtype or {**variable.sizes, dim: 0} != {**old.sizes, dim: 0}:
        raise InvalidError(f"{name!r}: {variable.dtype} {variable.shape} does not fit {old.dtype} {old.shape}")
    return variable


def _along(variables: Mapping[Any, xr.Variable], dim: str) -> set[Any]:
    return {name for name, variable in variables.items() if dim in variable.dims}


def _breaks_order(old: np.ndarray, new: np.ndarray) -> bool:
    both = np.concatenate([old, new])
    return len(old) > 1 and bool((old[1:] > old[:-1]).all()) and not (both[1:] > both[:-1]).all()


def _append(tx: Transaction, stored: xr.Dataset, variables: dict[Any, xr.Variable], prefix: str, dim: str) -> None:
    if not _along(variables, dim) or _along(variables, dim) != _along(stored.variables, dim):
        raise InvalidError(f"the dataset and the stored group must have the same variables along {dim!r}")
    for name, variable in variables.items():
        if dim in (variable := _aligned(name, variable, stored, dim)).dims:
            origin = [stored.sizes[dim] if axis == dim else 0 for axis in variable.dims]
            if name == dim and _breaks_order(stored.variables[dim].values, variable.values):
                warnings.warn(f"{dim!r} is out of order now, or repeats a label; region_dim back-fills", stacklevel=3)
            tx[prefix + name].resize([low + length for low, length in zip(origin, variable.shape, strict=True)])
            _put(tx, prefix + name, variable, origin)


def _overwrite(tx: Transaction, stored: xr.Dataset, variables: dict[Any, xr.Variable], prefix: str, dim: str) -> None:
    variables = {name: _aligned(name, variable, stored, dim) for name, variable in variables.items()}
    if dim not in variables:
        raise InvalidError(f"the dataset needs a coordinate {dim!r}, to say where it belongs")
    labels, known = variables.pop(dim).values, stored.variables[dim].values
    starts = [at for at in np.flatnonzero(known == labels[:1]) if np.array_equal(known[at : at + len(labels)], labels)]
    if len(starts) != 1:
        raise InvalidError(f"the dataset's {dim!r} must be one run of the stored labels; a new step is appended")
    for name in _along(variables, dim):
        _put(tx, prefix + name, variables[name], [int(starts[0]) * (axis == dim) for axis in variables[name].dims])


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
    lake = lake if isinstance(lake, Lake) else ndlake.open(lake)
    variables, attrs = _encoded(dataset)
    prefix = _convert.prefix(group)
    with lake.commit(message) as tx:
        present = {name for name in tx if name.startswith(prefix) and "/" not in name.removeprefix(prefix)}
        if region_dim is not None:
            _overwrite(tx, _stored(lake.head(), group), variables, prefix, region_dim)
            return tx.commit()
        if append_dim is not None and present:
            _append(tx, _stored(lake.head(), group), variables, prefix, append_dim)
            return tx.commit()
        for name in sorted(present - {f"{prefix}{name}" for name in variables}):
            if not replace:
                raise InvalidError(f"the dataset lacks the stored {name!r}; replace=True removes that")
            del tx[name]
        for name, variable in variables.items():
            dims = [str(dim) for dim in variable.dims]
            storing = Storing(dims=dims, attrs=variable.attrs, fill=variable.attrs.get("_FillValue"))
            if chunks and variable.ndim > 1:
                storing["chunks"] = [chunks.get(dim, max(variable.sizes[dim], 1)) for dim in dims]
            if variable.chunks is None:
                tx.write(f"{prefix}{name}", variable.values, **(storing | Storing(layout="ftsf")))
            else:
                _prepare(tx, lake, f"{prefix}{name}", variable, storing)
                _put(tx, f"{prefix}{name}", variable, [0] * variable.ndim)
        tx.set_group_attrs(group, attrs)
        return tx.commit()
