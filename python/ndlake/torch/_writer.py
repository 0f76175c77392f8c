"""The storage writer of `torch.distributed.checkpoint`.

The coordinator picks the base version, and each tensor's name and chunk shape. Each rank then uploads the chunks that
lie wholly in its shards, and sends the coordinator a *receipt* for them along with its other cells. `finish` commits it
all. A *note*, a hidden attribute, marks each tensor as a member of the checkpoint.
"""

import dataclasses
import io
import json
import os
import threading
from collections import defaultdict
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import torch
from torch.distributed.checkpoint import Metadata, SavePlan, SavePlanner, StorageWriter
from torch.distributed.checkpoint.storage import WriteResult

from ndlake import _attributes, _cells, _convert, _dicts, _lake, _notes, _sparse
from ndlake._transaction import Transaction
from ndlake._version import Version
from ndlake._writable import WritableTensor
from ndlake.errors import ExistsError, InvalidError
from ndlake.torch import _names, _shards

#: The attributes in which `save` and `write` describe a value, and which a checkpoint makes out of date.
_STALE = {_dicts.PLAIN, f"_ndlake:{_dicts.NOTE}", f"_ndlake:{_sparse.NOTE}"}


class _Form(NamedTuple):
    """How a tensor of the state dict is stored."""

    shape: tuple[int, ...]
    dtype: np.dtype
    chunks: tuple[int, ...]


class _Plan(NamedTuple):
    """What the coordinator tells every rank. Both dicts go by the keys of the state dict."""

    base: int | None
    names: dict[str, str]
    forms: dict[str, _Form]


class _Passed(NamedTuple):
    """Cells that a rank passes to the coordinator, which writes them."""

    key: str
    #: Where the cells go, in chunks that several ranks share. None for the bytes of a value that is no tensor.
    box: _shards.Box | None
    cells: np.ndarray


def _corner(shard: Any, dtype: np.dtype) -> tuple[int, ...]:
    """Where a shard begins, in the lake's cells."""
    offsets = tuple(shard.chunk.offsets)
    if dtype == ml_dtypes.float4_e2m1fn:
        return _cells.unpaired(offsets) if offsets else (0,)
    return offsets


def _form(key: str, shards: list[Any]) -> _Form:
    properties = shards[0].properties
    if properties.layout != torch.strided:
        raise InvalidError(f"{key!r} is {properties.layout}, and dcp loads only dense tensors; use Lake.save")
    dtype = _cells.as_array(torch.empty(0, dtype=properties.dtype, device="cpu")).dtype
    shape = tuple(shards[0].size)
    if dtype == ml_dtypes.float4_e2m1fn:
        shape = _cells.unpaired(shape)
    corners = [_corner(shard, dtype) for shard in shards if all(shard.chunk.sizes)] or [(0,) * len(shape)]
    return _Form(shape, dtype, tuple(_shards.chunks_for(shape, dtype.itemsize, corners)))


def _tensor(tx: Transaction, stored: set[str], name: str, form: _Form) -> WritableTensor:
    """The tensor to write a key to. A stored one of the same form is kept, so that its new chunks are deltas.

    `stored` has the names of the transaction's tensors, and gains the name of a tensor that is created.
    """
    if name in stored and (old := tx[name]).layout == "ftsf" and (old.shape, old.dtype, old.chunks) == form:
        return old
    stored.add(name)
    return tx.create(name, form.shape, form.dtype, layout="ftsf", chunks=form.chunks)


def _set_note(tx: Transaction, name: str, note: dict[str, Any]) -> None:
    old = json.loads(tx._native.attributes(name))
    kept = json.dumps({key: value for key, value in old.items() if key not in _STALE})
    new = _attributes.noted(kept, _notes.DCP, note)
    if json.loads(new) != old:
        tx._native.set_attributes(name, new, False)


