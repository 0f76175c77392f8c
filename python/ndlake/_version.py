"""The description of a version."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any


@dataclass(frozen=True)
class Version:
    """One atomic change to any number of tensors."""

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
        return cls(**{**fields, "parents": tuple(fields["parents"]), "time": datetime.fromisoformat(fields["time"])})
