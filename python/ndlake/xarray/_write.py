"""`write`: its arguments, the groups of a tree, and the one version that they become.

An *origin* records from which group and version some data was read, so that writing it back over later changes can be
refused. The *join* adds the variables of all groups to the lake, but only *places* a Dask array: it says where the
cells go. Dask's workers then upload them, and return *receipts* that a transaction absorbs.
"""

import os
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import xarray as xr

from ndlake import _convert, _lake, _saving
from ndlake._convert import When
from ndlake._lake import Lake
from ndlake._transaction import Transaction
from ndlake._version import Version
from ndlake.errors import ExistsError, InvalidError
from ndlake.xarray import _batch, _blocks, _stale, _zarr_notes
from ndlake.xarray._asked import check_empty_chunks, with_encodings
from ndlake.xarray._group import GroupWriter
from ndlake.xarray._origin import State
from ndlake.xarray._request import Mode, Region, Request

#: Arguments of `to_zarr` for what a lake always gets right: aligned writes, and consolidated metadata.
_ALWAYS_MET = {"align_chunks", "consolidated", "safe_chunks"}


def _zarr_format(others: Mapping[str, Any]) -> int | None:
    """Checks the arguments of `to_zarr` that `write` does not name, and returns the format that they ask for."""
    if unknown := set(others) - {*_ALWAYS_MET, "write_empty_chunks", "zarr_format", "zarr_version"}:
        raise TypeError(f"unknown arguments {sorted(unknown)}")
    check_empty_chunks(others.get("write_empty_chunks"))
    formats = {others.get("zarr_format"), others.get("zarr_version")} - {None}
    if len(formats) > 1 or formats - {2, 3}:
        raise InvalidError("zarr_format is either 2 or 3")
    return formats.pop() if formats else None


def _as_dataset(array: xr.DataArray) -> xr.Dataset:
    """A dataset of one variable, from which `xarray.open_dataarray` gives the array back."""
    if array.name is not None and array.name not in array.coords and array.name not in array.dims:
        return array.to_dataset()
    dataset = array.to_dataset(name="__xarray_dataarray_variable__")
    if array.name is not None:
        dataset.attrs["__xarray_dataarray_name__"] = array.name
    return dataset


def _datasets(
    data: xr.Dataset | xr.DataArray | xr.DataTree, group: str, encoding: Mapping[Any, Any]
) -> dict[str, xr.Dataset]:
    """The datasets to write, with their encodings, by the names of their groups. The outermost comes first."""
    if isinstance(data, xr.DataArray):
        data = _as_dataset(data)
    if isinstance(data, xr.Dataset):
        return {group.strip("/"): with_encodings(data, encoding)}
    if unknown := set(encoding) - set(data.groups):
        raise InvalidError(f"the encoding of a tree goes by the paths of its groups, and it has no {sorted(unknown)}")
    datasets = {}
    for node in data.subtree:
        is_top = node is data
        name = _convert.prefix(group) + ("" if is_top else node.relative_to(data))
        datasets[name.strip("/")] = with_encodings(node.to_dataset(inherit=is_top), encoding.get(node.path, {}))
    return datasets


def _check_dimensions(request: Request, datasets: Mapping[str, xr.Dataset]) -> None:
    """Checks the argument `chunks`, in which a misspelt dimension would otherwise have no effect."""
    dims = {dim for dataset in datasets.values() for dim in dataset.dims}
    for dim, length in (request.chunks or {}).items():
        if dim not in dims and dim != request.dim:
            raise InvalidError(f"chunks names the dimension {dim!r}, and the data has {sorted(map(str, dims))}")
        if not isinstance(length, Integral) or (int(length) < 1 and length != -1):
            raise InvalidError(f"the chunk length of {dim!r} is a positive integer, or -1 for all; not {length!r}")


def _make_room(tx: Transaction, top: str, datasets: Mapping[str, xr.Dataset], request: Request, is_tree: bool) -> None:
    """Removes or refuses what is stored under the prefix `top`, as far as the mode says so."""
    tensors = tx._native.names(top)
    groups = tx._native.groups(top)
    if request.mode == "w-" and (tensors or groups):
        raise ExistsError(f"the group {top[:-1]!r} exists; mode='w' replaces it")
    if request.mode == "w" or (is_tree and request.is_whole and request.mode is None):
        outside_datasets = [name for name in tensors if name.rpartition("/")[0] not in datasets]
        for name in outside_datasets:
            if not request.replace:
                raise InvalidError(f"the tree lacks the stored {name!r}; replace=True removes that")
            del tx[name]
        if request.replace:
            for name in groups:
                _saving.forget_group(tx._native, name)


