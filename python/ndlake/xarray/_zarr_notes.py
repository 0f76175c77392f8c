"""What the Zarr store keeps among a group's attributes: its format, and at the root the keys that are no arrays.

Both are *notes*, which are hidden attributes. The note "zarr" has the `format`, 2 or 3, and the note "files" the keys.
"""

from collections.abc import Iterable

from ndlake import _attributes, _convert
from ndlake._transaction import Transaction


def without_attributes(attributes: str) -> str:
    """What stays of a group's stored attributes when a dataset's take their place."""
    note = _attributes.note(attributes, "zarr") or {}
    kept = _attributes.noted("{}", "zarr", {key: value for key, value in note.items() if key == "format"})
    return _attributes.noted(kept, "files", _attributes.note(attributes, "files") or {})


def outermost_new_group(tx: Transaction, group: str) -> str:
    """The outermost group that a write to `group` will create. `group` itself if the write creates none."""
    around = _convert.groups_around([f"{group}/"])
    return next((name for name in around if not (tx._native.names(name, 1) or tx._native.groups(name))), group)


def set_format(tx: Transaction, groups: Iterable[str], version: int) -> None:
    """Has the Zarr store show some groups in that format. A group without a note follows the one around it."""
    for group in sorted(groups):
        around = (tx._native.group_attributes(name) for name in _convert.groups_around([f"{group}/"]))
        formats = [note["format"] for text in around if "format" in (note := _attributes.note(text, "zarr") or {})]
        shown = formats[-1] if formats else 3
        if version != shown:
            attributes = tx._native.group_attributes(group)
            note = (_attributes.note(attributes, "zarr") or {}) | {"format": version}
            tx._native.set_attributes(group, _attributes.noted(attributes, "zarr", note), True)