class Writer(StorageWriter):
    """The storage writer for `torch.distributed.checkpoint.save` and `async_save`.

    Make a writer on every rank and pass it to PyTorch, which calls its methods. Each rank uploads its own chunks, and
    the coordinator commits them all as one version. Cells in chunks that several ranks share pass through the
    coordinator.

    A save replaces only the checkpoint that a `Writer` left in the same group. Every other tensor stays, and a key that
    would overwrite such a tensor is an `ExistsError`.

    Args:
        lake: A `Lake`, or the location of one.
        group: The group that holds the checkpoint. The default is the root.
        message: The commit message.

    Attributes:
        version: On the coordinator, the `Version` that the last save made. Otherwise None.

    Example:
        >>> import torch
        >>> import torch.distributed.checkpoint as dcp
        >>> metadata = dcp.save({"w": torch.ones(2)}, storage_writer=ndlake.torch.Writer("lake", "run"))
        >>> state = {"w": torch.zeros(2)}
        >>> dcp.load(state, storage_reader=ndlake.torch.Reader("lake", "run"))
        >>> state
        {'w': tensor([1., 1.])}
    """

    def __init__(self, lake: _lake.Lake | str | os.PathLike[str], group: str = "", *, message: str = "") -> None:
        self._lake = lake if isinstance(lake, _lake.Lake) else _lake.open(lake)
        self._prefix = _convert.prefix(group)
        self._message = message
        #: The plan of each thread, since each `async_save` plans and finishes in its own, and two may overlap.
        self._plans: dict[int, _Plan] = {}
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

    def _earlier(self, tx: Transaction, names: dict[str, str]) -> set[str]:
        """The tensors of the checkpoint that is replaced. Raises if one of `names` is a tensor outside it."""
        keys = {name: key for key, name in names.items()}
        earlier = set()
        for name in tx._native.names(self._prefix):
            member = _names.member(name, tx._native.attributes(name))
            if member is not None and member.prefix == self._prefix:
                earlier.add(name)
            elif name in keys and (member is None or member.prefix is not None):
                raise ExistsError(
                    f"the key {keys[name]!r} would overwrite {name!r}, which is no part of this checkpoint; "
                    "save to another group, or remove that tensor"
                )
        return earlier

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        if not all(getattr(plan, "usable", True) for plan in plans):
            raise InvalidError("each save needs its whole plan; use a planner without enable_plan_caching")
        items = [item for plan in plans for item in plan.items]
        names = {item.index.fqn: _names.name_for(self._prefix, item.index.fqn) for item in items}
        shards = defaultdict(list)
        for item in items:
            if item.tensor_data is not None:
                shards[item.index.fqn].append(item.tensor_data)
        forms = {key: _form(key, own) for key, own in shards.items()}
        tx = self._lake.commit()
        try:
            # A key that would overwrite another tensor is refused before anything is uploaded.
            self._earlier(tx, names)
        finally:
            tx.abort()
        shared = _Plan(tx._base, names, forms)
        self._plans[threading.get_ident()] = shared
        return [dataclasses.replace(plan, storage_data=shared) for plan in plans]

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> "torch.futures.Future[list[WriteResult]]":
        base, names, forms = plan.storage_data
        passed: list[_Passed] = []
        self._lake.refresh()
        with self._lake.commit(base=base) as tx:
            # On an object store this keeps local copies of the chunks, as bases for the deltas of the next save.
            tx._native.keep_bases()
            stored = set(tx._native.names(self._prefix))
            for item in plan.items:
                key = item.index.fqn
                value = planner.resolve_data(item)
                if isinstance(value, io.BytesIO):
                    passed.append(_Passed(key, None, np.frombuffer(value.getvalue(), np.uint8)))
                    continue
                form = forms[key]
                cells = _cells.as_array(value)
                corner = _corner(item.tensor_data, form.dtype)
                shard = tuple(range(low, low + length) for low, length in zip(corner, cells.shape, strict=True))
                for box, is_own in _shards.split(shard, form.shape, form.chunks):
                    if is_own:
                        _tensor(tx, stored, names[key], form)[_shards.key(box)] = cells[_shards.key(box, corner)]
                    else:
                        passed.append(_Passed(key, box, cells[_shards.key(box, corner)]))
            data = (tx.stage(), passed)
        done: torch.futures.Future[list[WriteResult]] = torch.futures.Future()
        # The first result carries the rank's receipt and passed cells to `finish`.
        done.set_result([WriteResult(item.index, 0, None if at else data) for at, item in enumerate(plan.items)])
        return done

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        base, names, forms = self._plans.pop(threading.get_ident())
        staged = [own[0].storage_data for own in results if own]
        paths = metadata.planner_data if isinstance(metadata.planner_data, dict) else {}
        with self._lake.commit(self._message, base=base) as tx:
            earlier = self._earlier(tx, names)
            for receipt, _ in staged:
                tx.absorb(receipt)
            stored = set(tx._native.names(self._prefix))
            tensors = {key: _tensor(tx, stored, names[key], form) for key, form in forms.items()}
            for key, box, cells in (piece for _, passed in staged for piece in passed):
                if box is None:
                    tx.write(names[key], cells, layout="ftsf")
                else:
                    tensors[key][_shards.key(box)] = cells
            for name in earlier - set(names.values()):
                del tx[name]
            for key, name in names.items():
                note = _names.note_for(key, paths.get(key, [key]), is_bytes=key not in forms)
                # A single pair of float4 has an axis in the lake, and none in PyTorch.
                if key in forms and len(metadata.state_dict_metadata[key].size) < len(forms[key].shape):
                    note["is_scalar"] = True
                _set_note(tx, name, note)
        self.version = tx.version
