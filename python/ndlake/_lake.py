"""`open` and `Lake`: the handle on a branch, with its history."""

import json
import math
import os
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager
from datetime import datetime
from functools import partial
from typing import Any, Literal, overload

from ndlake import _background, _convert, _dicts, _display
from ndlake._convert import When
from ndlake._derived import Derived
from ndlake._handle import AllowLinks, CredentialsFunction, Handle
from ndlake._maintenance import Maintenance
from ndlake._native import Lake as NativeLake
from ndlake._snapshot import Snapshot
from ndlake._sql import Queries
from ndlake._staging import Staging
from ndlake._tensor import Tensor
from ndlake._transaction import Transaction
from ndlake._version import Version
from ndlake.errors import Error, InvalidError, NotFoundError


def _shown(version: When) -> object:
    """Returns a version as a default commit message names it."""
    return getattr(version, "number", version)


class Lake(Derived, Maintenance, Queries):
    """A handle on one branch of a lake. `ndlake.open` makes it.

    Reads see the branch's head, which is the newest version that this handle knows. The handle learns of other writers'
    commits when you call `refresh` or write through it.

    A handle can be pickled, along with its storage options, and the copy starts at the same version. Every call except
    `stats` and `progress` first waits for the saves that `save(wait=False)` has started.
    """

    def __init__(self, handle: Handle, branch: str) -> None:
        self._handle = handle
        self._branch = branch
        #: The version that an unpickled handle reads, until the handle is refreshed or written to.
        self._pinned: Snapshot | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_pinned": self.head() if self.exists() else None}

    @property
    def location(self) -> str:
        """The lake's URL, or the absolute path of its folder."""
        return self._handle.location

    @property
    def _native(self) -> NativeLake:
        """The native lake, once the saves in the background have landed."""
        _background.wait_for_saves(self.location)
        return self._handle._native

    def _when(self, version: When | None) -> tuple[str, str | None]:
        """Converts a version for the native module. None stands for this handle's head."""
        _background.wait_for_saves(self.location)
        if isinstance(version, Version):
            # Raises if the version is of another lake.
            self.at(version)
        if version is None and self._pinned is not None:
            version = self._pinned._number
        return _convert.when(version, self._branch)

    def _settled(self) -> NativeLake:
        """Returns the native lake for a call that commits. Raises the unreported error of a background save."""
        _background.settle(self.location)
        return self._native

    def _writer(self) -> NativeLake:
        """Like `_settled`, for a call that may move the branch. An unpickled handle then follows the head."""
        native = self._settled()
        self._pinned = None
        return native

    def exists(self) -> bool:
        """Return whether a first commit has created the lake."""
        return self._native.exists()

    def refresh(self) -> None:
        """Catch up with other writers, so that reads see their commits."""
        self._writer().refresh()

    def stats(self) -> dict[str, int]:
        """Count the work that this handle has done since it was opened.

        Returns:
            A dict of counts:
            - `requests`: The calls to the disk or the object store.
            - `bytes_fetched`, `bytes_written`: The bytes that those calls read and wrote.
            - `payload_bytes`: The part of `bytes_fetched` that was chunks and their deltas.
            - `chunks_read`: The chunks that were decoded.
            - `chunks_total`: The stored chunks of the tensors that were read.
            - `max_chain`: The most deltas that were applied to one chunk.
            - `bytes_processed`: The bytes of cells that were encoded or decoded.
            - `commits`: The commits that landed, including those of tags, branches and maintenance.
        """
        return json.loads(self._handle._native.stats())

    def progress(self, report: Callable[[dict[str, int]], object] | None = None) -> AbstractContextManager[None]:
        """Show the progress of this handle's work during a `with` block.

        Args:
            report: A function to call four times a second, from another thread, and once more when the block ends. It
                gets a dict like that of `stats`, without `max_chain`, counted from the start of the block. By default a
                line of progress is printed on standard error.

        Returns:
            A context manager.

        Example:
            >>> lake = ndlake.open("lake")
            >>> reports = []
            >>> with lake.progress(reports.append):
            ...     version = lake.save({"x": np.ones(1000)})
            >>> reports[-1]["commits"]
            1
        """
        return _display.progress(self.stats, report)

    def at(self, version: When) -> Snapshot:
        """Get the lake as it was at one version.

        Args:
            version: A version number, a `Version`, a tag, a branch or a `datetime`. A `datetime` stands for this
                branch's version at that time, and is in UTC unless it has a zone. `"main~1"` is the version before the
                head of `main`, and `~N` goes back N versions from any name.

        Returns:
            A `Snapshot`.

        Raises:
            NotFoundError: There is no such version, or it has expired.

        Example:
            >>> lake = ndlake.open("lake")
            >>> first = lake.save({"x": np.array([1, 2])})
            >>> second = lake.save({"x": np.array([1, 5])})
            >>> lake.at(1)["x"][...]
            array([1, 2])
        """
        if not isinstance(version, Version):
            return Snapshot(self._handle, self._native.at(self._when(version)))
        # A `Version` has landed already, so reading it need not wait for the saves in the background.
        snapshot = Snapshot(self._handle, self._handle._native.at(_convert.when(version, self._branch)))
        if snapshot.version.time != version.time:
            raise NotFoundError(f"the version that was given is of another lake than version {version.number} here")
        return snapshot

    def head(self) -> Snapshot:
        """Get the newest version of the branch that this handle knows.

        Returns:
            A `Snapshot`.

        Raises:
            NotFoundError: The lake or the branch does not exist.
        """
        _background.wait_for_saves(self.location)
        return self.at(self._branch) if self._pinned is None else self._pinned

    def __getitem__(self, name: str) -> Tensor:
        """Get a tensor at the branch's head, without reading its cells.

        Args:
            name: The tensor's full name, such as "era/u".

        Returns:
            A `Tensor`, which stays at this version.

        Raises:
            NotFoundError: There is no such tensor.
        """
        return self.head()[name]

    def __contains__(self, name: str) -> bool:
        """Return whether the branch's head has a tensor of this name.

        Args:
            name: The tensor's full name.
        """
        return self.exists() and name in self.head()

    def keys(self) -> list[str]:
        """Return the sorted names of the tensors at the branch's head. A lake that does not exist yet has none."""
        return self.head().keys() if self.exists() else []

    def __iter__(self) -> Iterator[str]:
        """Iterate over the names that `keys` returns."""
        return iter(self.keys())

    def load(
        self,
        group: str = "",
        *,
        torch: bool = False,
        nested: bool = False,
        into: Mapping[Any, Any] | None = None,
        since: When | None = None,
    ) -> dict[Any, Any]:
        """Read all tensors of a group at the branch's head. `Snapshot.load` has the details.

        Args:
            group: The group to read. The default is the whole lake.
            torch: Whether to return PyTorch tensors instead of NumPy arrays.
            nested: Whether to rebuild the nested dict that `save` was given.
            into: A dict of dense arrays or PyTorch tensors to update in place.
            since: The version that the arrays of `into` hold now. Only the changes since that version are downloaded.

        Returns:
            A dict of arrays, by their names inside the group.
        """
        if isinstance(since, datetime):
            since = self.at(since)._number
        return self.head().load(group, torch=torch, nested=nested, into=into, since=since)

    def wait_for(self, after: When | None = None, *, timeout: float | None = None, interval: float = 0.5) -> Version:
        """Wait until the branch has a later version than `after`.

        Args:
            after: The version that you have seen, as a number, a `Version`, a tag, a branch or a `datetime`. The
                default is the head that this handle knows.
            timeout: The most seconds to wait. By default there is no limit.
            interval: The seconds between two looks at the lake.

        Returns:
            The `Version` of the branch's new head.

        Raises:
            TimeoutError: No later version came within `timeout`.
        """
        if after is not None:
            known = self.at(after)._number
        elif self.exists():
            known = self.head()._number
        else:
            known = 0
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while True:
            self.refresh()
            if self.exists() and (head := self.head())._number > known:
                return head.version
            if time.monotonic() >= deadline:
                raise TimeoutError(f"{self._branch!r} has had no version after {known} within {timeout} seconds")
            time.sleep(max(min(interval, deadline - time.monotonic()), 0))

    def export(self, path: str | os.PathLike[str], pattern: str = "**", *, rows: str = "cells") -> None:
        """Save tensors of the branch's head to a file. `Snapshot.export` has the details.

        Args:
            path: The file to write. Its extension chooses the format.
            pattern: The name of a tensor or a group, or a pattern of names. The default is all tensors.
            rows: What a row of a `.parquet` file is: "cells" or "vectors".
        """
        self.head().export(path, pattern, rows=rows)

    def _queried(self) -> tuple[str, str | None]:
        return self._when(None)

    def commit(
        self, message: str = "", *, idempotency_key: str | None = None, base: When | None = None, refresh: bool = False
    ) -> Transaction:
        """Begin a transaction, whose changes become one version when its `with` block ends.

        Args:
            message: The commit message.
            idempotency_key: A name for the job, which makes it safe to repeat. If a commit with this key has landed
                already, the transaction makes no version, and its `already_committed` says which version that commit
                made.
            base: The version that the changes were computed from, if you read it before this call. A later change to
                the same chunks is then a conflict, and is not overwritten. The default is the branch's newest version.
            refresh: Whether the commit refreshes the stale materialized views, so that the data and its products are
                one version.

        Returns:
            A `Transaction`.

        Example:
            >>> lake = ndlake.open("lake")
            >>> with lake.commit("two tensors at once") as tx:
            ...     tx["a"] = np.zeros(3)
            ...     tx["b"] = np.ones(3)
            >>> tx.version.number, lake.keys()
            (1, ['a', 'b'])
        """
        base_number = self._number_of(base)
        self._writer()
        return Transaction(self._handle, self._branch, base_number, message, idempotency_key, refresh)

    def _number_of(self, version: When | None) -> int | None:
        return None if version is None else self.at(version)._number

    @overload
    def save(self, values: Mapping[Any, Any], *, wait: Literal[True] = True, **options: Any) -> Version: ...
    @overload
    def save(self, values: Mapping[Any, Any], *, wait: Literal[False], **options: Any) -> Future[Version]: ...

    def save(  # type: ignore[misc]
        self,
        values: Mapping[Any, Any],
        *,
        group: str = "",
        message: str = "",
        replace: bool = False,
        base: When | None = None,
        like: Version | int | str | None = None,
        wait: bool = True,
    ) -> Version | Future[Version]:
        """Write a dict of arrays, such as a model's state dict, as one version.

        This call commits `Transaction.save`, which says how the values are stored. `load(nested=True)` gives the dict
        back.

        Args:
            values: A dict of arrays, numbers, other plain values and further dicts.
            group: The group to write into. The default is the root.
            message: The commit message.
            replace: Whether to remove the group's other tensors and attributes. Without a `group`, that means all
                others in the lake.
            base: The version that the values were computed from, as in `commit`.
            like: Where to find similar tensors of the same names, so that only the differences from them are stored.
                Give a group, a version, a tag, a branch or "VERSION:GROUP".
            wait: If false, the call returns as soon as it has copied the arrays, and the save goes on in the
                background. Such saves land in order, at most two are under way, and the interpreter's exit waits for
                them. An error is logged, and is raised by the future's `result()` or else by the next write.

        Returns:
            The new `Version`. With `wait=False`, a `concurrent.futures.Future` of that version.

        Raises:
            ExistsError: Without `replace`, a key would remove a tensor or a group that was not saved under that key.
            ConflictError: Another writer changed the same tensors first.

        Example:
            >>> lake = ndlake.open("lake")
            >>> state = {"model": {"w": np.ones(2)}, "step": 100}
            >>> lake.save(state, group="run", message="step 100").number
            1
            >>> lake.load("run", nested=True)
            {'model': {'w': array([1., 1.])}, 'step': 100}
        """

        def write(flat: _dicts.Flat, base_number: int | None) -> Version:
            self._pinned = None
            with Transaction(self._handle, self._branch, base_number, message) as tx:
                with tx._like(group, like):
                    tx._save(flat, replace)
                return tx.commit()

        def write_copy(flat: _dicts.Flat, base_number: int | None, staging: Staging) -> Version:
            try:
                return write(flat, base_number)
            finally:
                staging.release()

        def take_copy() -> Callable[[], Version]:
            flat = _dicts.Flat(values, _convert.prefix(group))
            return partial(write_copy, flat, self._number_of(base), flat.copy_arrays())

        if not wait:
            return _background.start(self.location, take_copy)
        self._writer()
        return write(_dicts.Flat(values, _convert.prefix(group)), self._number_of(base))

    def append(
        self,
        values: Mapping[str, Any],
        axis: int | str = 0,
        *,
        message: str = "",
        idempotency_key: str | None = None,
        refresh: bool = False,
    ) -> Version:
        """Add cells at the end of an axis of one or more tensors, as one version.

        A tensor that does not exist is created. The values are stored cells, so they are not packed by `scale_factor`,
        but dates and durations are converted to the tensor's units. If another writer appends first, this call does its
        work again, and its cells go after that writer's.

        Args:
            values: A dict from tensor names to the arrays to append. Tensors that share a coordinate along the axis
                must all be given, and so must that coordinate.
            axis: The axis, as a number or as a dimension's name. A new tensor gets that name for its first axis.
            message: The commit message.
            idempotency_key: A name for the job. If a commit with this key has landed already, nothing is appended.
            refresh: Whether to refresh the stale materialized views in the same version.

        Returns:
            The new `Version`.

        Raises:
            ConflictError: Another writer appended the same label at the same time.

        Example:
            >>> lake = ndlake.open("lake")
            >>> for loss in (0.9, 0.7):
            ...     version = lake.append({"loss": np.array([loss])}, axis="step")
            >>> lake["loss"][...]
            array([0.9, 0.7])
        """
        if not hasattr(values, "items"):
            raise TypeError("append takes a dict from the names of tensors to their new cells")
        if not values:
            raise InvalidError("give at least one tensor to append to")
        with self.commit(message, idempotency_key=idempotency_key, refresh=refresh) as tx:
            if tx.already_committed is not None:
                return tx.commit()
            return tx._commit_in_turn(partial(tx._append, values, axis))

    def log(self, name: str | None = None, *, limit: int | None = None) -> list[Version]:
        """List the versions of the branch.

        Args:
            name: A tensor or a group. Only the versions that changed it are listed.
            limit: How many of the newest to list. The older ones are then not read.

        Returns:
            A list of `Version` objects, newest first.

        Example:
            >>> lake = ndlake.open("lake")
            >>> first = lake.save({"a": np.ones(2)}, message="add a")
            >>> second = lake.save({"b": np.ones(2)}, message="add b")
            >>> [version.message for version in lake.log()]
            ['add b', 'add a']
        """
        if limit is not None and limit < 0:
            raise InvalidError(f"the limit is a number of versions, and not {limit}")
        return [Version._of(fields) for fields in json.loads(self._native.log(self._when(None), name, limit))]

    def diff(self, old: When, new: When | None = None, name: str | None = None) -> list[dict[str, Any]]:
        """Compare two versions, or two groups of the branch's head.

        Args:
            old: The earlier version, as a number, a `Version`, a tag, a branch or a `datetime`. If `old` and `new` both
                name groups, and not tags or branches, those groups are compared.
            new: The later version, or the second group. The default is the branch's head.
            name: A tensor or a group to which a comparison of versions is limited.

        Returns:
            A list with a dict for each tensor that differs:
            - `name`: The tensor's name.
            - `old`, `new`: A dict that describes the tensor on that side, with its `dtype`, `shape`, `attributes` and
              so on. It is None if the tensor is absent there.
            - `cells_changed`: How many cells differ, or None if the two cannot be compared cell by cell.
            - `largest_difference`: The largest absolute difference of a changed cell as stored, NaNs aside, or None.

        Example:
            >>> lake = ndlake.open("lake")
            >>> first = lake.save({"x": np.array([1.0, 2.0, 3.0])})
            >>> second = lake.save({"x": np.array([1.0, 2.5, 3.0])})
            >>> (change,) = lake.diff(first, second)
            >>> change["name"], change["cells_changed"], change["largest_difference"]
            ('x', 1, 0.5)
        """
        if isinstance(old, str) and isinstance(new, str) and name is None:
            differences = self._diff_groups(old, new)
            if differences is not None:
                return differences
        old_snapshot = self.at(old)
        new_snapshot = self.head() if new is None else self.at(new)
        return json.loads(old_snapshot._native.diff(new_snapshot._native, name))

    def _diff_groups(self, old: str, new: str) -> list[dict[str, Any]] | None:
        """Compares two groups of the head. Returns None if the names stand for versions, or for no groups."""
        refs = {*self.tags(), *self.branches()}
        if old in refs or new in refs or old.isdigit():
            return None
        return json.loads(self.head()._native.diff_groups(old, new))

    def _refs(self, kind: str) -> dict[str, int]:
        """Returns the version number of each tag or each branch, by name. `kind` is "tag" or "branch"."""
        return {ref["name"]: ref["version"] for ref in json.loads(self._native.refs()) if ref["kind"] == kind}

    def tags(self) -> dict[str, int]:
        """Return a dict from the name of each tag to the number of its version."""
        return self._refs("tag")

    def branches(self) -> dict[str, int]:
        """Return a dict from the name of each branch to the version number of its head."""
        return self._refs("branch")

    def create_tag(self, name: str, version: When | None = None, *, message: str = "", force: bool = False) -> int:
        """Give a version a name. A tagged version never expires.

        Args:
            name: The tag's name.
            version: The version to tag. The default is the head that this handle knows.
            message: What the version is, in at most 4 KiB. `tag_message` gives it back.
            force: Whether to move the tag if it exists. It then loses its old message.

        Returns:
            The number of the tagged version.

        Raises:
            ExistsError: A branch has this name, or a tag has it and `force` is false.

        Example:
            >>> lake = ndlake.open("lake")
            >>> version = lake.save({"x": np.ones(2)})
            >>> lake.create_tag("best")
            1
            >>> lake.at("best").keys()
            ['x']
        """
        native = self._settled()
        when = self._when(self.head()._number if version is None else version)
        return native.tag(name, when, message, force)

    def tag_message(self, name: str) -> str:
        """Return the message that a tag was given, which may be empty.

        Args:
            name: The tag's name.

        Raises:
            NotFoundError: There is no such tag.
        """
        for ref in json.loads(self._native.refs()):
            if (ref["kind"], ref["name"]) == ("tag", name):
                return ref["message"] or ""
        raise NotFoundError(f"there is no tag {name!r}")

    def create_branch(self, name: str, version: When | None = None) -> "Lake":
        """Start a branch. No cells are copied, and this handle stays on its own branch.

        Args:
            name: The new branch's name.
            version: The version at which the branch starts. The default is this branch's head.

        Returns:
            A `Lake` on the new branch.

        Raises:
            ExistsError: A tag or a branch has this name already.

        Example:
            >>> lake = ndlake.open("lake")
            >>> first = lake.save({"a": np.ones(2)})
            >>> trial = lake.create_branch("trial")
            >>> second = trial.save({"b": np.ones(2)})
            >>> lake.keys(), trial.keys()
            (['a'], ['a', 'b'])
            >>> merged = lake.merge("trial")
            >>> lake.keys()
            ['a', 'b']
        """
        self._settled().create_branch(name, self._when(version))
        return self.on(name)

    def on(self, branch: str) -> "Lake":
        """Get a handle on another branch. If there is no such branch, the first use of the handle fails.

        Args:
            branch: The branch's name.

        Returns:
            A `Lake` on that branch, which shares this handle's options and cache.
        """
        return Lake(self._handle, branch)

    def delete_tag(self, name: str) -> None:
        """Delete a tag. The version that it named stays until `expire` drops it.

        Args:
            name: The tag's name.

        Raises:
            NotFoundError: There is no such tag.
        """
        self._settled().delete_ref(True, name)

    def delete_branch(self, name: str) -> None:
        """Delete a branch. The versions on it stay until `expire` drops them.

        Args:
            name: The branch's name. The branch "main" cannot be deleted.

        Raises:
            NotFoundError: There is no such branch.
        """
        self._settled().delete_ref(False, name)

    def merge(self, source: When, message: str = "") -> Version:
        """Bring the changes of another branch into this branch.

        If only the other branch has new versions, this branch moves forward to its head. Otherwise a new version joins
        the changes of both.

        Args:
            source: The branch to merge, or any other version.
            message: The commit message. The default is "merge SOURCE".

        Returns:
            The `Version` of this branch's head after the merge.

        Raises:
            ConflictError: Both sides changed the same cell, or one side changed labels that the other relies on.
        """
        message = message or f"merge {_shown(source)}"
        return Version._from_json(self._writer().merge(self._when(source), self._branch, message))

    def restore(self, version: When, message: str = "", *, name: str = "") -> Version:
        """Make a new version that equals an old one. The versions in between stay in the history.

        Args:
            version: The version to bring back, as a number, a `Version`, a tag, a branch or a `datetime`.
            message: The commit message. The default is "restore VERSION".
            name: A tensor or a group to restore alone. By default everything is restored.

        Returns:
            The `Version` of the branch's new head.

        Example:
            >>> lake = ndlake.open("lake")
            >>> good = lake.save({"x": np.array([1, 2])})
            >>> bad = lake.save({"x": np.array([0, 0])})
            >>> lake.restore(good).number
            3
            >>> lake["x"][...]
            array([1, 2])
        """
        message = message or f"restore {_shown(version)}"
        return Version._from_json(self._writer().restore(name, self._when(version), self._branch, message))

    def revert(self, version: When, message: str = "") -> Version:
        """Make a new version that undoes what one version changed. All later changes stay.

        Args:
            version: The version to undo. For a merge, what it brought to its branch is undone.
            message: The commit message. The default is "revert VERSION".

        Returns:
            The `Version` of the branch's new head.

        Raises:
            ConflictError: A later version has changed the same cells, has moved their steps, or has changed a tensor
                that would shrink.

        Example:
            >>> lake = ndlake.open("lake")
            >>> first = lake.save({"x": np.array([1, 2])})
            >>> wrong = lake.save({"x": np.array([9, 2])})
            >>> later = lake.save({"x": np.array([9, 3])})
            >>> undone = lake.revert(wrong)
            >>> lake["x"][...]
            array([1, 3])
        """
        message = message or f"revert {_shown(version)}"
        return Version._from_json(self._writer().revert(self._when(version), self._branch, message))

    def cherry_pick(self, version: When, message: str = "") -> Version:
        """Bring what one version changed to this branch, without the changes that came before it.

        Args:
            version: The version whose changes are wanted, usually of another branch.
            message: The commit message. The default is "cherry-pick VERSION".

        Returns:
            The `Version` of the branch's new head.

        Raises:
            ConflictError: Some of the changed cells are not here as that version found them.
        """
        message = message or f"cherry-pick {_shown(version)}"
        return Version._from_json(self._writer().cherry_pick(self._when(version), self._branch, message))

    def __repr__(self) -> str:
        return _display.text(*self._summary())

    def _repr_html_(self) -> str:
        return _display.html(*self._summary())

    def _summary(self) -> _display.Summary:
        title = f"ndlake.Lake {self.location!r} on {self._branch}"
        try:
            if not self.exists():
                return f"{title}, still without a version", []
            return self.head()._summary(title)
        except Error as error:
            return f"{title}: {error}", []


