"""A snapshot and a transaction, read alike."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ndlake import _cells
from ndlake._snapshot import Snapshot
from ndlake._transaction import Transaction
from ndlake.errors import NotFoundError

#: A slice for each axis, and then `...`, so that indexing gives an array also at rank 0.
Box = tuple[Any, ...]


class Described(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    fill: bytes
    #: Empty unless the axes have names of their own.
    dims: tuple[str, ...]
    #: None unless it is dense.
    chunks: tuple[int, ...] | None
    #: As stored, with all notes.
    attributes: str


class Source:
    def __init__(self, owner: Snapshot | Transaction) -> None:
        self.owner = owner

    def names(self) -> list[str]:
        return self.owner.keys()

    def groups(self) -> list[str]:
        """Those that have attributes."""
        if isinstance(self.owner, Transaction):
            return self.owner._native.groups()
        return [name for name, _ in json.loads(self.owner._native.groups())]

    def group_attributes(self, group: str) -> str:
        return self.owner._native.group_attributes(group)

    def describe(self, name: str) -> Described | None:
        if isinstance(self.owner, Transaction):
            try:
                dtype, shape, fill, dims, is_named, layout, grid = self.owner._native.basics(name)
            except NotFoundError:
                return None
            chunks = tuple(grid or ()) if layout == "ftsf" else None
            return Described(
                dtype, tuple(shape), fill, tuple(dims * is_named), chunks, self.owner._native.attributes(name)
            )
        if name not in self.owner:
            return None
        tensor = self.owner[name]
        dims, chunks = tensor._description["dims"] or [], tensor.chunks if tensor.layout == "ftsf" else None
        return Described(
            _cells.name_of(tensor.dtype),
            tensor.shape,
            tensor._native.fill(),
            tuple(dims),
            chunks,
            tensor._native.attributes(),
        )

    def read(self, name: str, box: Box) -> np.ndarray:
        cells: Any = self.owner[name][box]
        return cells

    def fits(self, name: str, width: int) -> bool:
        """Whether no text is longer."""
        if isinstance(self.owner, Snapshot) and self.owner[name]._native.longest_text() <= width:
            return True
        return all(len(text) <= width for text in self.read(name, (...,)).ravel().tolist())

    def stored_regions(self, name: str) -> Sequence[tuple[Sequence[int], Sequence[int]]]:
        if isinstance(self.owner, Transaction):
            return self.owner._native.stored_regions(name)
        return self.owner[name]._native.stored_regions()
