"""Batches of rows for training, in one order for any number of ranks and workers.

A *pass* is one iteration over the dataset. A *position* is an index into an epoch's order of rows. A *step* takes the
next positions, and gives every rank one batch. A *request* says where the next pass begins. The `Cursor` keeps it on
a *board* in shared memory, where the workers of a DataLoader find it.

A pass's *origin* is the position at which it begins, and a *stride* is the number of positions in a step. Accelerate
may *deal out* the batches: it then takes `receivers` of them for one step of training, whose positions are the
*training stride*. *Blocks* are the runs of rows that an epoch shuffles. A `Source` is all that, with the epoch, fixes
the row at a position.
"""

import copy
import json
import numbers
import os
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch.utils.data import IterableDataset, default_convert, get_worker_info

from ndlake import _lake
from ndlake._convert import When
from ndlake._snapshot import Snapshot
from ndlake.errors import InvalidError
from ndlake.torch import _accelerate, _state
from ndlake.torch._batches import Batches, Turns
from ndlake.torch._columns import Column, RaggedColumn, columns_of
from ndlake.torch._cursor import Cursor, Start
from ndlake.torch._exchange import Exchange
from ndlake.torch._order import Blocks, Order
from ndlake.torch._ranks import Ranks
from ndlake.torch._state import Progress, Source
from ndlake.torch._steps import Steps


@dataclass
class _Pass:
    """What this process knows of a pass that it has begun."""

    #: How many passes this process has begun before.
    number: int
    #: The number of the newest request when the pass began. None if this worker began it too late.
    serial: int | None
    progress: Progress
    #: None while a resumed worker has yet to learn how far the others were.
    steps: Steps | None
    process: int


