"""A tensor as a list of rows."""

import math
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from ndlake import _cells
from ndlake._snapshot import Snapshot
from ndlake._tensor import Tensor
from ndlake.errors import InvalidError

#: Some rows of a column. The rows of a ragged column differ in length, and so are a list.
Cells = np.ndarray | list[np.ndarray]

#: The rows that count as one chunk in the csf layout, which has no chunks along an axis.
_ROWS_WITHOUT_CHUNKS = 1024
#: About what Python needs for an array beside its cells.
_OBJECT_BYTES = 128
#: A ragged column is read in this many requests at once, each of up to this many chunks.
_READERS = 4
_CHUNKS_IN_A_SPAN = 8


class Column:
    """A tensor whose rows are its slices along the first axis."""

    def __init__(self, tensor: Tensor) -> None:
        if not tensor.ndim:
            raise InvalidError(f"{tensor.name!r} has rank 0, and so no rows")
        self.tensor = tensor
        self.count = len(tensor)
        self.is_text = _cells.is_text(tensor.dtype)
        self._chunk_length = tensor.chunks[0] if tensor.chunks else _ROWS_WITHOUT_CHUNKS
        self._slice_bytes = tensor.dtype.itemsize * math.prod(tensor.shape[1:])
        if self.is_text:
            self._slice_bytes += tensor.usage()["logical_bytes"] // max(len(tensor), 1)

    def chunk_starts(self) -> np.ndarray:
        """The first row that begins in each chunk."""
        return np.arange(0, len(self.tensor), self._chunk_length)

    def bytes_before(self, rows: np.ndarray) -> np.ndarray:
        """For each row, the memory that all rows before it take."""
        return rows * self._slice_bytes

    def read(self, rows: np.ndarray) -> Cells:
        return self.tensor.take(rows)

    def batch(self, pieces: list[Any]) -> Any:
        """Joins slices of what `read` returned into the value that a batch holds."""
        cells = pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
        return cells.tolist() if self.is_text else _cells.to_torch(cells)


class RaggedColumn(Column):
    """A tensor whose row `i` is `tensor[offsets[i]:offsets[i + 1]]`."""

    def __init__(self, tensor: Tensor, offsets: np.ndarray) -> None:
        super().__init__(tensor)
        is_list = offsets.ndim == 1 and offsets.size and offsets.dtype.kind in "iu"
        if not is_list or offsets[0] < 0 or offsets[-1] > len(tensor) or (offsets[1:] < offsets[:-1]).any():
            raise InvalidError(f"the offsets of {tensor.name!r} must be integers that ascend up to its length")
        self._offsets = offsets.astype(np.int64, copy=False)
        self.count = len(offsets) - 1

    def chunk_starts(self) -> np.ndarray:
        return np.searchsorted(self._offsets[:-1], super().chunk_starts())

    def bytes_before(self, rows: np.ndarray) -> np.ndarray:
        return super().bytes_before(self._offsets[rows] - self._offsets[0]) + rows * _OBJECT_BYTES

    def read(self, rows: np.ndarray) -> Cells:
        wanted = np.unique(rows)
        chunks = self._offsets[wanted] // self._chunk_length
        is_apart = (np.diff(chunks) > 1) | (np.diff(chunks // _CHUNKS_IN_A_SPAN) > 0)
        spans = np.split(wanted, np.flatnonzero(is_apart) + 1)
        found: dict[int, np.ndarray] = {}
        with ThreadPoolExecutor(_READERS) as readers:
            for span in readers.map(self._read_span, spans):
                found.update(span)
        return [found[row] for row in rows.tolist()]

    def _read_span(self, rows: np.ndarray) -> dict[int, np.ndarray]:
        """Reads ascending rows in one request. They are copied, so that the cells between them are freed."""
        first = self._offsets[rows[0]]
        cells = self.tensor[first : self._offsets[rows[-1] + 1]]
        bounds = zip(rows.tolist(), self._offsets[rows] - first, self._offsets[rows + 1] - first, strict=True)
        return {row: cells[start:stop].copy() for row, start, stop in bounds}

    def batch(self, pieces: list[Any]) -> Any:
        return [_cells.to_torch(row) for piece in pieces for row in piece]


def columns_of(snapshot: Snapshot, names: Sequence[str], ragged: Mapping[str, str]) -> dict[str, Column]:
    """The named tensors, which must have the same number of rows. `ragged` names the offsets of some."""
    names = [names] if isinstance(names, str) else list(names)
    if unread := [name for name in ragged if name not in names]:
        raise InvalidError(f"ragged gives offsets for {unread}, but the batches have only {names}")
    columns = {
        name: RaggedColumn(snapshot[name], snapshot[ragged[name]][...]) if name in ragged else Column(snapshot[name])
        for name in names
    }
    counts = {name: column.count for name, column in columns.items()}
    if len(set(counts.values())) != 1:
        raise InvalidError(f"batches need tensors with one number of rows, not {counts}")
    return columns
