"""Lets the workers of a DataLoader read each *load*, a run of rows that are read together, once between them.

Workers take turns batch by batch, so all of them need rows from every chunk. The first to reach a load reads it, and
leaves the others their parts as files. No result depends on that: a worker that finds no file reads its own rows.
"""

import fcntl
import os
import pickle
import shutil
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TypeVar

Part = TypeVar("Part")


class Exchange:
    """One worker's access to the files of one pass. `folder` lies in one that only this user can enter."""

    def __init__(self, folder: Path, worker: int, workers: int) -> None:
        self._folder = folder
        self._worker = worker
        # A pass that is broken off has no last batch at which to tidy up.
        weakref.finalize(self, _leave, folder, worker, workers, os.getpid())

    def part(self, load: int, workers: Sequence[int], read: Callable[[Sequence[int]], list[Part]]) -> Part:
        """This worker's part of a load that `workers` need. `read` gives the parts of any of them."""
        with ExitStack() as held:
            if self._is_first(load, held):
                others = [worker for worker in workers if worker != self._worker and not self._has_left(worker)]
                own, *parts = read([self._worker, *others])
                for worker, part in zip(others, parts, strict=True):
                    self._put(load, worker, part)
                return own
        path = self._folder / f"{self._worker}-{load}.part"
        try:
            with path.open("rb") as file:
                path.unlink()
                return pickle.load(file)
        except FileNotFoundError:
            return read([self._worker])[0]

    def _is_first(self, load: int, held: ExitStack) -> bool:
        """Whether this worker is the first at a load. Sets the load's byte in a file, locked until `held` ends."""
        try:
            self._folder.mkdir(exist_ok=True)
            locks = os.open(self._folder / "locks", os.O_RDWR | os.O_CREAT, 0o600)
            held.callback(os.close, locks)
            fcntl.lockf(locks, fcntl.LOCK_EX, 1, load)
            if os.pread(locks, 1, load) == b"\1":
                return False
            os.pwrite(locks, b"\1", load)
        except OSError:
            return False
        return True

    def _has_left(self, worker: int) -> bool:
        return (self._folder / f"{worker}.left").exists()

    def _put(self, load: int, worker: int, part: object) -> None:
        """Leaves a part for another worker. A failure is ignored, since that worker then reads the part itself."""
        partial = self._folder / f"{self._worker}-{load}.partial"
        try:
            with partial.open("wb") as file:
                pickle.dump(part, file, protocol=5)
            partial.rename(self._folder / f"{worker}-{load}.part")
        except OSError:
            with suppress(OSError):
                partial.unlink()


def _leave(folder: Path, worker: int, workers: int, process: int) -> None:
    """Marks a worker as gone, unless this is a fork of its process. The last worker to leave removes the folder."""
    if os.getpid() != process:
        return
    with suppress(OSError):
        folder.mkdir(exist_ok=True)
        (folder / f"{worker}.left").touch()
        if len(list(folder.glob("*.left"))) == workers:
            shutil.rmtree(folder, ignore_errors=True)
