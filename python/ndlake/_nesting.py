"""Rebuilds a nested dict from the tensors, attributes and notes that `_dicts` has made of it.

A *note* is a hidden attribute that says how to give a value back. `at` is the value's position in each dict on the way
to it, `key` its encoded key if the name alone would give another, and `kind` the class of a dict. `value` is the exact
value, encoded, and counts only while `of` equals the digest of what is stored. A group's note has the notes of its
attributes under `entries`. The attribute `PLAIN` names the Python type of a tensor that was no array.
"""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from ndlake import _attributes, _convert, _dicts, _loading, _values
from ndlake._dicts import NOTE, Note
from ndlake._loading import Cells
from ndlake._tensor import Tensor
from ndlake.errors import InvalidError


def _holds(note: Note, stored: Any) -> bool:
    """Whether a note has an exact value, and what is stored has not changed since that was noted."""
    return "value" in note and note["of"] == _dicts.digest(stored)


def groups_within(groups: str, prefix: str) -> dict[str, str]:
    """Maps each group under `prefix`, by its name inside that, to its attributes' JSON. `groups` is the JSON of all."""
    return {
        _convert.prefix(name).removeprefix(prefix).removesuffix("/"): json.dumps(attrs)
        for name, attrs in json.loads(groups)
        if _convert.prefix(name).startswith(prefix)
    }


class Nest:
    """The contents of a group that is loaded as a nested dict.

    `tensors` maps each tensor to its cells and its attributes' JSON, and `groups` maps each group to its attributes'
    JSON. Both go by names inside the group that is loaded.

    A `Tensor` may stand in for its cells. It is read only if a Python value has to be made from it.
    """

    def __init__(
        self, tensors: Mapping[str, tuple[Cells | Tensor, str]], groups: Mapping[str, str], torch: bool
    ) -> None:
        self._tensors = dict(tensors)
        self._groups = groups
        self._torch = torch
        self._notes = {name: _attributes.note(text, NOTE) or {} for name, text in groups.items()}

    def _array(self, cells: Cells | Tensor, is_torch: bool = True) -> Any:
        torch = self._torch and is_torch
        if isinstance(cells, Tensor):
            cells = _loading.read(cells, torch=torch, nested=True)
        return _loading.array(cells, torch=torch)

    def _attribute(self, name: str, stored: Any, note: Note) -> Any:
        """Returns the value that was saved as an attribute, and takes the arrays inside it out of the tensors."""

        def find(rest: str, is_torch: bool) -> Any:
            if name + rest not in self._tensors:
                raise InvalidError(f"the tensor {name + rest!r}, a part of the saved {name!r}, has been removed")
            return self._array(self._tensors.pop(name + rest)[0], is_torch)

        return _values.decode(note["value"], find) if _holds(note, stored) else stored

    def _tensor(self, cells: Cells | Tensor, attributes: str, note: Note) -> Any:
        """Returns the value that was saved as a tensor."""
        kind = json.loads(attributes).get(_dicts.PLAIN)
        if isinstance(cells, Tensor):
            if not kind and "value" not in note:
                return cells
            cells = _loading.read(cells, torch=self._torch, nested=True)
        if not isinstance(cells, np.ndarray):
            return self._array(cells)

        # The tensor may be a list of arrays, stacked. Each is noted as its number in the stack, and its own rank.
        def find(place: list[int], is_torch: bool) -> Any:
            row, rank = place
            index: Any = (*np.unravel_index(row, cells.shape[: cells.ndim - rank]), ...)
            return self._array(cells[index], is_torch)

        if _holds(note, cells):
            return _values.decode(note["value"], find)
        return _dicts.as_plain(cells, kind) if kind else self._array(cells)

    def _path(self, name: str, note: Note) -> list[tuple[Any, Any]]:
        """Returns each key on the way to `name`, with the kind of dict that it stands for."""
        key = _values.decode(note["key"]) if "key" in note else None
        if "key" not in note or not f"/{name}".endswith(f"/{key}"):
            key = _dicts.key_of(name.rpartition("/")[2])
        parent = name.removesuffix(str(key)).removesuffix("/")
        outer = self._path(parent, self._notes.get(parent, {})) if parent else []
        return [*outer, (key, note.get("kind"))]

    def _entries(self) -> list[tuple[str, Note, Any]]:
        """Returns the name, the note and the value of each tensor and attribute, in the order of their saving."""
        # The attributes come first, since they use up the tensors that are parts of their values.
        attributes = []
        for group, text in self._groups.items():
            for key, stored in _attributes.from_json(text).items():
                name = f"{group}/{key}" if group else key
                if name in self._tensors:
                    continue
                note = self._notes[group].get("entries", {}).get(key, {})
                if "/" in key:
                    note = {"key": key} | note
                attributes.append((name, note, self._attribute(name, stored, note)))
        tensors = []
        for name, (cells, text) in self._tensors.items():
            note = _attributes.note(text, NOTE) or {}
            tensors.append((name, note, self._tensor(cells, text, note)))
        return sorted(tensors + attributes, key=lambda entry: entry[1].get("at", [float("inf")]))

    def flat(self) -> list[tuple[tuple[Any, ...], Note, Any]]:
        """Returns, for each value, the keys on the way to it, its note, and the value."""
        return [(tuple(key for key, _ in self._path(name, note)), note, value) for name, note, value in self._entries()]

    def built(self) -> dict[Any, Any]:
        """Returns the nested dict. Of two values with the same key the first stays, so a tensor hides an attribute."""
        root = _values.empty(self._notes.get("", {}).get("kind"))
        for name, note, value in self._entries():
            *outer, (last, _) = self._path(name, note)
            node = root
            for key, kind in outer:
                if key not in node:
                    node[key] = _values.empty(kind)
                node = node[key]
                if not isinstance(node, dict):
                    raise InvalidError(f"{key!r} is both a tensor and a group; load it without nested")
            node.setdefault(last, value)
        return root
