"""Converts attributes to the JSON that a lake stores, and back.

Two kinds of keys in that JSON are hidden from callers. `_dtype:KEY` has the dtype of the attribute KEY, and
`_ndlake:NAME` is a *note*, in which a writer records how to give a value back.
"""

import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ndlake import _cells, _native
from ndlake.errors import InvalidError

_NOT_FINITE = ("NaN", "Infinity", "-Infinity")


def _plain(value: Any) -> Any:
    """Converts a value to the nearest that JSON has."""
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        return _plain((value.astype(str) if value.dtype.kind in "Mm" else value).tolist())
    if isinstance(value, int) and not -(2**63) <= value < 2**64:
        raise InvalidError(f"the attribute {value} does not fit 64 bits; store it as text")
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    if value is None or isinstance(value, str | int | float):
        return value
    raise InvalidError(f"an attribute of type {type(value).__name__} cannot be stored as JSON")


def _needs_dtype(value: Any) -> bool:
    """Whether a value would come back from JSON as another, unless its dtype is stored too."""
    if isinstance(value, str):
        return value in _NOT_FINITE
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind not in "MmOUT" and not value.dtype.names
    if isinstance(value, list | tuple):
        are_bytes = all(isinstance(item, bytes) for item in value)
        are_numbers = all(isinstance(item, int | float) for item in value)
        return (are_bytes or are_numbers) and any(map(_needs_dtype, value))
    return isinstance(value, bytes | complex) or (isinstance(value, float) and not math.isfinite(value))


def to_json(attrs: Mapping[Any, Any]) -> str:
    """Encodes attributes. Times, and whatever is inside a dict or a mixed list, keep their value but not their type."""
    stored: dict[str, Any] = {}
    for key, value in attrs.items():
        if _needs_dtype(value):
            stored |= json.loads(_native.typed_attribute(str(key), _cells.dense(_cells.as_array(value))))
        else:
            stored[str(key)] = _plain(value)
    return json.dumps(stored)


def overlaid(text: str, attrs: Mapping[Any, Any]) -> str:
    """Returns the stored JSON `text` with `attrs` set in it. The other attributes keep their dtypes."""
    replaced = {f"_dtype:{key}" for key in attrs}
    kept = {key: value for key, value in json.loads(text).items() if key not in replaced}
    return json.dumps(kept | json.loads(to_json(attrs)))


def _revived(value: Any) -> Any:
    """Turns the texts of `_NOT_FINITE` into floats. A list that has any other text stays as it is."""
    if isinstance(value, list):
        items = [_revived(item) for item in value]
        return value if any(isinstance(item, str) for item in items) else items
    return float(value) if value in _NOT_FINITE else value


def from_json(text: str, *, revive: bool = False) -> dict[str, Any]:
    """Decodes the attributes that a caller sees.

    With `revive`, text such as "NaN" becomes a number unless its dtype is stored, since JSON has no such numbers.
    """
    shown, typed = _native.shown_attributes(text)
    attrs = {key: _revived(value) if revive else value for key, value in json.loads(shown).items()}
    for key, name, shape, cells in typed:
        array = _cells.view(np.frombuffer(cells, np.uint8).copy(), _cells.dtype_named(name)).reshape(shape)
        if _cells.is_text(array.dtype):
            attrs[key] = array.tolist()
        else:
            attrs[key] = array if shape else array[()]
    return attrs


def note(text: str, name: str) -> Any:
    """Returns the note of this name from the stored JSON `text`, or None if there is none."""
    found = json.loads(text).get(f"_ndlake:{name}")
    return found if isinstance(found, dict) else None


def noted(text: str, name: str, value: Mapping[str, Any]) -> str:
    """Returns the stored JSON `text` with the note of this name set to `value`. An empty value removes the note."""
    attrs = {key: old for key, old in json.loads(text).items() if key != f"_ndlake:{name}"}
    if value:
        attrs[f"_ndlake:{name}"] = value
    return json.dumps(attrs)
