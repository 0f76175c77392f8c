"""Reading one tensor in parts."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import pyarrow as pa

from ndlake import _cells, _indexing
from ndlake._tensor import Tensor
from ndlake.errors import InvalidError
from ndlake.spark._columns import to_arrow
from ndlake.spark._options import PARTITION_BYTES

#: What a task holds at once.
_BATCH_BYTES = 4 << 20
_BATCH_ROWS = 1 << 16


def _runs(sizes: Iterable[int], limit: int) -> Iterator[tuple[int, int]]:
    """Consecutive ranges of indices whose sizes add up to about `limit`."""
    start = stop = total = 0
    for stop, size in enumerate(sizes, 1):
        total += size
        if total >= limit:
            yield start, stop
            start, total = stop, 0
    if start < stop:
        yield start, stop


class TensorReader:
    """One part for each run of chunks."""

    def __init__(self, tensor: Tensor, options: Mapping[str, str]) -> None:
        self.tensor, self.as_chunks = tensor, options.get("rows", "cells") == "chunks"
        self.partition_bytes = int(options.get("partitionbytes", PARTITION_BYTES))
        parts = [part.split(":") for part in options.get("slice", "").split(",") if part.strip()]
        if len(parts) > tensor.ndim or options.get("rows", "cells") not in ("cells", "chunks"):
            raise InvalidError("slice takes at most one index or range for each axis, and rows is cells or chunks")
        self.axes = [range(length) for length in tensor.shape]
        for axis, part in enumerate(parts):
            index = slice(*[int(bound) if bound.strip() else None for bound in part]) if len(part) > 1 else None
            at = self.axes[axis][int(part[0])] if index is None else 0
            self.axes[axis] = range(at, at + 1) if index is None else self.axes[axis][index]

    def names(self) -> list[str]:
        dims = self.tensor.dims
        return [f"{dim}_{axis}" if dim == "value" or dim in dims[:axis] else dim for axis, dim in enumerate(dims)] + [
            "value"
        ]

    def schema(self) -> pa.Schema:
        value, indices = to_arrow(np.empty(0, self.tensor.dtype)).type, pa.list_(pa.int64())
        if not self.as_chunks:
            return pa.schema(zip(self.names(), [pa.int64()] * self.tensor.ndim + [value], strict=True))
        sparse = [("coordinates", pa.list_(indices))] if self.tensor.layout != "ftsf" else []
        return pa.schema([("origin", indices), ("extent", indices), ("cells", pa.list_(value)), *sparse])

    def parts(self) -> list[tuple[int, list[int]]]:
        sizes = self.tensor._native.chunk_sizes(_indexing.outer(self.axes))
        return [(start, sizes[start:stop]) for start, stop in _runs(sizes, self.partition_bytes)] or [(0, [])]

    def batches(self, part: tuple[int, list[int]]) -> Iterator[pa.RecordBatch]:
        first, sizes = part
        for start, stop in _runs(sizes, _BATCH_BYTES):
            for origin, extent, coords, memory in self.tensor._native.chunks(
                _indexing.outer(self.axes), first + start, first + stop
            ):
                values = _cells.view(memory, self.tensor.dtype)
                points = None if coords is None else _cells.view(coords, np.int64).reshape(len(values), -1)
                if self.as_chunks:
                    columns = [[origin], [extent], pa.ListArray.from_arrays([0, len(values)], to_arrow(values))]
                    yield pa.record_batch(
                        columns + ([] if points is None else [[points.tolist()]]), schema=self.schema()
                    )
                else:
                    yield from self._cells(
                        np.indices(extent).reshape(len(extent), len(values)).T + origin if points is None else points,
                        values,
                    )

    def _cells(self, points: np.ndarray, values: np.ndarray) -> Iterator[pa.RecordBatch]:
        inside = np.ones(len(values), bool)
        for column, axis in zip(points.T, self.axes, strict=True):
            low, high = sorted((axis[0], axis[-1]))
            inside &= (column >= low) & (column <= high) & ((column - low) % axis.step == 0)
        batch = pa.record_batch(
            [*[pa.array(column[inside]) for column in points.T], to_arrow(values[inside])], schema=self.schema()
        )
        return (batch.slice(start, _BATCH_ROWS) for start in range(0, batch.num_rows, _BATCH_ROWS))
