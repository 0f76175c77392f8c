"""How ranks share an epoch.

A *position* is an index into the epoch's order of rows. Each *step* takes the next positions, and gives every rank one
batch. A *window* is a run of positions whose rows are shuffled among each other, and a *load* is a run of windows that
are read together.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from ndlake.torch._order import Order, depth


@dataclass(frozen=True)
class Share:
    """Which part of an epoch a process reads."""

    rank: int = 0
    ranks: int = 1
    #: How many of this process's batches Accelerate takes for one step of training.
    receivers: int = 1
    #: Whether Accelerate stands between this process and the training loop.
    is_dealt_out: bool = False


@dataclass(frozen=True)
class Steps:
    """The steps of a pass over `row_count` rows, from the position `origin` on."""

    row_count: int
    batch_size: int
    drop_last: bool
    share: Share
    origin: int = 0

    @property
    def stride(self) -> int:
        """The number of positions in a whole step."""
        return self.batch_size * self.share.ranks

    @property
    def training_stride(self) -> int:
        """The positions that go by for each batch that the training loop gets."""
        return self.stride * self.share.receivers

    @property
    def end(self) -> int:
        """The position after the last step. Padding puts it beyond the rows."""
        left = max(self.row_count - self.origin, 0)
        if self.drop_last:
            return self.origin + left - left % self.training_stride
        return self.origin + left + -left % self.share.ranks

    def __len__(self) -> int:
        return -(-(self.end - self.origin) // self.stride)

    def size(self, step: int) -> int:
        """The number of rows in each rank's batch at a step."""
        return min(self.stride, self.end - self.origin - step * self.stride) // self.share.ranks

    def position_after(self, steps: int) -> int:
        """Where to resume after some steps. Batches that Accelerate has fetched but not dealt out must come again."""
        dealt = steps - steps % self.share.receivers
        return min(self.origin + dealt * self.stride, self.row_count)

    def covering(self, start: int, stop: int) -> range:
        """The steps that hold the positions from `start` to `stop`."""
        return range((start - self.origin) // self.stride, -(-(stop - self.origin) // self.stride))

    def loads(self, order: Order) -> Iterator[list[int]]:
        """Each load, as the edges of its windows. A rank's part of a load about fills the buffer."""
        edges = order.window_edges
        inner = edges[(edges > self.origin) & (edges < min(self.end, self.row_count))]
        bounds = [self.origin, *inner.tolist(), self.end] if len(self) else []
        for first in range(0, len(bounds) - 1, self.share.ranks):
            yield bounds[first : first + self.share.ranks + 1]

    def rows(self, order: Order, load: list[int]) -> tuple[np.ndarray, np.ndarray]:
        """This rank's rows in a load, in order, as two arrays: the step of each row, and its number."""
        windows = [self._own_positions(start, stop, order.is_shuffled) for start, stop in pairwise(load)]
        steps = (np.concatenate(windows) - self.origin) // self.stride
        return steps, np.concatenate([order.rows(positions) for positions in windows])

    def _own_positions(self, start: int, stop: int, is_shuffled: bool) -> np.ndarray:
        """This rank's positions from `start` to `stop`."""
        steps = self.covering(start, stop)
        last = min(self.origin + steps.stop * self.stride, self.end)
        positions = np.arange(self.origin + steps.start * self.stride, last)
        if self.share.ranks > 1:
            whole, short = np.split(positions, [len(positions) - len(positions) % self.stride])
            tables = [whole.reshape(-1, self.stride), short.reshape(1, len(short))]
            positions = np.concatenate([self._own_columns(table, is_shuffled).ravel() for table in tables])
        return positions[(positions >= start) & (positions < stop)]

    def _own_columns(self, table: np.ndarray, is_shuffled: bool) -> np.ndarray:
        """This rank's positions from a table that has one step in each line."""
        size = table.shape[1] // self.share.ranks
        own = slice(self.share.rank * size, (self.share.rank + 1) * size)
        if not is_shuffled:
            return table[:, own]
        # A position's depth says how far into its window's chunks its row lies. A rank takes the same range of depths
        # from every step, and so needs few of the chunks.
        by_depth = np.argsort(depth(table.ravel()).reshape(table.shape), axis=1)
        return np.take_along_axis(table, np.sort(by_depth[:, own], axis=1), axis=1)
