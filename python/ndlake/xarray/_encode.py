"""Encodes xarray's variables as the cells and attributes that are stored.

To *pack* numbers is to turn them into stored cells by CF's attributes, such as `scale_factor` and `_FillValue`.

An encoding has the key `ASKED` if the caller gave it to this write, and lacks it if the variable only carries it from
an earlier read. Attributes that begin with `_ndlake:` are hidden *notes*, from which a read restores how cells were
held.
"""

import json
import warnings
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ndlake import _attributes, _cells, _joining, _native
from ndlake._writable import WritableTensor
from ndlake.errors import InvalidError
from ndlake.xarray._asked import ASKED, CHUNKS, PACKING, STORING, TIME


def _packed(name: str, variable: xr.Variable, dtype: np.dtype, attributes: str, *, rounds: bool) -> xr.Variable:
    """Packs a variable into cells of `dtype` by the JSON `attributes`. A Dask array stays lazy."""
    pack = partial(_joining.pack, name=name, stored=dtype, attributes=attributes, rounds=rounds)
    if variable.chunks is None:
        return xr.Variable(variable.dims, pack(variable.values), variable.attrs)
    blocks = variable.data.map_blocks(pack, meta=np.empty((0,) * variable.ndim, dtype))
    return xr.Variable(variable.dims, blocks, variable.attrs)


def _like_stored(name: str, variable: xr.Variable, stored: WritableTensor) -> xr.Variable | None:
    """Encodes numbers as the stored tensor's are. None if the variable's attributes show that it is packed already."""
    encoding = variable.encoding
    # The dtype and the packing that the numbers had before xarray decoded them, by which a valid range is converted.
    earlier = None
    if encoding.get("dtype") is not None and np.dtype(encoding["dtype"]).kind in "iuf":
        packing = {key: encoding[key] for key in PACKING if encoding.get(key) is not None}
        earlier = (np.dtype(encoding["dtype"]).name, _attributes.to_json(packing))
    found = _native.as_stored(
        (stored.dtype.name, stored._native.attributes(stored.name)),
        (variable.dtype.name, _attributes.to_json(variable.attrs)),
        earlier,
    )
    if found is None:
        return None
    attributes, packs = found
    notes = {key: note for key, note in json.loads(attributes).items() if key.startswith("_ndlake:")}
    variable.attrs = _attributes.from_json(attributes, revive=True) | notes
    return _packed(name, variable, stored.dtype, attributes, rounds=False) if packs else variable


def _by_xarray(name: str, variable: xr.Variable) -> xr.Variable:
    """Encodes a variable with xarray. Where `_FillValue` and `missing_value` differ, xarray gets only one of them.

    xarray reads both marks of a missing cell, but refuses to write with two. The spare one is put back as an attribute.
    """
    marks: list[Any] = [variable.encoding.get(key) for key in ("_FillValue", "missing_value")]
    if any(mark is None for mark in marks) or np.array_equal(marks[0], marks[1], equal_nan=True):
        return xr.conventions.encode_cf_variable(variable, name=name)
    spare = "_FillValue" if np.isnan(marks[0]) else "missing_value"
    mark = variable.encoding[spare]
    variable.encoding = variable.encoding | {spare: None}
    variable = xr.conventions.encode_cf_variable(variable, name=name)
    variable.attrs[spare] = mark
    return variable


def _numbers(name: str, variable: xr.Variable, stored: WritableTensor | None) -> xr.Variable:
    """Encodes numbers as the `stored` tensor's are if there is one, and otherwise as the variable's encoding says."""
    dtype = np.dtype(variable.encoding.get("dtype", variable.dtype))
    if labels := (dtype.metadata or {}).get("enum"):
        variable.attrs["_enum"] = labels
    if variable.dtype.kind not in "iuf":
        return _by_xarray(name, variable)
    if stored is not None and stored.dtype.kind in "iuf" and (like := _like_stored(name, variable, stored)) is not None:
        return like
    if dtype.kind not in "iu" or (dtype == variable.dtype and "scale_factor" not in variable.encoding):
        return _by_xarray(name, variable)
    # xarray only works out the attributes, on an empty sample. Its cast would change a number that does not fit.
    sample = _by_xarray(name, xr.Variable(["cell"], np.empty(0, variable.dtype), variable.attrs, variable.encoding))
    packing = _attributes.to_json({key: value for key, value in sample.attrs.items() if key not in variable.attrs})
    variable.attrs = sample.attrs
    return _packed(name, variable, _cells.dtype_named(sample.dtype.name), packing, rounds=stored is None)


