"""Memory and a folder that a dataset shares with the workers of its DataLoaders, and with no one else.

A *pass* is one iteration over the dataset. A *request* says where the next pass begins, and the first pass to begin
*claims* it. `_cursor` has the rules for that, and this module only holds the record. A *position* is an
index into an epoch's order of rows.
"""

import fcntl
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing import context, util
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import get_worker_info

MOST_WORKERS = 1024
_RECORD = np.dtype(
    [
        # The number of requests so far.
        ("serial", "i8"),
        # Where the requested pass begins, as a `_cursor.Start`: the epoch, a position in it, and batches to skip.
        ("request", "i8", 3),
        # The epoch of the passes after the requested one.
        ("epoch", "i8"),
        # Whether the request comes from a state, and whether the user chose `epoch`.
        ("is_loaded", "i8"),
        ("is_chosen", "i8"),
        # The identity of the pass that has claimed the request, and which of its workers have begun.
        ("claim", "i8"),
        ("has_begun", "u1", MOST_WORKERS),
        # The latest pass, as a `_cursor.Running`: its epoch, first position, positions for each batch, and process id.
        # All zeros if no pass has begun since the request.
        ("running", "i8", 4),
        # The pass that each worker began last: its claim and number, the serial at that time, and its `Start`.
        ("began", [("pass", "i8", 2), ("serial", "i8"), ("start", "i8", 3)], MOST_WORKERS),
        # The rank and the world size, for workers that have no process group.
        ("group", "i8", 2),
        # From the state that each worker has loaded: its batches, epoch and position.
        ("loaded", "i8", (MOST_WORKERS, 3)),
    ]
)
_BOARDS: weakref.WeakSet["Board"] = weakref.WeakSet()


def process_group() -> tuple[int, int] | None:
    """This process's rank and the world size, or None without a process group."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return None


class Board:
    """A record in shared memory, whose changes reach even workers that are running already.

    A copy, or another process that is no worker, such as a rank from `mp.spawn`, gets a board of its own. That board
    begins with the values at the time of the pickle or fork.
    """

    def __init__(self) -> None:
        #: The record at the time when this process or copy was made.
        self.inherited = np.zeros((), _RECORD)
        #: A private folder for the workers' temporary files, if one could be made.
        self.folder: str | None = None
        self._memory: torch.Tensor | None = None
        #: The process that made `_memory`. None after unpickling.
        self._owner: int | None = None
        _BOARDS.add(self)

    @property
    def record(self) -> np.ndarray:
        """The shared record. It is made on first use, and again in a new process that is no worker."""
        if self._memory is None or (self._owner != os.getpid() and get_worker_info() is None):
            record = self.inherited.copy()
            record["running"] = 0
            self._memory = torch.from_numpy(record.reshape(1).view(np.uint8)).share_memory_()
            self._owner = os.getpid()
            self.folder = None
        return self._memory.numpy().view(_RECORD).reshape(())

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other processes from changing the record. It locks the folder, so a killed worker frees the lock."""
        with ExitStack() as held:
            if self.folder is not None:
                with suppress(OSError):
                    folder = os.open(self.folder, os.O_RDONLY)
                    held.callback(os.close, folder)
                    fcntl.flock(folder, fcntl.LOCK_EX)
                    # Closing is not enough if another thread has forked meanwhile.
                    held.callback(fcntl.flock, folder, fcntl.LOCK_UN)
            yield

    def publish_group(self) -> None:
        """Records the rank and world size for workers that lack the process group: spawned ones, or older ones."""
        if get_worker_info() is None:
            self.record["group"] = process_group() or (0, 1)

    def _prepare_for_a_child(self) -> None:
        """Makes the record and the folder that a worker will share, before a fork or a spawn."""
        self.publish_group()
        self.inherited = self.record.copy()
        if self.folder is None and get_worker_info() is None:
            with suppress(OSError):
                self.folder = tempfile.mkdtemp(prefix="ndlake-loader-")
                # Unlike atexit, a finalizer also runs in a child of multiprocessing, and never in a fork of its owner.
                util.Finalize(self, shutil.rmtree, (self.folder, True), exitpriority=-1)

    def __getstate__(self) -> dict[str, Any]:
        if context.get_spawning_popen() is None:
            self.publish_group()
            return {"inherited": self.record.copy(), "folder": None, "_memory": None}
        self._prepare_for_a_child()
        return {"inherited": self.inherited, "folder": self.folder, "_memory": self._memory}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._owner = None
        _BOARDS.add(self)


def _before_a_fork() -> None:
    """Prepares every board. A dataset is not told when a DataLoader starts workers, so any fork may be a worker."""
    for board in list(_BOARDS):
        board._prepare_for_a_child()


os.register_at_fork(before=_before_a_fork)
