"""The order of the rows in an epoch, which knows nothing of ranks, workers or batches.

Rows are cut into *blocks*, each the rows of one chunk. An epoch shuffles the blocks, groups them into *windows* that
fit the buffer, and shuffles the rows within each window. A *position* is an index into the resulting order.
"""

import hashlib
from collections.abc import Sequence

import numpy as np

from ndlake.torch._columns import Column

#: The memory of the indices that shuffle and fetch one row, which is more than that of a small row.
_INDEX_BYTES = 64
_REVERSED_BYTES = np.array([int(f"{byte:08b}"[::-1], 2) for byte in range(256)], np.uint8)


def depth(positions: np.ndarray) -> np.ndarray:
    """How far into its window's blocks each position reaches, as a fraction of 2**64.

    This is the position with its bits reversed, so any run of positions is spread evenly over the window. A batch
    then mixes as many blocks as it can, and a rank that takes the same range of depths from every step keeps to its
    own blocks.
    """
    return _REVERSED_BYTES[positions.astype("<u8").view(np.uint8)].view(">u8").astype(np.uint64)


class Blocks:
    """The blocks of the largest column. A chunk that exceeds the buffer makes several."""

    def __init__(self, columns: Sequence[Column], buffer: int) -> None:
        self.count = columns[0].count
        ends = np.array([0, self.count])
        largest = max(columns, key=lambda column: column.bytes_before(ends)[1])
        chunk_edges = np.union1d(largest.chunk_starts(), ends)
        lengths = np.diff(chunk_edges)
        # `cuts` is the number of blocks in each chunk. `chunk` and `cut` say for each block which of them it is.
        cuts = np.minimum(-(-_sizes(columns, chunk_edges) // buffer), lengths)
        chunk = np.repeat(np.arange(len(cuts)), cuts)
        cut = np.arange(len(chunk)) - (np.cumsum(cuts) - cuts)[chunk]
        #: The first row of each block, and then the number of rows.
        self.edges = np.append(chunk_edges[chunk] + lengths[chunk] * cut // cuts[chunk], self.count)
        #: The bytes of each block in all columns.
        self.sizes = _sizes(columns, self.edges)
        #: The number of windows that the blocks fill.
        self.windows = -(-int(self.sizes.sum()) // buffer)

    def digest(self) -> str:
        """A hash that is equal for blocks which a seed puts in the same order."""
        sizes = self.sizes if self.windows > 1 else self.sizes[:0]
        numbers = np.concatenate([[self.windows], self.edges, sizes]).astype("<i8")
        return hashlib.sha256(numbers.tobytes()).hexdigest()[:16]


def _sizes(columns: Sequence[Column], edges: np.ndarray) -> np.ndarray:
    """The bytes of the rows between each two neighbouring edges, in all columns and with their indices."""
    return np.diff(sum((column.bytes_before(edges) for column in columns), edges * _INDEX_BYTES))


class Order:
    """The row at each position of one epoch. Without a seed, the rows are in their stored order."""

    def __init__(self, blocks: Blocks, seed: int | None, epoch: int) -> None:
        self.count = blocks.count
        self.is_shuffled = seed is not None
        self._seed = seed or 0
        self._epoch = epoch
        sequence = np.arange(len(blocks.sizes))
        if self.is_shuffled:
            self._random(0).shuffle(sequence)
        self._first_rows = blocks.edges[sequence]
        self._lengths = np.diff(blocks.edges)[sequence]
        # Windows of equal size, since a short last one would mix few blocks.
        bytes_before = np.append(0, np.cumsum(blocks.sizes[sequence]))
        goals = np.linspace(0, bytes_before[-1], blocks.windows + 1)
        self._first_blocks = np.unique(np.searchsorted(bytes_before, goals))
        #: The first position of each window, and then the number of rows.
        self.window_edges = np.append(0, np.cumsum(self._lengths))[self._first_blocks]

    def rows(self, positions: np.ndarray) -> np.ndarray:
        """The row at each position. Positions beyond the end, which pad the last step, begin the order again."""
        positions = positions % self.count
        if not self.is_shuffled:
            return positions
        windows = np.searchsorted(self.window_edges, positions, "right") - 1
        rows = np.empty_like(positions)
        for window in np.unique(windows).tolist():
            is_inside = windows == window
            rows[is_inside] = self._window(window)[positions[is_inside] - self.window_edges[window]]
        return rows

    def _window(self, window: int) -> np.ndarray:
        """The rows of one window, in the order of its positions."""
        random = self._random(1 + window)
        blocks = slice(self._first_blocks[window], self._first_blocks[window + 1])
        extents = zip(self._first_rows[blocks], self._lengths[blocks], strict=True)
        by_depth = np.concatenate([first + random.permutation(length) for first, length in extents])
        positions = np.arange(self.window_edges[window], self.window_edges[window + 1])
        rows = np.empty_like(by_depth)
        rows[np.argsort(depth(positions))] = by_depth
        return rows

    def _random(self, stream: int) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(self._seed, spawn_key=(self._epoch, stream)))
