"""Options, versions and names in the forms that the native module takes."""

import math
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any, TypedDict

from ndlake import _attributes, _cells
from ndlake._version import Version

if TYPE_CHECKING:
    from ndlake._native import _Storing

#: A version or its number, a tag, a branch or a time.
When = Version | int | str | datetime


#: A larger chunk that another library proposes is cut up, down to about the second size.
_LARGEST_CHUNK, _CUT_CHUNK = 16 << 20, 1 << 20


class Storing(TypedDict, total=False):
    """How to store a tensor that is written whole. What is left out stays as it was."""

    layout: str
    chunks: Sequence[int] | None
    axis_order: Sequence[int] | None
    dims: Sequence[str] | None
    fill: Any
    codec: str
    tolerance: float | None
    attrs: Mapping[str, Any]


def storing(options: Storing, dtype: str) -> "_Storing":
    if unknown := set(options) - set(Storing.__annotations__):
        raise TypeError(f"unknown arguments {sorted(unknown)}")
    fill, attrs = options.get("fill"), options.get("attrs")
    return {
        "layout": options.get("layout"),
        "chunks": options.get("chunks"),
        "axis_order": options.get("axis_order"),
        "dims": options.get("dims"),
        "codec": options.get("codec"),
        "tolerance": options.get("tolerance"),
        "fill": None if fill is None else _cells.cell(fill, _cells.dtype_named(dtype)),
        "attributes": None if attrs is None else _attributes.to_json(attrs),
    }


def when(version: When | None, branch: str) -> tuple[str, str | None]:
    if isinstance(version, datetime):
        return branch, version.isoformat()
    if isinstance(version, Version):
        return str(version.number), None
    return (branch if version is None else str(version)), None


def like(base: Version | int | str | None) -> str | None:
    return None if base is None else str(base.number if isinstance(base, Version) else base)


def prefix(group: str) -> str:
    """What the names of a group's tensors begin with."""
    return group.strip("/") + "/" if group.strip("/") else ""


def groups_around(names: Iterable[str]) -> list[str]:
    """The root, and what comes before each slash of each name, sorted."""
    return sorted({"", *(name[:at] for name in names for at, letter in enumerate(name) if letter == "/")})


def cut_up(proposed: Iterable[int], itemsize: int) -> list[int]:
    """By the least factors of the leading axes, so that the pieces still tile it."""
    chunks = [max(length, 1) for length in proposed]
    if math.prod(chunks) * itemsize > _LARGEST_CHUNK:
        for axis in range(len(chunks)):
            while math.prod(chunks) * itemsize > 2 * _CUT_CHUNK and chunks[axis] > 1:
                chunks[axis] = -(-chunks[axis] // next((n for n in range(2, 1025) if chunks[axis] % n == 0), 2))
    return chunks
