"""The arguments of `write` that hold for every group."""

import operator
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Literal

import xarray as xr

from ndlake._joining import IfStored, Steps, Way
from ndlake.errors import InvalidError

Mode = Literal["w", "w-", "a", "a-", "r+"]
Region = Mapping[str, slice | Literal["auto"]] | Literal["auto"]

_GROWING = ("append_dim", "insert_dim", "upsert_dim")


def _steps(place: slice | str) -> Steps:
    """Converts one dimension of a region to its start and stop, or to None for "auto"."""
    if isinstance(place, slice) and place.step in (None, 1):
        start, stop = (None if end is None else operator.index(end) for end in (place.start, place.stop))
        return start, stop
    if not isinstance(place, str) or place != "auto":
        raise InvalidError(f"a region takes 'auto' or a slice without a step, not {place!r}")
    return None


@dataclass(frozen=True)
class Request:
    """How a write is to join and store its data. The fields are explained in `write`."""

    mode: Mode | None
    append_dim: str | None
    insert_dim: str | None
    upsert_dim: str | None
    region_dim: str | None
    region: Region | None
    keep_last: int | None
    replace: bool
    chunks: Mapping[str, int] | None
    compute: bool
    zarr_format: int | None

    @property
    def _ways(self) -> list[str]:
        """The names of the given arguments that say how the data joins what is stored. `check` allows one."""
        return [name for name in (*_GROWING, "region_dim", "region") if getattr(self, name) is not None]

    @property
    def dim(self) -> str | None:
        """The dimension along which the data is joined, if any."""
        return self.append_dim or self.insert_dim or self.upsert_dim or self.region_dim

    @property
    def grows(self) -> bool:
        """Whether the write may add steps to a dimension."""
        return any(way in _GROWING for way in self._ways)

    @property
    def is_whole(self) -> bool:
        """Whether each variable that is given replaces all cells of the stored one."""
        return not self._ways

    @property
    def is_region(self) -> bool:
        return self.mode == "r+" or self.region is not None or self.region_dim is not None

    @property
    def if_stored(self) -> IfStored:
        """What becomes of a stored variable that is not joined along a dimension. With "agree" it must be equal."""
        if self.is_region:
            return "agree"
        if self.mode in ("a", "a-"):
            return "update" if self.mode == "a" else "keep"
        return "replace" if self.is_whole else "agree"

    def check(self) -> None:
        """Refuses arguments that cannot go together."""
        ways = self._ways
        if len(ways) > 1:
            raise InvalidError(f"give {ways[0]} or {ways[1]}, not both")
        if self.mode not in (None, "w", "w-", "a", "a-", "r+"):
            raise InvalidError(f"unknown mode {self.mode!r}; use 'w', 'w-', 'a', 'a-' or 'r+'")
        if ways and self.mode not in ((None, "a", "a-") if self.grows else (None, "a", "r+")):
            raise InvalidError(f"{ways[0]} cannot go with mode={self.mode!r}")
        if self.replace and (ways or self.mode not in (None, "w")):
            other = ways[0] if ways else f"mode={self.mode!r}"
            raise InvalidError(f"replace=True cannot go with {other}, which removes no variable")
        if self.keep_last is not None and (self.keep_last < 0 or not self.grows):
            raise InvalidError("keep_last is a number of steps, and goes with append_dim, insert_dim or upsert_dim")
        if self.keep_last is not None and not self.compute:
            raise InvalidError("keep_last cannot go with compute=False")

    def way(self, dims: Iterable[Hashable]) -> Way:
        """The native join's arguments, for data that has these dimensions.

        `windows` has the steps to overwrite along each dimension, or None for those with the data's labels.
        """
        if self.region == "auto":
            return Way(windows=[(str(dim), None) for dim in dims])
        if isinstance(self.region, Mapping):
            return Way(windows=[(dim, _steps(place)) for dim, place in self.region.items()])
        if self.mode == "r+" and self.region_dim is None:
            return Way(windows=[])
        return Way([(way.removesuffix("_dim"), getattr(self, way)) for way in self._ways])

    def within(self, dataset: xr.Dataset) -> "Request":
        """The request for one group of a tree. A group that lacks the dimensions to join along is only added to."""
        if isinstance(self.region, Mapping):
            is_concerned = any(dim in dataset.dims for dim in self.region)
            return self if is_concerned else replace(self, region=None, mode="a-")
        if self.dim is None or self.dim in dataset.dims or self.dim in dataset.variables:
            return self
        mode: Mode = "a" if self.mode == "a" else "a-"
        return replace(self, mode=mode, append_dim=None, insert_dim=None, upsert_dim=None, region_dim=None)
