"""A lake at one version."""

import json
import os
from collections.abc import Iterator
from typing import Any

from ndlake import _attributes, _cells, _convert, _dicts, _display
from ndlake._handle import Handle, Reopened
from ndlake._native import Snapshot as NativeSnapshot
from ndlake._tensor import Tensor
from ndlake._version import Version
from ndlake.errors import NotFoundError


def run_sql(handle: Handle, query: str, when: tuple[str, str | None]) -> Any:
    import pyarrow

    return pyarrow.RecordBatchReader.from_stream(handle._native.sql(query, when)).read_all()


class Snapshot(Reopened[NativeSnapshot]):
    """The tensors of one version, by name. It pickles with its version, and later commits do not change it."""

    def __init__(self, handle: Handle, native: NativeSnapshot) -> None:
        self._handle = handle
        self._made = native
        self._number: int = native.number()

    def _make(self) -> NativeSnapshot:
        return self._handle._native.at((str(self._number), None))

    @property
    def version(self) -> Version:
        return Version._of(json.loads(self._native.version()))

    def __getitem__(self, name: str) -> Tensor:
        return Tensor(self._handle, self._native.tensor(name))

    def __contains__(self, name: str) -> bool:
        try:
            return self[name] is not None
        except NotFoundError:
            return False

    def keys(self) -> list[str]:
        return self._native.names()

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __len__(self) -> int:
        return len(self.keys())

    def group_attrs(self, group: str = "") -> dict[str, Any]:
        return _attributes.from_json(self._native.group_attributes(group))

    def _groups(self) -> list[str]:
        """The root, and every group that has tensors or attributes or is around one that has."""
        return _convert.groups_around([*self.keys(), *(f"{name}/" for name, _ in json.loads(self._native.groups()))])

    def load(self, group: str = "", *, torch: bool = False, nested: bool = False) -> dict[Any, Any]:
        """A group's tensors as NumPy arrays or PyTorch tensors, by their names inside it.

        `nested` undoes `save`: groups become dicts that have their attributes too, digits become integer keys,
        and Python's own numbers come back as such.
        """

        def value(tensor: Tensor) -> Any:
            if kind := nested and tensor.attrs.get(_dicts.PLAIN):
                return _dicts.as_plain(tensor[...], kind)
            return _cells.to_torch(tensor[...]) if torch else tensor[...]

        prefix = _convert.prefix(group)
        flat = {name.removeprefix(prefix): value(self[name]) for name in self.keys() if name.startswith(prefix)}
        groups = [(_convert.prefix(name), attrs) for name, attrs in json.loads(self._native.groups())] if nested else []
        settings = [
            ([*inner.removeprefix(prefix).split("/")[:-1], key], value)
            for inner, attrs in groups
            for key, value in _attributes.from_json(json.dumps(attrs)).items()
            if inner.startswith(prefix)
        ]
        if not flat and not settings:
            raise NotFoundError(f"there is no tensor in the group {group!r} at version {self._number}")
        return _dicts.nest([*((name.split("/"), array) for name, array in flat.items()), *settings]) if nested else flat

    def export(self, path: str | os.PathLike[str], pattern: str = "**") -> None:
        """Save a tensor, a group or what matches a pattern to a file, as `ndlake export` does."""
        self._native.export(pattern, os.fspath(path))

    def sql(self, query: str) -> Any:
        """The query's result as a `pyarrow.Table`."""
        return run_sql(self._handle, query, (str(self._number), None))

    def __repr__(self) -> str:
        return _display.text(*self._summary())

    def _repr_html_(self) -> str:
        return _display.html(*self._summary())

    def _summary(self, title: str = "") -> _display.Summary:
        names = self.keys()
        rows = [self[name]._row() for name in names[: _display.ROWS]]
        rows += [(f"and {len(names) - len(rows)} more",)] * (len(names) > len(rows))
        return f"{title or f'ndlake.Snapshot of {self._handle.location!r}'} at version {self._number}", rows
