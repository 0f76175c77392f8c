"""Decides where the next pass begins. A *pass* is one iteration over a dataset.

A DataLoader's workers run `__iter__` on their own copies of a dataset, and the original hears nothing of it. So the
original posts a *request* on a board in shared memory, and the first pass to begin *claims* it. Later passes are whole
epochs. Requests are numbered by a *serial*. A *position* is an index into an epoch's order of rows.
"""

import os
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import get_worker_info

from ndlake.errors import InvalidError
from ndlake.torch._board import MOST_WORKERS, Board

#: Values of the record's "claim": no pass has the request yet, or no worker may take it any more.
_UNCLAIMED = 0
_SPENT = -1


class Start(NamedTuple):
    """A place in an epoch: `batches` steps after `position`. The length of a step is known only when iterating."""

    epoch: int
    position: int = 0
    batches: int = 0


class Begun(NamedTuple):
    """What a pass learns as it begins."""

    start: Start
    #: The number of the newest request when the pass began. None in a late worker, whose pass has been broken off.
    serial: int | None


class Running(NamedTuple):
    """The latest pass."""

    epoch: int
    #: The position at which the pass began.
    origin: int
    #: The positions that go by for each batch that the training loop gets.
    training_stride: int
    #: The id of the process that reported the pass.
    process: int


class Cursor:
    """Hands each request to one pass, in whichever processes that runs."""

    def __init__(self) -> None:
        self.board = Board()
        #: Takes the board's place in a worker that makes requests, since those are for that worker alone.
        self._private: np.ndarray | None = None

    @property
    def _record(self) -> np.ndarray:
        """The fields of the board, or this worker's copy of them.

        `serial` counts the requests, `request` is the `Start` of the newest, and `epoch` is that of the passes after
        it. `is_loaded` says that the request comes from a state, and `is_chosen` that the user chose `epoch`. `claim`
        identifies the pass that has the request, and `has_begun` marks those of its workers that have begun. For each
        worker, `began` has the pass that it began last, and `loaded` the state that it has loaded.
        """
        return self.board.record if self._private is None else self._private

    @property
    def serial(self) -> int:
        return int(self._record["serial"])

    @property
    def epoch(self) -> int:
        return int(self._record["epoch"])

    @property
    def running(self) -> Running | None:
        running = Running(*self._record["running"].tolist())
        return running if running.process else None

    def choose(self, epoch: int, batches: int) -> None:
        """Requests the pass that `set_epoch` asks for.

        A loop that sets each epoch in turn also sets the epoch of a state that it has loaded. That state then stays in
        force.
        """
        start = self.upcoming()
        is_loaded = self._is_waiting("is_loaded") and start.epoch == epoch and batches == 0
        self.post(start if is_loaded else Start(epoch, 0, batches), epoch, is_loaded=is_loaded, is_chosen=True)

    def load(self, start: Start, is_over: bool) -> None:
        """Requests the pass that resumes a state. `is_over` says that the state is from the end of its epoch.

        StatefulDataLoader loads a state only as it iterates, and so after the `set_epoch` of the next epoch. If the
        state's epoch is over, that chosen epoch is kept for the later passes.
        """
        is_chosen = is_over and self._is_waiting("is_chosen")
        self.post(start, self.epoch if is_chosen else start.epoch, is_loaded=True, is_chosen=is_chosen)

    def post(self, start: Start, epoch: int, *, is_loaded: bool = False, is_chosen: bool = False) -> None:
        """Requests that the next pass begin at `start`, and that those after it be whole passes of `epoch`."""
        if get_worker_info() is not None:
            self._private = self._record.copy()
        record = self._record
        with self.board.locked():
            record["serial"] += 1
            record["request"] = start
            record["epoch"] = epoch
            record["is_loaded"] = is_loaded
            record["is_chosen"] = is_chosen
            _release(record)

    def release(self) -> None:
        """Takes the request from the pass that has claimed it, and offers it to the next."""
        with self.board.locked():
            _release(self._record)

    def _is_waiting(self, kind: str) -> bool:
        """Whether the request is unclaimed and has the flag `kind`, which is "is_loaded" or "is_chosen"."""
        return bool(self._record[kind] and self._record["claim"] == _UNCLAIMED)

    def upcoming(self) -> Start:
        """Where a pass would begin now."""
        return _offer(self._record, get_worker_info())

    def begin(self, number: int | None) -> Begun:
        """Begins a pass, and returns where it starts. All workers of the pass get the same answer.

        `number` counts this worker's passes. It is None outside a worker, and for a dataset inside another, whose
        passes need not be those of the DataLoader.
        """
        record = self._record
        worker = get_worker_info()
        with self.board.locked():
            late_start = None if number is None else self._start_if_late(worker, number)
            if late_start is None:
                begun = Begun(_take_offer(record, worker), self.serial)
            else:
                begun = Begun(late_start, None)
            if number is not None:
                record["began"][worker.id] = ((_claim(worker), number), self.serial, begun.start)
        return begun

    def _start_if_late(self, worker: Any, number: int) -> Start | None:
        """The start of this worker's pass, if the worker is so late that the next pass has been requested already."""
        if self._private is not None:
            return None
        if number == 0:
            # A worker's first pass follows the record as it was when the worker was forked or spawned.
            inherited = self.board.inherited
            return _offer(inherited, worker) if inherited["serial"] != self.serial else None
        # In a later pass, the worker is late if another worker began this pass under an older request, or has gone on.
        began = self._record["began"][: worker.num_workers]
        claim = _claim(worker)
        last_claim, last_number = began[worker.id]["pass"]
        if last_claim == claim and last_number >= number:
            # The entries are from another DataLoader that has the same seed.
            return None
        others = np.delete(began, worker.id)
        began_before_request = (others["pass"] == (claim, number)).all(axis=1) & (others["serial"] != self.serial)
        # No worker is more than one pass ahead, since the DataLoader waits for all of them before each pass.
        is_in_next_pass = (others["pass"] == (claim, number + 1)).all(axis=1)
        ahead = others[began_before_request | is_in_next_pass]
        return Start(*ahead["start"][0].tolist()) if len(ahead) else None

    def report(self, serial: int | None, epoch: int, origin: int, training_stride: int) -> None:
        """Tells the board of a pass that follows the request `serial`, unless there is a newer request."""
        with self.board.locked():
            if serial == self.serial:
                self._record["running"] = Running(epoch, origin, training_stride, os.getpid())

    def load_in_worker(self, batches: int, start: Start, is_over: bool) -> None:
        """Posts one worker's state for `resumed`. The pass that it resumes takes the place of the requested one."""
        self.board.record["loaded"][get_worker_info().id] = (batches, start.epoch, start.position)
        if not (is_over and self._is_waiting("is_chosen")):
            self._record["epoch"] = start.epoch
            self._record["claim"] = _SPENT

    def resumed(self) -> tuple[int, Start]:
        """The count of batches and the place in the state of the worker that had delivered last.

        Every worker loads its state before any of them is asked for a batch.
        """
        states = self.board.record["loaded"][: get_worker_info().num_workers].tolist()
        if len({epoch for _, epoch, _ in states}) > 1:
            raise InvalidError("the workers' states are from different epochs; resume with set_epoch(epoch, start)")
        batches, epoch, position = max(states)
        return batches, Start(epoch, position)


