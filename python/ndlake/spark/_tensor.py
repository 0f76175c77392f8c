"""Reading one tensor in parts."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ndlake import _cells, _indexing
from ndlake._tensor import Tensor
from ndlake.errors import InvalidError
from ndlake.spark._columns import to_arrow
from ndlake.spark._options import PARTITION_BYTES

#: About how many bytes a task reads at once, and the most rows of cells in one Arrow batch.
_BATCH_BYTES = 4 << 20
_BATCH_ROWS = 1 << 16


def _runs(sizes: Iterable[int], limit: int) -> Iterator[tuple[int, int]]:
    """Consecutive ranges of indices whose sizes add up to about `limit`."""
    start = stop = total = 0
    for stop, size in enumerate(sizes, 1):
        total += size
        if total >= limit:
            yield start, stop
            start = stop
            total = 0
    if start < stop:
        yield start, stop


class Part(NamedTuple):
    """A run of the selected chunks, which one task reads."""

    #: The number of the first chunk among those that are selected.
    first: int
    #: The bytes of each chunk.
    sizes: list[int]


class TensorReader:
    """Reads the selected cells of a tensor in parts, as a row for each cell or for each chunk."""

    def __init__(self, tensor: Tensor, options: Mapping[str, str]) -> None:
        self.tensor = tensor
        self.as_chunks = options.get("rows", "cells") == "chunks"
        self.partition_bytes = int(options.get("partitionbytes", PARTITION_BYTES))
        parts = [part.split(":") for part in options.get("slice", "").split(",") if part.strip()]
        if len(parts) > tensor.ndim or options.get("rows", "cells") not in ("cells", "chunks"):
            raise InvalidError("slice takes at most one index or range for each axis, and rows is cells or chunks")
        #: The selected indices of each axis.
        self.axes = [range(length) for length in tensor.shape]
        for axis, part in enumerate(parts):
            if len(part) > 1:
                bounds = [int(bound) if bound.strip() else None for bound in part]
                self.axes[axis] = self.axes[axis][slice(*bounds)]
            else:
                index = self.axes[axis][int(part[0])]
                self.axes[axis] = range(index, index + 1)

    def names(self) -> list[str]:
        """The names of the columns for rows of cells. A dimension whose name is taken gets the number of its axis."""
        dims = self.tensor.dims
        distinct = [f"{dim}_{axis}" if dim == "value" or dim in dims[:axis] else dim for axis, dim in enumerate(dims)]
        return [*distinct, "value"]

    def schema(self) -> pa.Schema:
        value = to_arrow(np.empty(0, self.tensor.dtype)).type
        indices = pa.list_(pa.int64())
        if not self.as_chunks:
            return pa.schema(zip(self.names(), [pa.int64()] * self.tensor.ndim + [value], strict=True))
        sparse = [("coordinates", pa.list_(indices))] if self.tensor.layout != "ftsf" else []
        return pa.schema([("origin", indices), ("extent", indices), ("cells", pa.list_(value)), *sparse])

    def parts(self) -> list[Part]:
        """Runs of about `partition_bytes`. There is at least one, which is empty if no chunk is selected."""
        sizes = self.tensor._native.chunk_sizes(_indexing.outer(self.axes))
        return [Part(start, sizes[start:stop]) for start, stop in _runs(sizes, self.partition_bytes)] or [Part(0, [])]

    def batches(self, part: Part) -> Iterator[pa.RecordBatch]:
        for start, stop in _runs(part.sizes, _BATCH_BYTES):
            selection = _indexing.outer(self.axes)
            for origin, extent, coords, memory in self.tensor._native.chunks(
                selection, part.first + start, part.first + stop
            ):
                values = _cells.view(memory, self.tensor.dtype)
                # Only a sparse chunk lists the coordinates of its cells.
                points = None if coords is None else _cells.view(coords, np.int64).reshape(len(values), -1)
                if self.as_chunks:
                    columns = [[origin], [extent], pa.ListArray.from_arrays([0, len(values)], to_arrow(values))]
                    if points is not None:
                        columns.append([points.tolist()])
                    yield pa.record_batch(columns, schema=self.schema())
                else:
                    if points is None:
                        points = np.indices(extent).reshape(len(extent), len(values)).T + origin
                    yield from self._cells(points, values)

    def _cells(self, points: np.ndarray, values: np.ndarray) -> Iterator[pa.RecordBatch]:
        """A row for each of a chunk's cells that is selected. `points` has the coordinates of one cell in each row."""
        inside = np.ones(len(values), bool)
        for column, axis in zip(points.T, self.axes, strict=True):
            low, high = sorted((axis[0], axis[-1]))
            inside &= (column >= low) & (column <= high) & ((column - low) % axis.step == 0)
        coordinates = [pa.array(column[inside]) for column in points.T]
        batch = pa.record_batch([*coordinates, to_arrow(values[inside])], schema=self.schema())
        return (batch.slice(start, _BATCH_ROWS) for start in range(0, batch.num_rows, _BATCH_ROWS))
