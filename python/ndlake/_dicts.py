"""Nested dicts, such as state dicts, as groups of tensors and attributes.

What those alone would not give back is kept in a note beside them: `at`, the positions of an entry and of the dicts
around it; `key`; `kind`, that of a dict; `is_scalar`, for one of NumPy's; and `value`, which holds for as long as the
entry still has the digest `of`.
"""

import json
import re
import zlib
from array import array as BuiltinArray
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ndlake import _attributes, _cells, _values
from ndlake._staging import Staging
from ndlake.errors import InvalidError

#: The attribute of a tensor that was saved from Python's own numbers: "number", "bytes", "list" or "tuple".
PLAIN = "python_type"
NOTE = "saved"
#: A longer list of mixed numbers or of like arrays is only a tensor.
_MOST_NOTED = 1 << 14

Note = dict[str, Any]


def key_of(part: str) -> Any:
    return int(part) if re.fullmatch("0|[1-9][0-9]*", part) else part


def as_plain(array: np.ndarray, kind: str) -> Any:
    return tuple(array.tolist()) if kind == "tuple" and array.ndim else array.tolist()


def digest(stored: Any) -> int:
    if isinstance(stored, np.ndarray):
        if stored.size > _MOST_NOTED:
            return zlib.crc32(b"", stored.size)
        cells = np.ascontiguousarray(stored)
        # An array of text holds only pointers.
        return zlib.crc32((_cells.dense(cells).values if _cells.is_text(cells.dtype) else cells).tobytes(), stored.size)
    return zlib.crc32(json.dumps(stored, sort_keys=True, default=repr).encode())


def is_within(name: str, places: set[str]) -> bool:
    """Whether `name`, or a group around it, is one of `places`."""
    return bool(name) and (name in places or is_within(name.rpartition("/")[0], places))


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from _leaves(item)
    else:
        yield value


def _stacked(part: Any) -> np.ndarray:
    return np.stack([*map(_stacked, part)]) if isinstance(part, list | tuple) else _cells.as_array(part)


def _as_tensor(value: Any, leaves: list[Any]) -> np.ndarray | None:
    """Numbers, bytes, or dense arrays that are all alike, as one array."""
    if leaves and all(isinstance(leaf, bytes) for leaf in leaves):
        return _cells.as_array(value)
    are_numbers = all(
        isinstance(leaf, int | float | complex | np.generic) and not isinstance(leaf, str) for leaf in leaves
    )
    if not are_numbers:
        forms = {(type(leaf), leaf.dtype, leaf.shape) if _values.is_array(leaf) else None for leaf in leaves}
        if len(forms) > 1 or None in forms or any(map(_cells.is_sparse, leaves)):
            return None
    try:
        array = np.asarray(value) if are_numbers else _stacked(value)
    except ValueError:
        return None
    return None if array.dtype == object else array


