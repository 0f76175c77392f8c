"""NetCDF's unlimited dimensions, which a group notes for its export and xarray keeps in a dataset's encoding."""

import json
from collections.abc import Hashable
from typing import Any

import xarray as xr

_NOTE = "_ndlake:unlimited"


def encoding(attributes: str) -> dict[str, Any]:
    """The dataset's encoding for a group that has these JSON attributes."""
    names = json.loads(attributes).get(_NOTE)
    return {"unlimited_dims": set(names)} if isinstance(names, list) else {}


def note(dataset: xr.Dataset, before: str, *, keeps_others: bool) -> dict[str, Any]:
    """The attribute that lists the unlimited dimensions, for a group whose JSON attributes were `before`.

    Arithmetic drops a dataset's encoding, so a dataset that names no unlimited dimensions keeps the stored ones.
    """
    stored: set[Hashable] = encoding(before).get("unlimited_dims", set())
    given = dataset.encoding.get("unlimited_dims", stored) or ()
    names = {name for name in ([given] if isinstance(given, str) else given) if name in dataset.dims}
    if keeps_others:
        names |= stored
    return {_NOTE: sorted(map(str, names))} if names else {}
