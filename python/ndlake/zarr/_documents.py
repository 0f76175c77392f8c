"""Converts between Zarr's metadata documents and the descriptions of tensors and groups.

What a document says and a description cannot is kept in a hidden attribute, the *note*. Attributes are *stored* as JSON
text with their dtypes and the notes, and *shown* to Zarr as plain JSON values without them.

The keys of a note:

- `format`: the Zarr format, if it differs from that of the group around.
- `consolidated`, `is_array`: whether a group has consolidated metadata, and whether the root is an array.
- `chunks`, `dims`: the array's chunk shape and dimension names, where the tensor could not take them.
- `record`: the dtype of an array of records, which are stored as bytes.
- `times`: whether Zarr itself created the array with a dtype of times, so that it is shown without added units.
- `no_fill`: whether an array of format 2 has no fill value.
- `plain_fill`: whether `_FillValue` is an ordinary attribute, and is not in the form that xarray gives it.
- `verbatim`: the JSON text of attributes that would not be shown again as they were given.
"""

import base64
import json
import math
import struct
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import zarr
from numpy.lib.format import descr_to_dtype, dtype_to_descr
from zarr.core.buffer import Buffer
from zarr.dtype import VariableLengthBytes, VariableLengthUTF8, parse_dtype
from zarr.storage import MemoryStore, StorePath

from ndlake import _attributes, _cells, _convert
from ndlake.errors import InvalidError
from ndlake.zarr._source import Described

Document = dict[str, Any]
#: The attribute that holds the note of a tensor or a group.
NOTE = "_ndlake:zarr"
#: The root's attribute with the keys that are neither documents nor chunks.
FILES = "_ndlake:files"
#: The attribute that keeps a group in being which has no other attribute.
EXISTS = "_ndlake:exists"
_XARRAY_NOTE = "_ndlake:xarray"
#: xarray's name for the dimensions in format 2.
DIMS = "_ARRAY_DIMENSIONS"
#: CF's name for each of NumPy's units of time.
_UNITS = {
    "D": "days",
    "h": "hours",
    "m": "minutes",
    "s": "seconds",
    "ms": "milliseconds",
    "us": "microseconds",
    "ns": "nanoseconds",
}
#: The most cells in a chunk of text that a tensor takes over from an array.
_MOST_TEXT_CELLS = 8192
#: The keys that say how a chunk becomes bytes, in either format.
_CODING = (
    "chunk_grid",
    "chunk_key_encoding",
    "codecs",
    "chunks",
    "compressor",
    "filters",
    "order",
    "dimension_separator",
    "dtype",
)


def note_of(attributes: str) -> dict[str, Any]:
    return _attributes.note(attributes, "zarr") or {}


def to_bytes(document: Mapping[str, Any]) -> bytes:
    return json.dumps(document).encode()


