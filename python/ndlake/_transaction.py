"""Writing."""

import json
import math
import operator
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Self, Unpack

import numpy as np

from ndlake import _attributes, _cells, _convert, _dicts, _indexing
from ndlake._convert import Storing
from ndlake._dicts import NOTE
from ndlake._handle import Handle
from ndlake._tensor import Tensor
from ndlake._version import Version
from ndlake._writable import WritableTensor
from ndlake.errors import Error, InvalidError, NotFoundError


def _label(value: Any) -> str:
    """As the command line takes it."""
    value = value[()] if isinstance(value, np.ndarray) else value
    return value.isoformat() if hasattr(value, "isoformat") else str(value)


def _prepared(name: str, value: Any, options: Storing) -> tuple[str, _cells.Data, Any]:
    try:
        data = _cells.data(value)
    except ValueError as error:
        raise InvalidError(f"tensor {name!r}: {error}") from None
    return name, data, _convert.storing(options, data.dtype)


class Transaction:
    """Changes that become one version when the `with` block ends, or nothing if it raises."""

    _is_open = False

    def __init__(
        self, handle: Handle, branch: str, base: int | None, message: str = "", idempotency_key: str | None = None
    ) -> None:
        native = handle._native.begin(branch, base)
        self._native, self._handle, self._branch, self._base, self._message = (
            native,
            handle,
            branch,
            native.base(),
            message,
        )
        #: What adapters remember for as long as it lives.
        self._adapters: dict[str, Any] = {}
        #: The version that an earlier commit with the same idempotency key made.
        self.already_committed: int | None = None if idempotency_key is None else native.set_key(idempotency_key)
        #: Set by the commit.
        self.version: Version | None = None
        self._is_open, self._failed_half_way = True, False

    def _end(self) -> None:
        self._is_open = False
        if self._failed_half_way:
            self._native.abort()
            raise InvalidError(
                "the transaction cannot commit, since a save() or another write of many tensors in it has failed"
            )

    @contextmanager
    def _as_one(self) -> Iterator[None]:
        """Half a checkpoint or dataset must not become a version."""
        try:
            yield
        except BaseException:
            self._failed_half_way = True
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if failure is not None:
            self.abort()
        elif self._is_open:
            self.commit()

    def __del__(self) -> None:
        if self._is_open and not self._native.is_inherited():
            warnings.warn("a transaction was dropped without a commit; use it in a `with` block", stacklevel=2)

    def commit(self) -> Version:
        """Make the changes one durable version, as the end of the `with` block does."""
        self._end()
        self.version = Version._of(json.loads(self._native.commit(self._message)))
        return self.version

    def abort(self) -> None:
        """Drop the changes."""
        self._is_open = False
        self._native.abort()

    def stage(self) -> bytes:
        """Upload everything and commit nothing. Returns a receipt for another transaction to `absorb`."""
        self._end()
        return self._native.stage()

    def absorb(self, receipt: bytes) -> None:
        """Add a worker's staged changes."""
        self._native.absorb(receipt)

    def keys(self) -> list[str]:
        """The names of the tensors with the changes so far, sorted."""
        return self._native.names()

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __getitem__(self, name: str) -> WritableTensor:
        return WritableTensor(self._native, name)

    def __setitem__(self, name: str, value: Any) -> None:
        self.write(name, value)

    def __delitem__(self, name: str) -> None:
        self._native.remove(name)

    def write(self, name: str, value: Any, **options: Unpack[Storing]) -> None:
        """Create or replace a tensor with a NumPy array, a PyTorch tensor or a SciPy sparse array."""
        self._native.write(*_prepared(name, value, options))

    def _write_all(self, values: Iterable[tuple[str, Any]]) -> None:
        """Dense ones go in batches, which keep all cores busy. Those from a GPU are copied a batch at a time."""
        batch: list[tuple[str, _cells.Data, Any]] = []
        size = 0
        for name, value in values:
            one = _prepared(name, value, {})
            if one[1].coords is not None:
                self._native.write(*one)
                continue
            batch.append(one)
            if (size := size + one[1].values.nbytes) >= 128 << 20:
                self._native.write_dense(batch)
                batch, size = [], 0
        self._native.write_dense(batch)

    def create(self, name: str, shape: Sequence[int], dtype: Any, **options: Unpack[Storing]) -> WritableTensor:
        """Create or replace a tensor whose cells all hold the fill value."""
        self._native.create(name, _cells.name_of(dtype), shape, _convert.storing(options, _cells.name_of(dtype)))
        return self[name]

    def save(
        self,
        values: Mapping[Any, Any],
        *,
        group: str = "",
        replace: bool = False,
        like: Version | int | str | None = None,
    ) -> None:
        """Write a dict of arrays, such as a state dict. With `replace`, the group's other tensors are removed.

        Nested dicts become groups. What is neither numbers nor an array becomes its group's attribute.
        `like` is a group or a version whose tensors of the same names are the bases of deltas.
        """
        with self._as_one(), self._like(group, like):
            self._save(_dicts.Flat(values, _convert.prefix(group)), replace)

    @contextmanager
    def _like(self, group: str, like: Version | int | str | None) -> Iterator[None]:
        self._native.write_like(group, _convert.like(like))
        try:
            yield
        finally:
            with suppress(Error):
                self._native.write_like(group, None)

    def _save(self, flat: _dicts.Flat, replace: bool) -> None:
        self._native.keep_bases()
        # What a key stood for before goes, if it now stands for another kind of thing.
        settings = {prefix + key for prefix, (own, _) in flat.groups.items() for key in own}
        dicts = {prefix[:-1] for prefix in flat.groups if prefix != flat.root}
        before = {prefix: self._native.group_attributes(prefix) for prefix in flat.groups}
        entries = {prefix: (_attributes.note(text, NOTE) or {}).get("entries", {}) for prefix, text in before.items()}
        was_saved = {prefix + key for prefix, own in entries.items() for key in own} & {*dicts, *flat.tensors}
        if (hiding := settings | was_saved) or replace or dicts:
            for name in set(self.keys()) - set(flat.tensors):
                if (replace and name.startswith(flat.root)) or name in dicts or _dicts.is_within(name, hiding):
                    del self[name]
            for name in self._native.groups():
                if (replace and f"{name}/".startswith(flat.root)) or _dicts.is_within(name, settings):
                    self.set_group_attrs(name, {})
        ties = flat.ties()
        self._write_all((name, value) for name, (value, _, _) in flat.tensors.items() if name not in ties)
        for name, (value, kind, note) in flat.tensors.items():
            if name in ties and self._can_share(ties[name], name):
                self.copy(ties[name], name)
            elif name in ties:
                self.write(name, value)
            old = self._native.attributes(name)
            new = json.loads(_attributes.noted(old, NOTE, note))
            new = {key: item for key, item in new.items() if key != _dicts.PLAIN} | (
                {_dicts.PLAIN: kind} if kind else {}
            )
            if new != json.loads(old):
                self._native.set_attributes(name, json.dumps(new), False)
        for prefix, (own, note) in flat.groups.items():
            stored = json.loads("{}" if replace else before[prefix])
            kept = {
                key: old for key, old in stored.items() if prefix + key not in dicts and prefix + key not in was_saved
            }
            if others := {key: old for key, old in entries[prefix].items() if key in kept}:
                note = note | {"entries": others | note.get("entries", {})}
            self._native.set_attributes(
                prefix, _attributes.noted(_attributes.overlaid(json.dumps(kept), own), NOTE, note), True
            )

    def _can_share(self, first: str, name: str) -> bool:
        """Not if either has attributes or a tolerance of its own, or if there is little to gain."""

        def description(own: str) -> Any:
            return (tensor := self[own]).attrs, tensor.dims, tensor.chunks, tensor._fill

        if math.prod(self[first].shape) < 1024 or self._native.has_tolerance(first):
            return False
        try:
            return description(name) == description(first) and not self._native.has_tolerance(name)
        except NotFoundError:
            return not self[first].attrs
        except ValueError:
            return False

    def import_files(
        self,
        *files: str | os.PathLike[str],
        prefix: str = "",
        replace: bool = False,
        append: str | None = None,
        stack: str | None = None,
        region: str | None = None,
        insert: str | None = None,
        add: bool = False,
        keep_last: int | None = None,
        coordinates: bool | None = None,
        strict: bool = False,
        follow_links: bool = False,
        link: bool = False,
        like: Version | int | str | None = None,
        **options: Unpack[Storing],
    ) -> None:
        """Write the tensors of some files, as `ndlake import` does. The files give the fill value."""
        if "fill" in options:
            raise InvalidError("an import takes its fill values from the files")
        if link and like is not None:
            raise InvalidError("linked cells stay in their files, so they cannot be stored like others")
        paths, storing = [os.fspath(file) for file in files], _convert.storing(options, "float64")
        joining = ((append, stack, region, insert), add, keep_last)
        with self._like(prefix, like):
            texts = self._native.import_files(
                paths, (prefix, replace), joining, (coordinates, strict, follow_links, link), storing
            )
        for text in texts:
            warnings.warn(text, stacklevel=2)

    def copy(self, source: str | Tensor, to: str) -> None:
        """Copy a tensor, given by name or from any version, without storing a cell twice."""
        if isinstance(source, Tensor):
            self._native.copy_from(source._native, to)
        else:
            self._native.copy(source, to, False)

    def rename(self, name: str, to: str) -> None:
        """Rename a tensor, replacing any of the new name."""
        self._native.copy(name, to, True)

    def drop(
        self,
        dim: str,
        steps: int | slice | Sequence[int] | None = None,
        *,
        labels: Any = None,
        before: Any = None,
        keep_last: int | None = None,
        group: str = "",
    ) -> None:
        """Drop steps of a dimension from a tensor, or from all tensors of a group that have it.

        Give their indices, their `labels`, a label that they lie `before`, or how many of the last ones to keep.
        """
        if isinstance(steps, np.ndarray | list) and np.asarray(steps).dtype == bool:
            steps = np.flatnonzero(steps).tolist()
        if keep_last is not None and keep_last < 0:
            raise InvalidError(f"keep_last is a number of steps, not {keep_last}")
        terms = None if steps is None else _indexing.basic(steps) or [*map(operator.index, np.ravel(steps))]  # type: ignore[arg-type]
        texts = None if labels is None else [_label(label) for label in np.ravel(labels)]
        self._native.drop_steps(group, dim, (terms, texts, None if before is None else _label(before), keep_last))

    def group_attrs(self, group: str = "") -> dict[str, Any]:
        """The attributes of a group with the changes so far."""
        return _attributes.from_json(self._native.group_attributes(group))

    def set_group_attrs(self, group: str, attrs: Mapping[str, Any]) -> None:
        """Replace all attributes of a group. The root's name is empty."""
        self._native.set_attributes(group, _attributes.to_json(attrs), True)

    def __repr__(self) -> str:
        state = "open" if self._is_open else f"committed as version {self.version.number}" if self.version else "ended"
        return f"<ndlake.Transaction on {self._branch} of {self._handle.location!r}, {state}>"
