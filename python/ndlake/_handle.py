"""A native lake that survives pickling and forking."""

import os
from typing import Any

from ndlake import _native

# A forked child must neither use nor free its parent's connections and locks.
_inherited: list[Any] = []


class PerProcess:
    """Holds a native object, and makes it anew in another process."""

    _made: tuple[int, Any] | None = None

    def _make(self) -> Any:
        raise NotImplementedError

    def _adopt(self, native: Any) -> None:
        self._made = (os.getpid(), native)

    @property
    def _native(self) -> Any:
        if self._made is None or self._made[0] != os.getpid():
            _inherited.append(self._made)
            self._made = (os.getpid(), self._make())
        return self._made[1]

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_made": None}


class Handle(PerProcess):
    """Where a lake is, and how to open it."""

    def __init__(self, location: str, *options: Any) -> None:
        self.location = location if "://" in location or not location else os.path.abspath(location)
        self.options = options
        self._adopt(self._make())

    def _make(self) -> Any:
        return _native.Lake(self.location, *self.options)
