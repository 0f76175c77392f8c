"""The storage reader of `torch.distributed.checkpoint`.

An `Entry` is one value that can be loaded. Its `source` is a `Tensor`, a `Pickled` (a tensor that holds a pickle), or
the value itself. Its `form` is the shape and the dtype if PyTorch gets it as a tensor, and otherwise None. A plan's
`storage_data` is the number of the version that the coordinator has opened, which all ranks then read.
"""

import dataclasses
import io
import os
import threading
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch.distributed.checkpoint import LoadPlan, LoadPlanner, Metadata, ReadItem, StorageReader
from torch.distributed.checkpoint.planner import LoadItemType

from ndlake import _cells, _convert, _lake
from ndlake._convert import When
from ndlake._snapshot import Snapshot
from ndlake._tensor import Tensor
from ndlake.errors import ConflictError, InvalidError
from ndlake.torch import _pickles
from ndlake.torch._contents import Contents, Entry, Pickled


def _part(tensor: Tensor | np.ndarray, item: ReadItem) -> np.ndarray:
    """The cells that a read item asks for. PyTorch counts float4 in pairs along the last axis."""
    box: Any = [slice(low, low + length) for low, length in zip(item.storage_offsets, item.lengths, strict=True)]
    if box and tensor.dtype == ml_dtypes.float4_e2m1fn:
        box[-1] = slice(2 * box[-1].start, 2 * box[-1].stop)
    return tensor[(*box, ...)]


def _fill_with_value(key: str, target: Any, value: Any) -> None:
    cells = _cells.as_array(value)
    if tuple(_cells.to_torch(cells).shape) != tuple(target.shape):
        raise InvalidError(f"{key!r} has the shape {cells.shape}, and cannot be loaded into {tuple(target.shape)}")
    _cells.copy_into(target, cells)


def _is_numeric(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_numeric, value))
    return isinstance(value, int | float | complex | np.number | np.bool_ | np.ndarray)


class Reader(StorageReader):
    """The storage reader for `torch.distributed.checkpoint.load`.

    Make a reader on every rank and pass it to PyTorch, which calls its methods. Each rank fetches only its own part,
    and the number of ranks may differ from that of the save. A reader also finds what `Lake.save` or an import wrote to
    the group.

    Args:
        lake: A `Lake`, a `Snapshot`, or the location of a lake.
        group: The group that holds the checkpoint. The default is the root.
        version: The version to load. The default is the newest that the coordinator finds. A `Snapshot` has its own
            version, and refuses this argument.
        trust: Whether to unpickle values that are not plain data. That lets the checkpoint's author run any code.
    """

    def __init__(
        self,
        lake: _lake.Lake | Snapshot | str | os.PathLike[str],
        group: str = "",
        *,
        version: When | None = None,
        trust: bool = False,
    ) -> None:
        if isinstance(lake, Snapshot):
            if version is not None:
                raise InvalidError("a Snapshot is at one version already; give a Lake with version=")
            version = lake._number
            lake = _lake.Lake(lake._handle, "main")
        self._lake = lake if isinstance(lake, _lake.Lake) else _lake.open(lake)
        self._prefix = _convert.prefix(group)
        self._version = version
        self._trust = trust
        self._contents: Contents

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        if checkpoint_id is not None:
            raise InvalidError("the lake and the group say where a checkpoint is; give no checkpoint_id")

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return False

    # If this took `**kwargs`, PyTorch would try again after an error, and that rank would leave the others waiting.
    def read_metadata(self) -> Metadata:
        self._lake.refresh()
        snapshot = self._lake.head() if self._version is None else self._lake.at(self._version)
        self._contents = Contents(snapshot, self._prefix)
        return self._contents.metadata()

    def set_up_storage_reader(self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        """Every rank does the same."""

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return plan

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        return [dataclasses.replace(plan, storage_data=self._contents.snapshot._number) for plan in plans]

    def _entries(self, plan: LoadPlan) -> dict[str, Entry]:
        """The entries that the plan needs, at the coordinator's version, which may differ from this rank's."""
        contents = self._contents
        if plan.storage_data != contents.snapshot._number:
            self._lake.refresh()
            contents = Contents(self._lake.at(plan.storage_data), self._prefix)
        entries = {}
        for key in (item.storage_index.fqn for item in plan.items):
            planned = self._contents.find(key)
            entry = contents.find(key)
            if entry is None or planned is None or entry.form != planned.form:
                raise ConflictError(f"{key!r} changed while the ranks were opening the checkpoint; load it again")
            entries[key] = entry
        return entries

    def _pickled(self, key: str, source: Any) -> io.BytesIO:
        """A value that is no tensor for PyTorch, as the pickle that the planner loads."""
        if not isinstance(source, Pickled):
            return _pickles.dump(source[...] if isinstance(source, Tensor) else source)
        saved = source.tensor[...].tobytes()
        return io.BytesIO(saved) if self._trust else _pickles.harmless(key, saved)

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> "torch.futures.Future[None]":
        entries = self._entries(plan)
        targets = getattr(planner, "state_dict", {})
        lock = threading.Lock()

        def read_value(item: ReadItem) -> io.BytesIO:
            return self._pickled(item.storage_index.fqn, entries[item.storage_index.fqn].source)

        def read_tensor(item: ReadItem) -> None:
            cells = _part(entries[item.storage_index.fqn].source, item)
            with lock, torch.no_grad():
                target = planner.resolve_tensor(item).detach()
                _cells.copy_into(target, cells)
                planner.commit_tensor(item, target)

        tensors = [item for item in plan.items if item.type != LoadItemType.BYTE_IO]
        values = [item for item in plan.items if item.type == LoadItemType.BYTE_IO]
        for item in tensors:
            if _cells.is_sparse(targets.get(item.dest_index.fqn)):
                raise InvalidError(f"dcp cannot fill the sparse tensor {item.dest_index.fqn!r}; use Lake.load")
        # The values come first, so that one that is refused leaves the state dict as it was.
        side_by_side = self._contents.snapshot._side_by_side
        for item, pickled in zip(values, side_by_side(read_value, values), strict=True):
            source = entries[item.storage_index.fqn].source
            target = targets.get(item.dest_index.fqn)
            # A model keeps its own tensor, so a new object in the state dict would not reach it.
            if isinstance(target, torch.Tensor) and not isinstance(source, Pickled) and _is_numeric(source):
                _fill_with_value(item.dest_index.fqn, target, source)
            else:
                planner.load_bytes(item, pickled)
        side_by_side(read_tensor, tensors)
        done: torch.futures.Future[None] = torch.futures.Future()
        done.set_result(None)
        return done
