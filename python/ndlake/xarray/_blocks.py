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


def tasks(tx: Transaction, placed: Sequence[Placed]) -> list[Any]:
    """Delayed receipts, of which no two touch one chunk. What cannot be left to workers is written now."""
    import dask
    import dask.array

    delayed, local = [], []
    for name, array, origin in filter(lambda each: each.array.size, placed):
        grid, description = tx[name].chunks or (1,) * array.ndim, tx._native.share(name)
        edges = [_edges(*axis) for axis in zip(array.chunks, origin, grid, strict=True)]
        array = array.rechunk([tuple(np.diff(axis).tolist()) for axis in edges])
        if description is None:
            local.append((array, tx[name], edges))
            continue
        for boxes, blocks in _batches(array, edges):
            task = _Task(tx._handle, tx._branch, tx._base, name, description, list(boxes))
            delayed.append(dask.delayed(task, name=f"ndlake-stage-{uuid.uuid4().hex}", traverse=False)(*blocks))
    if local and _has_cluster():
        for array, (_, tensor, edges) in zip(dask.persist(*(each[0] for each in local)), local, strict=True):
            for boxes, blocks in _batches(array, edges):
                for box, block in zip(boxes, dask.compute(*blocks), strict=True):
                    tensor[box] = block
    elif local:
        regions = [tuple(slice(axis[0], axis[-1]) for axis in edges) for *_, edges in local]
        sources, targets, _ = map(list, zip(*local, strict=True))
        dask.array.store(sources, targets, regions=regions, lock=False, scheduler="threads")
    return delayed


def write_blocks(tx: Transaction, placed: Sequence[Placed]) -> None:
    """One computation for all arrays, so that what they share is computed once."""
    if placed:
        import dask

        for receipt in dask.compute(*tasks(tx, placed)):
            tx.absorb(receipt)