def open(
    location: str | os.PathLike[str],
    *,
    branch: str = "main",
    storage_options: Mapping[str, str] | None = None,
    credentials: CredentialsFunction | None = None,
    memory_budget: int | None = None,
    chain_factor: float | None = None,
    author: str | None = None,
    allow_links: AllowLinks = None,
) -> Lake:
    """Open a lake in a folder or on an object store.

    The lake need not exist: the first commit creates it.

    Args:
        location: The path of a folder, an `s3://`, `gs://`, `az://` or `abfss://` URL, or a table of Unity Catalog as
            `uc://catalog.schema.table`.
        branch: The branch that the handle reads and writes.
        storage_options: A dict of settings for the object store, such as `endpoint`, `region`, `access_key_id`,
            `secret_access_key` and `profile`. They override the environment.
        credentials: A function without arguments that returns a dict of keys to the object store: `access_key_id`,
            `secret_access_key` and perhaps `session_token` for S3, `sas_token` or `bearer_token` for Azure, and
            `bearer_token` for Google. If the dict has `expires_at`, as a `datetime` with a zone or in seconds since
            1970, the function is called again before then, on another thread.
        memory_budget: How many bytes ndlake's buffers and caches may take. The default is 512 MiB. Your own arrays
            and results do not count.
        chain_factor: Limits the chains of deltas in a new lake: reading a chunk fetches at most this many times the
            bytes of that chunk stored whole. The default is 2. A lake that was created with another factor refuses the
            argument.
        author: The name to record in new versions. The default is `NDLAKE_AUTHOR`, `USER` or `USERNAME` from the
            environment.
        allow_links: A folder or URL prefix, or a list of them. Tensors that were imported with `link=True` can be read
            only if their files are under one of these prefixes. A dict maps each prefix to its own storage options.

    Returns:
        A `Lake`, which is a handle on one branch.

    Example:
        >>> lake = ndlake.open("lake")
        >>> with lake.commit("first analysis") as tx:
        ...     tx["temps"] = np.array([[280, 281], [282, 283]])
        >>> lake["temps"][1]
        array([282, 283])
    """
    storage = dict(storage_options or {})
    handle = Handle(os.fspath(location), storage, credentials, memory_budget, chain_factor, author, allow_links)
    return Lake(handle, branch)