def _objects(name: str, variable: xr.Variable, stored: WritableTensor | None) -> xr.Variable:
    """Turns objects into text or numbers. Missing text becomes the `_FillValue` or else empty, as in xarray."""
    if variable.chunks is not None and variable.dtype.kind == "O":
        warnings.warn(
            f"{name!r} is a dask array with dtype=object, and so is loaded whole", xr.SerializationWarning, stacklevel=2
        )
    cells = np.array(variable.values, object)
    missing = np.asarray(pd.isnull(cells))
    dtype = variable.dtype if stored is None else stored.dtype
    is_text = _cells.is_text(dtype) and (dtype.kind != "O" or dtype.metadata or not cells.size)
    # The first object that is not missing decides between text and numbers. Without one, the dtype does.
    default: Any = np.nan
    if is_text:
        default = b"" if _cells.name_of(dtype) == "bytes" else ""
    first = next(iter(cells[~missing]), default)
    if not isinstance(first, str | bytes):
        numbers = np.array(np.where(missing, np.nan, cells).tolist() if missing.any() else cells.tolist())
        if numbers.dtype.kind not in "biufc" or numbers.shape != cells.shape:
            raise InvalidError(f"{name!r} has objects of {type(first).__name__}; turn them into numbers or text")
        return xr.Variable(variable.dims, numbers, variable.attrs, {**variable.encoding, "dtype": numbers.dtype})
    fill = variable.encoding.get("_FillValue")
    cells[missing] = fill if isinstance(fill, type(first)) else first[:0]
    dtype = _cells.objects(_cells.dtype_named("string" if isinstance(first, str) else "bytes"))
    return xr.Variable(variable.dims, cells.view(dtype), variable.attrs, variable.encoding)


def _text(variable: xr.Variable, written: np.dtype) -> xr.Variable:
    """Notes in the attributes how the text was held, with the dtype `written`, so that a read can restore that."""
    encoding = variable.encoding
    if isinstance(encoding.get("_FillValue"), str | bytes):
        variable.attrs["_FillValue"] = encoding["_FillValue"]
    if written.kind == "S" and "char_dim_name" in encoding:
        variable.attrs |= {"_char_dim": encoding["char_dim_name"], "_char_length": written.itemsize}
    elif written.kind != "O":
        variable.attrs["_ndlake:xarray"] = {"text": "T" if written.kind == "T" else written.str}
    if encoding.get("dtype") == "S1" and _cells.name_of(variable.dtype) == "string":
        if encoding.get("_FillValue") is not None:
            raise NotImplementedError(
                "strings that are encoded as characters cannot have a _FillValue; drop one of the two"
            )
        variable.attrs.setdefault("_ndlake:xarray", {})["_Encoding"] = encoding.get("_Encoding", "utf-8")
    return variable


def _times(name: str, variable: xr.Variable, is_stored: bool) -> xr.Variable:
    """Times keep their dtype, and the units that they had in a file are only noted.

    They become numbers only in a new tensor whose encoding was asked for and has a dtype, units or packing.
    """
    encoding = variable.encoding
    as_numbers = any(encoding.get(key) is not None for key in ("dtype", *TIME, *PACKING))
    if encoding.get(ASKED) and not is_stored and as_numbers:
        return xr.conventions.encode_cf_variable(variable, name=name)
    known = {
        key: str(np.dtype(encoding[key]) if key == "dtype" else encoding[key])
        for key in ("units", "calendar", "dtype")
        if key in encoding
    }
    if "units" in known:
        variable.attrs["_ndlake:xarray"] = known
    return variable


def encode_variable(
    name: str, variable: xr.Variable, is_coordinate: bool, stored: WritableTensor | None
) -> xr.Variable:
    """Encodes one variable. `stored` is the tensor that its cells will join, if any."""
    if isinstance(getattr(variable._data, "array", None), pd.MultiIndex) and variable.dims == (name,):
        raise NotImplementedError(f"{name!r} is a MultiIndex, which cannot be stored; use reset_index() first")
    if not isinstance(variable.dtype, np.dtype):
        variable = xr.Variable(variable.dims, np.asarray(variable.values), variable.attrs, variable.encoding)
    written = variable.dtype
    variable = variable.to_base_variable().copy(deep=False)
    if written.kind == "O":
        variable = xr.coders.CFDatetimeCoder().encode(variable, name)
        if variable.dtype.kind != "O":
            return variable
    if written.kind in "OT":
        variable = _objects(name, variable, stored)
    if _cells.is_text(variable.dtype):
        return _text(variable, written)
    if variable.dtype.kind in "Mm":
        return _times(name, variable, stored is not None)
    if variable.dtype.kind == "b":
        asked = variable.encoding.get("dtype") if variable.encoding.get(ASKED) else None
        return variable if asked is None else variable.astype(asked)
    if is_coordinate:
        variable.encoding = {"_FillValue": None, **variable.encoding}
    return _numbers(name, variable, stored)


def encode(dataset: xr.Dataset, stored: Mapping[str, WritableTensor]) -> tuple[dict[str, xr.Variable], dict[Any, Any]]:
    """Returns the encoded variables and the group's attributes. A variable in `stored` is packed like that tensor."""
    variables, attrs = xr.conventions.encode_dataset_coordinates(dataset)
    encoded = {}
    for name, variable in variables.items():
        # xarray reads the name "__values__" back as None.
        name = "__values__" if name is None else name
        if not isinstance(name, str):
            raise TypeError(f"the name of a variable must be a string or None, not {name!r}")
        if not name or "/" in name:
            raise InvalidError(f"invalid name {name!r}: the string must be length 1 or greater, without a slash")
        encoded[name] = encode_variable(name, variable, name in dataset.coords, stored.get(name))
        encoded[name].encoding = {
            key: variable.encoding[key] for key in (*CHUNKS, *STORING, ASKED) if key in variable.encoding
        }
    return encoded, attrs
