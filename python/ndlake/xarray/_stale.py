"""Refusing to write data back over what has changed since it was read.

An `Origin` records where some cells were read: the lake, the group, and the `State`, which is a version's number and
time. Its `written` has, for each branch, the state that the last write of those cells back to the group made. The
*base* is the version that the transaction began from.
"""

import functools
import os
from collections.abc import Iterable, Mapping

import xarray as xr

from ndlake import _native
from ndlake._snapshot import Snapshot
from ndlake._transaction import Transaction
from ndlake.errors import ConflictError, NotFoundError
from ndlake.xarray._graph import all_origins
from ndlake.xarray._origin import ORIGIN, Origin, State


def origins(datasets: Mapping[str, xr.Dataset], location: str) -> list[Origin]:
    """The origins of the data that goes back where it was read: to the same group of the lake at `location`."""

    @functools.cache
    def resolved(location: str) -> str:
        path = _native.local_path(location)
        return location.rstrip("/") if path is None else os.path.realpath(path)

    going_back = []
    for group, dataset in datasets.items():
        variables = dataset.variables.values()
        found = all_origins([variable._data for variable in variables])
        for encoding in (dataset.encoding, *(variable.encoding for variable in variables)):
            if isinstance(origin := encoding.get(ORIGIN), Origin):
                found.add(origin)
        going_back += [own for own in found if own.group == group and resolved(own.location) == resolved(location)]
    return going_back


def _own_tensors(snapshot: Snapshot, group: str) -> set[str]:
    """The names of the tensors directly in a group."""
    return {name for name in snapshot._native.names(group) if name.rpartition("/")[0] == group}


def _kept(tx: Transaction, state: State) -> Snapshot | None:
    """The snapshot of a state. None if the version has expired, or was one of another lake."""
    try:
        snapshot = Snapshot._numbered(tx._handle, state.number)
    except NotFoundError:
        return None
    return snapshot if State.of(snapshot) == state else None


def _has_changed(tx: Transaction, base: Snapshot, group: str, state: State, with_subgroups: bool) -> bool:
    """Whether a group at `base` differs from the group at `state`."""
    if (read := _kept(tx, state)) is None:
        # There is nothing to compare with, so the group counts as changed unless it does not exist.
        return bool(base._native.names("", 1)) and group in base._groups(group)
    if not tx._native.has_changed(group, state.number):
        return False
    if with_subgroups or read._native.group_attributes(group) != base._native.group_attributes(group):
        return True
    names = _own_tensors(read, group) | _own_tensors(base, group)
    return any(tx._native.has_changed(name, state.number) for name in names)


def check(tx: Transaction, going_back: Iterable[Origin], *, with_subgroups: bool) -> None:
    """Raises `ConflictError` if a group at the base is neither as it was read nor as it was written back."""
    reads = sorted({(origin.state, origin.group, tuple(origin.written.values())) for origin in going_back})
    if not reads or tx._base is None:
        return
    base = Snapshot._numbered(tx._handle, tx._base)
    for state, group, written in reads:
        if all(_has_changed(tx, base, group, own, with_subgroups) for own in (*written, state)):
            cause = (
                f"the group {group!r} has changed since the data was read at version {state.number}"
                if any(_kept(tx, own) for own in (*written, state))
                else f"the group {group!r} may have changed: the data is of version {state.number}, which is gone"
            )
            raise ConflictError(f"{cause}; read it again, or overwrite any changes with write(..., base={tx._base})")