def _shown(value: Any) -> Any:
    """A value as far as an attribute can show it."""
    if _values.is_dict(value):
        return {key: _shown(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_shown(item) for item in value]
    is_json = value is None or isinstance(value, str | float) or (isinstance(value, int) and -(2**63) <= value < 2**64)
    if is_json or (isinstance(value, np.generic) and value.dtype.kind in "biuf"):
        return value
    return _cells.as_array(value).tolist() if _values.is_array(value) and _is_small(value) else type(value).__name__


def _is_small(array: Any) -> bool:
    return not _cells.is_sparse(array) and np.prod(array.shape) <= 16 and _cells.as_array(array).dtype.kind in "biuf"


class Flat:
    """What a dict is stored as. All names are whole."""

    def __init__(self, values: Mapping[Any, Any], prefix: str) -> None:
        #: Each with its `PLAIN` kind and its note.
        self.tensors: dict[str, tuple[Any, str | None, Note]] = {}
        #: By the prefix of each dict: its attributes, and its note, in which `entries` has theirs.
        self.groups: dict[str, tuple[dict[str, Any], Note]] = {}
        self.root, self._names = prefix, set[str]()
        self._add_dict(values, prefix, [], {})

    def ties(self) -> dict[str, str]:
        """For each tensor that is the very memory of an earlier one, as tied weights are, that one's name."""
        firsts: dict[Any, str] = {}

        def place(value: Any) -> Any:
            if isinstance(value, np.ndarray):
                return value.ctypes.data, value.shape, value.strides, value.dtype, type(value)
            if (
                not hasattr(value, "data_ptr")
                or _cells.is_sparse(value)
                or value.is_conj()
                or value.is_neg()
                or not value.data_ptr()
            ):
                return id(value)
            return value.data_ptr(), value.shape, value.stride(), value.dtype, value.device

        found = {name: firsts.setdefault(place(value), name) for name, (value, _, _) in self.tensors.items()}
        return {name: first for name, first in found.items() if first != name}

    def copy_arrays(self) -> Staging:
        """Makes it independent of the caller's arrays, until the result is released."""
        ties = self.ties()
        staging = Staging([value for name, (value, _, _) in self.tensors.items() if name not in ties])
        for name, (value, kind, note) in self.tensors.items():
            self.tensors[name] = (self.tensors[ties[name]][0] if name in ties else staging.copy(value), kind, note)
        return staging

    def _claim(self, name: str) -> str:
        if name in self._names:
            raise InvalidError(f"two keys would both be saved as {name!r}")
        self._names.add(name)
        return name

    def _add_dict(self, values: Mapping[Any, Any], prefix: str, at: list[int], note: Note) -> None:
        settings: dict[str, Any] = {}
        self.groups[prefix] = (settings, note | ({"kind": kind} if (kind := _values.kind_of(values, prefix)) else {}))
        for index, (key, value) in enumerate(values.items()):
            name, own = self._claim(f"{prefix}{key}"), dict[str, Any]()
            if "/" in str(key) or type(key_of(str(key))) is not type(key):
                own["key"] = _values.encode(key, name)
            if _values.is_dict(value) and value:
                self._add_dict(value, f"{name}/", [*at, index], own)
            elif not self._add_tensor(value, name, own := own | {"at": [*at, index]}):
                if str(key).startswith(("_dtype:", "_ndlake:")):
                    raise InvalidError(f"the key {name!r} is one that the lake keeps for its own notes; rename it")
                settings[str(key)] = self._add_setting(value, name, own)
                self.groups[prefix][1].setdefault("entries", {})[str(key)] = own

    def _add_tensor(self, value: Any, name: str, note: Note) -> bool:
        is_like_an_array = hasattr(value, "__array__") or isinstance(value, bytearray | memoryview | BuiltinArray)
        if _values.is_array(value) or (is_like_an_array and not isinstance(value, str)):
            self.tensors[name] = (value, None, note | ({"is_scalar": True} if isinstance(value, np.generic) else {}))
            return True
        leaves = list(_leaves(value)) if not isinstance(value, range) else list(value)
        if (array := _as_tensor(value, leaves)) is None:
            return False
        kind = None
        if not any(_values.is_array(leaf) or isinstance(leaf, np.generic) for leaf in leaves):
            kinds = {"list": list, "tuple": tuple, "bytes": bytes, "number": int | float | complex}
            kind = next((own for own, types in kinds.items() if isinstance(value, types)), None)  # type: ignore[arg-type]
        if len(leaves) > _MOST_NOTED:
            if array.dtype.kind == "f" and array.ravel().tolist() != leaves and kind and not np.isnan(array).any():
                return False
        else:
            rows = iter(range(len(leaves)))
            exact = _values.encode(value, name, lambda leaf, _: [next(rows), len(leaf.shape)])
            if kind is None or _values.encode(as_plain(array, kind), name) != exact:
                note |= {"value": exact, "of": digest(array)}
        self.tensors[name] = (array, kind, note)
        return True

    def _add_setting(self, value: Any, name: str, note: Note) -> Any:
        def keep(array: Any, where: str) -> str:
            self.tensors[where if where == name else self._claim(where)] = (array, None, {})
            return where.removeprefix(name)

        exact, shown = _values.encode(value, name, keep), _shown(value)
        loaded = _attributes.from_json(_attributes.to_json({"": shown}))[""]
        if _values.is_array(loaded) or _values.encode(loaded, name) != exact:
            note |= {"value": exact, "of": digest(loaded)}
        return shown
