"""A lake at one version."""

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

from ndlake import _attributes, _cells, _convert, _display, _follow, _nesting
from ndlake._convert import When
from ndlake._handle import Handle, Reopened
from ndlake._native import Snapshot as NativeSnapshot
from ndlake._native import local_path
from ndlake._sql import Queries
from ndlake._tensor import Tensor
from ndlake._version import Version
from ndlake.errors import InvalidError, NotFoundError

Item = TypeVar("Item")
Result = TypeVar("Result")
_READERS = 16


class Snapshot(Reopened[NativeSnapshot], Queries):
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

    def load(
        self,
        group: str = "",
        *,
        torch: bool = False,
        nested: bool = False,
        into: Mapping[Any, Any] | None = None,
        since: When | None = None,
    ) -> dict[Any, Any]:
        """A group's tensors as NumPy arrays or PyTorch tensors, by their names inside it.

        `nested` undoes `save`: groups become dicts that have their attributes too, and each value has its type again.
        `into` has arrays or tensors to fill in place. Of those that hold the version `since`, only deltas are fetched.
        """
        prefix = _convert.prefix(group)
        if into is not None:
            old = (
                self if since is None else Snapshot(self._handle, self._handle._native.at(_convert.when(since, "main")))
            )
            pairs = [(self[name], target) for name, target in _follow.targets(into, prefix)]
            for tensor, target in pairs:
                _follow.check(tensor, target)
            self._side_by_side(
                lambda pair: _follow.update(*pair, old[pair[0].name] if pair[0].name in old else pair[0]), pairs
            )
            return into if isinstance(into, dict) else dict(into)
        if since is not None:
            raise InvalidError("since says which version the tensors of into hold; give those too")
        names = [name for name in self.keys() if name.startswith(prefix)]

        def read(name: str) -> tuple[np.ndarray, str] | None:
            """None for a file that came with a model."""
            text = (tensor := self[name])._native.attributes()
            return None if "_ndlake:file" in json.loads(text) else (tensor[...], text)

        found_all = zip(names, self._side_by_side(read, names), strict=True)
        tensors = {name.removeprefix(prefix): own for name, own in found_all if own is not None}
        groups = {
            _convert.prefix(name).removeprefix(prefix).removesuffix("/"): json.dumps(attrs)
            for name, attrs in (json.loads(self._native.groups()) if nested else [])
            if _convert.prefix(name).startswith(prefix)
        }
        if nested:
            found = _nesting.Nest(tensors, groups, torch).built()
        else:
            found = {name: _cells.to_torch(cells) if torch else cells for name, (cells, _) in tensors.items()}
        if not found:
            raise NotFoundError(f"there is no tensor in the group {group!r} at version {self._number}")
        return found

    def _side_by_side(self, work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """On an object store, so that their round trips overlap."""
        if len(items) < 2 or local_path(self._handle.location) is not None:
            return [work(item) for item in items]
        pool = ThreadPoolExecutor(_READERS)
        try:
            return list(pool.map(work, items))
        finally:
            pool.shutdown(cancel_futures=True)

    def export(self, path: str | os.PathLike[str], pattern: str = "**") -> None:
        """Save a tensor, a group or what matches a pattern to a file, as `ndlake export` does."""
        self._native.export(pattern, os.fspath(path))

    def _queried(self) -> tuple[str, str | None]:
        return str(self._number), None

    def __repr__(self) -> str:
        return _display.text(*self._summary())

    def _repr_html_(self) -> str:
        return _display.html(*self._summary())

    def _summary(self, title: str = "") -> _display.Summary:
        names = self.keys()
        rows = [self[name]._row() for name in names[: _display.ROWS]]
        rows += [(f"and {len(names) - len(rows)} more",)] * (len(names) > len(rows))
        return f"{title or f'ndlake.Snapshot of {self._handle.location!r}'} at version {self._number}", rows
