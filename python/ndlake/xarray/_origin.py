"""Where and when a dataset was read."""

import uuid
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ndlake._snapshot import Snapshot

#: The key of an `Origin` in the encoding of a dataset and of its variables.
ORIGIN = "ndlake_origin"
#: Functions that are called whenever an origin is made.
before_origin: list[Callable[[], None]] = []


class State(NamedTuple):
    """A version's number and time. The time tells it from a version with that number in a lake that was made anew."""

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
    #: For each branch, the version that the latest write of this data back to its group made.
    written: dict[str, State] = field(default_factory=dict)
    #: Identifies the origin across pickling.
    key: str = field(default_factory=lambda: uuid.uuid4().hex, repr=False)

    def __post_init__(self) -> None:
        for prepare in before_origin:
            prepare()
        _living[self.key] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return _revived, (self.location, self.group, self.state, self.written, self.key)


#: The origins of this process, by their keys.
_living: "weakref.WeakValueDictionary[str, Origin]" = weakref.WeakValueDictionary()


def _revived(location: str, group: str, state: State, written: dict[str, State], key: str) -> Origin:
    """Unpickles an origin. If this process has one with that key already, the result is that same object."""
    return _living.get(key) or Origin(location, group, state, written, key)
