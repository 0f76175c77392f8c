"""Writing."""

import json
import math
import operator
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, Self, Unpack

import numpy as np

from ndlake import _attributes, _background, _cells, _convert, _dicts, _displacing, _indexing, _notes, _sparse, _sql
from ndlake._convert import Storing
from ndlake._dicts import NOTE
from ndlake._handle import Handle
from ndlake._joining import Variable, Way
from ndlake._tensor import Tensor
from ndlake._version import Version
from ndlake._writable import WritableTensor
from ndlake.errors import Error, InvalidError, NotFoundError


def _label(value: Any) -> str:
    """As the command line takes it."""
    value = value[()] if isinstance(value, np.ndarray) else value
    if isinstance(value, timedelta):
        value = np.timedelta64(getattr(value, "asm8", value))
    if isinstance(value, np.datetime64):
        # With a time of day, since a bare date stands for the whole day.
        value = value + np.timedelta64(0, "s")
    if isinstance(value, bytes):
        return value.decode()
    return value.isoformat() if hasattr(value, "isoformat") else str(value)


def _storing(name: str, options: Storing, dtype: str) -> Any:
    fill = options.get("fill")
    if isinstance(fill, float | np.floating) and _cells.dtype_named(dtype).kind in "biu" and not fill.is_integer():
        raise InvalidError(f"tensor {name!r}: {dtype} cannot hold the fill value {fill}")
    return _convert.storing(options, dtype)


def _prepared(name: str, value: Any, options: Storing) -> tuple[str, _cells.Data, Any]:
    try:
        data = _sparse.data(value)
    except ValueError as error:
        raise InvalidError(f"tensor {name!r}: {error}") from None
    fill = _sparse.own_fill(value)
    if fill is not None and options.get("fill") is None:
        options = options | Storing(fill=fill)
    storing = _storing(name, options, data.dtype)
    if fill is not None and not _sparse.is_filled_with(value, storing["fill"], _cells.dtype_named(data.dtype)):
        raise InvalidError(f"tensor {name!r}: the sparse array is filled with {fill}, and not with {options['fill']}")
    return name, data, storing


