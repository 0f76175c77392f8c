"""Batches of rows, shuffled in a way that reads each chunk about once."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import IterableDataset, get_worker_info

from ndlake import _cells, _lake
from ndlake._convert import When
from ndlake._snapshot import Snapshot
from ndlake._tensor import Tensor
from ndlake.errors import InvalidError


class _Rows:
    """Those of a tensor. With `offsets`, row `i` is `tensor[offsets[i]:offsets[i + 1]]`."""

    def __init__(self, tensor: Tensor, offsets: np.ndarray | None) -> None:
        self.tensor, self.offsets = tensor, offsets
        if offsets is not None:
            is_list = offsets.ndim == 1 and offsets.size and offsets.dtype.kind in "iu"
            if not is_list or offsets[0] < 0 or offsets[-1] > len(tensor) or (offsets[1:] < offsets[:-1]).any():
                raise InvalidError(f"the offsets of {tensor.name!r} must be integers that ascend up to its length")
        self.count = len(tensor) if offsets is None else len(offsets) - 1
        steps = max(len(tensor) / max(self.count, 1), 1e-9)
        self.row_bytes = steps * tensor.dtype.itemsize * math.prod(tensor.shape[1:])
        self.in_a_chunk = max(int((tensor.chunks or (1024,))[0] / steps), 1)

    def read(self, rows: np.ndarray) -> Any:
        if self.offsets is None:
            cells = self.tensor.take(rows)
            return cells.tolist() if _cells.is_text(cells.dtype) else _cells.to_torch(cells)
        found, ordered = dict[int, Any](), np.unique(rows)
        for run in np.split(ordered, np.flatnonzero(np.diff(ordered) > 1) + 1):
            ends = self.offsets[run[0] : run[-1] + 2]
            parts = np.split(self.tensor[ends[0] : ends[-1]], ends[1:-1] - ends[0])
            found.update(zip(run.tolist(), map(_cells.to_torch, parts), strict=True))
        return [found[row] for row in rows.tolist()]


class Dataset(IterableDataset):
    """Dicts with a batch of rows of each named tensor, at one version. Give it to `DataLoader(batch_size=None)`.

    Chunks come in a random order, and rows are shuffled within `buffer` bytes. Each rank gets as many batches as the
    others, for which a few rows are repeated, or with `drop_last` left out. `ragged` maps a tensor to its offsets.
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
        source = lake if isinstance(lake, _lake.Lake | Snapshot) else _lake.open(lake)
        if isinstance(source, _lake.Lake):
            source = source.head() if version is None else source.at(version)
        offsets = {name: source[own][...] for name, own in (ragged or {}).items()}
        self._columns = {
            name: _Rows(source[name], offsets.get(name)) for name in ([names] if isinstance(names, str) else names)
        }
        counts = {name: own.count for name, own in self._columns.items()}
        if len(set(counts.values())) != 1 or batch_size < 1:
            raise InvalidError(f"batches need a size of 1 or more, and tensors with one number of rows, not {counts}")
        is_spread = dist.is_available() and dist.is_initialized()
        self._rank = rank if rank is not None else dist.get_rank() if is_spread else 0
        ranks = world_size if world_size is not None else dist.get_world_size() if is_spread else 1
        if not 0 <= self._rank < ranks:
            raise InvalidError(f"there is no rank {self._rank} among {ranks}")
        self._count = max(counts.values())
        self._share = self._count // ranks // batch_size * batch_size if drop_last else -(-self._count // ranks)
        self._block = max(self._columns.values(), key=lambda own: own.row_bytes).in_a_chunk
        row_bytes = max(sum(own.row_bytes for own in self._columns.values()), 256)
        self._batch, self._window = batch_size, max(int(buffer / row_bytes / batch_size), 1)
        self._seed = seed if shuffle else None
        # Shared, so that persistent workers see it change.
        self._position = torch.zeros(2, dtype=torch.int64).share_memory_()
        self.version: int = source._number

    def set_epoch(self, epoch: int, start: int = 0) -> None:
        """Choose the order. To resume with as many workers, give as `start` the batches that this rank has had."""
        self._position.copy_(torch.tensor([epoch, start]))

    def __len__(self) -> int:
        return -(-self._share // self._batch)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        (epoch, start), worker = self._position.tolist(), get_worker_info()
        workers = 1 if worker is None else worker.num_workers
        # A loader takes a batch from each worker in turn, beginning with the first.
        own = (start + (0 if worker is None else worker.id)) % workers
        shares = [len(range(turn, len(self), workers)) for turn in range(workers)]
        first, end = sum(shares[:own]), sum(shares[: own + 1])
        resumed = first + len(range(own, start, workers))
        corners = np.arange(0, self._count, self._block)
        if self._seed is not None:
            np.random.default_rng([self._seed, epoch]).shuffle(corners)
        begins = np.cumsum(np.r_[0, np.minimum(self._block, self._count - corners)])

        def read(batch: int) -> dict[str, Any]:
            stop = min(min(batch + self._window, end) * self._batch, self._share)
            places = (np.arange(batch * self._batch, stop) + self._rank * self._share) % self._count
            blocks = np.searchsorted(begins, places, "right") - 1
            rows = corners[blocks] + places - begins[blocks]
            if self._seed is not None:
                np.random.default_rng([self._seed, epoch, self._rank, batch]).shuffle(rows)
            return {name: column.read(rows) for name, column in self._columns.items()}

        def cut(rows: Any, batch: int) -> Any:
            part = rows[batch * self._batch : (batch + 1) * self._batch]
            # A worker would send the whole buffer along with a view of it.
            return part if worker is None or isinstance(part, list) else part.clone()

        windows = [batch for batch in range(first, end, self._window) if min(batch + self._window, end) > resumed]
        with ThreadPoolExecutor(1) as ahead:
            coming = [ahead.submit(read, batch) for batch in windows[:1]]
            for index, batch in enumerate(windows):
                window = coming.pop().result()
                coming += [ahead.submit(read, later) for later in windows[index + 1 : index + 2]]
                for inner in range(max(resumed - batch, 0), min(self._window, end - batch)):
                    yield {name: cut(rows, inner) for name, rows in window.items()}
