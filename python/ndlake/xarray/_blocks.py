"""Writing Dask arrays. Workers encode and upload their blocks, and only receipts come back."""

import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise, product
from typing import Any, NamedTuple

import numpy as np

from ndlake import _cells
from ndlake._handle import Handle
from ndlake._transaction import Transaction

#: Smaller blocks share a task, and so a file.
_TASK_BYTES = 64 << 20
_TASK_BLOCKS = 256


class Placed(NamedTuple):
    """A Dask array, and where in which tensor it goes."""

    name: str
    array: Any
    origin: Sequence[int]


@dataclass
class _Task:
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
    """Those of Dask's blocks, each moved to the nearest one of the tensor's chunks."""
    *inner, end = accumulate(lengths, initial=low)
    return sorted({low, end, *(min(max((edge + chunk // 2) // chunk * chunk, low), end) for edge in inner[1:])})


def _batches(array: Any, edges: list[list[int]]) -> Iterator[tuple[tuple[tuple[slice, ...], ...], tuple[Any, ...]]]:
    """The boxes and the blocks of each task."""
    batch, size = [], 0
    boxes = product(*[[slice(*ends) for ends in pairwise(axis)] for axis in edges])
    for box, block in zip(boxes, array.to_delayed(optimize_graph=False).flat, strict=True):
        batch.append((box, block))
        size += array.dtype.itemsize * int(np.prod([part.stop - part.start for part in box]))
        if size >= min(_TASK_BYTES, array.nbytes // 4) or len(batch) == _TASK_BLOCKS:
            yield tuple(zip(*batch, strict=True))  # type: ignore[misc]
            batch, size = [], 0
    if batch:
        yield tuple(zip(*batch, strict=True))  # type: ignore[misc]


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
    for each in (each for each in placed if each.array.size):
        if (description := tx._native.share(each.name)) is None:
            local.append(each)
            continue
        for boxes, blocks in _batches(*_rechunked(tx, each)):
            task = _Task(tx._handle, tx._branch, tx._base, each.name, description, list(boxes))
            delayed.append(dask.delayed(task, name=f"ndlake-stage-{uuid.uuid4().hex}", traverse=False)(*blocks))
    return delayed, local


def _write_here(tx: Transaction, placed: Sequence[Placed]) -> None:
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
    """One computation for all arrays, so that what they share is computed once."""
    if not placed:
        return
    import dask

    delayed, local = tasks(tx, placed)
    if local:
        _write_here(tx, local)
    for receipt in dask.compute(*delayed):
        tx.absorb(receipt)
