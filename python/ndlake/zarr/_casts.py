"""Keeps Zarr from turning a date into a number on its way into a transaction.

Zarr casts what is assigned before any codec or store sees it. A date becomes a count of its dtype's unit since 1970,
which in an array of "hours since 2020-01-01" is another date. So the one method that every assignment passes is
wrapped. So is `append`, which grows the array before it assigns.
"""

import functools
from collections.abc import Callable
from typing import Any

from zarr import AsyncArray

from ndlake import _cells


def _is_guarded(array: Any) -> bool:
    # Records are left out, since a record may have a field of times.
    return getattr(array.store, "_is_ndlake_transaction", False) and array.dtype.kind in "biufcMm"


def _checking_append(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    async def append(array: Any, data: Any, *arguments: Any, **options: Any) -> Any:
        if _is_guarded(array):
            _cells.check_times_fit(data, array.dtype)
            if array.dtype.kind in "Mm" and _cells.kind_of(data) == array.dtype.kind:
                data = _cells.exact(data, array.dtype)
        return await original(array, data, *arguments, **options)

    return append


def _checking(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    async def set_selection(array: Any, indexer: Any, value: Any, **options: Any) -> None:
        if _is_guarded(array):
            _cells.check_times_fit(value, array.dtype)
        await original(array, indexer, value, **options)

    return set_selection


def guard_assignments() -> None:
    """Wraps two methods of `AsyncArray` for this process. Other stores are not affected."""
    AsyncArray._set_selection = _checking(AsyncArray._set_selection)  # type: ignore[method-assign]
    AsyncArray.append = _checking_append(AsyncArray.append)  # type: ignore[method-assign]
