"""Reading a group in parts, each of which is a query of `dataset()`."""

import math
from collections.abc import Iterator, Mapping
from itertools import pairwise, product

import pyarrow as pa
import pyarrow.compute as pc

from ndlake import _convert
from ndlake._snapshot import Snapshot
from ndlake.spark._options import PARTITION_BYTES


def _quoted(text: str, mark: str) -> str:
    return mark + text.replace(mark, 2 * mark) + mark


def _for_spark(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_unsigned_integer(kind):
        return pa.decimal128(20, 0) if kind.bit_width == 64 else pa.from_numpy_dtype(f"i{kind.bit_width // 4}")
    if pa.types.is_timestamp(kind):
        return pa.timestamp("us")
    return pa.duration("us") if pa.types.is_duration(kind) else kind


def _literals(labels: pa.Array) -> list[str]:
    """Of those that are finite numbers or times, in order."""
    kind, labels = labels.type, labels.drop_null()
    if pa.types.is_floating(kind):
        return [f"CAST('{label!r}' AS DOUBLE)" for label in sorted(labels.filter(pc.is_finite(labels)).to_pylist())]
    if pa.types.is_timestamp(kind):
        unit = {"s": "Second", "ms": "Millisecond", "us": "Microsecond", "ns": "Nanosecond"}[kind.unit]
        return [
            f"arrow_cast({ticks}, 'Timestamp({unit}, None)')" for ticks in sorted(labels.cast(pa.int64()).to_pylist())
        ]
    return list(map(str, sorted(labels.to_pylist()))) if pa.types.is_integer(kind) else []


class GroupReader:
    """A part is a condition on labels. Each row meets exactly one, in whatever order the labels are."""

    def __init__(self, snapshot: Snapshot, options: Mapping[str, str]) -> None:
        self.snapshot, self.group = snapshot, options["tensor"].strip("/")
        self.variables = [name.strip() for name in options.get("variables", "").split(",") if name.strip()]
        self.partition_bytes = int(options.get("partitionbytes", PARTITION_BYTES))
        self._stored = self._query("*", "LIMIT 0").schema

    def _query(self, columns: str, rest: str) -> pa.Table:
        listed = ", ".join(_quoted(name, "'") for name in self.variables)
        arguments = _quoted(self.group, "'") + (f", variables => [{listed}]" if self.variables else "")
        return self.snapshot.sql(f"SELECT {columns} FROM dataset({arguments}) {rest}")

    def schema(self) -> pa.Schema:
        return pa.schema((field.name, _for_spark(field.type)) for field in self._stored)

    def _conditions(self, dims: list[str], dim: str, step: int) -> list[str]:
        """About one for every `step` labels of a dimension."""
        column, first = _quoted(dim, '"'), self._query("*", "LIMIT 1")
        line = [
            _quoted(other, '"') + f" = {label}"
            for other in dims
            if other != dim
            for label in _literals(first[other].combine_chunks())
        ]
        labels = self._query(f"DISTINCT {column}", f"WHERE {' AND '.join(line) or 'true'}")[0].combine_chunks()
        if not (cuts := _literals(labels)[step::step]):
            return ["true"]
        between = [f"{column} >= {low} AND {column} < {high}" for low, high in pairwise(cuts)]
        missing = [f"{column} IS NULL"] * bool(labels.null_count)
        return [f"{column} < {cuts[0]}", *between, f"{column} >= {cuts[-1]}", *missing]

    def parts(self) -> list[str]:
        prefix = _convert.prefix(self.group)
        members = [self.snapshot[prefix + name] for name in self._stored.names if prefix + name in self.snapshot]
        largest = max(members, key=lambda tensor: (tensor.ndim, tensor.size))
        dims = self._stored.names[: largest.ndim]
        rows, axes = largest.size if largest.layout == "ftsf" else largest.usage()["stored_cells"], []
        wanted = math.ceil(8 * len(self._stored) * rows / self.partition_bytes)
        for axis, (length, chunk) in enumerate(zip(largest.shape, largest.chunks or [1] * largest.ndim, strict=True)):
            if wanted > 1:
                axes.append(self._conditions(dims, dims[axis], math.ceil(length / wanted / chunk) * chunk))
                wanted = math.ceil(wanted / len(axes[-1]))
        return [" AND ".join(conditions) or "true" for conditions in product(*axes)]

    def batches(self, part: str) -> Iterator[pa.RecordBatch]:
        yield from self._query("*", f"WHERE {part}").cast(self.schema(), safe=False).to_batches()
