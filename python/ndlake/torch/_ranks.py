"""Finds a process's share of an epoch. That is done when iterating, since a dataset may predate the process group.

A loader from `Accelerator.prepare` may *deal out* the batches by itself, and then takes `receivers` of them for one
step of training. The *board* is shared memory in which a worker finds its parent's rank and world size.
"""

from multiprocessing import context
from typing import Any

from torch.utils.data import get_worker_info

from ndlake.errors import InvalidError
from ndlake.torch import _accelerate
from ndlake.torch._board import Board, process_group
from ndlake.torch._steps import Share


class Ranks:
    """The rank and world size that the user gave, or else those of the process group."""

    def __init__(self, rank: int | None, world_size: int | None) -> None:
        self._given = None if rank is None and world_size is None else _completed(rank, world_size)
        #: For a spawned worker, which lacks its parent's call stack: what `_accelerate.receivers` found there.
        self._receivers: int | None = None

    def share(self, board: Board) -> Share:
        """The part of an epoch that this process reads. By default that is all, if Accelerate deals it out."""
        is_worker = get_worker_info() is not None
        group = process_group()
        if group is None and is_worker:
            group = board.record["group"].tolist()
        rank, processes = group or (0, 1)
        receivers = _accelerate.receivers(processes) or (self._receivers if is_worker else None)
        if receivers is None:
            return Share(*(self._given or (rank, processes)))
        if processes > 1 and self._given not in (None, (0, 1)):
            raise InvalidError("Accelerate shares out the batches of a prepared loader; leave out rank and world_size")
        return Share(*(self._given or (0, 1)), receivers, is_dealt_out=True)

    def __getstate__(self) -> dict[str, Any]:
        is_spawning = context.get_spawning_popen() is not None
        _, processes = process_group() or (0, 1)
        return {**vars(self), "_receivers": _accelerate.receivers(processes) if is_spawning else None}


def _completed(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """The rank and the world size, with the one that is missing taken from the process group."""
    if rank is None and world_size == 1:
        return 0, 1
    if rank is None or world_size is None:
        group = process_group()
        if group is None:
            raise InvalidError("without a process group, give both rank and world_size, or neither")
        rank = group[0] if rank is None else rank
        world_size = group[1] if world_size is None else world_size
    if rank >= world_size:
        raise InvalidError(f"there is no rank {rank} among {world_size}")
    return rank, world_size