class Dataset(IterableDataset):
    """An iterable dataset that gives batches of rows from the tensors of one version.

    A row is one index of a tensor's first axis. The dataset makes the batches itself, so give it to a `DataLoader` with
    `batch_size=None`. Chunks come in a random order, and their rows are shuffled within a buffer. The order of an epoch
    is the same for any number of ranks and workers. All ranks get the same number of batches, for which a few rows may
    be repeated.

    Args:
        lake: A `Lake`, a `Snapshot`, or the location of a lake.
        names: The names of the tensors to read. They must have the same number of rows.
        batch_size: The number of rows in a batch, on each rank.
        version: The version to read. The default is the head. A `Snapshot` has its own version, and refuses this
            argument.
        shuffle: Whether to shuffle the rows. Otherwise they come in their stored order.
        seed: The seed that, together with the epoch, picks the order.
        buffer: The number of bytes within which rows are shuffled. The default is 64 MiB.
        drop_last: Whether to leave out the last step of an epoch if its batches would be short.
        ragged: For tensors whose n rows differ in length, a dict from the name in `names` to the name of the tensor
            that has its n + 1 offsets. A batch holds such rows as a list.
        rank: This process's rank. The default is its rank in the process group at the time of iterating.
        world_size: The number of ranks. The default is the size of the process group. Without a process group, give
            both `rank` and `world_size` or neither.

    Attributes:
        version: The number of the version that is read.

    Example:
        >>> from torch.utils.data import DataLoader
        >>> lake = ndlake.open("lake")
        >>> version = lake.save({"image": np.zeros((4, 8, 8)), "label": np.arange(4)})
        >>> dataset = ndlake.torch.Dataset(lake, ["image", "label"], batch_size=2, shuffle=False)
        >>> [batch["label"] for batch in DataLoader(dataset, batch_size=None)]
        [tensor([0, 1]), tensor([2, 3])]
    """

    def __init__(
        self,
        lake: _lake.Lake | Snapshot | str | os.PathLike[str],
        names: Sequence[str],
        batch_size: int = 1,
        *,
        version: When | None = None,
        shuffle: bool = True,
        seed: int = 0,
        buffer: int = 64 << 20,
        drop_last: bool = False,
        ragged: Mapping[str, str] | None = None,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        self._batch_size = _whole("batch_size", batch_size, least=1)
        self._drop_last = drop_last
        self._ranks = Ranks(
            None if rank is None else _whole("rank", rank),
            None if world_size is None else _whole("world_size", world_size, least=1),
        )
        self._snapshot = _snapshot_of(lake, version)
        self.version: int = self._snapshot._number
        self._columns: dict[str, Column] = columns_of(self._snapshot, names, ragged or {})
        self._blocks = Blocks(list(self._columns.values()), _whole("buffer", buffer, least=1))
        self._source = Source(
            tensors=json.dumps(sorted({*self._columns, *(ragged or {}).values()})),
            version=self.version,
            committed=self._snapshot.version.time.isoformat(),
            rows=self._blocks.count,
            seed=_whole("seed", seed) if shuffle else None,
            blocks=self._blocks.digest() if shuffle else None,
        )
        self._cursor = Cursor()
        self._pass: _Pass | None = None
        #: A worker's state from a StatefulDataLoader, until the pass that it resumes begins.
        self._loaded: Progress | None = None
        #: The loader of Accelerate's that last called `set_epoch`, and its count of passes at that call.
        self._accelerate_loader: weakref.ref[Any] | None = None
        self._accelerate_passes = 0
        #: Whether the user has set an epoch or loaded a state since that call.
        self._is_placed = False

    def set_epoch(self, epoch: int, start: int = 0) -> None:
        """Choose the epoch, and so the order of the rows. Call this before each pass over the dataset.

        Args:
            epoch: The epoch's number.
            start: How many of this rank's batches the next pass leaves out, in order to resume. The pass after that is
                whole again.
        """
        epoch = _whole("epoch", epoch)
        start = _whole("start", start)
        if get_worker_info() is None and (loader := _accelerate.loader_beginning_a_pass()) is not None:
            self._follow(loader, epoch)
        else:
            self._cursor.choose(epoch, start)
            self._is_placed = True
        self._cursor.board.publish_group()

    def _follow(self, loader: Any, passes: int) -> None:
        """Handles a `set_epoch` that Accelerate's loader calls by itself, with its count of `passes`.

        Accelerate counts from 0, so its count is no epoch. The epoch moves on from the one that the user has set or
        loaded.
        """
        if _accelerate.is_dispatcher(loader) and loader.dataset is self and loader.collate_fn is default_convert:
            self._refuse_lists(loader.state.num_processes)
        if _accelerate.drop_early_pass(loader):
            self._cursor.release()
        if self._is_placed:
            if _accelerate.is_dispatcher(loader) and self._source.rows and not len(self):
                raise InvalidError("this epoch has no batches left, and Accelerate needs one; set the next epoch")
        elif loader.dataset is self and (finished := _accelerate.finished_state(loader)) is not None:
            _, progress = _state.of_whole_pass(finished)
            self._cursor.choose(progress.epoch + 1, 0)
        else:
            # Each loader has a count of its own, also the one that `skip_first_batches` makes.
            is_other = self._accelerate_loader is not None and self._accelerate_loader() is not loader
            epoch = max(self._cursor.epoch + (1 if is_other else passes - self._accelerate_passes), 0)
            self._cursor.post(Start(epoch), epoch)
        self._accelerate_loader = weakref.ref(loader)
        self._accelerate_passes = passes
        self._is_placed = False

    def _refuse_lists(self, processes: int) -> None:
        """Refuses batches of lists, since Accelerate would cut up ragged rows, and cannot send text."""
        for name, column in self._columns.items():
            if isinstance(column, RaggedColumn) or (column.is_text and processes > 1):
                raise InvalidError(
                    f"Accelerate can only dispatch tensors, and the batches of {name!r} are lists; give the DataLoader "
                    "a collate_fn that makes tensors of them, or leave it out of prepare(), since it shares itself out"
                )

    def state_dict(self, batches: int | None = None) -> dict[str, Any]:
        """Record the place in the epoch, so that `load_state_dict` can resume there.

        Args:
            batches: How many batches the training loop has had in this pass. Give it if you use a `DataLoader` with
                workers or Accelerate, since those fetch ahead of the loop. The default is the batches that the dataset
                has delivered.

        Returns:
            A dict, which is the same on every rank.

        Raises:
            InvalidError: Batches are fetched ahead of the loop, and `batches` is not given.
        """
        progress = self._progress() if batches is None else self._progress_after(_whole("batches", batches))
        return _state.to_dict(self._source, progress)

    def _progress(self) -> Progress:
        """How far the pass has come. Raises if this process cannot know what the training loop has had."""
        if self._loaded is not None:
            return self._loaded
        own = self._own_pass()
        if get_worker_info() is not None:
            return _at_origin(*self._upcoming()) if own is None else own.progress
        running = self._cursor.running
        if running is None:
            return _at_origin(*self._upcoming())
        if own is not None and own.steps is not None and running.process == own.process:
            if _accelerate.is_calling() or not own.steps.share.is_dealt_out:
                return own.progress
        raise InvalidError(
            "batches are fetched ahead of the training loop, or in another process; "
            "call state_dict(batches=n) with the number that the loop has had, or use a StatefulDataLoader"
        )

    def _progress_after(self, batches: int) -> Progress:
        """How far the pass has come once the training loop has had this many of its batches."""
        if (running := self._cursor.running) is not None:
            epoch = running.epoch
            origin = running.origin
            stride = running.training_stride
        else:
            epoch, steps = self._upcoming()
            origin = steps.origin
            stride = steps.training_stride
        position = min(origin + batches * stride, self._source.rows)
        return Progress(epoch, position, stride, is_over=position == self._source.rows)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass resume an epoch. The ranks, the workers and the batch size may differ from before.

        Args:
            state: What `state_dict` returned, or the state of torchdata's `StatefulDataLoader`.

        Raises:
            InvalidError: The state is for other data, another seed or another `buffer`.
        """
        worker = get_worker_info()
        is_of_worker = worker is not None and _state.is_own(state) and state["workers"] > 0
        source, progress = _state.from_dict(state) if is_of_worker else _state.of_whole_pass(state)
        self._source.check(source, self._snapshot)
        start = Start(progress.epoch, progress.position)
        if not is_of_worker:
            self._cursor.load(start, progress.is_over)
            self._is_placed = not _accelerate.is_calling()
            self._pass = None
            return
        if progress.workers != worker.num_workers:
            raise InvalidError(
                f"the state is for {progress.workers} workers; for {worker.num_workers}, "
                "give it to the Dataset's load_state_dict in place of the loader's"
            )
        self._cursor.load_in_worker(progress.batches, start, progress.is_over)
        self._loaded = progress

    def __len__(self) -> int:
        """Return the number of batches that this rank gets in the next pass."""
        _, steps = self._upcoming()
        return len(steps)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """Begin a pass over this rank's batches. Each batch is a dict from the names of the tensors to their rows."""
        earlier = self._own_pass()
        number = 0 if earlier is None else earlier.number + 1
        if self._loaded is None:
            worker = get_worker_info()
            is_loaders_pass = worker is not None and worker.dataset is self
            start, serial = self._cursor.begin(number if is_loaders_pass else None)
            steps = self._steps(start)
            self._cursor.report(serial, start.epoch, steps.origin, steps.training_stride)
            self._pass = _Pass(number, serial, _at_origin(start.epoch, steps), steps, os.getpid())
        else:
            self._pass = _Pass(number, self._cursor.serial, self._loaded, None, os.getpid())
            self._loaded = None
        return self._batches(self._pass)

    def _batches(self, current: _Pass) -> Iterator[dict[str, Any]]:
        """Yields this process's batches of a pass, and records the progress before each."""
        worker = get_worker_info()
        if worker is None and current.serial != self._cursor.serial:
            # The epoch was set between `iter` and the first batch, as after a StatefulDataLoader's early `state_dict`.
            yield from iter(self)
            return
        epoch = current.progress.epoch
        steps = current.steps
        delivered = 0
        if steps is None:
            delivered, start = self._cursor.resumed()
            steps = self._steps(start)
            self._cursor.report(current.serial, epoch, steps.origin, steps.training_stride)
        turns = Turns() if worker is None else Turns(worker.id, worker.num_workers, delivered % worker.num_workers)
        order = Order(self._blocks, self._source.seed, epoch)
        exchange = self._exchange(current.number, epoch, steps, turns)
        for step, batch in Batches(self._columns, order, steps, turns, exchange):
            current.progress = Progress(
                epoch,
                steps.position_after(step + 1),
                steps.stride,
                is_over=step + turns.workers >= len(steps),
                workers=current.progress.workers,
                batches=0 if worker is None else delivered + step + 1,
            )
            yield batch

    def _exchange(self, number: int, epoch: int, steps: Steps, turns: Turns) -> Exchange | None:
        """The exchange through which the workers of this pass share their reads. None if they cannot or need not."""
        folder = self._cursor.board.folder
        if turns.workers == 1 or folder is None:
            return None
        # The name holds all that a part depends on, so that passes which meet in one folder have the same parts.
        base_seed = get_worker_info().seed - turns.worker
        share = steps.share
        key = (base_seed, number, epoch, steps.origin, steps.end, share.rank, share.ranks, turns.workers, turns.first)
        return Exchange(Path(folder, "-".join(map(str, key))), turns.worker, turns.workers)

    def _own_pass(self) -> _Pass | None:
        """The latest pass, unless it was begun by the process that this one was forked from."""
        return self._pass if self._pass is not None and self._pass.process == os.getpid() else None

    def _upcoming(self) -> tuple[int, Steps]:
        """The epoch and the steps of the pass that would begin now."""
        start = self._cursor.upcoming()
        return start.epoch, self._steps(start)

    def _steps(self, start: Start) -> Steps:
        share = self._ranks.share(self._cursor.board)
        skipped = start.batches * self._batch_size * share.ranks * share.receivers
        origin = min(start.position + skipped, self._source.rows)
        return Steps(self._source.rows, self._batch_size, self._drop_last, share, origin)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_pass": None, "_accelerate_loader": None}

    def __copy__(self) -> "Dataset":
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__getstate__())
        twin._cursor = copy.deepcopy(self._cursor)
        return twin


def _at_origin(epoch: int, steps: Steps) -> Progress:
    """The progress of a pass that has delivered no batch yet."""
    worker = get_worker_info()
    is_over = len(steps) <= (0 if worker is None else worker.id)
    return Progress(epoch, steps.origin, steps.stride, is_over, workers=0 if worker is None else worker.num_workers)


def _snapshot_of(lake: _lake.Lake | Snapshot | str | os.PathLike[str], version: When | None) -> Snapshot:
    if isinstance(lake, Snapshot):
        if version is not None:
            raise InvalidError("a Snapshot has its own version; give the Lake with version=, or the Snapshot without")
        return lake
    opened = lake if isinstance(lake, _lake.Lake) else _lake.open(lake)
    return opened.head() if version is None else opened.at(version)


def _whole(name: str, value: Any, least: int = 0) -> int:
    """Takes whatever equals a whole number, such as 1e9 or a counter that was loaded as a tensor of rank 0."""
    is_number = isinstance(value, numbers.Real) or hasattr(value, "__index__")
    if not is_number or not value >= least or value % 1:
        raise InvalidError(f"{name} must be a whole number of {least} or more, not {value!r}")
    return int(value)
