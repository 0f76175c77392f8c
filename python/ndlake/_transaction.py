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
    """A set of changes that become one version together. `Lake.commit` makes it.

    Use a transaction in a `with` block. It commits when the block ends, and changes nothing if the block raises. Reads
    through the transaction see its changes so far. A transaction belongs to the process that began it.

    If `save`, `sql`, `import_files` or `ndlake.xarray.write` fails half-way, the transaction can no longer commit, even
    if you catch the error.

    Attributes:
        version: The `Version` that the commit made, or None before the commit.
        already_committed: The number of the version that an earlier commit with the same idempotency key made, or None.
            If it is set you can skip the work, since this transaction will make no version.

    Example:
        >>> lake = ndlake.open("lake")
        >>> with lake.commit("first readings") as tx:
        ...     tx["temps"] = np.zeros(4)
        ...     tx["temps"][1:3] = 5
        >>> lake["temps"][...]
        array([0., 5., 5., 0.])
    """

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
        """Make the changes one durable version, and end the transaction. The end of a `with` block calls this.

        Returns:
            The new `Version`. If `already_committed` is set, the earlier commit's version.

        Raises:
            ConflictError: Another writer changed the same chunks, or something that they depend on, since the
                transaction began. Do the work again in a new transaction.
            OutcomeUnknownError: The store failed at a moment when the commit may have landed.
        """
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
        """Drop the changes, and end the transaction."""
        self._is_open = False
        self._native.abort()

    def stage(self) -> bytes:
        """Upload the changes without committing them, and end the transaction.

        Staging lets many workers write one version. Each worker stages its own chunks, and a coordinator passes all
        their receipts to `absorb` and commits. The workers must write different chunks, and must agree on the
        description of each tensor.

        Returns:
            A receipt, as bytes that can be sent to another process.

        Example:
            >>> def work(row):
            ...     tx = ndlake.open("lake").commit()
            ...     tx.create("grid", (2, 3), "int64", chunks=(1, 3))[row] = row + 1
            ...     return tx.stage()
            >>> lake = ndlake.open("lake")
            >>> with lake.commit("all rows") as tx:
            ...     for receipt in map(work, range(2)):
            ...         tx.absorb(receipt)
            >>> lake["grid"][:, 0]
            array([1, 2])
        """
        self._end()
        return self._native.stage()

    def absorb(self, receipt: bytes) -> None:
        """Add the changes that a worker has staged to this transaction.

        Args:
            receipt: The bytes that the worker's `stage` returned.

        Raises:
            ConflictError: The worker changed a chunk that this transaction or another receipt has changed too.
        """
        self._native.absorb(receipt)

    def sql(self, query: str, params: _sql.Parameters = None, *, tables: _sql.Tables = None) -> Any:
        """Run SQL inside the transaction. A query sees the changes so far, and a statement adds to them.

        Args:
            query: The SQL text.
            params: The values of the placeholders, as in `Lake.sql`.
            tables: Further tables for the query, as in `Lake.sql`.

        Returns:
            A `pyarrow.Table`.
        """
        return _sql.as_table(self._native.sql(_sql.request(query, params, tables)))

    def keys(self) -> list[str]:
        """Return the sorted names of all tensors, with the changes so far."""
        return self._native.names()

    def __iter__(self) -> Iterator[str]:
        """Iterate over the names that `keys` returns. `name in tx` works too."""
        return iter(self.keys())

    def __getitem__(self, name: str) -> WritableTensor:
        """Get a tensor in order to read or change parts of it.

        Args:
            name: The tensor's full name.

        Returns:
            A `WritableTensor`.

        Raises:
            NotFoundError: There is no such tensor.
        """
        return WritableTensor(self._native, name)

    def __setitem__(self, name: str, value: Any) -> None:
        """Create or replace a whole tensor. This is `write` without options.

        Args:
            name: The tensor's full name.
            value: A dense or sparse array of NumPy, PyTorch, SciPy or pydata/sparse.
        """
        self.write(name, value)

    def __delitem__(self, name: str) -> None:
        """Remove a tensor. Earlier versions keep it.

        Args:
            name: The tensor's full name.

        Raises:
            NotFoundError: There is no such tensor.
        """
        self._native.remove(name)

    def write(self, name: str, value: Any, **options: Unpack[Storing]) -> None:
        """Create or replace a whole tensor, and say how to store it.

        Args:
            name: The tensor's full name, such as "era/u".
            value: A dense or sparse array of NumPy, PyTorch, SciPy or pydata/sparse. If a sparse array lists a
                coordinate more than once, the values are summed.
            **options: How to store the tensor. An option that you leave out stays as in the tensor that is replaced.
                - `layout`: "ftsf" for dense chunks, "bsgs" for sparse blocks of clustered cells, "csf" for scattered
                  cells, or "auto" to choose by looking at the cells. By default a new tensor is dense or sparse as
                  `value` is.
                - `chunks`: The shape of a chunk or a block. A dense chunk has about 1 MiB by default.
                - `axis_order`: For "csf", the numbers of the axes from the outermost to the innermost.
                - `dims`: A name for each axis.
                - `fill`: The value of cells that were never written, which a sparse layout does not store. The default
                  is 0.
                - `codec`: "auto", the default, picks the smallest lossless encoding for each chunk. "raw" stores bare
                  cells and no deltas. "open" stores numbers that other engines can read with plain SQL.
                - `tolerance`: How far each stored float may be from the one that is written, now and in later writes. A
                  tolerance saves space. By default, or with 0, every bit is kept.
                - `attrs`: A dict of attributes, as in `WritableTensor.set_attrs`.

        Example:
            >>> lake = ndlake.open("lake")
            >>> with lake.commit() as tx:
            ...     tx.write("temps", np.zeros((4, 20)), dims=["t", "x"], chunks=(1, 20), attrs={"units": "K"})
            >>> temps = lake["temps"]
            >>> temps.dims, temps.chunks, temps.attrs
            (('t', 'x'), (1, 20), {'units': 'K'})
        """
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
        """Create or replace a tensor whose cells all hold the fill value. No cells are stored until you write some.

        Args:
            name: The tensor's full name.
            shape: The length of each axis.
            dtype: A NumPy dtype or its name, or "bfloat16", "string", "bytes" and so on.
            **options: How to store the tensor: `layout`, `chunks`, `axis_order`, `dims`, `fill`, `codec`, `tolerance`
                and `attrs`, as in `write`. A new tensor is dense by default.

        Returns:
            The `WritableTensor`, as `tx[name]` gives it.

        Example:
            >>> lake = ndlake.open("lake")
            >>> with lake.commit() as tx:
            ...     grid = tx.create("grid", (1000, 1000), "float64", fill=np.nan)
            ...     grid[0, :2] = 1
            >>> lake["grid"][0, :3]
            array([ 1.,  1., nan])
        """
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
        """Write a dict of arrays, such as a model's state dict, without pickle.

        Arrays, numbers and lists of numbers become tensors, and nested dicts become groups. Any other value becomes an
        attribute of its group, and arrays inside that value become tensors below its name. A tensor that was made from
        Python's own numbers gets the attribute `python_type`. `Snapshot.load(nested=True)` gives the dict back.

        Args:
            values: A dict of arrays, numbers, other plain values and further dicts.
            group: The group to write into. The default is the root.
            replace: Whether to remove the group's other tensors and attributes. Without a `group`, that means all
                others in the lake. By default only the given keys change.
            like: Where to find similar tensors of the same names, such as a fine-tune's base model, so that only the
                differences from them are stored. Give a group, a version, a tag, a branch or "VERSION:GROUP".

        Raises:
            ExistsError: Without `replace`, a key would remove a tensor or a group that was not saved under that key.
            InvalidError: A value cannot be saved without pickle. The message names its key.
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
        """Write the tensors of some files into the lake, as the command `ndlake import` does.

        Give at most one of `append`, `stack`, `region`, `insert`, `upsert` and `add`. A step is one index of a
        dimension, and its label is the value that the dimension's coordinate has there.

        Args:
            *files: The paths, URLs or glob patterns of files: `.npy`, `.npz`, safetensors, Zarr, NetCDF, HDF5, Parquet,
                Arrow, CSV, `.tns` or `.mtx`. A model's folder works too.
            prefix: The group to put the tensors in. When files of one nameless tensor are joined, this is the tensor's
                whole name.
            replace: Whether to remove the other tensors and the attributes under `prefix`. Without a `prefix`, that
                means all others in the lake.
            append: A dimension along which the files are appended, in the order given, to each other and to what is
                stored.
            stack: The name of a new first dimension, of which each file becomes one step.
            region: A dimension whose stored steps are overwritten where the files have the same labels.
            insert: A dimension among whose stored steps the files' steps are put, in the order of their labels.
            upsert: A dimension whose steps are overwritten if they exist, and inserted otherwise.
            add: Whether to add the files' sparse tensors to the stored ones, cell by cell.
            keep_last: After adding steps, drop all but this many of the last ones, for a rolling window.
            coordinates: Whether a table lists cells, as coordinates and then a value. By default a table does so if its
                last column is called "value".
            strict: Whether it is an error, and not a warning, if anything in a file is skipped or assumed.
            follow_links: Whether to follow an HDF5 file's links to other files.
            link: Whether to leave the cells in the files, and record only where they lie. Reading them takes
                `allow_links` in `ndlake.open`.
            like: Where to find similar tensors to store differences from, as in `save`. It cannot go with `link`.
            **options: How to store the tensors: `layout`, `chunks`, `axis_order`, `dims`, `codec`, `tolerance` and
                `attrs`, as in `write`. `fill` is refused, since the files give the fill value.

        Raises:
            InvalidError: A file cannot be understood, or does not fit the stored labels or units.
            ConflictError: A file changed while it was read.

        Example:
            >>> for day in range(3):
            ...     np.save(f"day{day}.npy", np.full(2, day))
            >>> lake = ndlake.open("lake")
            >>> with lake.commit() as tx:
            ...     tx.import_files("day*.npy", prefix="frames", stack="day")
            >>> lake["frames"][:, 0]
            array([0, 1, 2])
        """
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
        """Copy a tensor, without storing its cells a second time.

        Args:
            source: The name of a tensor in this transaction, or a `Tensor` of any version of this lake.
            to: The name of the copy. A tensor of that name is replaced.
        """
        if isinstance(source, Tensor):
            self._native.copy_from(source._native, to)
        else:
            self._native.copy(source, to, False)

    def rename(self, name: str, to: str) -> None:
        """Give a tensor another name.

        Args:
            name: The tensor's present name.
            to: The new name. A tensor of that name is replaced.
        """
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
        """Remove steps of a dimension from all tensors of a group that have it, or from one tensor.

        A step is one index of a dimension, and its label is the value that the dimension's coordinate has there. Give
        exactly one of `steps`, `labels`, `before` and `keep_last`.

        Args:
            dim: The dimension's name.
            steps: The indices to drop, as an integer, a slice, a list or a boolean mask.
            labels: The label of the step to drop, or a list of labels.
            before: A label. The steps that lie before this label are dropped.
            keep_last: How many of the last steps to keep. All others are dropped.
            group: The group or the tensor to drop from. The default is the root.

        Example:
            >>> lake = ndlake.open("lake")
            >>> version = lake.append({"year": np.array([2023, 2024, 2025]), "rain": np.array([7, 8, 9])}, axis="year")
            >>> with lake.commit() as tx:
            ...     tx.drop("year", before=2024)
            >>> lake["rain"][...]
            array([8, 9])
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
        """Get the attributes of a group, with the changes so far.

        Args:
            group: The group's name. The default is the root.

        Returns:
            A new dict. To change the attributes, pass a dict to `set_group_attrs`.
        """
        return _attributes.from_json(self._native.group_attributes(group))

    def set_group_attrs(self, group: str, attrs: Mapping[str, Any]) -> None:
        """Replace all attributes of a group.

        Args:
            group: The group's name, or "" for the root.
            attrs: A dict of the new attributes, as in `WritableTensor.set_attrs`.
        """
        self._native.set_users_attributes(group, _attributes.to_json(attrs), True)

    def _forget_group(self, group: str) -> None:
        """Removes a group's attributes and notes. It is then gone, unless it has tensors."""
        self._native.set_attributes(group, "{}", True)

    def __repr__(self) -> str:
        state = "open" if self._is_open else f"committed as version {self.version.number}" if self.version else "ended"
        return f"<ndlake.Transaction on {self._branch} of {self._handle.location!r}, {state}>"
