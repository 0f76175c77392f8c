"""NetCDF's unlimited dimensions, which a group notes for its export and xarray keeps in a dataset's encoding."""

import json
from collections.abc import Hashable
from typing import Any

import xarray as xr

_NOTE = "_ndlake:unlimited"


def encoding(attributes: str) -> dict[str, Any]:
    """For the dataset of a group that has these attributes."""
    names = json.loads(attributes).get(_NOTE)
    return {"unlimited_dims": set(names)} if isinstance(names, list) else {}


def note(dataset: xr.Dataset, before: str, *, keeps_others: bool) -> dict[str, Any]:
    """The attribute for a group that had those of `before`. Arithmetic drops an encoding, so none means no change."""
    stored: set[Hashable] = encoding(before).get("unlimited_dims", set())
    given = dataset.encoding.get("unlimited_dims", stored) or ()
    names = {name for name in ([given] if isinstance(given, str) else given) if name in dataset.dims}
    names |= stored if keeps_others else set()
    return {_NOTE: sorted(map(str, names))} if names else {}
