"""Which tensors make up a checkpoint, and what they are called.

Each such tensor has a note, a hidden attribute, with its `path` in the state dict and whether it `is_bytes` from the
planner. The tensor's key is the path joined with dots, unless the note has both as JSON text in `exact`. The tensor's
name is the checkpoint's prefix followed by the key. So the note also tells which checkpoint the tensor belongs to, even
after the whole group has been copied or renamed.
"""

import hashlib
import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from ndlake import _attributes, _notes

_MOST_NAME_BYTES = 1024
#: Control characters and lone surrogates, which no name has.
_FORBIDDEN = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_LOOKS_ESCAPED = re.compile(r"~[0-9a-f]{24}\Z")


def _escaped(key: Any) -> str:
    """A name that shows how the key begins, and that no other key has."""
    start = re.sub(r"[^\w.-]", "_", str(key)[:64], flags=re.ASCII)
    return f"{start}~{hashlib.sha256(ascii(key).encode()).hexdigest()[:24]}"


def _is_a_name(key: Any) -> bool:
    return isinstance(key, str) and "" not in key.split("/") and not _FORBIDDEN.search(key)


def name_for(prefix: str, key: Any) -> str:
    """The name of a key's tensor. A key is escaped unless it is valid both as a name and as a path in a folder."""
    if _is_a_name(key) and len((prefix + key).encode()) <= _MOST_NAME_BYTES:
        if not {".", ".."} & {*key.split("/")} and not _LOOKS_ESCAPED.search(key):
            return prefix + key
    return prefix + _escaped(key)


def note_for(key: Any, path: Sequence[Any], is_bytes: bool) -> dict[str, Any]:
    if _is_a_name(key) and key == ".".join(map(str, path)):
        return {"path": list(path), "is_bytes": is_bytes}
    return {"path": [_escaped(key)], "is_bytes": is_bytes, "exact": json.dumps([key, path])}


class Member(NamedTuple):
    """What the note of a tensor says."""

    key: Any
    path: tuple[Any, ...]
    is_bytes: bool
    #: The checkpoint's prefix. None if the tensor was copied or renamed on its own, and so has left the checkpoint.
    prefix: str | None


def member(name: str, attributes: str) -> Member | None:
    """Reads the note in a tensor's JSON attributes. None for a tensor that no `Writer` wrote."""
    note = _attributes.note(attributes, _notes.DCP)
    if note is None:
        return None
    if "exact" in note:
        key, path = json.loads(note["exact"])
    else:
        path = note["path"]
        key = ".".join(map(str, path))
    endings = [ending for ending in (str(key), _escaped(key)) if f"/{name}".endswith(f"/{ending}")]
    return Member(key, tuple(path), note["is_bytes"], name.removesuffix(endings[0]) if endings else None)
