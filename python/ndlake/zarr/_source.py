"""One interface for reading from a snapshot or from a transaction."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ndlake import _cells
from ndlake._snapshot import Snapshot
from ndlake._transaction import Transaction

#: A slice for each axis, and then `...`, so that indexing gives an array also at rank 0.
Box = tuple[Any, ...]


class Described(NamedTuple):
    """What the store needs to know of a tensor, apart from its cells."""

    dtype: str
    shape: tuple[int, ...]
    fill: bytes
    #: Empty unless the axes have names of their own.
    dims: tuple[str, ...]
    #: None unless the tensor is dense.
    chunks: tuple[int, ...] | None
    #: The JSON text as it is stored, with the hidden attributes.
    attributes: str


def _in_transaction(tx: Transaction, name: str) -> Described | None:
    if not tx._native.has(name):
        return None
    dtype, shape, fill, dims, names_axes, layout, chunks = tx._native.basics(name)
    return Described(
        dtype=dtype,
        shape=tuple(shape),
        fill=fill,
        dims=tuple(dims) if names_axes else (),
        chunks=tuple(chunks or ()) if layout == "ftsf" else None,
        attributes=tx._native.attributes(name),
    )


def _in_snapshot(snapshot: Snapshot, name: str) -> Described | None:
    if name not in snapshot:
        return None
    tensor = snapshot[name]
    return Described(
        dtype=_cells.name_of(tensor.dtype),
        shape=tensor.shape,
        fill=tensor._native.fill(),
        dims=tuple(tensor._description["dims"] or ()),
        chunks=tensor.chunks if tensor.layout == "ftsf" else None,
        attributes=tensor._native.attributes(),
    )


class Source:
    def __init__(self, owner: Snapshot | Transaction) -> None:
        self.owner = owner

    def names(self, group: str, count: int | None = None) -> list[str]:
        """The names of the tensors within a group, or the first `count` of them."""
        return self.owner._native.names(group, count)

    def groups(self, top: str) -> list[str]:
        """The names of the group `top` and of those within it, as far as they have attributes."""
        if isinstance(self.owner, Transaction):
            return self.owner._native.groups(top)
        return [name for name, _ in json.loads(self.owner._native.groups(top))]

    def group_attributes(self, group: str) -> str:
        return self.owner._native.group_attributes(group)

    def describe(self, name: str) -> Described | None:
        """A tensor's description, or None if there is no such tensor."""
        if isinstance(self.owner, Transaction):
            return _in_transaction(self.owner, name)
        return _in_snapshot(self.owner, name)

    def read(self, name: str, box: Box) -> np.ndarray:
        cells: Any = self.owner[name][box]
        return cells

    def fits(self, name: str, width: int) -> bool:
        """Whether no text in a tensor is longer than `width`."""
        if isinstance(self.owner, Snapshot) and self.owner[name]._native.longest_text() <= width:
            return True
        return all(len(text) <= width for text in self.read(name, (...,)).ravel().tolist())

    def stored_regions(self, name: str) -> Sequence[tuple[Sequence[int], Sequence[int]]]:
        """The origin and the extent of each part of a tensor that has stored cells."""
        if isinstance(self.owner, Transaction):
            return self.owner._native.stored_regions(name)
        return self.owner[name]._native.stored_regions()
