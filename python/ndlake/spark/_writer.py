"""Writing rows of coordinates and a value.

A *receipt* is the bytes that `Transaction.stage` returns for a task's uploaded chunks. To *pack* decoded values is to
turn them into stored cells by CF's attributes, such as `scale_factor` and `_FillValue`.
"""

from collections.abc import Iterable, Mapping

import numpy as np
import pyarrow as pa
from pyspark.sql.pandas.types import to_arrow_type
from pyspark.sql.types import StructField, StructType

from ndlake import _cells, _joining, _native
from ndlake._tensor import Tensor
from ndlake._transaction import Transaction
from ndlake._version import Version
from ndlake.errors import ConflictError, InvalidError
from ndlake.spark._columns import from_arrow
from ndlake.spark._options import PARTITION_BYTES, numbers, open_lake


def _is_decoded(tensor: Tensor, column: StructField) -> bool:
    """Whether the floats in a column are decoded values, which must be packed to become the tensor's cells."""
    own = _cells.name_of(tensor.dtype)
    # Asks whether plain numbers of the tensor's own dtype, without attributes, would have to be packed.
    found = _native.as_stored((own, tensor._native.attributes()), (own, "{}"), None)
    if found is None:
        return False
    _, is_packed = found
    is_coded = is_packed or {"_FillValue", "missing_value"} & tensor.attrs.keys()
    # Stored floats look like decoded ones, so only the column's name tells: a group's table names it after the tensor.
    is_variable = column.name == tensor.name.rpartition("/")[2] and column.name != "value"
    return bool(is_coded) and (tensor.dtype.kind != "f" or is_variable)


class Writer:
    """Each task uploads its chunks. Nothing is visible until the driver commits their receipts."""

    def __init__(self, options: Mapping[str, str], schema: StructType, overwrite: bool) -> None:
        self.lake = open_lake(options)
        self.name = options["tensor"]
        self.options = dict(options)
        self.base = self.lake.head().version.number if self.lake.exists() else None
        self.creates = overwrite or self.name not in self.lake
        self.dims = schema.names[:-1]
        # Reading a tensor gives its stored cells, in the column `value`. Reading a group gives decoded values.
        self.takes_values = not self.creates and _is_decoded(self.lake[self.name], schema[-1])
        if not self.creates:
            self.dtype = self.lake[self.name].dtype
            stored = self.lake[self.name].dims
            if any(name in stored and name != own for name, own in zip(self.dims, stored, strict=False)):
                raise InvalidError(f"the columns {self.dims} are not in the order of the dimensions {list(stored)}")
        elif "shape" not in options or options.get("layout", "ftsf") not in ("ftsf", "bsgs"):
            raise InvalidError('a new tensor needs .option("shape", "5,4,3"), and the layout ftsf or bsgs')
        else:
            kind = to_arrow_type(schema[-1].dataType)
            text = {pa.string(): "string", pa.binary(): "bytes"}.get(kind)
            self.dtype = _cells.dtype_named(options.get("dtype") or text or np.dtype(kind.to_pandas_dtype()).name)

    def _begin(self) -> Transaction:
        """Begins a transaction in which the tensor exists. The driver and all tasks begin at the same version."""
        tx = self.lake.commit(self.options.get("message", f"write {self.name} from Spark"), base=self.base)
        if self.creates:
            shape = numbers(self.options["shape"]) or []
            chunks = numbers(self.options.get("chunks"))
            layout = self.options.get("layout", "ftsf")
            tx.create(self.name, shape, self.dtype, dims=self.dims, chunks=chunks, layout=layout)
        return tx

    def stage(self, iterator: Iterable[pa.RecordBatch]) -> bytes:
        """Uploads the rows of one task, and returns its receipt."""
        with self._begin() as tx:
            held: list[pa.RecordBatch] = []
            for batch in iterator:
                held.append(batch)
                if sum(batch.nbytes for batch in held) > 4 * PARTITION_BYTES:
                    self._put(tx, held)
            self._put(tx, held)
            return tx.stage()

    def _put(self, tx: Transaction, batches: list[pa.RecordBatch]) -> None:
        """Writes the rows of `batches`, and empties that list."""
        if batches:
            *axes, values = (column.combine_chunks() for column in pa.Table.from_batches(batches).columns)
            batches.clear()
            indices = [from_arrow(axis, np.dtype(np.int64)) for axis in axes]
            coords = np.array(indices, np.int64).reshape(len(axes), len(values))
            tx[self.name].set_cells(coords.T, self._cells(tx, values), duplicates="error")

    def _cells(self, tx: Transaction, values: pa.Array) -> np.ndarray:
        """Floats are packed as the tensor says, with NULL as a missing cell. Other columns are its stored cells."""
        if pa.types.is_floating(values.type) and self.dtype.kind in "iuf" and self.takes_values:
            numbers = values.to_numpy(zero_copy_only=False)
            return _joining.pack(numbers, self.name, self.dtype, tx._native.attributes(self.name), rounds=False)
        return from_arrow(values, self.dtype)

    def absorb(self, receipts: Iterable[bytes]) -> Version:
        """Commits the receipts of all tasks as one version."""
        with self._begin() as tx:
            try:
                for receipt in receipts:
                    tx.absorb(receipt)
            except ConflictError as error:
                raise ConflictError(f"{error}; partition the rows with ndlake.spark.by_chunk(rows, chunks)") from None
            return tx.commit()

    def chunks(self) -> tuple[int, ...] | None:
        """The chunk shape that the tensor has or will have."""
        tx = self._begin()
        try:
            return tx[self.name].chunks
        finally:
            tx.abort()
