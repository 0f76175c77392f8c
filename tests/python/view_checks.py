"""Compares a materialized view with its query, run afresh."""

import numpy as np
import xarray as xr


def create(lake, name, query, options=""):
    lake.sql(f'CREATE MATERIALIZED VIEW "{name}" {options} AS {query}')


def stale(lake):
    return sorted(row["name"] for row in lake.sql("SELECT name FROM ndlake.views WHERE stale").to_pylist())


def method(lake, name):
    """The first word of what EXPLAIN says: "incremental" or "whole"."""
    return lake.sql(f'EXPLAIN REFRESH MATERIALIZED VIEW "{name}"')["plan"][0].as_py().split(":")[0]


def positions(snapshot, tensor, dim, keys):
    """The steps of one axis that have these labels, or these indices."""
    group = tensor.rpartition("/")[0]
    if f"{group}/{dim}".lstrip("/") not in snapshot:
        return keys
    index = xr.open_dataset(snapshot, engine="ndlake", group=group, cache=False).indexes[dim]
    steps = index.get_indexer(keys)
    assert (steps >= 0).all(), f"{tensor} lacks some labels of {dim}"
    return steps


def check(snapshot, name, query, rtol=0):
    """Each row of the query is in its cell, and no other cell has a value. Without `rtol`, they have the same bits."""
    rows = snapshot.sql(query)
    is_group = name not in snapshot
    columns = [column for column in rows.column_names if f"{name}/{column}" in snapshot] if is_group else [None]
    for column in columns:
        tensor = f"{name}/{column}" if is_group else name
        dims = snapshot[tensor].dims
        if dims == (column,):
            continue
        stored = snapshot[tensor][...]
        stored = np.asarray(stored.todense() if hasattr(stored, "todense") else stored)
        keys = [rows.column(dim if is_group else axis).to_numpy() for axis, dim in enumerate(dims)]
        cells = tuple(positions(snapshot, tensor, dim, own) for dim, own in zip(dims, keys, strict=True))
        values = rows.column(column if is_group else rows.num_columns - 1).to_numpy()

        others = np.ones(stored.shape, bool)
        others[cells] = False
        assert not np.nan_to_num(stored[others]).any(), f"{tensor} has cells without a row"
        if rtol:
            np.testing.assert_allclose(stored[cells], values, rtol=rtol, atol=rtol, err_msg=tensor)
        else:
            np.testing.assert_array_equal(stored[cells], values, err_msg=tensor)
