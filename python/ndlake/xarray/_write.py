"""`write`: its arguments, the groups of a tree, and the one version that they become."""

import os
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import xarray as xr

from ndlake import _convert, _lake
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


def _datasets(
    data: xr.Dataset | xr.DataArray | xr.DataTree, group: str, encoding: Mapping[Any, Any]
) -> dict[str, xr.Dataset]:
    """By the name of their group."""
    if isinstance(data, xr.DataArray):
        # The names by which open_dataarray knows it again.
        if data.name is None or data.name in data.coords or data.name in data.dims:
            name, data = data.name, data.to_dataset(name="__xarray_dataarray_variable__")
            data.attrs |= {} if name is None else {"__xarray_dataarray_name__": name}
        else:
            data = data.to_dataset()
    if isinstance(data, xr.Dataset):
        return {group.strip("/"): with_encodings(data, encoding)}
    if unknown := set(encoding) - set(data.groups):
        raise InvalidError(f"the encoding of a tree goes by the paths of its groups, and it has no {sorted(unknown)}")
    return {
        f"{_convert.prefix(group)}{'' if node is data else node.relative_to(data)}".strip("/"): with_encodings(
            node.to_dataset(inherit=node is data), encoding.get(node.path, {})
        )
        for node in data.subtree
    }


def _check_dimensions(request: Request, datasets: Mapping[str, xr.Dataset]) -> None:
    """A misspelt dimension would otherwise leave its option without effect."""
    dims = {dim for dataset in datasets.values() for dim in dataset.dims}
    for dim, length in (request.chunks or {}).items():
        if dim not in dims and dim != request.dim:
            raise InvalidError(f"chunks names the dimension {dim!r}, and the data has {sorted(map(str, dims))}")
        if not isinstance(length, Integral) or (int(length) < 1 and length != -1):
            raise InvalidError(f"the chunk length of {dim!r} is a positive integer, or -1 for all; not {length!r}")


def _put(tx: Transaction, datasets: Mapping[str, xr.Dataset], request: Request, is_tree: bool) -> list[_blocks.Placed]:
    top = _convert.prefix(next(iter(datasets)))
    tensors = [name for name in tx if name.startswith(top)]
    groups = [name for name in tx._native.groups() if _convert.prefix(name).startswith(top)]
    if request.mode == "w-" and (tensors or groups):
        raise ExistsError(f"the group {top[:-1]!r} exists; mode='w' replaces it")
    if request.mode == "w" or (is_tree and request.is_whole and request.mode is None):
        for name in (name for name in tensors if name.rpartition("/")[0] not in datasets):
            if not request.replace:
                raise InvalidError(f"the tree lacks the stored {name!r}; replace=True removes that")
            del tx[name]
        for name in groups if request.replace else ():
            tx._forget_group(name)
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
    """`computed` has the cells that no worker could write, each with its tensor and its origin."""
    with lake.commit(message, base=base) as tx:
        for receipt in receipts:
            tx.absorb(receipt)
        for name, cells, origin in computed:
            tx[name][tuple(slice(low, low + length) for low, length in zip(origin, cells.shape, strict=True))] = cells
        return tx.commit()


def _later(lake: Lake, base: int, message: str, placed: Sequence[_blocks.Placed]) -> Any:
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
    storage_options: Mapping[str, str] | None = None,
    **others: Any,
) -> Any:
    """Store a Dataset, DataArray or DataTree as a group, and return the one `Version` that it becomes.

    `mode`, `append_dim`, `region`, `encoding` and `compute` are those of `to_zarr`. Without a mode it replaces the
    group's variables, and those that it lacks go only with `replace`. `insert_dim` puts new steps in their place
    among the stored ones, `region_dim` overwrites the steps that have its labels, and `upsert_dim` does both.
    `keep_last` then drops all but that many. `chunks` gives new tensors' chunk lengths; other axes stay whole.

    Labels are put in the stored order, and refused if they are others. If another writer adds steps first, the new
    ones go after those, unless both bring the same label.

    Given a transaction, it commits nothing and returns None.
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
    if idempotency_key is not None and not compute:
        raise InvalidError("an idempotency key cannot go with compute=False, which makes two versions")
    request.check()
    datasets = _datasets(dataset, group or "", encoding or {})
    _check_dimensions(request, datasets)
    is_tree = isinstance(dataset, xr.DataTree)
    if not isinstance(lake, Lake | Transaction):
        lake = _lake.open(lake, storage_options=storage_options)
    elif storage_options:
        raise InvalidError("an open lake has its storage options already; give storage_options to ndlake.open")
    # From the data as it came, since the given encodings take the place of its own.
    origins = _stale.origins(_datasets(dataset, group or "", {}), lake._handle.location) if request.is_whole else []
    with_subgroups = mode == "w" or (is_tree and mode is None)
    if isinstance(lake, Transaction):
        if message or base is not None or idempotency_key is not None or not compute:
            raise InvalidError("a transaction has its own message, base and key, and cannot wait for compute")
        with lake._as_one():
            _stale.check(lake, origins, with_subgroups=with_subgroups)
            _put(lake, datasets, request, is_tree)
            return None
    with lake.commit(message, base=base, idempotency_key=idempotency_key) as tx:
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
    if origins:
        written = State.of(lake.at(version))
        for origin in origins:
            origin.written[lake._branch] = written
    return version if compute else _later(lake, version.number, message, placed)