def _put(tx: Transaction, datasets: Mapping[str, xr.Dataset], request: Request, is_tree: bool) -> list[_blocks.Placed]:
    """Writes all datasets. Returns the places of the Dask arrays, which `compute=False` leaves unwritten."""
    top = _convert.prefix(next(iter(datasets)))
    _make_room(tx, top, datasets, request, is_tree)

    outermost = _zarr_notes.outermost_new_group(tx, top[:-1]) if request.zarr_format else ""
    queued: dict[str, _batch.Queued] = {}
    for group, dataset in datasets.items():
        queued |= GroupWriter(tx, group, request.within(dataset) if is_tree else request, dataset).prepare()
    way = request.way({dim: None for dataset in datasets.values() for dim in dataset.dims})
    placed = _batch.join(tx, queued, way, compute=request.compute)
    if request.zarr_format:
        _zarr_notes.set_format(tx, [outermost, *datasets], request.zarr_format)
    if request.compute:
        _blocks.write_blocks(tx, placed)
    if request.keep_last is not None:
        tx._native.keep_last(list(queued), str(request.dim), request.keep_last)
    return placed


def _commit_receipts(
    lake: Lake, base: int, message: str, receipts: Sequence[bytes], computed: Sequence[tuple[str, Any, Sequence[int]]]
) -> Version:
    """Commits the second version of a write with `compute=False`.

    `computed` has the cells that no worker could write, each as the tensor's name, the cells and their first index.
    """
    with lake.commit(message, base=base) as tx:
        for receipt in receipts:
            tx.absorb(receipt)
        for name, cells, origin in computed:
            tx[name][tuple(slice(low, low + length) for low, length in zip(origin, cells.shape, strict=True))] = cells
        return tx.commit()


def _later(lake: Lake, base: int, message: str, placed: Sequence[_blocks.Placed]) -> Any:
    """A Dask `Delayed` that writes the placed arrays on top of the version `base`, and commits them."""
    import dask

    with lake.commit(base=base) as tx:
        tasks, local = _blocks.tasks(tx, placed)
        tx.abort()
    arrays = [tuple(each) for each in local]
    return dask.delayed(_commit_receipts)(dask.delayed(lake, traverse=False), base, message, tasks, arrays)


