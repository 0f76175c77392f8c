"""What a `save` removes: with `replace` the rest of its group, and otherwise what its keys stood for before."""

import json
from typing import Any

from ndlake import _attributes, _convert, _dicts, _notes, _values
from ndlake._dicts import NOTE, PLAIN, Flat
from ndlake._native import Transaction as NativeTransaction
from ndlake.errors import ExistsError


def entries(attributes: str) -> dict[str, Any]:
    """The notes of those attributes of a group that `save` wrote."""
    return (_attributes.note(attributes, NOTE) or {}).get("entries", {})


def _parts(tx: NativeTransaction, prefix: str) -> dict[str, set[str]]:
    """By the name of each saved attribute of a group, the tensors that hold the arrays inside its value."""
    return {
        prefix + key: {prefix + key + rest for rest in _values.kept_arrays(note.get("value"))}
        for key, note in entries(tx.group_attributes(prefix)).items()
    }


def _dicts_between(key: str, name: str, note: dict[str, Any]) -> int:
    """The levels from `key` down to the key that `name` was saved under. 0 or less if `key` is only a part of that."""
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
        foreign += [prefix + own for own in names if not _was_saved_below(key, prefix + own, notes.get(own, {}))]
    for name in tensors:
        if name not in parts and not _was_saved_below(key, name, _attributes.note(tx.attributes(name), NOTE) or {}):
            foreign.append(name)
    if foreign:
        raise _refusal(key, foreign[0])


def displaced(tx: NativeTransaction, flat: Flat, replace: bool) -> tuple[set[str], list[str]]:
    """The tensors to remove, and the groups whose attributes go."""
    if replace:
        tensors = {name for name in tx.names() if name.startswith(flat.root)}
        return tensors - flat.tensors.keys(), [name for name in tx.groups() if f"{name}/".startswith(flat.root)]
    settings = {prefix + key for prefix, (own, _) in flat.groups.items() for key in own}
    dicts = {prefix[:-1] for prefix in flat.groups if prefix != flat.root}
    keys = {*settings, *dicts, *flat.tensors}
    parts = {name for prefix in flat.groups for key, own in _parts(tx, prefix).items() if key in keys for name in own}
    if not (settings or dicts or parts):
        return set(), []

    names = set(tx.names()) - flat.tensors.keys()
    tensors = names & (parts | settings | dicts)
    for name in sorted(tensors - parts):
        if not _is_from_a_dict(tx.attributes(name)):
            raise _refusal(name, name)
    # A group would hide the attribute of its name.
    hiding = sorted(name for name in names - tensors if _dicts.is_within(name, settings))
    groups = [name for name in tx.groups() if _dicts.is_within(name, settings)]
    for key in sorted(settings) if hiding or groups else []:
        _check_is_saved_dict(
            tx, key, *([name for name in own if _dicts.is_within(name, {key})] for own in (hiding, groups))
        )
    return tensors.union(hiding), groups
