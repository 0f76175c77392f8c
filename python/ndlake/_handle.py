"""Native objects that survive pickling."""

import os
from typing import Any, Generic, TypeVar

from ndlake import _native as native

Native = TypeVar("Native")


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

    def __init__(
        self, location: str, storage: dict[str, str], budget: int | None, chain_factor: float | None, author: str | None
    ) -> None:
        path = native.local_path(location)
        self.location = location if path is None or "://" in location else os.path.abspath(path)
        self.options = (storage, budget, chain_factor, author)
        self._made = self._make()

    def _make(self) -> native.Lake:
        return native.Lake(self.location, *self.options)