def _claim(worker: Any) -> int:
    """A number that identifies a pass in all its workers. Persistent workers, or a fixed seed, repeat it later."""
    if worker is None:
        return _SPENT
    if worker.num_workers > MOST_WORKERS:
        raise InvalidError(f"a DataLoader can have {MOST_WORKERS} workers, not {worker.num_workers}")
    return 1 + hash((worker.seed - worker.id, worker.num_workers)) % 2**62


def _offer(record: np.ndarray, worker: Any) -> Start:
    """Where a pass would begin: at the request if that is free or this pass has it, or else at the epoch's start."""
    claim = int(record["claim"])
    is_own = worker is not None and claim == _claim(worker) and not record["has_begun"][worker.id]
    if claim == _UNCLAIMED or is_own:
        return Start(*record["request"].tolist())
    return Start(int(record["epoch"]))


def _take_offer(record: np.ndarray, worker: Any) -> Start:
    """Returns the offer to a pass that begins now. The first such pass claims the request."""
    start = _offer(record, worker)
    if record["claim"] == _UNCLAIMED:
        record["claim"] = _claim(worker)
    if worker is not None and record["claim"] == _claim(worker):
        record["has_begun"][worker.id] = 1
    return start


def _release(record: np.ndarray) -> None:
    record["has_begun"] = 0
    record["running"] = 0
    record["claim"] = _UNCLAIMED
