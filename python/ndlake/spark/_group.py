"""Reading a group in parts, each of which is a query of `dataset()`.

`dataset()` is the table function of ndlake's SQL that gives a group's table: first a column of labels for each
dimension, and then a column for each variable.
"""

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
    """The type in which Spark gets a column. Spark has no unsigned types, and counts time in microseconds."""
    if pa.types.is_unsigned_integer(kind):
        return pa.decimal128(20, 0) if kind.bit_width == 64 else pa.from_numpy_dtype(f"i{kind.bit_width // 4}")
    if pa.types.is_timestamp(kind):
        return pa.timestamp("us")
    return pa.duration("us") if pa.types.is_duration(kind) else kind


def _literals(labels: pa.Array) -> list[str]:
    """The labels that are finite numbers or times, in ascending order, as SQL literals."""
    kind = labels.type
    labels = labels.drop_null()
    if pa.types.is_floating(kind):
        return [f"CAST('{label!r}' AS DOUBLE)" for label in sorted(labels.filter(pc.is_finite(labels)).to_pylist())]
    if pa.types.is_timestamp(kind):
        unit = {"s": "Second", "ms": "Millisecond", "us": "Microsecond", "ns": "Nanosecond"}[kind.unit]
        ticks = sorted(labels.cast(pa.int64()).to_pylist())
        return [f"arrow_cast({tick}, 'Timestamp({unit}, None)')" for tick in ticks]
    return list(map(str, sorted(labels.to_pylist()))) if pa.types.is_integer(kind) else []


class GroupReader:
    """Reads a group in parts. A part is an SQL condition on labels, and each row meets exactly one."""

    def __init__(self, snapshot: Snapshot, options: Mapping[str, str]) -> None:
        self.snapshot = snapshot
        self.group = options["tensor"].strip("/")
        self.variables = [name.strip() for name in options.get("variables", "").split(",") if name.strip()]
        self.partition_bytes = int(options.get("partitionbytes", PARTITION_BYTES))
        #: The schema of the group's table, before its types are converted for Spark.
        self._stored = self._query("*", "LIMIT 0").schema

    def _query(self, columns: str, rest: str) -> pa.Table:
        listed = ", ".join(_quoted(name, "'") for name in self.variables)
        arguments = _quoted(self.group, "'") + (f", variables => [{listed}]" if self.variables else "")
        return self.snapshot.sql(f"SELECT {columns} FROM dataset({arguments}) {rest}")

    def schema(self) -> pa.Schema:
        return pa.schema((field.name, _for_spark(field.type)) for field in self._stored)

    def _conditions(self, dims: list[str], dim: str, step: int) -> list[str]:
        """Conditions that cut the dimension `dim` into ranges of about `step` labels, in whatever order it has them."""
        column = _quoted(dim, '"')
        first = self._query("*", "LIMIT 1")
        # One line of cells along `dim` has all its labels, so the other dimensions are held at their first.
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
        missing = [f"{column} IS NULL"] if labels.null_count else []
        return [f"{column} < {cuts[0]}", *between, f"{column} >= {cuts[-1]}", *missing]

    def parts(self) -> list[str]:
        prefix = _convert.prefix(self.group)
        members = [self.snapshot[prefix + name] for name in self._stored.names if prefix + name in self.snapshot]
        largest = max(members, key=lambda tensor: (tensor.ndim, tensor.size))
        dims = self._stored.names[: largest.ndim]
        rows = largest.size if largest.layout == "ftsf" else largest.usage()["stored_cells"]
        # The number of parts that is wanted. A value is counted as 8 bytes.
        wanted = math.ceil(8 * len(self._stored) * rows / self.partition_bytes)

        # The axes are cut one after another, in multiples of a chunk's length, until there are enough parts.
        axes = []
        for axis, (length, chunk) in enumerate(zip(largest.shape, largest.chunks or [1] * largest.ndim, strict=True)):
            if wanted > 1:
                axes.append(self._conditions(dims, dims[axis], math.ceil(length / wanted / chunk) * chunk))
                wanted = math.ceil(wanted / len(axes[-1]))
        return [" AND ".join(conditions) or "true" for conditions in product(*axes)]

    def batches(self, part: str) -> Iterator[pa.RecordBatch]:
        yield from self._query("*", f"WHERE {part}").cast(self.schema(), safe=False).to_batches()
