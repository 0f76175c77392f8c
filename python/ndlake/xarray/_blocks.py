"""Writing Dask arrays. Workers encode and upload their blocks, and only receipts come back.

A *block* is one piece of a Dask array, and a *chunk* one piece of a tensor. A *receipt* is the bytes that
`Transaction.stage` returns, from which `absorb` adds the changes to another transaction.
"""

import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise, product
from typing import Any, NamedTuple

import numpy as np

from ndlake import _cells
from ndlake._handle import Handle
from ndlake._transaction import Transaction

#: Blocks share a task, and so a file, until they have this many bytes or are this many.
_TASK_BYTES = 64 << 20
_TASK_BLOCKS = 256


class Placed(NamedTuple):
    """A Dask array, and where in which tensor it goes."""

    name: str
    array: Any
    origin: Sequence[int]


class _Batch(NamedTuple):
    """The delayed blocks that one task writes, and the part of the tensor that each covers."""

    boxes: list[tuple[slice, ...]]
    blocks: list[Any]


@dataclass
class _Task:
    """Writes some blocks on a worker, in a transaction of its own, and returns the receipt."""

    handle: Handle
    branch: str
    base: int | None
    name: str
    #: The receipt of a transaction that has only described the tensor.
    description: bytes
    boxes: list[tuple[slice, ...]]

    def __call__(self, *blocks: np.ndarray) -> bytes:
        with Transaction(self.handle, self.branch, self.base) as tx:
            tx.absorb(self.description)
            for box, block in zip(self.boxes, blocks, strict=True):
                tx[self.name][box] = block
            return tx.stage()


def _edges(lengths: Sequence[int], low: int, chunk: int) -> list[int]:
    """The edges along one axis of blocks that begin at `low`, with each inner edge moved to the nearest chunk edge."""
    *inner, end = accumulate(lengths, initial=low)
    return sorted({low, end, *(min(max((edge + chunk // 2) // chunk * chunk, low), end) for edge in inner[1:])})


def _batches(array: Any, edges: list[list[int]]) -> Iterator[_Batch]:
    """Groups the blocks of a Dask array into the work of tasks. `edges` says where the blocks lie in the tensor."""
    batch = _Batch([], [])
    size = 0
    boxes = product(*[[slice(*ends) for ends in pairwise(axis)] for axis in edges])
    for box, block in zip(boxes, array.to_delayed(optimize_graph=False).flat, strict=True):
        batch.boxes.append(box)
        batch.blocks.append(block)
        size += array.dtype.itemsize * int(np.prod([part.stop - part.start for part in box]))
        if size >= min(_TASK_BYTES, array.nbytes // 4) or len(batch.blocks) == _TASK_BLOCKS:
            yield batch
            batch = _Batch([], [])
            size = 0
    if batch.blocks:
        yield batch


def _has_cluster() -> bool:
    import dask.base

    return _cells.is_instance(getattr(dask.base.get_scheduler(), "__self__", None), "distributed", "Client")


def _rechunked(tx: Transaction, placed: Placed) -> tuple[Any, list[list[int]]]:
    """The array in blocks of which no two touch one chunk, and their edges in the tensor."""
    grid = tx[placed.name].chunks or (1,) * placed.array.ndim
    edges = [_edges(*axis) for axis in zip(placed.array.chunks, placed.origin, grid, strict=True)]
    return placed.array.rechunk([tuple(np.diff(axis).tolist()) for axis in edges]), edges


def tasks(tx: Transaction, placed: Sequence[Placed]) -> tuple[list[Any], list[Placed]]:
    """Delayed receipts, of which no two touch one chunk, and the arrays that cannot be left to workers."""
    import dask

    delayed = []
    local = []
    for each in placed:
        if not each.array.size:
            continue
        # Workers cannot write text, the layout "csf", or a tensor of which this transaction has written chunks.
        if (description := tx._native.share(each.name)) is None:
            local.append(each)
            continue
        for boxes, blocks in _batches(*_rechunked(tx, each)):
            task = _Task(tx._handle, tx._branch, tx._base, each.name, description, boxes)
            delayed.append(dask.delayed(task, name=f"ndlake-stage-{uuid.uuid4().hex}", traverse=False)(*blocks))
    return delayed, local


def _write_here(tx: Transaction, placed: Sequence[Placed]) -> None:
    """Writes Dask arrays through the transaction of this process."""
    import dask
    import dask.array

    arrays, all_edges = zip(*(_rechunked(tx, each) for each in placed), strict=True)
    tensors = [tx[each.name] for each in placed]
    if not _has_cluster():
        regions = [tuple(slice(axis[0], axis[-1]) for axis in edges) for edges in all_edges]
        dask.array.store(list(arrays), tensors, regions=regions, lock=False, scheduler="threads")
        return
    for array, tensor, edges in zip(dask.persist(*arrays), tensors, all_edges, strict=True):
        for boxes, blocks in _batches(array, edges):
            for box, block in zip(boxes, dask.compute(*blocks), strict=True):
                tensor[box] = block


def write_blocks(tx: Transaction, placed: Sequence[Placed]) -> None:
    """Computes and writes Dask arrays. The workers' tasks run as one graph, so shared inputs are computed once."""
    if not placed:
        return
    import dask

    delayed, local = tasks(tx, placed)
    if local:
        _write_here(tx, local)
    for receipt in dask.compute(*delayed):
        tx.absorb(receipt)