def write(
    dataset: xr.Dataset | xr.DataArray | xr.DataTree,
    lake: Lake | Transaction | str | os.PathLike[str],
    group: str | None = "",
    *,
    mode: Mode | None = None,
    append_dim: str | None = None,
    insert_dim: str | None = None,
    upsert_dim: str | None = None,
    keep_last: int | None = None,
    region: Region | None = None,
    region_dim: str | None = None,
    replace: bool = False,
    encoding: Mapping[Any, Any] | None = None,
    chunks: Mapping[str, int] | None = None,
    compute: bool = True,
    message: str = "",
    base: When | None = None,
    idempotency_key: str | None = None,
    refresh: bool = False,
    storage_options: Mapping[str, str] | None = None,
    **others: Any,
) -> Any:
    """Write a `Dataset`, a `DataArray` or a `DataTree` to a group, as one version.

    Every value stays under its label: new data is put in the order of the stored labels, and is refused if it has other
    labels. If another writer adds steps first, the new steps go after that writer's. Each option is either honoured or
    refused.

    Give at most one of `append_dim`, `insert_dim`, `upsert_dim`, `region` and `region_dim`. A step is one index of a
    dimension, and its label is the value that the dimension's coordinate has there.

    Args:
        dataset: The data to write. The workers of Dask upload their own blocks.
        lake: A `Lake`, the location of one, or a `Transaction`. With a transaction, the write is a part of that
            transaction, and takes no `message`, `base`, `idempotency_key`, `refresh` or `compute=False`.
        group: The group to write. The default is the root.
        mode: What to do with a group that exists, as in `to_zarr`. Without a mode, the write replaces the group's
            variables and attributes, and a stored variable that the dataset lacks is an error.
            - "w" replaces the group, and removes the groups within it.
            - "w-" refuses a group that exists.
            - "a" adds variables, and overwrites those that exist.
            - "a-" adds variables, and keeps those that exist.
            - "r+" changes only the values of variables that exist.
        append_dim: A dimension at whose end the dataset's steps are added.
        insert_dim: A dimension among whose stored steps the new steps are put, in the order of their labels.
        upsert_dim: A dimension whose steps are overwritten if they exist, and inserted otherwise.
        keep_last: After adding steps, drop all but this many of the last ones, for a rolling window.
        region: The part to overwrite, as in `to_zarr`: a dict from dimensions to slices or "auto", or just "auto" to go
            by the labels of all dimensions.
        region_dim: A dimension whose stored steps are overwritten where the dataset has the same labels.
        replace: Whether to remove the stored variables that the dataset lacks. It cannot go with an append, a region or
            a `mode` other than "w".
        encoding: A dict from variables to their encodings, as in `to_zarr`. An encoding may also give the tensor's
            `codec` and `tolerance`. For a `DataTree`, give one such dict for the path of each group.
        chunks: A dict from dimensions to the chunk lengths of new tensors. Other axes, and those given as -1, stay
            whole.
        compute: If false, the shapes and labels are committed now, and Dask's cells become a second version when you
            compute the result.
        message: The commit message.
        base: The version that the write replaces, as in `Lake.commit`.
        idempotency_key: A name for the job. If a commit with this key has landed already, nothing is written.
        refresh: Whether to refresh the stale materialized views in the same version.
        storage_options: A dict of settings for the object store, as in `ndlake.open`, if `lake` is a location.
        **others: Further arguments of `to_zarr`.
            - `zarr_format`, `zarr_version`: 2 or 3, the format in which `ndlake.zarr.Store` shows the group.
            - `consolidated`, `safe_chunks`, `align_chunks`: These have no effect, since a lake consolidates and aligns
              by itself.
            - `write_empty_chunks`: True is refused.

    Returns:
        The new `Version`, or None if `lake` is a transaction. With `compute=False`, a Dask `Delayed` that gives the
        second version.

    Raises:
        InvalidError: The data does not fit the stored labels or units, or an option cannot be honoured.
        ExistsError: The mode is "w-", and the group exists.
        ConflictError: The data was read from this group, the group has changed since, and no `base` is given. Or
            another writer changed the same chunks or brought the same label.

    Example:
        >>> import xarray as xr
        >>> days = xr.Dataset({"rain": ("day", [0.5, 1.5, 2.5])}, {"day": [1, 2, 3]})
        >>> first = ndlake.xarray.write(days.sel(day=[1, 2]), "lake", "weather")
        >>> second = ndlake.xarray.write(days.sel(day=[3]), "lake", "weather", append_dim="day")
        >>> xr.open_dataset("lake", engine="ndlake", group="weather").rain.values
        array([0.5, 1.5, 2.5])
        >>> xr.open_dataset("lake", engine="ndlake", group="weather", version=first).rain.values
        array([0.5, 1.5])
    """
    request = Request(
        mode=mode,
        append_dim=append_dim,
        insert_dim=insert_dim,
        upsert_dim=upsert_dim,
        region_dim=region_dim,
        region=region,
        keep_last=keep_last,
        replace=replace or mode == "w",
        chunks=chunks,
        compute=compute,
        zarr_format=_zarr_format(others),
    )
    if (idempotency_key is not None or refresh) and not compute:
        raise InvalidError("an idempotency key or a refresh cannot go with compute=False, which makes two versions")
    request.check()
    datasets = _datasets(dataset, group or "", encoding or {})
    _check_dimensions(request, datasets)
    is_tree = isinstance(dataset, xr.DataTree)

    if not isinstance(lake, Lake | Transaction):
        lake = _lake.open(lake, storage_options=storage_options)
    elif storage_options:
        raise InvalidError("an open lake has its storage options already; give storage_options to ndlake.open")
    # The origins are sought without `encoding`, which would replace the encodings that hold them.
    origins = _stale.origins(_datasets(dataset, group or "", {}), lake._handle.location) if request.is_whole else []
    with_subgroups = mode == "w" or (is_tree and mode is None)

    if isinstance(lake, Transaction):
        if message or base is not None or idempotency_key is not None or refresh or not compute:
            raise InvalidError("a transaction has its own message, base, key and refresh, and cannot wait for compute")
        with lake._as_one():
            _stale.check(lake, origins, with_subgroups=with_subgroups)
            _put(lake, datasets, request, is_tree)
            return None

    with lake.commit(message, base=base, idempotency_key=idempotency_key, refresh=refresh) as tx:
        if tx.already_committed is not None:
            return tx.commit()
        if base is None:
            _stale.check(tx, origins, with_subgroups=with_subgroups)
        placed: list[_blocks.Placed] = []

        def put() -> None:
            placed[:] = _put(tx, datasets, request, is_tree)

        if request.grows and base is None:
            version = tx._commit_in_turn(put)
        else:
            put()
            version = tx.commit()

    # The origins learn of this version, so that writing the same data again does not conflict with it.
    if origins:
        written = State.of(lake.at(version))
        for origin in origins:
            origin.written[lake._branch] = written
    return version if compute else _later(lake, version.number, message, placed)
