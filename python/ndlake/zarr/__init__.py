"""Use a lake as a store of zarr-python 3: `Store(tx)` to write, and `Store(snapshot)` to read."""

from ndlake.zarr._casts import guard_assignments
from ndlake.zarr._store import Store

__all__ = ["Store"]

guard_assignments()
