"""Where and when a dataset was read."""

import uuid
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ndlake._snapshot import Snapshot

#: The key of an `Origin` in the encoding of a dataset and of its variables.
ORIGIN = "ndlake_origin"
#: Called whenever an origin is made.
before_origin: list[Callable[[], None]] = []


class State(NamedTuple):
    """A version, told apart from the one that has its number in a lake made anew."""

    number: int
    time: int

    @classmethod
    def of(cls, snapshot: Snapshot) -> "State":
        return cls(snapshot._number, snapshot._time)


@dataclass(eq=False)
class Origin:
    """One opening of one group. All that is derived from it shares this object, and so learns of a write-back."""

    location: str
    group: str
    #: The version that was read.
    state: State
    #: By branch, the version that it was last written back as.
    written: dict[str, State] = field(default_factory=dict)
    key: str = field(default_factory=lambda: uuid.uuid4().hex, repr=False)

    def __post_init__(self) -> None:
        for prepare in before_origin:
            prepare()
        _living[self.key] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return _revived, (self.location, self.group, self.state, self.written, self.key)


_living: "weakref.WeakValueDictionary[str, Origin]" = weakref.WeakValueDictionary()


def _revived(location: str, group: str, state: State, written: dict[str, State], key: str) -> Origin:
    """A copy, or what comes back from a worker, is the object that this process already has."""
    return _living.get(key) or Origin(location, group, state, written, key)
