"""Native objects that survive pickling."""

import os
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from functools import partial
from typing import Any, Generic, TypeVar

from ndlake import _native as native
from ndlake.errors import InvalidError, NotFoundError

Native = TypeVar("Native")
Place = str | os.PathLike[str]
#: One prefix, several, or a dict from each prefix to its storage options.
AllowLinks = Place | Iterable[Place] | Mapping[Any, Mapping[str, str] | None] | None
#: A function that returns keys to an object store, and perhaps when they expire.
CredentialsFunction = Callable[[], Mapping[str, Any]]


def _keys_and_expiry(credentials: CredentialsFunction) -> tuple[dict[str, str], float | None]:
    """Calls a user's function, and returns its keys, and the time at which they expire in seconds since 1970."""
    answer = credentials()
    if not isinstance(answer, Mapping):
        raise InvalidError(f"it must return a dict, and not {type(answer).__name__}")
    keys = {name: value for name, value in answer.items() if value is not None}
    expiry = keys.pop("expires_at", None)
    if isinstance(expiry, datetime):
        expiry = expiry.timestamp() if expiry.tzinfo else expiry
    if not isinstance(expiry, int | float | None):
        raise InvalidError("expires_at must be a datetime with a time zone, or seconds since 1970")
    return keys, expiry


def absolute(location: Place) -> str:
    """Returns a location that names the same place in a process with another working folder."""
    text = os.fspath(location)
    path = native.local_path(text)
    if path is None or "://" in text:
        return text
    return os.path.join(os.getcwd(), path)


def allowed(links: AllowLinks) -> list[tuple[str, dict[str, str] | None]]:
    """Returns each prefix of an `allow_links` argument, with its own storage options or None."""
    if isinstance(links, Mapping):
        return [(absolute(prefix), None if options is None else dict(options)) for prefix, options in links.items()]
    if isinstance(links, str | os.PathLike):
        links = [links]
    return [(absolute(prefix), None) for prefix in links or []]


class Reopened(Generic[Native]):
    """Holds a native object, and makes it anew on its first use after unpickling."""

    _made: Native | None = None

    def _make(self) -> Native:
        raise NotImplementedError

    @property
    def _native(self) -> Native:
        if self._made is None:
            self._made = self._make()
        return self._made

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_made": None}


class Handle(Reopened[native.Lake]):
    """Where a lake is, and how to open it."""

    #: After unpickling, a mark of the history that the original had seen. A lake that lacks it has been replaced.
    _mark: str | None = None

    def __init__(
        self,
        location: str,
        storage: dict[str, str],
        credentials: CredentialsFunction | None,
        budget: int | None,
        chain_factor: float | None,
        author: str | None,
        allow_links: AllowLinks = None,
    ) -> None:
        path = native.local_path(location)
        self.location = location if path is None or "://" in location else os.path.abspath(path)
        access = (storage, None if credentials is None else partial(_keys_and_expiry, credentials))
        self.options = (access, budget, chain_factor, author, allowed(allow_links))
        #: The functions that SQL may call, by their names. They are not pickled.
        self.functions: dict[str, object] = {}
        self._made = self._make()

    def __getstate__(self) -> dict[str, Any]:
        mark = self._mark if self._made is None else self._made.mark()
        return super().__getstate__() | {"_mark": mark, "functions": {}}

    def _make(self) -> native.Lake:
        lake = native.Lake(self.location, *self.options)
        if self._mark is not None and not lake.continues(self._mark):
            raise NotFoundError(f"{self.location!r} is another lake than the one that was opened; open it again")
        return lake

    def at(self, number: int) -> native.Snapshot:
        return self._native.at((str(number), None))

    def run_compaction_task(self, task: bytes) -> bytes:
        return self._native.run_compaction_task(task)
