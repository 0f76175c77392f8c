"""Checks the `encoding` that the caller of a write gives. Each entry is either honoured or refused.

An encoding is *asked for* if the caller gave it to this write. Otherwise a variable only carries it from an earlier
read.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from ndlake.errors import InvalidError, NotFoundError

PACKING = ("scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned")
TIME = ("units", "calendar")
_TEXT = ("_Encoding", "char_dim_name")
CHUNKS = ("chunks", "chunksizes", "preferred_chunks")
STORING = ("codec", "tolerance", "fill_value")
#: How other formats compress and lay out cells. ndlake chooses that itself.
_FOREIGN = (
    "blosc_shuffle chunk_key_encoding complevel compression compression_opts compressor compressors contiguous endian "
    "filters fletcher32 order serializer shards shuffle szip_coding szip_pixels_per_block write_empty_chunks zlib"
).split()
#: NetCDF's ways to round cells, which `to_zarr` refuses too.
_ROUNDING = ("least_significant_digit", "quantize_mode", "significant_digits")
#: The key that marks an encoding as asked for.
ASKED = "ndlake_asked"


def check_empty_chunks(write_empty_chunks: object) -> None:
    if write_empty_chunks:
        raise InvalidError("a lake stores no chunk that holds only the fill value; leave write_empty_chunks out")


def _holds_dates(variable: xr.Variable) -> bool:
    if variable.dtype.kind != "O" or not variable.size:
        return variable.dtype.kind == "M"
    return hasattr(variable[(0,) * variable.ndim].values.item(), "calendar")


def _keys_without_meaning(variable: xr.Variable) -> tuple[str, ...]:
    """The keys of an encoding that cannot apply to a variable. Objects that are no dates may be text or numbers."""
    if _holds_dates(variable):
        return _TEXT
    match variable.dtype.kind:
        case "m":
            return (*_TEXT, "calendar")
        case "S" | "U" | "T":
            return (*TIME, "scale_factor", "add_offset", "missing_value", "_Unsigned")
        case "O":
            return TIME
        case "b":
            return (*_TEXT, *TIME, *PACKING)
    return (*_TEXT, *TIME)


def _check_encoding(name: Any, variable: xr.Variable, encoding: Mapping[str, Any]) -> None:
    if not isinstance(encoding, Mapping):
        raise InvalidError(f"the encoding of {name!r} must be castable to a dict")
    if unknown := set(encoding) - {"dtype", *PACKING, *TIME, *_TEXT, *CHUNKS, *STORING, *_FOREIGN, *_ROUNDING}:
        raise InvalidError(f"unexpected encoding parameters for {name!r}: {sorted(unknown)}")
    given = {key for key, value in encoding.items() if value is not None}
    check_empty_chunks(encoding.get("write_empty_chunks"))
    if rounding := given.intersection(_ROUNDING):
        raise InvalidError(f"{name!r} cannot be rounded by {sorted(rounding)}; give a 'tolerance' in its encoding")
    idle = given.intersection(_keys_without_meaning(variable))
    # Units or a calendar that only repeat the variable's attributes are honoured as it is.
    idle -= {key for key in TIME if encoding.get(key) == variable.attrs.get(key)}
    if variable.dtype.kind in "SUT" and "dtype" in given and np.dtype(encoding["dtype"]).kind not in "OSUT":
        idle.add("dtype")
    if idle:
        raise InvalidError(f"the encoding's {sorted(idle)} cannot apply to {name!r}, which holds {variable.dtype}")


def with_encodings(dataset: xr.Dataset, encodings: Mapping[Any, Mapping[str, Any]]) -> xr.Dataset:
    """A copy of the dataset whose variables have the given encodings, checked and marked as asked for."""
    dataset = dataset.copy()
    for name, encoding in encodings.items():
        if name not in dataset.variables:
            raise NotFoundError(f"the encoding names {name!r}, which the dataset does not have")
        _check_encoding(name, dataset.variables[name], encoding)
        dataset.variables[name].encoding = {**encoding, ASKED: True}
        # By the CF conventions, bounds have the units of their coordinate.
        if (bounds := dataset.variables[name].attrs.get("bounds")) in dataset.variables and bounds not in encodings:
            dataset.variables[bounds].encoding = {key: encoding[key] for key in TIME if key in encoding} | {ASKED: True}
    return dataset


def stated_chunks(variable: xr.Variable) -> list[int]:
    """The chunk shape in a variable's encoding, asked for or not. Empty if it has none."""
    stated = variable.encoding.get("chunks") or variable.encoding.get("chunksizes") or ()
    return [stated] * variable.ndim if isinstance(stated, int) else list(stated)


def asked_chunks(name: str, variable: xr.Variable) -> list[int] | None:
    """The chunk shape in the encoding that the caller has given. A length below 1 stands for the whole axis."""
    if not variable.encoding.get(ASKED):
        return None
    stated = stated_chunks(variable)
    if not stated and (preferred := variable.encoding.get("preferred_chunks")):
        stated = [preferred.get(dim, -1) for dim in variable.dims]
    if stated and len(stated) != variable.ndim:
        raise InvalidError(f"the chunks {stated} of {name!r} must have a length for each of its axes")
    return stated or None
