"""Nested dicts from the tensors, attributes and notes that `_dicts` makes."""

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
    return "value" in note and note["of"] == _dicts.digest(stored)


def groups_within(groups: str, prefix: str) -> dict[str, str]:
    """From the JSON of a version's groups, the attributes' JSON of those under `prefix`, by their names inside it."""
    return {
        _convert.prefix(name).removeprefix(prefix).removesuffix("/"): json.dumps(attrs)
        for name, attrs in json.loads(groups)
        if _convert.prefix(name).startswith(prefix)
    }


class Nest:
    """`tensors` has the cells and the attributes' JSON of each, and `groups` that of each group, by names inside the
    group that is loaded.

    A `Tensor` may stand for its cells. It is read if a value is made from it, and otherwise stays as it is.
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

    def _setting(self, name: str, stored: Any, note: Note) -> Any:
        def find(rest: str, is_torch: bool) -> Any:
            if name + rest not in self._tensors:
                raise InvalidError(f"the tensor {name + rest!r}, a part of the saved {name!r}, has been removed")
            return self._array(self._tensors.pop(name + rest)[0], is_torch)

        return _values.decode(note["value"], find) if _holds(note, stored) else stored

    def _tensor(self, cells: Cells | Tensor, attributes: str, note: Note) -> Any:
        kind = json.loads(attributes).get(_dicts.PLAIN)
        if isinstance(cells, Tensor):
            if not kind and "value" not in note:
                return cells
            cells = _loading.read(cells, torch=self._torch, nested=True)
        if not isinstance(cells, np.ndarray):
            return self._array(cells)

        def find(place: list[int], is_torch: bool) -> Any:
            row: Any = (*np.unravel_index(place[0], cells.shape[: cells.ndim - place[1]]), ...)
            return self._array(cells[row], is_torch)

        if _holds(note, cells):
            return _values.decode(note["value"], find)
        return _dicts.as_plain(cells, kind) if kind else self._array(cells)

    def _path(self, name: str, note: Note) -> list[tuple[Any, Any]]:
        """Each key on the way to `name`, with the kind of dict that it stands for."""
        key = _values.decode(note["key"]) if "key" in note else None
        if "key" not in note or not f"/{name}".endswith(f"/{key}"):
            key = _dicts.key_of(name.rpartition("/")[2])
        parent = name.removesuffix(str(key)).removesuffix("/")
        return [*(self._path(parent, self._notes.get(parent, {})) if parent else []), (key, note.get("kind"))]

    def _entries(self) -> list[tuple[str, Note, Any]]:
        """The name, the note and the value of each tensor and attribute, in the order in which they were saved."""
        settings = []
        for group, text in self._groups.items():
            for key, stored in _attributes.from_json(text).items():
                note = self._notes[group].get("entries", {}).get(key, {})
                name = f"{group}/{key}" if group else key
                if name not in self._tensors:
                    settings.append(
                        (name, {"key": key} | note if "/" in key else note, self._setting(name, stored, note))
                    )
        notes = {name: _attributes.note(text, NOTE) or {} for name, (_, text) in self._tensors.items()}
        entries = [(name, notes[name], self._tensor(*stored, notes[name])) for name, stored in self._tensors.items()]
        return sorted(entries + settings, key=lambda entry: entry[1].get("at", [float("inf")]))

    def flat(self) -> list[tuple[tuple[Any, ...], Note, Any]]:
        """The keys on the way to each value, its note, and the value."""
        return [(tuple(key for key, _ in self._path(name, note)), note, value) for name, note, value in self._entries()]

    def built(self) -> dict[Any, Any]:
        """Of two values in one place the first stays, so a tensor hides an attribute."""
        root = _values.empty(self._notes.get("", {}).get("kind"))
        for name, note, value in self._entries():
            *outer, (last, _) = self._path(name, note)
            node = root
            for key, kind in outer:
                node = node[key] if key in node else node.setdefault(key, _values.empty(kind))
                if not isinstance(node, dict):
                    raise InvalidError(f"{key!r} is both a tensor and a group; load it without nested")
            node.setdefault(last, value)
        return root
