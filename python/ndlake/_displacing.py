"""Finds what a `save` removes: with `replace` the rest of its group, and otherwise what its keys stood for before.

`save` leaves a *note*, a hidden attribute, on each tensor and group, and a group's note has one for each attribute
under `entries`. In a note, `at` has one position for each level of dicts on the way to the value, `key` is the encoded
key if the name alone would give another, and `value` is the encoded value. An array inside an attribute's value is a
*part*, and is stored as a tensor at or below the attribute's name. `Flat` is the dict that is being saved, taken apart.
"""

import json
from typing import Any

from ndlake import _attributes, _convert, _dicts, _notes, _values
from ndlake._dicts import NOTE, PLAIN, Flat
from ndlake._native import Transaction as NativeTransaction
from ndlake.errors import ExistsError


def entries(attributes: str) -> dict[str, Any]:
    """Returns the note of each attribute that `save` wrote, from the JSON of a group's attributes."""
    return (_attributes.note(attributes, NOTE) or {}).get("entries", {})


def _parts(tx: NativeTransaction, prefix: str) -> dict[str, set[str]]:
    """Maps the full name of each saved attribute of a group to the tensors that hold the arrays inside its value."""
    return {
        prefix + key: {prefix + key + rest for rest in _values.kept_arrays(note.get("value"))}
        for key, note in entries(tx.group_attributes(prefix)).items()
    }


def _dicts_between(key: str, name: str, note: dict[str, Any]) -> int:
    """Counts the levels of dicts from `key` down to the entry `name`.

    The count is 0 or less if `key` is only the first part of the entry's own key, which then has a slash.
    """
    own_key = str(_values.decode(note["key"])) if "key" in note else ""
    return name.count("/") - key.count("/") - own_key.count("/")


def _was_saved_below(key: str, name: str, note: dict[str, Any]) -> bool:
    """Whether an entry was saved in a dict that had `key`, and not on its own into a group of that name."""
    return len(note.get("at", [])) > _dicts_between(key, name, note) > 0


def _refusal(key: str, name: str) -> ExistsError:
    return ExistsError(
        f"saving the key {key!r} would remove {name!r}, which was not saved under that key; "
        "use another key or group, or pass replace=True"
    )


def _is_from_a_dict(attributes: str) -> bool:
    """Whether a tensor was written by `save` or by a distributed checkpoint."""
    return any(_attributes.note(attributes, name) for name in (NOTE, _notes.DCP)) or PLAIN in json.loads(attributes)


def _check_is_saved_dict(tx: NativeTransaction, key: str, tensors: list[str], groups: list[str]) -> None:
    """Refuses to displace the tensors and groups within `key` unless they are those of a dict saved there."""
    foreign = []
    parts: set[str] = set()
    for group in groups:
        prefix = _convert.prefix(group)
        attributes = tx.group_attributes(prefix)
        notes = entries(attributes)
        if group != key and _dicts_between(key, group, _attributes.note(attributes, NOTE) or {}) < 1:
            foreign.append(group)
        parts = parts.union(*_parts(tx, prefix).values())
        names = _attributes.from_json(attributes)
        for attribute in names:
            if not _was_saved_below(key, prefix + attribute, notes.get(attribute, {})):
                foreign.append(prefix + attribute)
    for name in tensors:
        if name not in parts and not _was_saved_below(key, name, _attributes.note(tx.attributes(name), NOTE) or {}):
            foreign.append(name)
    if foreign:
        raise _refusal(key, foreign[0])


def displaced(tx: NativeTransaction, flat: Flat, replace: bool) -> tuple[set[str], list[str]]:
    """Returns the tensors to remove, and the groups whose attributes go."""
    if not replace:
        return _displaced_by_keys(tx, flat)
    tensors = set(tx.names(flat.root))
    groups = tx.groups(flat.root)
    return tensors - flat.tensors.keys(), groups


def _displaced_by_keys(tx: NativeTransaction, flat: Flat) -> tuple[set[str], list[str]]:
    """`displaced` for a save without `replace`. Raises `ExistsError` rather than remove what no dict has put there."""
    attributes = {prefix + key for prefix, group in flat.groups.items() for key in group.attributes}
    dicts = flat.dict_names()
    keys = {*attributes, *dicts, *flat.tensors}
    # The tensors that hold arrays from inside the old values of the keys.
    parts: set[str] = set()
    for prefix in flat.groups:
        for key, part_names in _parts(tx, prefix).items():
            if key in keys:
                parts |= part_names
    if not (attributes or dicts or parts):
        return set(), []

    others = set(tx.names(flat.root)) - flat.tensors.keys()
    tensors = others & (parts | attributes | dicts)
    for name in sorted(tensors - parts):
        if not _is_from_a_dict(tx.attributes(name)):
            raise _refusal(name, name)

    # A group would hide the attribute of its name, so it goes with all that is in it.
    hiding_tensors = sorted(name for name in others - tensors if _dicts.is_within(name, attributes))
    hiding_groups = [name for name in tx.groups(flat.root) if _dicts.is_within(name, attributes)]
    if hiding_tensors or hiding_groups:
        for key in sorted(attributes):
            _check_is_saved_dict(tx, key, _within(key, hiding_tensors), _within(key, hiding_groups))
    return tensors.union(hiding_tensors), hiding_groups


def _within(key: str, names: list[str]) -> list[str]:
    return [name for name in names if _dicts.is_within(name, {key})]
