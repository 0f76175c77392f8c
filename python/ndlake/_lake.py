"""Opening a lake, and its history and maintenance."""

import json
import math
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from datetime import datetime, timedelta
from functools import partial
from typing import Any, Literal, overload

from ndlake import _background, _convert, _dicts, _display
from ndlake._convert import When
from ndlake._handle import AllowLinks, Handle
from ndlake._native import Lake as NativeLake
from ndlake._snapshot import Snapshot
from ndlake._sql import Queries
from ndlake._staging import Staging
from ndlake._tensor import Tensor
from ndlake._transaction import Transaction
from ndlake._version import Version
from ndlake.errors import Error, InvalidError, NotFoundError

_TASKS = 8


def _seconds(age: timedelta | float) -> float:
    return age.total_seconds() if isinstance(age, timedelta) else age


class Lake(Queries):
    """One branch of a lake. `lake[name]` reads the newest version that this handle knows.

    That is the one found when it was opened, refreshed or last written to. A pickled handle
    starts from the same version. Every call but `stats` and `progress` comes after the saves that are under way.
    """

    def __init__(self, handle: Handle, branch: str) -> None:
        self._handle, self._branch = handle, branch
        # Set in an unpickled handle, until it is refreshed or written to.
        self._pinned: Snapshot | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_pinned": self.head() if self.exists() else None}

    @property
    def location(self) -> str:
        return self._handle.location

    @property
    def _native(self) -> NativeLake:
        _background.wait_for_saves(self.location)
        return self._handle._native

    def _when(self, version: When | None) -> tuple[str, str | None]:
        _background.wait_for_saves(self.location)
        if isinstance(version, Version):
            self.at(version)
        return _convert.when(
            self._pinned._number if version is None and self._pinned is not None else version, self._branch
        )

    def _settled(self) -> NativeLake:
        """For a call that commits. It raises the error of an earlier save that nobody has asked for."""
        _background.settle(self.location)
        return self._native

    def _writer(self) -> NativeLake:
        """For a call that may move the branch."""
        native = self._settled()
        self._pinned = None
        return native

    def exists(self) -> bool:
        """Whether a first commit has created the lake."""
        return self._native.exists()

    def refresh(self) -> None:
        """Catch up with other writers."""
        self._writer().refresh()

    def stats(self) -> dict[str, int]:
        """The requests, bytes and chunks of this handle so far."""
        return json.loads(self._handle._native.stats())

    def progress(self, report: Callable[[dict[str, int]], object] | None = None) -> AbstractContextManager[None]:
        """For a `with` block: show this handle's work on the terminal, or give `report` its `stats` since then."""
        return _display.progress(self.stats, report)

    def at(self, version: When) -> Snapshot:
        """The lake at a version number, tag, branch or time. A time without a zone is UTC."""
        if not isinstance(version, Version):
            return Snapshot(self._handle, self._native.at(self._when(version)))
        # A version that exists need not wait for later saves.
        snapshot = Snapshot(self._handle, self._handle._native.at(_convert.when(version, self._branch)))
        if snapshot.version.time != version.time:
            raise NotFoundError(f"the version that was given is of another lake than version {version.number} here")
        return snapshot

    def head(self) -> Snapshot:
        """The newest version of the branch that this handle knows."""
        _background.wait_for_saves(self.location)
        return self.at(self._branch) if self._pinned is None else self._pinned

    def __getitem__(self, name: str) -> Tensor:
        return self.head()[name]

    def __contains__(self, name: str) -> bool:
        return self.exists() and name in self.head()

    def keys(self) -> list[str]:
        """The names of the tensors, sorted."""
        return self.head().keys() if self.exists() else []

    def __iter__(self) -> Iterator[str]:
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
        """`Snapshot.load` on the head."""
        if isinstance(since, datetime):
            since = self.at(since)._number
        return self.head().load(group, torch=torch, nested=nested, into=into, since=since)

    def wait_for(self, after: When | None = None, *, timeout: float | None = None, interval: float = 0.5) -> Version:
        """The branch's head, once it is later than `after`, by default the version that this handle knows."""
        known = (self.head() if after is None else self.at(after))._number if after is not None or self.exists() else 0
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while True:
            self.refresh()
            if self.exists() and (head := self.head())._number > known:
                return head.version
            if time.monotonic() >= deadline:
                raise TimeoutError(f"{self._branch!r} has had no version after {known} within {timeout} seconds")
            time.sleep(max(min(interval, deadline - time.monotonic()), 0))

    def export(self, path: str | os.PathLike[str], pattern: str = "**") -> None:
        """`Snapshot.export` on the head."""
        self.head().export(path, pattern)

    def _queried(self) -> tuple[str, str | None]:
        return self._when(None)

    def commit(self, message: str = "", *, idempotency_key: str | None = None, base: When | None = None) -> Transaction:
        """Begin a transaction, for a `with` block.

        `base` is the version that the changes were computed from, if that is not the newest.
        """
        number = None if base is None else self.at(base)._number
        self._writer()
        return Transaction(self._handle, self._branch, number, message, idempotency_key)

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
        """Write a dict of arrays, such as a state dict, as one version.

        Without `wait` it returns a future once it has a copy. The next write raises an error that nobody has asked for.
        """

        def prepare() -> Callable[[], Version]:
            flat = _dicts.Flat(values, _convert.prefix(group))
            number = None if base is None else self.at(base)._number
            return partial(write, flat, number) if wait else partial(write_copy, flat, number, flat.copy_arrays())

        def write_copy(flat: _dicts.Flat, number: int | None, staging: Staging) -> Version:
            try:
                return write(flat, number)
            finally:
                staging.release()

        def write(flat: _dicts.Flat, number: int | None) -> Version:
            self._pinned = None
            with Transaction(self._handle, self._branch, number, message) as tx:
                with tx._like(group, like):
                    tx._save(flat, replace)
                return tx.commit()

        if not wait:
            return _background.start(self.location, prepare)
        self._writer()
        return prepare()()

    def append(
        self, values: Mapping[str, Any], axis: int | str = 0, *, message: str = "", idempotency_key: str | None = None
    ) -> Version:
        """Add cells at the end of an axis of each tensor, as one version. A tensor that is not there is created.

        `axis` is a number or a dimension's name, which a new tensor gets for its first axis. Tensors that share a
        coordinate must all be given, with it.
        If another writer appends first, these cells go after that one's, unless both bring the same label.
        """
        if not values:
            raise InvalidError("give at least one tensor to append to")
        with self.commit(message, idempotency_key=idempotency_key) as tx:
            if tx.already_committed is not None:
                return tx.commit()
            return tx._commit_in_turn(partial(tx._append, values, axis))

    def log(self, name: str | None = None) -> list[Version]:
        """The branch's versions, newest first; only those that changed a tensor or a group if one is named."""
        return [Version._of(fields) for fields in json.loads(self._native.log(self._when(None), name))]

    def diff(self, old: When, new: When | None = None, name: str | None = None) -> list[dict[str, Any]]:
        """What differs between two versions, in all tensors or in one tensor or group; or between two groups."""
        if (
            isinstance(old, str)
            and isinstance(new, str)
            and name is None
            and not {old, new} & {*self.tags(), *self.branches()}
        ):
            if not old.isdigit() and (found := json.loads(self.head()._native.diff_groups(old, new))) is not None:
                return found
        return json.loads(self.at(old)._native.diff((self.head() if new is None else self.at(new))._native, name))

    def _refs(self, kind: str) -> dict[str, int]:
        return {ref["name"]: ref["version"] for ref in json.loads(self._native.refs()) if ref["kind"] == kind}

    def tags(self) -> dict[str, int]:
        """The version of each tag."""
        return self._refs("tag")

    def branches(self) -> dict[str, int]:
        """The head of each branch."""
        return self._refs("branch")

    def create_tag(self, name: str, version: When | None = None, *, force: bool = False) -> int:
        """Name a version, by default the newest that this handle knows. `force` moves a tag that exists."""
        native = self._settled()
        when = self._when(self.head()._number if version is None else version)
        return native.move_tag(name, when) if force else native.create_ref(True, name, when)

    def create_branch(self, name: str, version: When | None = None) -> "Lake":
        """Begin a branch, and return a handle on it."""
        self._settled().create_ref(False, name, self._when(version))
        return self.on(name)

    def on(self, branch: str) -> "Lake":
        """A handle on another branch, which shares this one's cache."""
        return Lake(self._handle, branch)

    def delete_tag(self, name: str) -> None:
        """Its version stays until it is expired."""
        self._settled().delete_ref(True, name)

    def delete_branch(self, name: str) -> None:
        """Its versions stay until they are expired."""
        self._settled().delete_ref(False, name)

    def merge(self, source: When, message: str = "") -> Version:
        """Bring the changes of `source` into this branch, and return its head."""
        return Version._of(
            json.loads(
                self._writer().merge(
                    self._when(source), self._branch, message or f"merge {getattr(source, 'number', source)}"
                )
            )
        )

    def restore(self, version: When, message: str = "", *, name: str = "") -> Version:
        """Make a new version that equals an old one, in everything or in one tensor or group."""
        return Version._of(
            json.loads(
                self._writer().restore(
                    name, self._when(version), self._branch, message or f"restore {getattr(version, 'number', version)}"
                )
            )
        )

    def compact(
        self,
        *,
        link: Sequence[When] | None = None,
        materialize: bool = False,
        dry_run: bool = False,
        executor: Any = None,
        tasks: int = _TASKS,
    ) -> dict[str, Any]:
        """Merge fragments. The versions in `link`, by default the tagged ones, get a direct link to the head.

        With an `executor`, such as Dask's `Client`, the data is rewritten there, in about `tasks` tasks of up to 1 GiB.
        `materialize` copies the cells of linked files in.
        """

        def run(parts: list[bytes]) -> list[bytes]:
            results = list(executor.map(self._handle.run_compaction_task, parts))
            return executor.gather(results) if hasattr(executor, "gather") else results

        if executor is None and tasks != _TASKS:
            raise InvalidError("tasks says into how many parts an executor's work is cut; give one, or leave tasks out")
        linked = None if link is None else [str(self.at(version)._number) for version in link]
        return json.loads(
            self._settled().compact(linked, dry_run, materialize, None if executor is None else (tasks, run))
        )

    def relink(self, old: str | os.PathLike[str], new: str | os.PathLike[str], *, copied: bool = False) -> int:
        """Point links under `old` to `new`, and count their chunks. Of `copied` files only the sizes count."""
        return self._settled().relink(os.fspath(old), os.fspath(new), copied)

    def expire(
        self, *, keep_last: int | None = None, older_than: timedelta | float | None = None, dry_run: bool = False
    ) -> dict[str, Any]:
        """Drop old versions. Tagged ones, branch heads and their merge bases stay."""
        return json.loads(
            self._settled().expire(keep_last, None if older_than is None else _seconds(older_than), dry_run)
        )

    def vacuum(self, *, grace: timedelta | float = timedelta(hours=24), dry_run: bool = False) -> dict[str, Any]:
        """Delete the files that nothing needs, unless they were begun or replaced within `grace`."""
        return json.loads(self._settled().vacuum(_seconds(grace), dry_run))

    def features(self) -> dict[str, list[str]]:
        """The format features that the lake has `used`, has `allowed`, and has `available` by an upgrade."""
        return json.loads(self._native.features())

    def upgrade(self) -> list[str]:
        """Let writers use every feature of this release, and return those that are new to the lake."""
        return self._settled().upgrade()

    def verify(self) -> dict[str, Any]:
        """Check every kept version. The report's `damage` is empty if all is well."""
        return json.loads(self._native.verify())

    def usage(self) -> dict[str, int]:
        """The numbers and sizes of the live files."""
        return json.loads(self._native.usage())

    def __repr__(self) -> str:
        return _display.text(*self._summary())

    def _repr_html_(self) -> str:
        return _display.html(*self._summary())

    def _summary(self) -> _display.Summary:
        title = f"ndlake.Lake {self.location!r} on {self._branch}"
        try:
            return self.head()._summary(title) if self.exists() else (f"{title}, still without a version", [])
        except Error as error:
            return f"{title}: {error}", []


def open(
    location: str | os.PathLike[str],
    *,
    branch: str = "main",
    storage_options: Mapping[str, str] | None = None,
    memory_budget: int | None = None,
    chain_factor: float | None = None,
    author: str | None = None,
    allow_links: AllowLinks = None,
) -> Lake:
    """Open a folder or an s3://, gs:// or az:// URL. The first commit creates the lake.

    Links to files are followed only under the prefixes in `allow_links`. A dict gives each its own storage options.
    """
    storage = dict(storage_options or {})
    return Lake(Handle(os.fspath(location), storage, memory_budget, chain_factor, author, allow_links), branch)
