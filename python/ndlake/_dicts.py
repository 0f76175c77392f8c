"""Nested dicts, such as state dicts, as groups of tensors and attributes; and back."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from ndlake.errors import InvalidError

#: The attribute of a tensor that was saved from Python's own numbers: "number", "bytes", "list" or "tuple".
PLAIN = "python_type"


class Group(NamedTuple):
    """One dict. The names are whole, and the settings' keys are inside the group."""

    prefix: str
    tensors: dict[str, Any]
    settings: dict[str, Any]


def _is_setting(value: Any) -> bool:
    """Whether an entry of a dict is no tensor: None, text, an empty dict, or a list that has such things."""
    if isinstance(value, list | tuple):
        return any(isinstance(item, Mapping) or _is_setting(item) for item in value)
    return value is None or isinstance(value, str) or (isinstance(value, Mapping) and not value)


def groups(values: Mapping[Any, Any], prefix: str) -> Iterator[Group]:
    """A dict, and each dict inside it."""
    own = Group(prefix, {}, {})
    for key, value in values.items():
        if _is_setting(value):
            own.settings[str(key)] = value
        elif isinstance(value, Mapping):
            yield from groups(value, f"{prefix}{key}/")
        else:
            own.tensors[f"{prefix}{key}"] = value
    yield own


def plain_type(value: Any) -> str | None:
    if isinstance(value, list | tuple):
        return ("list" if isinstance(value, list) else "tuple") if all(map(plain_type, value)) else None
    if isinstance(value, bytes):
        return "bytes"
    return "number" if isinstance(value, int | float | complex) and not isinstance(value, np.generic) else None


def as_plain(array: np.ndarray, kind: str) -> Any:
    return tuple(array.tolist()) if kind == "tuple" and array.ndim else array.tolist()


def is_within(name: str, places: set[str]) -> bool:
    """Whether `name`, or a group around it, is one of `places`."""
    return bool(name) and (name in places or is_within(name.rpartition("/")[0], places))


def nest(entries: Iterable[tuple[list[str], Any]]) -> dict[Any, Any]:
    """Dicts from paths. Of two values in one place the first stays, so a tensor hides an attribute."""
    root: dict[Any, Any] = {}
    for path, value in entries:
        keys, node = [int(part) if re.fullmatch("0|[1-9][0-9]*", part) else part for part in path], root
        for key in keys[:-1]:
            if not isinstance(node := node.setdefault(key, {}), dict):
                raise InvalidError(f"{key!r} is both a tensor and a group; load it without nested")
        node.setdefault(keys[-1], value)
    return root
