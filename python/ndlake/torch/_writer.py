"""The storage writer of `torch.distributed.checkpoint`."""

import dataclasses
import io
import os
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.distributed.checkpoint import Metadata, SavePlan, SavePlanner, StorageWriter
from torch.distributed.checkpoint.storage import WriteResult

from ndlake import _attributes, _cells, _convert, _lake
from ndlake._transaction import Transaction
from ndlake._version import Version
from ndlake._writable import WritableTensor
from ndlake.errors import InvalidError
from ndlake.torch import _shards


class _Form(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    chunks: tuple[int, ...]


def _tensor(tx: Transaction, names: set[str], name: str, form: _Form) -> WritableTensor:
    """One that has the form stays, so that its new chunks are deltas."""
    if name in names and (old := tx[name]).layout == "ftsf" and (old.shape, old.dtype, old.chunks) == form:
        return old
    names.add(name)
    return tx.create(name, form.shape, form.dtype, layout="ftsf", chunks=form.chunks)


class Writer(StorageWriter):
    """Each rank stages the chunks that are its own, and the coordinator commits them as one version of `group`.

    Cells in chunks that several ranks share pass through the coordinator. The group's other tensors are removed.
    """

    def __init__(self, lake: _lake.Lake | str | os.PathLike[str], group: str = "", *, message: str = "") -> None:
        self._lake = lake if isinstance(lake, _lake.Lake) else _lake.open(lake)
        self._prefix, self._message = _convert.prefix(group), message
        self._plan: tuple[int | None, dict[str, _Form]] = (None, {})
        #: On the coordinator, what the last save has made.
        self.version: Version | None = None

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        if checkpoint_id is not None:
            raise InvalidError("the lake and the group say where a checkpoint goes; give no checkpoint_id")

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return False

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if not kwargs.get("use_collectives", True):
            raise InvalidError("a checkpoint is one version, which takes use_collectives=True")

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        if not all(getattr(plan, "usable", True) for plan in plans):
            raise InvalidError("each save needs its whole plan; use a planner without enable_plan_caching")
        shards, forms = defaultdict(list), {}
        for item in (item for plan in plans for item in plan.items if item.tensor_data is not None):
            shards[item.index.fqn].append(item.tensor_data)
        for fqn, own in shards.items():
            shape, dtype = tuple(own[0].size), _cells.as_array(torch.empty(0, dtype=own[0].properties.dtype)).dtype
            corners = [shard.chunk.offsets for shard in own if all(shard.chunk.sizes)] or [[0] * len(shape)]
            forms[fqn] = _Form(shape, dtype, tuple(_shards.chunks_for(shape, dtype.itemsize, corners)))
        self._lake.refresh()
        self._plan = (self._lake.head().version.number if self._lake.exists() else None, forms)
        return [dataclasses.replace(plan, storage_data=self._plan) for plan in plans]

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> "torch.futures.Future[list[WriteResult]]":
        (base, forms), passed = plan.storage_data, list[tuple[str, _shards.Box | None, np.ndarray]]()
        self._lake.refresh()
        with self._lake.commit(base=base) as tx:
            tx._native.keep_bases()
            names = set(tx.keys())
            for item in plan.items:
                fqn, value = item.index.fqn, planner.resolve_data(item)
                if isinstance(value, io.BytesIO):
                    passed.append((fqn, None, np.frombuffer(value.getvalue(), np.uint8)))
                    continue
                cells, corner, form = _cells.as_array(value), item.tensor_data.chunk.offsets, forms[fqn]
                shard = tuple(range(low, low + length) for low, length in zip(corner, cells.shape, strict=True))
                for box, is_own in _shards.split(shard, form.shape, form.chunks):
                    if is_own:
                        _tensor(tx, names, self._prefix + fqn, form)[_shards.key(box)] = cells[_shards.key(box, corner)]
                    else:
                        passed.append((fqn, box, cells[_shards.key(box, corner)]))
            data = (tx.stage(), passed)
        done: torch.futures.Future[list[WriteResult]] = torch.futures.Future()
        done.set_result([WriteResult(item.index, 0, None if at else data) for at, item in enumerate(plan.items)])
        return done

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        (base, forms), staged = self._plan, [own[0].storage_data for own in results if own]
        paths = metadata.planner_data if isinstance(metadata.planner_data, dict) else {}
        with self._lake.commit(self._message, base=base) as tx:
            for receipt, _ in staged:
                tx.absorb(receipt)
            names = set(tx.keys())
            tensors = {fqn: _tensor(tx, names, self._prefix + fqn, form) for fqn, form in forms.items()}
            for fqn, box, cells in (piece for _, passed in staged for piece in passed):
                if box is None:
                    tx.write(self._prefix + fqn, cells, layout="ftsf")
                else:
                    tensors[fqn][_shards.key(box)] = cells
            for name in names - {self._prefix + fqn for fqn in metadata.state_dict_metadata}:
                if name.startswith(self._prefix):
                    del tx[name]
            for fqn in metadata.state_dict_metadata:
                name, note = self._prefix + fqn, {"path": list(paths.get(fqn, [fqn])), "is_bytes": fqn not in forms}
                if _attributes.note(old := tx._native.attributes(name), _shards.NOTE) != note:
                    tx._native.set_attributes(name, _attributes.noted(old, _shards.NOTE, note), False)
        self.version = tx.version
