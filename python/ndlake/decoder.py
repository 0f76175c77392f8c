"""Decode chunks from the rows of a lake's table, which another engine has read. Nothing here does any I/O."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from ndlake import _native

__all__ = ["answer", "decode_chunk"]


def decode_chunk(tensor: Mapping[str, Any], rows: Any, origin: Sequence[int]) -> pa.Table:
    """Decode one chunk of any codec and layout, and check it against its checksums.

    Args:
        tensor: The tensor's entry in the catalog, as a dict. A row of the view `ndlake_tensors` has it: `dtype`,
            `shape`, `fill`, `dims`, `layout`, `grid` and `codec`.
        rows: An Arrow table with the chunk's row and the rows that its column `chain` names, in any order.
        origin: The chunk's `origin` in the view `ndlake_rows`. That of its rows differs if steps were dropped or
            inserted before the chunk.

    Returns:
        A `pyarrow.Table` with a column of indices for each axis, and `value`. A dense chunk gives all its cells, and a
        sparse one those that are set.

    Raises:
        DamagedError: A row is missing, or does not match its checksum.
        InvalidError: The chunk is linked, so that its cells are not in the table.
    """
    entry = {name: tensor[name] for name in ("dtype", "layout", "codec")} | {"fill": bytes(tensor["fill"])}
    # In the table, NULL stands for an empty list.
    entry |= {name: [] if tensor[name] is None else list(tensor[name]) for name in ("shape", "dims", "grid")}
    cells = _native.decode_chunk(entry, list(origin), rows)
    return pa.RecordBatchReader.from_stream(cells).read_all()


def answer(requests: Iterable[Any]) -> Iterator[Any]:
    """Answer the requests of a view from `ndlake views --tensor`. This is the body of the function `ndlake_decode`.

    Args:
        requests: Batches of requests, each a `pandas.Series` of text or NULL.

    Returns:
        For each batch a `pandas.Series`, with a list of text for each request.
    """
    for batch in requests:
        answers = [_native.answer(request) if isinstance(request, str) else None for request in batch.tolist()]
        yield type(batch)(answers, dtype=object)
