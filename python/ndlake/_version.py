"""The description of a version."""

import json
from dataclasses import dataclass
from datetime import datetime
from typing import Any


@dataclass(frozen=True)
class Version:
    """The description of one version, which is one atomic change to any number of tensors.

    A commit returns a `Version`, and so do `Lake.log` and `Snapshot.version`. Pass it to `Lake.at` to read its tensors.

    Attributes:
        number: The version's number. Numbers begin at 1, and are unique across all branches of a lake.
        parents: The numbers of the versions that this one was made from. The first version has none, and a merge has
            two.
        time: When the version was committed, as a `datetime` in UTC.
        author: Who committed the version.
        message: The commit message.
        tensors_changed: How many tensors the version added, changed or removed.
        bytes_added: The size of the data files that the version added.
        expired: Whether `Lake.expire` has dropped the version, so that its tensors can no longer be read.
    """

    number: int
    parents: tuple[int, ...]
    time: datetime
    author: str
    message: str
    tensors_changed: int
    bytes_added: int
    expired: bool

    @classmethod
    def _of(cls, fields: dict[str, Any]) -> "Version":
        """Makes a version from the fields that the native module reports."""
        parents = tuple(fields["parents"])
        time = datetime.fromisoformat(fields["time"])
        return cls(**{**fields, "parents": parents, "time": time})

    @classmethod
    def _from_json(cls, text: str) -> "Version":
        return cls._of(json.loads(text))
