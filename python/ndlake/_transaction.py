"""`Transaction`: changes that become one version."""

import operator
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Self, Unpack

import numpy as np

from ndlake import _attributes, _background, _cells, _convert, _dicts, _indexing, _notes, _saving, _sql
from ndlake._convert import Storing
from ndlake._handle import Handle
from ndlake._joining import Variable, Way
from ndlake._tensor import Tensor
from ndlake._version import Version
from ndlake._writable import WritableTensor
from ndlake.errors import Error, InvalidError, NotFoundError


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

    # `__del__` also runs if `__init__` has failed.
    _is_open = False

    def __init__(
        self,
        handle: Handle,
        branch: str,
        base: int | None,
        message: str = "",
        idempotency_key: str | None = None,
        refresh: bool = False,
    ) -> None:
        native = handle._native.begin(branch, base)
        self._native = native
        self._handle = handle
        self._branch = branch
        self._base = native.base()
        self._message = message
        self._refreshes = refresh
        #: State that adapters, such as the Zarr store, keep for as long as the transaction lives.
        self._adapters: dict[str, Any] = {}
        self.already_committed: int | None = None if idempotency_key is None else native.set_key(idempotency_key)
        self.version: Version | None = None
        self._is_open = True
        self._failed_half_way = False

    def _end(self) -> None:
        """Marks the transaction as ended, before a commit or a staging. Raises if a write in it failed half-way."""
        self._is_open = False
        if self._failed_half_way:
            self._native.abort()
            raise InvalidError(
                "the transaction cannot commit, since a save() or another write of many tensors in it has failed"
            )

    @contextmanager
    def _as_one(self) -> Iterator[None]:
        """Bars the commit if the block raises, since half a checkpoint or dataset must not become a version."""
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
        self.version = Version._from_json(self._native.commit(self._message, self._refreshes))
        return self.version

    def _commit_in_turn(self, work: Callable[[], object]) -> Version:
        """Does `work` and commits it. After a conflict, does both again on top of the winner's version."""
        while True:
            work()
            _background.wait_for_saves(self._handle.location)
            self._end()
            if (fields := self._native.commit_or_begin_again(self._message, self._refreshes)) is not None:
                self.version = Version._from_json(fields)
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
        if self._refreshes:
            raise InvalidError("a worker sees only its own changes; give refresh=True to the commit that absorbs them")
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
        return _sql.as_table(self._native.sql(_sql.request(query, params, tables, self._handle.functions)))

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
            value: A dense or sparse array of NumPy, PyTorch, SciPy, pydata/sparse or Arrow.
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
                coordinate more than once, the values are summed. An Arrow array of lists or tensors gives a row for
                each of its items.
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
        _saving.write_tensor(self._native, name, value, options)

    def _append(self, values: Mapping[str, Any], axis: int | str) -> None:
        """Does the work of `Lake.append`."""
        variables = [self._variable_to_append(name, value, axis) for name, value in values.items()]
        messages, _ = self._native.join(variables, Way([("extend", str(axis))]))
        for message in messages:
            warnings.warn(message, stacklevel=4)

    def _variable_to_append(self, name: str, value: Any, axis: int | str) -> Variable:
        """Converts a value for the native `join`. A new tensor gets `axis` as its first dimension, if it is a name."""
        value = _cells.as_array(value) if _cells.is_column(value) else value
        try:
            stored = self[name]
        except NotFoundError:
            stored = None
        # Dates and durations keep their dtype here, since the join converts them by the units of the tensor.
        if stored is None or _cells.kind_of(value) in ("M", "m"):
            cells, _ = _convert.whole_tensor(name, value, {})
        else:
            cells = stored._data(value)
        dims = None
        if stored is None and isinstance(axis, str):
            short_name = name.rpartition("/")[2]
            dims = [axis, *(f"{short_name}_d{other}" for other in range(1, np.ndim(value)))]
        return Variable(name, cells, _convert.storing({"dims": dims}, cells.dtype))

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
        dtype_name = _cells.name_of(dtype)
        self._native.create(name, dtype_name, shape, _convert.storing_of_new(name, options, dtype_name))
        # A replaced tensor may have left a hidden attribute that says which kind of array `load` should give.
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
        """Within the block, new tensors of `group` are stored as deltas against their namesakes in `like`."""
        self._native.write_like(group, _convert.like(like))
        try:
            yield
        finally:
            with suppress(Error):
                self._native.write_like(group, None)

    def _save(self, flat: _dicts.Flat, replace: bool) -> None:
        _saving.save(self._native, flat, replace)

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
        paths = [os.fspath(file) for file in files]
        # The dtype only serves to convert a fill value, and there is none.
        storing = _convert.storing(options, "float64")
        ways = {"append": append, "stack": stack, "region": region, "insert": insert, "upsert": upsert}
        # A way counts as chosen unless its dimension is None. `add` has no dimension, so it gets an empty one.
        joining = (Way([*ways.items(), ("add", "" if add else None)]), keep_last)
        reading = (coordinates, strict, follow_links, link)
        with self._like(prefix, like):
            messages = self._native.import_files(paths, (prefix, replace), joining, reading, storing)
        for message in messages:
            warnings.warn(message, stacklevel=2)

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
            mask = given.tolist()
        if keep_last is not None and keep_last < 0:
            raise InvalidError(f"keep_last is a number of steps, not {keep_last}")
        terms = None
        if steps is not None and mask is None:
            terms = _indexing.basic(steps) or [*map(operator.index, np.ravel(steps))]  # type: ignore[arg-type]
        label_texts = None if labels is None else [_convert.label(label) for label in np.ravel(labels)]
        before_text = None if before is None else _convert.label(before)
        self._native.drop_steps(group, dim, (terms, mask, label_texts, before_text, keep_last))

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

    def __repr__(self) -> str:
        if self._is_open:
            state = "open"
        elif self.version:
            state = f"committed as version {self.version.number}"
        else:
            state = "ended"
        return f"<ndlake.Transaction on {self._branch} of {self._handle.location!r}, {state}>"
