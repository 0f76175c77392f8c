"""The notes that say how a tensor is loaded. They are not among the attributes that a caller sees or replaces."""

from ndlake import _attributes, _sparse
from ndlake._native import Transaction as NativeTransaction

#: The note on each tensor of a distributed checkpoint.
DCP = "dcp"


def set_form(tx: NativeTransaction, name: str, form: _sparse.Form | None) -> None:
    """Records what kind of array a tensor was written from. A dense array in a dense layout needs no note."""
    if form == _sparse.DENSE:
        *_, layout, _ = tx.basics(name)
        if layout == "ftsf":
            form = None
    attributes = tx.attributes(name)
    if _attributes.note(attributes, _sparse.NOTE) != form:
        tx.set_attributes(name, _attributes.noted(attributes, _sparse.NOTE, form or {}), False)
