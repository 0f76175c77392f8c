"""Keeps Zarr from turning a date into a number on its way into a transaction.

Zarr casts what is assigned before any codec or store sees it. A date becomes a count of its own ticks since 1970, which
in an array of "hours since 2020-01-01" is another date. So the one method that every assignment passes is wrapped.
"""

import functools
from collections.abc import Callable
from typing import Any

from zarr import AsyncArray

from ndlake import _cells


def _checking(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    async def set_selection(array: Any, indexer: Any, value: Any, **options: Any) -> None:
        # A record may have a field of times.
        if getattr(array.store, "_is_ndlake_transaction", False) and array.dtype.kind in "biufcMm":
            _cells.check_times_fit(value, array.dtype)
        await original(array, indexer, value, **options)

    return set_selection


def guard_assignments() -> None:
    """Wraps `AsyncArray._set_selection` for this process. Other stores are not affected."""
    AsyncArray._set_selection = _checking(AsyncArray._set_selection)  # type: ignore[method-assign]