def _as_json(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


def shown_attributes(attributes: str) -> Document:
    """Converts stored attributes to those that Zarr sees."""
    shown: Document = json.loads(json.dumps(_attributes.from_json(attributes), default=_as_json))
    return shown | json.loads(note_of(attributes).get("verbatim", "{}"))


def _text(value: Any) -> str:
    """A value as JSON text in one fixed spelling, for comparing."""
    return json.dumps(value, default=_as_json, sort_keys=True)


def _as_shown(key: str, value: Any) -> Document:
    """An attribute as Zarr would see it once stored. Empty if it cannot be stored, as with a reserved key."""
    try:
        return shown_attributes(_attributes.to_json({key: value})) if key != NOTE else {}
    except ValueError:
        return {}


def stored_attributes(old: str, new: Mapping[str, Any], note: Mapping[str, Any]) -> Document:
    """The attributes to store in place of `old`, when Zarr sets `new`.

    An attribute that is unchanged keeps its dtype, and other adapters keep their notes. An attribute that would not be
    shown again as it was given goes into the note as JSON text, under "verbatim".
    """
    typed = _attributes.from_json(old)
    shown = shown_attributes(old)
    verbatim = {}
    stored = {key: value for key, value in json.loads(old).items() if key.startswith("_ndlake:") and key != NOTE}
    for key, value in new.items():
        if key == _XARRAY_NOTE and isinstance(value, dict):
            stored[key] = value
            continue
        if back := _as_shown(key, value):
            stored[key] = typed[key] if key in typed and _text(shown[key]) == _text(value) else value
        if _text(back) != _text({key: value}):
            verbatim[key] = value
    note = {key: value for key, value in note.items() if key != "verbatim"}
    if verbatim:
        note["verbatim"] = _text(verbatim)
    if note:
        stored[NOTE] = note
    return stored


def chunk_shape(document: Document) -> tuple[int, ...]:
    """The shape of what one key holds, which is a shard if the array has shards."""
    if document["zarr_format"] == 2:
        return tuple(document["chunks"])
    if document["chunk_grid"]["name"] != "regular":
        raise InvalidError(
            f"a tensor's chunks are all alike, so it cannot have a {document['chunk_grid']['name']} grid"
        )
    return tuple(document["chunk_grid"]["configuration"]["chunk_shape"])


def one_chunk(document: Document, keys: dict[str, Buffer]) -> "zarr.Array[Any]":
    """An array like the document's but of one chunk, stored in `keys`, with which zarr-python runs the codecs."""
    metadata: Any = {**document, "shape": chunk_shape(document), "attributes": {}}
    return zarr.Array(zarr.AsyncArray(metadata, StorePath(MemoryStore(keys)), {"write_empty_chunks": True}))


def _codec_names(codecs: list[Document]) -> set[str]:
    """The names of codecs of either version, and of those that a shard lists for its inner chunks."""
    names = {str(codec.get("name") or codec.get("id")) for codec in codecs}
    for codec in codecs:
        names |= _codec_names(codec.get("configuration", {}).get("codecs", []))
    return names


def tensor_dtype(dtype: np.dtype, document: Document) -> str:
    """The name of the dtype of the tensor that stores an array. A record is stored as its bytes."""
    codecs = _codec_names([*(document.get("codecs") or ()), *(document.get("filters") or ())])
    return "bytes" if dtype.kind == "V" or "vlen-bytes" in codecs else _cells.name_of(dtype)


def as_cells(values: np.ndarray, dtype: str) -> np.ndarray:
    """Converts an array's values to the cells of a tensor of `dtype`."""
    if values.dtype.kind == "V":
        values = np.ascontiguousarray(values).view(f"V{values.itemsize}").reshape(values.shape).astype(object)
    return _cells.cast(values, _cells.dtype_named(dtype))


def from_cells(cells: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Converts a tensor's cells to the values of an array of `dtype`."""
    if dtype.kind == "V":
        return cells.astype(f"S{dtype.itemsize}").view(dtype)
    if dtype.kind in "SU":
        values = cells.astype(object).astype(dtype.kind)
        if values.itemsize > dtype.itemsize:
            raise InvalidError(f"a text has outgrown the array's {dtype}; open the array in another transaction")
        return values.astype(dtype)
    return cells.astype(dtype, copy=False)


def _plain(described: Described, version: int, fixed: np.dtype | None) -> Document:
    """A document's dtype, fill value and codecs, for cells that are not compressed.

    `fixed` is the dtype of fixed width in which to show text or records, if any. A float that NumPy lacks, such as
    bfloat16, is shown as float32.
    """
    dtype = _cells.dtype_named(described.dtype)
    codec = None
    fill = _cells.view(np.frombuffer(described.fill, np.uint8), dtype)
    kind: Any
    if _cells.is_text(dtype) and fixed is None:
        kind = VariableLengthUTF8() if described.dtype == "string" else VariableLengthBytes()
        codec = "vlen-utf8" if described.dtype == "string" else "vlen-bytes"
    else:
        # NumPy reports 2 for a dtype from another package, such as bfloat16.
        widened = np.dtype("float32") if dtype.isbuiltin == 2 else dtype
        shown = widened if fixed is None else fixed
        kind = parse_dtype(shown, zarr_format=3)
        fill = from_cells(fill, shown)
    with warnings.catch_warnings(action="ignore"):
        name = kind.to_json(version)
    document: Document = {"fill_value": kind.to_json_scalar(fill[0], zarr_format=version)}
    if version == 2:
        return document | {
            "dtype": name["name"],
            "compressor": None,
            "filters": codec and [{"id": codec}],
            "order": "C",
        }
    return document | {
        "data_type": name,
        "codecs": [{"name": codec or "bytes", "configuration": {} if codec else {"endian": "little"}}],
    }


def _fixed(described: Described, fits: Callable[[int], bool]) -> np.dtype | None:
    """The dtype of fixed width in which text or records were written, unless they have outgrown it."""
    text_dtype = (_attributes.note(described.attributes, "xarray") or {}).get("text")
    if described.dtype not in ("string", "bytes"):
        return None
    written = note_of(described.attributes).get("record", text_dtype)
    if written is None:
        return None
    dtype = descr_to_dtype(written)
    is_same_kind = dtype.kind in ("U" if described.dtype == "string" else "SV")
    return dtype if is_same_kind and fits(dtype.itemsize // (4 if dtype.kind == "U" else 1)) else None


def tick_attributes(dtype: str) -> Document:
    """CF's description of the integers that a tensor of times holds. Empty for other dtypes."""
    kind, _, unit = dtype.rstrip("]").partition("[")
    if unit not in _UNITS:
        return {}
    if kind == "datetime64":
        return {"units": f"{_UNITS[unit]} since 1970-01-01", "calendar": "proleptic_gregorian"}
    return {"units": _UNITS[unit], "dtype": dtype}


def added_attributes(described: Described) -> Document:
    """What a transaction shows beside the stored attributes of times on named axes, for those who assign integers."""
    if not described.dims or note_of(described.attributes).get("times"):
        return {}
    stored = json.loads(described.attributes)
    return {key: value for key, value in tick_attributes(described.dtype).items() if key not in stored}


def _shown_chunks(described: Described, note: Mapping[str, Any]) -> list[int]:
    if len(note.get("chunks", ())) == len(described.shape) > 0:
        return list(note["chunks"])
    size = _cells.dtype_named(described.dtype).itemsize
    return list(described.chunks) if described.chunks is not None else _convert.cut_up(described.shape, size)


def array_document(
    described: Described, version: int, declared: Document | None, fits: Callable[[int], bool]
) -> Document:
    """A tensor's document in the Zarr format `version`, with the attributes inside it in either format.

    The codecs are those of `declared`, the document that was set in this transaction, or else do not compress. `fits`
    tells whether all text of the tensor fits a width.
    """
    note = note_of(described.attributes)
    attributes = shown_attributes(described.attributes)
    document = {"zarr_format": version, "shape": list(described.shape)}
    document |= _plain(described, version, _fixed(described, fits if declared is None else lambda _: True))
    chunks = _shown_chunks(described, note)
    dims = list(described.dims) or note.get("dims")
    if version == 3:
        document |= {"node_type": "array", "chunk_key_encoding": {"name": "default"}, "dimension_names": dims}
        document["chunk_grid"] = {"name": "regular", "configuration": {"chunk_shape": chunks}}
        # In format 3, xarray writes a float's `_FillValue` as a double in Base64.
        if "float" in described.dtype and not note.get("plain_fill") and "_FillValue" in attributes:
            attributes["_FillValue"] = base64.b64encode(struct.pack("<d", float(attributes["_FillValue"]))).decode()
    else:
        document["chunks"] = chunks
        has_no_fill = note.get("no_fill")
        if not has_no_fill and dims is not None and not note.get("plain_fill"):
            # In format 2, xarray keeps `_FillValue` as the array's fill value, and not as an attribute.
            has_no_fill = attributes.pop("_FillValue", None) is None
        if has_no_fill:
            document["fill_value"] = None
        if dims is not None:
            attributes[DIMS] = dims
    coding = {key: value for key, value in (declared or {}).items() if key in _CODING}
    return document | coding | {"attributes": attributes}


class Kept(NamedTuple):
    """What a tensor keeps of an array's document, beside its dtype, shape, chunks and fill value."""

    dims: list[Any] | None
    attributes: Document
    note: Document


def what_to_keep(document: Document, dtype: np.dtype, fill: Any) -> Kept:
    """Splits a document into the names of the dimensions, the attributes, and the note for all else."""
    version = document["zarr_format"]
    attributes = dict(document.get("attributes") or {})
    note = Document()
    dims = document.get("dimension_names") if version == 3 else attributes.pop(DIMS, None)
    if dtype.kind in "Mm":
        note["times"] = True
    elif dtype.kind == "V":
        note["record"] = dtype_to_descr(dtype)
    elif dtype.kind in "SU":
        attributes[_XARRAY_NOTE] = {"text": dtype.str}
    if version == 2:
        if document["fill_value"] is None:
            note["no_fill"] = True
        if "_FillValue" in attributes:
            note["plain_fill"] = True
        if dims is not None and document["fill_value"] is not None:
            attributes.setdefault("_FillValue", fill)
    elif dtype.kind == "f" and "_FillValue" in attributes:
        try:
            attributes["_FillValue"] = dtype.type(
                *struct.unpack("<d", base64.b64decode(attributes["_FillValue"], validate=True))
            )
        except (TypeError, ValueError, struct.error):
            note["plain_fill"] = True
    return Kept(dims, attributes, note)


def tensor_chunks(array: "zarr.Array[Any]", dtype: str) -> list[int] | None:
    """The chunk shape of an array's tensor, from the chunks inside any shards. None leaves it to the lake."""
    if dtype in ("string", "bytes"):
        return list(array.chunks) if math.prod(array.chunks) <= _MOST_TEXT_CELLS else None
    return _convert.cut_up(array.chunks, array.dtype.itemsize)