class Transaction:
    """Changes that become one version when the `with` block ends, or nothing if it raises."""

    _is_open = False

    def __init__(
        self, handle: Handle, branch: str, base: int | None, message: str = "", idempotency_key: str | None = None
    ) -> None:
        native = handle._native.begin(branch, base)
        self._native = native
        self._handle = handle
        self._branch = branch
        self._base = native.base()
        self._message = message
        #: What adapters remember for as long as it lives.
        self._adapters: dict[str, Any] = {}
        #: The version that an earlier commit with the same idempotency key made.
        self.already_committed: int | None = None if idempotency_key is None else native.set_key(idempotency_key)
        #: Set by the commit.
        self.version: Version | None = None
        self._is_open = True
        self._failed_half_way = False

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
        _background.wait_for_saves(self._handle.location)
        self._end()
        self.version = Version._of(json.loads(self._native.commit(self._message)))
        return self.version

    def _commit_in_turn(self, work: Callable[[], object]) -> Version:
        """Does `work` and commits it. After a conflict, it does both again on top of the winner's version."""
        while True:
            work()
            _background.wait_for_saves(self._handle.location)
            self._end()
            if (fields := self._native.commit_or_begin_again(self._message)) is not None:
                self.version = Version._of(json.loads(fields))
                return self.version
            self._is_open = True
            self._base = self._native.base()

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

    def sql(self, query: str, params: _sql.Parameters = None, *, tables: _sql.Tables = None) -> Any:
        """`Lake.sql` inside the transaction: a query sees the changes so far, and a statement adds to them."""
        return _sql.as_table(self._native.sql(_sql.request(query, params, tables)))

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
        """Create or replace a tensor with an array of NumPy, PyTorch, SciPy or pydata/sparse."""
        self._native.write(*_prepared(name, value, options))
        _notes.set_form(self._native, name, _sparse.form_of(value) if _cells.is_sparse(value) else _sparse.DENSE)

    def _append(self, values: Mapping[str, Any], axis: int | str) -> None:
        variables = []
        for name, value in values.items():
            try:
                stored = self[name]
            except NotFoundError:
                stored = None
            # Dates and durations are converted by the units of the tensor.
            is_time = getattr(getattr(value, "dtype", None), "kind", None) in ("M", "m")
            cells = _prepared(name, value, {})[1] if stored is None or is_time else stored._data(value)
            dims = None
            if stored is None and isinstance(axis, str):
                dims = [axis, *(f"{name.rpartition('/')[2]}_d{other}" for other in range(1, np.ndim(value)))]
            variables.append(Variable(name, cells, _convert.storing({"dims": dims}, cells.dtype)))
        notes, _ = self._native.join(variables, Way([("extend", str(axis))]))
        for note in notes:
            warnings.warn(note, stacklevel=5)

    def _write_all(self, values: Iterable[tuple[str, Any]]) -> None:
        """Dense ones go in batches, which keep all cores busy. Those from a GPU are copied a batch at a time."""
        batch: list[tuple[str, _cells.Data, Any]] = []
        size = 0
        for name, value in values:
            if _cells.is_sparse(value):
                self.write(name, value)
                continue
            batch.append(_prepared(name, value, {}))
            size += batch[-1][1].values.nbytes
            if size >= 128 << 20:
                self._write_dense(batch)
                batch = []
                size = 0
        self._write_dense(batch)

    def _write_dense(self, batch: list[tuple[str, _cells.Data, Any]]) -> None:
        self._native.write_dense(batch)
        for name, _, _ in batch:
            _notes.set_form(self._native, name, _sparse.DENSE)

    def create(self, name: str, shape: Sequence[int], dtype: Any, **options: Unpack[Storing]) -> WritableTensor:
        """Create or replace a tensor whose cells all hold the fill value."""
        self._native.create(name, _cells.name_of(dtype), shape, _storing(name, options, _cells.name_of(dtype)))
        _notes.set_form(self._native, name, None)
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
        dicts = {prefix[:-1] for prefix in flat.groups if prefix != flat.root}
        before = {prefix: self._native.group_attributes(prefix) for prefix in flat.groups}
        entries = {prefix: _displacing.entries(text) for prefix, text in before.items()}
        was_saved = {prefix + key for prefix, own in entries.items() for key in own} & {*dicts, *flat.tensors}
        tensors, groups = _displacing.displaced(self._native, flat, replace)
        for name in tensors:
            del self[name]
        for name in groups:
            self._forget_group(name)
        ties = flat.ties()
        self._write_all((name, value) for name, (value, _, _) in flat.tensors.items() if name not in ties)
        for name, (value, kind, note) in flat.tensors.items():
            if name in ties and self._can_share(ties[name], name):
                self._share(ties[name], name)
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

    def _share(self, first: str, name: str) -> None:
        """A copy that does not take over the first one's place in a distributed checkpoint."""
        try:
            own = _attributes.note(self._native.attributes(name), _notes.DCP)
        except NotFoundError:
            own = None
        self.copy(first, name)
        attributes = self._native.attributes(name)
        if _attributes.note(attributes, _notes.DCP) != own:
            self._native.set_attributes(name, _attributes.noted(attributes, _notes.DCP, own or {}), False)

    def _can_share(self, first: str, name: str) -> bool:
        """Not if either has attributes, a codec or a tolerance of its own, or if there is little to gain."""

        def description(own: str) -> Any:
            return (tensor := self[own]).attrs, tensor.dims, tensor.chunks, tensor._fill, self._native.codec(own)

        if math.prod(self[first].shape) < 1024 or self._native.has_tolerance(first):
            return False
        try:
            return description(name) == description(first) and not self._native.has_tolerance(name)
        except NotFoundError:
            return not self[first].attrs and self._native.codec(first) == "auto"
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
        upsert: str | None = None,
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
        if not files:
            raise InvalidError("give at least one file to import")
        if "fill" in options:
            raise InvalidError("an import takes its fill values from the files")
        if link and like is not None:
            raise InvalidError("linked cells stay in their files, so they cannot be stored like others")
        paths, storing = [os.fspath(file) for file in files], _convert.storing(options, "float64")
        ways = {"append": append, "stack": stack, "region": region, "insert": insert, "upsert": upsert}
        joining = (Way([*ways.items(), ("add", "" if add else None)]), keep_last)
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
        mask = None
        if steps is not None and (given := np.asarray(steps)).dtype == bool:
            if given.ndim != 1:
                raise InvalidError(f"a mask of shape {given.shape} does not fit the steps of one dimension")
            mask, steps = given.tolist(), None
        if keep_last is not None and keep_last < 0:
            raise InvalidError(f"keep_last is a number of steps, not {keep_last}")
        terms = None if steps is None else _indexing.basic(steps) or [*map(operator.index, np.ravel(steps))]  # type: ignore[arg-type]
        texts = None if labels is None else [_label(label) for label in np.ravel(labels)]
        limit = None if before is None else _label(before)
        self._native.drop_steps(group, dim, (terms, mask, texts, limit, keep_last))

    def group_attrs(self, group: str = "") -> dict[str, Any]:
        """The attributes of a group with the changes so far."""
        return _attributes.from_json(self._native.group_attributes(group))

    def set_group_attrs(self, group: str, attrs: Mapping[str, Any]) -> None:
        """Replace all attributes of a group. The root's name is empty."""
        self._native.set_users_attributes(group, _attributes.to_json(attrs), True)

    def _forget_group(self, group: str) -> None:
        """Removes a group's attributes and notes. It is then gone, unless it has tensors."""
        self._native.set_attributes(group, "{}", True)

    def __repr__(self) -> str:
        state = "open" if self._is_open else f"committed as version {self.version.number}" if self.version else "ended"
        return f"<ndlake.Transaction on {self._branch} of {self._handle.location!r}, {state}>"
