"""The storage reader of `torch.distributed.checkpoint`."""

import dataclasses
import io
import os
import threading
from typing import Any

import numpy as np
import torch
from torch.distributed.checkpoint import LoadPlan, LoadPlanner, Metadata, ReadItem, StorageReader
from torch.distributed.checkpoint import metadata as described
from torch.distributed.checkpoint.planner import LoadItemType

from ndlake import _attributes, _cells, _convert, _lake
from ndlake._convert import When
from ndlake._snapshot import Snapshot
from ndlake.errors import InvalidError, NotFoundError
from ndlake.torch import _shards


class Reader(StorageReader):
    """Each rank fetches only its own part of `group`, at `version` or else at the newest that the coordinator finds."""

    def __init__(
        self, lake: _lake.Lake | Snapshot | str | os.PathLike[str], group: str = "", *, version: When | None = None
    ) -> None:
        if isinstance(lake, Snapshot):
            version, lake = lake._number, _lake.Lake(lake._handle, "main")
        self._lake = lake if isinstance(lake, _lake.Lake) else _lake.open(lake)
        self._prefix, self._version, self._number = _convert.prefix(group), version, 0
        self._names: dict[str, str] = {}

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        if checkpoint_id is not None:
            raise InvalidError("the lake and the group say where a checkpoint is; give no checkpoint_id")

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return False

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        self._lake.refresh()
        snapshot = self._lake.head() if self._version is None else self._lake.at(self._version)
        self._number, entries, paths = snapshot._number, {}, {}
        for tensor in (snapshot[name] for name in snapshot if name.startswith(self._prefix)):
            inner, note = (
                tensor.name.removeprefix(self._prefix),
                _attributes.note(tensor._native.attributes(), _shards.NOTE),
            )
            # The groups that `save` makes are the nested dicts that PyTorch joins with dots.
            fqn = inner if note else inner.replace("/", ".")
            self._names[fqn], paths[fqn] = tensor.name, tuple(note["path"] if note else inner.split("/"))
            if (note and note["is_bytes"]) or _cells.is_text(tensor.dtype):
                entries[fqn] = described.BytesStorageMetadata()
                continue
            size, dtype = torch.Size(tensor.shape), _cells.to_torch(np.empty(0, tensor.dtype)).dtype
            whole = described.ChunkStorageMetadata(torch.Size([0] * tensor.ndim), size)
            entries[fqn] = described.TensorStorageMetadata(described.TensorProperties(dtype), size, [whole])
        if not entries:
            raise NotFoundError(f"there is no checkpoint in {self._prefix!r} at version {self._number}")
        return Metadata(entries, planner_data=paths)

    def set_up_storage_reader(self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        """Every rank does the same."""

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return plan

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        return [dataclasses.replace(plan, storage_data=self._number) for plan in plans]

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> "torch.futures.Future[None]":
        snapshot, lock = self._lake.at(plan.storage_data), threading.Lock()

        def read(item: ReadItem) -> None:
            tensor, is_bytes = snapshot[self._names[item.storage_index.fqn]], item.type == LoadItemType.BYTE_IO
            box = [slice(low, low + length) for low, length in zip(item.storage_offsets, item.lengths, strict=True)]
            cells = tensor[...] if is_bytes else tensor[(*box, ...)]
            with lock, torch.no_grad():
                if is_bytes:
                    return planner.load_bytes(item, io.BytesIO(cells.tobytes()))
                planner.commit_tensor(item, planner.resolve_tensor(item).detach().copy_(_cells.to_torch(cells)))

        snapshot._side_by_side(read, plan.items)
        done: torch.futures.Future[None] = torch.futures.Future()
        done.set_result(None)
        return done
