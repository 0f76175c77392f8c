"""`Snapshot`: a lake at one version."""

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from ndlake import _attributes, _cells, _convert, _display, _follow, _loading, _nesting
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
#: How many tensors are read at once from an object store.
_READERS = 16


class Snapshot(Reopened[NativeSnapshot], Queries):
    """A read-only view of a lake at one version. `Lake.at` and `Lake.head` make it.

    Later commits do not change a snapshot. It can be pickled, and the copy reads the same version.
    """

    def __init__(self, handle: Handle, native: NativeSnapshot) -> None:
        self._handle = handle
        self._made = native
        self._number: int = native.number()
        self._time: int = native.time()

    @classmethod
    def _numbered(cls, handle: Handle, number: int) -> "Snapshot":
        return cls(handle, handle.at(number))

    def _make(self) -> NativeSnapshot:
        return self._handle.at(self._number)

    @property
    def version(self) -> Version:
        """The `Version` that this snapshot shows."""
        return Version._from_json(self._native.version())

    def __getitem__(self, name: str) -> Tensor:
        """Get a tensor, without reading its cells.

        Args:
            name: The tensor's full name, such as "era/u".

        Returns:
            A `Tensor`.

        Raises:
            NotFoundError: This version has no such tensor.
        """
        return Tensor(self._handle, self._native.tensor(name))

    def __contains__(self, name: str) -> bool:
        """Return whether this version has a tensor of this name.

        Args:
            name: The tensor's full name.
        """
        return self._native.has(name)

    def keys(self) -> list[str]:
        """Return the sorted names of all tensors."""
        return self._native.names()

    def __iter__(self) -> Iterator[str]:
        """Iterate over the names that `keys` returns."""
        return iter(self.keys())

    def __len__(self) -> int:
        """Return the number of tensors."""
        return len(self.keys())

    def group_attrs(self, group: str = "") -> dict[str, Any]:
        """Get the attributes of a group.

        Args:
            group: The group's name. The default is the root.

        Returns:
            A new dict, which is empty if the group has no attributes or does not exist.
        """
        return _attributes.from_json(self._native.group_attributes(group))

    def _groups(self, top: str = "") -> list[str]:
        """Returns the root, every group in `top` that has tensors or attributes, and the groups around those."""
        with_attributes = [f"{name}/" for name, _ in json.loads(self._native.groups(top))]
        return _convert.groups_around([*self._native.names(top), *with_attributes])

    def load(
        self,
        group: str = "",
        *,
        torch: bool = False,
        nested: bool = False,
        into: Mapping[Any, Any] | None = None,
        since: When | None = None,
    ) -> dict[Any, Any]:
        """Read all tensors of a group, and of the groups within it, into memory.

        An array that was written sparse comes back sparse. SciPy's arrays are an exception: they come back dense if
        they fit the memory budget, unless you give `torch` or `nested`.

        Args:
            group: The group to read. The default is the whole lake.
            torch: Whether to return PyTorch tensors instead of NumPy arrays.
            nested: Whether to rebuild the dict that `save` was given. Groups become dicts that also hold their
                attributes, and keys and values get their types and their order back.
            into: A dict of dense arrays or PyTorch tensors to update in place, by their names inside the group. Only
                these tensors are read. With `torch`, all must be PyTorch tensors. `into` cannot go with `nested`.
            since: The version that the arrays of `into` hold now. Only the changes since that version are downloaded. A
                chunk that does not match that version is downloaded in full.

        Returns:
            A dict of arrays, by their names inside the group. With `into`, the dict has the arrays that you gave.

        Raises:
            NotFoundError: The group has no tensors, or lacks one that `into` names.
            InvalidError: An array of `into` has another shape or dtype than its tensor.

        Example:
            >>> lake = ndlake.open("lake")
            >>> first = lake.save({"w": np.zeros(3)}, group="model")
            >>> second = lake.save({"w": np.ones(3)}, group="model")
            >>> weights = lake.at(first).load("model")
            >>> weights
            {'w': array([0., 0., 0.])}
            >>> lake.at(second).load("model", into=weights, since=first)
            {'w': array([1., 1., 1.])}
        """
        prefix = _convert.prefix(group)
        if into is not None:
            if nested:
                raise InvalidError("into keeps its own keys and types, so it does not go with nested")
            self._load_into(list(_follow.targets(into, prefix)), since, torch)
            return into if isinstance(into, dict) else dict(into)
        if since is not None:
            raise InvalidError("since says which version the tensors of into hold; give those too")
        tensors = self._read_all(prefix, torch=torch, nested=nested)
        if nested:
            groups = _nesting.groups_within(self._native.groups(prefix), prefix)
            found = _nesting.Nest(tensors, groups, torch).built()
        else:
            found = {name: _loading.array(cells, torch=torch) for name, (cells, _) in tensors.items()}
        if not found:
            raise NotFoundError(
                f"there is no tensor in the group {group!r} at version {self._number}{self._advice(group)}"
            )
        return found

    def _advice(self, group: str) -> str:
        """What may have been meant by a group that has no tensor. It is empty, or begins with a semicolon."""
        if group and group in self:
            return f"; it is a tensor, so read it as lake[{group!r}][...]"
        groups = {name[:end] for name in self for end, letter in enumerate(name) if letter == "/"}
        alike = sorted(known for known in groups if known.lower() == group.lower().strip("/"))
        return f"; did you mean {alike[0]!r}?" if alike else ""

    def _read_all(self, prefix: str, *, torch: bool, nested: bool) -> dict[str, tuple[_loading.Cells, str]]:
        """Returns the cells and the attributes' JSON of each tensor under `prefix`, without a model's files."""

        def read(name: str) -> tuple[_loading.Cells, str] | None:
            tensor = self[name]
            if _loading.is_file(tensor):
                return None
            return _loading.read(tensor, torch=torch, nested=nested), tensor._native.attributes()

        names = self._native.names(prefix)
        results = zip(names, self._side_by_side(read, names), strict=True)
        return {name.removeprefix(prefix): result for name, result in results if result is not None}

    def _held(self, since: When) -> "Snapshot":
        """Returns the version that the arrays of `load(into=...)` hold.

        If that version has expired, this snapshot stands in, and the hashes of chunks alone say what to fetch.
        """
        when = _convert.when(since, "main")
        try:
            return Snapshot(self._handle, self._handle._native.at(when))
        except NotFoundError:
            name = when[0]
            has_expired = name.isdecimal() and 0 < int(name) < self._number
            if has_expired:
                return self
            raise

    def _load_into(self, targets: list[tuple[str, Any]], since: When | None, torch: bool) -> None:
        old = self if since is None else self._held(since)
        updates = []
        for name, target in targets:
            if torch and not _cells.is_instance(target, "torch", "Tensor"):
                raise InvalidError(f"the NumPy array for {name!r} is filled in place, and cannot become a tensor")
            tensor = self[name]
            updates.append(_follow.Update(tensor, old[name] if name in old else tensor, target))
        self._side_by_side(_follow.run, _follow.independent(updates))

    def _side_by_side(self, work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """Maps `work` over `items`. On an object store it uses threads, so that the round trips overlap."""
        if len(items) < 2 or local_path(self._handle.location) is not None:
            return [work(item) for item in items]
        pool = ThreadPoolExecutor(_READERS)
        try:
            return list(pool.map(work, items))
        finally:
            pool.shutdown(cancel_futures=True)

    def export(self, path: str | os.PathLike[str], pattern: str = "**", *, rows: str = "cells") -> None:
        """Save whole tensors to a file, as the command `ndlake export` does.

        Args:
            path: The file to write. Its extension chooses the format, such as `.npz`, `.safetensors`, `.zarr`, `.nc`,
                `.h5` or `.parquet`. A model that was imported from a folder can be exported to a folder.
            pattern: The name of a tensor or a group, or a pattern in which `*` stays inside one part of a name and `**`
                crosses parts. The default is all tensors. A group's own name is left out of the names in the file.
            rows: What a row of a `.parquet` file is. "cells" gives one for each cell. "vectors" gives one for each
                step of the first axis, with its index and its cells as nested lists.

        Raises:
            InvalidError: No tensor matches, or the format cannot hold the tensors.
        """
        self._native.export(pattern, os.fspath(path), _convert.are_vectors(rows))

    def _queried(self) -> tuple[str, str | None]:
        return str(self._number), None

    def __repr__(self) -> str:
        return _display.text(*self._summary())

    def _repr_html_(self) -> str:
        return _display.html(*self._summary())

    def _summary(self, title: str = "") -> _display.Summary:
        names = self.keys()
        rows = [self[name]._row() for name in names[: _display.ROWS]]
        if len(names) > len(rows):
            rows.append((f"and {len(names) - len(rows)} more",))
        title = title or f"ndlake.Snapshot of {self._handle.location!r}"
        return f"{title} at version {self._number}", rows
