"""`write`: its arguments, the groups of a tree, and the one version that they become."""

import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any

import xarray as xr

from ndlake import _convert, _lake, _native
from ndlake._convert import When
from ndlake._lake import Lake
from ndlake._transaction import Transaction
from ndlake._version import Version
from ndlake.errors import ConflictError, ExistsError, InvalidError
from ndlake.xarray import _blocks
from ndlake.xarray._batch import Batch
from ndlake.xarray._encode import with_encodings
from ndlake.xarray._group import GroupWriter, Mode, Region, Request
from ndlake.xarray._read import ORIGIN, Origin

#: Arguments of `to_zarr` about matters that a lake does not have, or always gets right.
_WITHOUT_EFFECT = {"align_chunks", "consolidated", "safe_chunks", "write_empty_chunks", "zarr_format", "zarr_version"}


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


def _check(request: Request) -> None:
    ways = [name for name in ("append_dim", "insert_dim", "region_dim", "region") if getattr(request, name) is not None]
    if len(ways) > 1:
        raise InvalidError(f"give {ways[0]} or {ways[1]}, not both")
    if request.mode not in (None, "w", "w-", "a", "a-", "r+"):
        raise InvalidError(f"unknown mode {request.mode!r}; use 'w', 'w-', 'a', 'a-' or 'r+'")
    if ways and request.mode not in ((None, "a", "r+") if ways[0].startswith("region") else (None, "a", "a-")):
        raise InvalidError(f"{ways[0]} cannot go with mode={request.mode!r}")
    if request.keep_last is not None and (request.keep_last < 0 or ways not in (["append_dim"], ["insert_dim"])):
        raise InvalidError("keep_last is a number of steps, and goes with append_dim or insert_dim")
    if request.keep_last is not None and not request.compute:
        raise InvalidError("keep_last cannot go with compute=False")


def _origins(datasets: Mapping[str, xr.Dataset], location: str) -> list[Origin]:
    """Those of the datasets that go back to where they were read."""

    @functools.cache
    def resolved(location: str) -> str:
        path = _native.local_path(location)
        return location.rstrip("/") if path is None else os.path.realpath(path)

    return [
        origin
        for group, dataset in datasets.items()
        for encoding in (dataset.encoding, *(variable.encoding for variable in dataset.variables.values()))
        if isinstance(origin := encoding.get(ORIGIN), Origin)
        and (resolved(origin.location), origin.group) == (resolved(location), group)
    ]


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
            tx.set_group_attrs(name, {})
    batch, dim = Batch(tx), request.append_dim or request.insert_dim or request.region_dim
    if is_tree and dim is not None and not any(dim in dataset.dims for dataset in datasets.values()):
        raise InvalidError(f"no group of the tree has the dimension {dim!r}")
    for group, dataset in datasets.items():
        around = [datasets[name].indexes for name in _convert.groups_around([f"{group}/"]) if name in datasets]
        indexes = {name: index for own in around for name, index in own.items()}
        GroupWriter(batch, group, request.within(dataset) if is_tree else request, indexes).write(dataset)
    batch.join(
        batch.queued, "insert" if request.insert_dim else "append" if request.append_dim else "back-fill", {str(dim): 0}
    )
    if request.compute:
        _blocks.write_blocks(tx, batch.placed)
    if request.keep_last is not None:
        names = [f"{_convert.prefix(group)}{name}" for group, dataset in datasets.items() for name in dataset.variables]
        tx._native.keep_last(names, str(dim), request.keep_last)
    return batch.placed


def _commit_receipts(lake: Lake, base: int, message: str, receipts: Sequence[bytes]) -> Version:
    with lake.commit(message, base=base) as tx:
        for receipt in receipts:
            tx.absorb(receipt)
        return tx.commit()


def _later(lake: Lake, base: int, message: str, placed: Sequence[_blocks.Placed]) -> Any:
    import dask

    with lake.commit(base=base) as tx:
        tasks = _blocks.tasks(tx, placed)
        tx.abort()
    return dask.delayed(_commit_receipts)(dask.delayed(lake, traverse=False), base, message, tasks)


def write(
    dataset: xr.Dataset | xr.DataArray | xr.DataTree,
    lake: Lake | Transaction | str | os.PathLike[str],
    group: str | None = "",
    *,
    mode: Mode | None = None,
    append_dim: str | None = None,
    insert_dim: str | None = None,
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
    among the stored ones, and `keep_last` then drops all but that many. `region_dim` overwrites the steps that have
    its labels. `chunks` gives new tensors' chunk lengths; other axes stay whole.

    Given a transaction, it commits nothing and returns None.
    """
    if unknown := set(others) - _WITHOUT_EFFECT:
        raise TypeError(f"unknown arguments {sorted(unknown)}")
    request = Request(
        mode, append_dim, insert_dim, region_dim, region, keep_last, replace or mode == "w", chunks, compute
    )
    if idempotency_key is not None and not compute:
        raise InvalidError("an idempotency key cannot go with compute=False, which makes two versions")
    _check(request)
    datasets, is_tree = _datasets(dataset, group or "", encoding or {}), isinstance(dataset, xr.DataTree)
    if isinstance(lake, Transaction):
        if message or base is not None or idempotency_key is not None or not compute:
            raise InvalidError("a transaction has its own message, base and key, and cannot wait for compute")
        with lake._as_one():
            origins = _origins(datasets, lake._handle.location) if request.is_whole else []
            stale = [own for own in origins if own.version != lake._base]
            if stale and lake._native.has_changed(stale[0].group, stale[0].version):
                raise ConflictError(
                    f"the group has changed since the dataset was read; begin with base={stale[0].version}"
                )
            _put(lake, datasets, request, is_tree)
            return None
    lake = lake if isinstance(lake, Lake) else _lake.open(lake, storage_options=storage_options)
    origins = _origins(datasets, lake.location) if request.is_whole else []
    read_at = min((origin.version for origin in origins), default=None) if base is None else None
    with lake.commit(message, base=base, idempotency_key=idempotency_key) as tx:
        if tx.already_committed is not None:
            return tx.commit()
        if read_at is not None and any(
            tx._native.has_changed(group, read_at) for group in {own.group for own in origins}
        ):
            raise ConflictError(
                f"the group has changed since the dataset was read at version {read_at}; "
                f"read it again, or overwrite those changes with base={tx._base}"
            )
        placed = _put(tx, datasets, request, is_tree)

        version = tx.commit()
    for origin in origins:
        origin.version = version.number
    return version if compute else _later(lake, version.number, message, placed)
