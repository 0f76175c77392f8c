"""Converts the caller's own tables to Arrow. Geometries become GeoJSON text or WKB."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from ndlake import _cells
from ndlake.errors import InvalidError


def _is_geometry(value: Any) -> bool:
    if isinstance(value, Mapping):
        return "type" in value and ("coordinates" in value or "geometries" in value)
    return _cells.is_instance(value, "shapely", "Geometry")


def _encoded(column: Any) -> Any:
    """Returns a column with its geometries as WKB if they are Shapely's, and else as text. Other columns stay."""
    if getattr(getattr(column, "dtype", None), "kind", "O") != "O" or isinstance(column, pa.Array | pa.ChunkedArray):
        return column
    if not hasattr(column, "__len__") or not _is_geometry(next((item for item in column if item is not None), None)):
        return column
    return [
        item if item is None else item.wkb if hasattr(item, "wkb") else json.dumps(item, default=np.ndarray.tolist)
        for item in column
    ]


def _columns_of_features(features: list[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """Returns the columns that the same features have in a GeoJSON file."""
    rows = [{key.lower(): value for key, value in (feature.get("properties") or {}).items()} for feature in features]
    columns = {name: [row.get(name) for row in rows] for name in {name: None for row in rows for name in row}}
    if any("id" in feature for feature in features):
        columns = {"id": [feature.get("id") for feature in features]} | columns
    return columns | {"geometry": [feature.get("geometry") for feature in features]}


def _with_plain_geometries(table: Any) -> Any:
    if _cells.is_instance(table, "geopandas", "GeoDataFrame"):
        return table.to_wkb()
    if _cells.is_instance(table, "pandas", "DataFrame") and "geometry" in table.columns:
        return table.assign(geometry=_encoded(table["geometry"]))
    if not isinstance(table, Mapping):
        return table
    if isinstance(kind := table.get("type"), str) and kind in ("FeatureCollection", "Feature"):
        table = _columns_of_features(table.get("features", [table]))
    return {name: _encoded(column) for name, column in table.items()}


def as_arrow(name: str, table: Any) -> pa.Table:
    try:
        return pa.table(_with_plain_geometries(table))
    except (TypeError, ValueError, pa.ArrowException) as error:
        raise InvalidError(
            f"the table {name!r} is no path, DataFrame, Arrow table or dict of columns: {error}"
        ) from None
