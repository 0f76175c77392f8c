"""The notes that say how a tensor is loaded. They are not among the attributes that a caller sees or replaces."""

import json

from ndlake import _attributes, _sparse
from ndlake._native import Transaction as NativeTransaction

#: The note on each tensor of a distributed checkpoint.
DCP = "dcp"
_LASTING = {f"_ndlake:{name}" for name in (DCP, "file", "saved", _sparse.NOTE)}


def carried_over(old: str, new: str) -> str:
    """The JSON of new attributes, with the notes of the old ones."""
    return json.dumps({key: note for key, note in json.loads(old).items() if key in _LASTING} | json.loads(new))


def set_form(tx: NativeTransaction, name: str, form: _sparse.Form | None) -> None:
    """Records what kind of array a tensor was written from. A dense one in a dense layout needs no note."""
    if form == _sparse.DENSE and tx.basics(name)[5] == "ftsf":
        form = None
    attributes = tx.attributes(name)
    if _attributes.note(attributes, _sparse.NOTE) != form:
        tx.set_attributes(name, _attributes.noted(attributes, _sparse.NOTE, form or {}), False)
