"""Refuses options that contradict a stored tensor, since new cells are stored like the tensor that they join.

Only what the caller gave to this write is compared. An encoding that the caller gave has the key `ASKED`.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from ndlake import _attributes, _cells, _convert
from ndlake._snapshot import Snapshot
from ndlake._transaction import Transaction
from ndlake._writable import WritableTensor
from ndlake.errors import InvalidError
from ndlake.xarray._asked import ASKED, PACKING, TIME, asked_chunks
from ndlake.xarray._encode import encode_variable


def _check(tensor: WritableTensor, option: str, asked: Any, stored: Any) -> None:
    both_float = np.asarray(asked).dtype.kind == np.asarray(stored).dtype.kind == "f"
    if not np.array_equal(asked, stored, equal_nan=both_float):
        raise InvalidError(
            f"{tensor.name!r} is stored with {option} {stored}, so its new cells cannot have {asked}; "
            "leave the option out, or replace the group"
        )


def check_encoding(tensor: WritableTensor, variable: xr.Variable) -> None:
    """Compares the dtype, packing and units that the caller has given with the stored ones."""
    # One cell is enough to learn how xarray spells the attributes.
    sample = encode_variable(tensor.name, variable[(slice(1),) * variable.ndim], False, None)
    attrs = tensor._attrs(revive=True)
    if variable.encoding.get("dtype") is not None and tensor.dtype.kind not in "Mm":
        _check(tensor, "dtype", _cells.name_of(sample.dtype), _cells.name_of(tensor.dtype))
    # A tensor of times has a note of the encoding that it had in a file.
    if tensor.dtype.kind in "Mm":
        remembered = _attributes.note(tensor._native.attributes(tensor.name), "xarray") or {}
        for key in ("dtype", *TIME, *PACKING):
            if (asked := variable.encoding.get(key)) is not None:
                _check(tensor, key, str(np.dtype(asked)) if key == "dtype" else asked, remembered.get(key))
        return
    for key in (*PACKING, *TIME):
        stored: Any = attrs.get(key)
        if key in variable.encoding and not np.array_equal(variable.encoding[key], stored):
            _check(tensor, key, sample.attrs.get(key), stored)


def _check_chunks(tensor: WritableTensor, lengths: Mapping[str, int], itemsize: int) -> None:
    """Compares chunk lengths by dimension. A length of -1 matches any, since the axis may have grown."""
    if tensor.chunks is None or not tensor._names_axes:
        return
    stored = dict(zip(tensor.dims, tensor.chunks, strict=True))
    asked = [lengths[dim] if lengths.get(dim, -1) > 0 else length for dim, length in stored.items()]
    if list(tensor.chunks) != _convert.cut_up(asked, itemsize):
        _check(tensor, "chunks", asked, list(tensor.chunks))


def check_layout(tx: Transaction, tensor: WritableTensor, variable: xr.Variable, chunks: Mapping[str, int]) -> None:
    """Compares the chunks, fill value, codec and tolerance that the caller has given with the stored ones."""
    if asked := asked_chunks(tensor.name, variable):
        _check_chunks(tensor, dict(zip(map(str, variable.dims), asked, strict=True)), variable.dtype.itemsize)
    elif chunks and variable.ndim > 1:
        _check_chunks(tensor, chunks, variable.dtype.itemsize)
    encoding = variable.encoding if variable.encoding.get(ASKED) else {}
    if encoding.get("fill_value") is not None and _cells.cell(encoding["fill_value"], tensor.dtype) != tensor._fill:
        fill = _cells.view(np.frombuffer(tensor._fill, np.uint8), tensor.dtype)[0]
        _check(tensor, "fill_value", encoding["fill_value"], fill)
    if encoding.get("codec") is not None or encoding.get("tolerance") is not None:
        base = None if tx._base is None else Snapshot._numbered(tx._handle, tx._base)
        committed = base[tensor.name] if base is not None and tensor.name in base else None
        if committed is not None and encoding.get("codec") is not None:
            _check(tensor, "codec", encoding["codec"], committed.codec)
        if committed is not None and encoding.get("tolerance") is not None and tensor.dtype.kind not in "biuMm":
            _check(tensor, "tolerance", encoding["tolerance"], committed.tolerance or 0)
