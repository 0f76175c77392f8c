"""Data remembers which state of a lake it was read from: for writing it back, and for Dask."""

import os
import pickle
import shutil
from pathlib import Path

import dask
import distributed
import numpy as np
import pytest
import xarray as xr

import ndlake
from ndlake.xarray import write
from ndlake.zarr import Store


def steps(*labels, level=0.0):
    cells = np.add.outer(np.array(labels, float), [0.0, 0.5]) + level
    return xr.Dataset({"u": (("t", "x"), cells)}, {"t": list(labels)})


def opened(source, **options):
    return xr.open_dataset(source, engine="ndlake", **options)


def with_first_cell_set(old):
    old.u[0, 0] = 7
    return xr.concat([steps(-1), old], "t")


def assigned_to_fresh(old):
    fresh = steps(0, 1)
    fresh.u.loc[{"t": 1}] = old.u.variable[0]
    return fresh


def added_in_place(old):
    fresh = steps(0, 1)
    fresh["u"] += old.u.compute()
    return fresh


READS = {
    "lazy": opened,
    "loaded": lambda path: opened(path).load(),
    "pickled": lambda path: pickle.loads(pickle.dumps(opened(path).load())),
    "dask": lambda path: opened(path, chunks={"t": 1}),
    "inlined": lambda path: opened(path, chunks={}, inline_array=True),
    "computed": lambda path: opened(path, chunks={"t": 1, "x": 1}).compute(),
    "persisted": lambda path: opened(path, chunks={"t": 1}).persist(),
    "chunked later": lambda path: opened(path).isel(t=[0, 1]).chunk(t=1),
    "loaded and chunked": lambda path: opened(path).load().chunk(t=1),
}
OPERATIONS = {
    "first in concat": lambda old: xr.concat([old, steps(5)], "t"),
    "last in concat": lambda old: xr.concat([steps(-1), old], "t"),
    "concat and arithmetic": lambda old: xr.concat([steps(-1), old], "t") * 2,
    "concat with dask": lambda old: xr.concat([steps(-1).chunk(), old], "t"),
    "merge": lambda old: xr.merge([steps(-1), old], join="outer", compat="no_conflicts"),
    "combine_by_coords": lambda old: xr.combine_by_coords([old, steps(-1)]),
    "combine_first": lambda old: steps(-1).combine_first(old),
    "sum": lambda old: steps(0, 1) + old,
    "sum with dask": lambda old: steps(0, 1).chunk() + old,
    "anomaly": lambda old: steps(0, 1) - old.mean(),
    "in place": added_in_place,
    "where": lambda old: steps(0, 1).where(steps(0, 1).u > 0.7, old),
    "assign": lambda old: steps(0, 1).assign(u=old.u.variable + 1),
    "rolling": lambda old: steps(0, 1) + old.rolling(t=2, min_periods=1).max(),
    "one cell set": with_first_cell_set,
    "assigned to fresh": assigned_to_fresh,
    "interp": lambda old: steps(0, 1) + old.interp(t=[0.0, 1.0]).compute(),
    "broadcast": lambda old: steps(0, 1) + old.expand_dims(member=2),
    "apply_ufunc": lambda old: steps(0, 1) + xr.apply_ufunc(np.array, old, dask="parallelized"),
    "groupby": lambda old: steps(0, 1) + old.groupby("t").mean(),
    "stacked": lambda old: xr.concat([steps(0, 1), old], "member"),
    "tree": lambda old: xr.DataTree(xr.concat([steps(-1), old], "t")),
}


@pytest.mark.filterwarnings("ignore:The specified chunks")
@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_a_stale_write_back_conflicts_after_any_operation(path, read):
    lake = ndlake.open(path)
    write(steps(0, 1), lake, encoding={"u": {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -99}})
    results = {name: operation(read(path)).copy() for name, operation in OPERATIONS.items()}
    write(steps(2), lake, append_dim="t")
    # Reading again does not make the older data any newer.
    opened(path).load()
    for name, result in results.items():
        with pytest.raises(ndlake.ConflictError, match="read at version 1"):
            write(result if name == "tree" else result.drop_encoding(), lake)
            pytest.fail(f"{name} was written")
    xr.testing.assert_equal(opened(path), steps(0, 1, 2))


@pytest.mark.filterwarnings("ignore:The specified chunks")
@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_what_was_read_computes_as_plain_data_does(path, read):
    write(steps(0, 1), path)
    for operation in OPERATIONS.values():
        xr.testing.assert_identical(operation(read(path)), operation(steps(0, 1)))
    loaded = read(path).load()
    assert type(loaded.u.values) is np.ndarray
    assert repr(loaded.u) == repr(steps(0, 1).u)


def test_ordinary_work_does_not_conflict(path):
    lake = ndlake.open(path)
    write(steps(0), lake)
    kept = opened(path).load()
    write(steps(1), lake, append_dim="t")
    write(steps(0, level=1), lake)
    for label in (1, 2):
        write(xr.concat([steps(-label, level=1), opened(path).load()], "t"), lake)
    write(kept, lake, "elsewhere")
    current = opened(path).load()
    write(current.mean("t"), lake, "mean")
    write(current * 2, lake)
    write(pickle.loads(pickle.dumps(current * 3)), lake)
    xr.testing.assert_equal(opened(path), steps(-2, -1, 0, level=1) * 3)


def test_of_two_readers_only_the_first_writes_back(path):
    lake = ndlake.open(path)
    write(steps(0), lake, "g")
    first = opened(path, group="g").load()
    second = xr.open_datatree(path, engine="ndlake").load()
    write(steps(0) + first, lake, "g")
    with pytest.raises(ndlake.ConflictError):
        write(second.map_over_datasets(lambda data: data.drop_encoding() + 1), lake)
    with pytest.raises(ndlake.ConflictError), lake.commit() as tx:
        write(steps(0) + second["g"].to_dataset(), tx, "g", encoding={"u": {"dtype": "f4"}})
    write(second + 1, lake, base=2)
    xr.testing.assert_equal(opened(path, group="g"), steps(0, level=1))


def test_a_version_that_is_gone_cannot_vouch_for_a_write_back(path):
    write(steps(0), path)
    old = opened(path).load()
    lazy = pickle.dumps(opened(path))
    store = pickle.dumps(Store(ndlake.open(path)))
    shutil.rmtree(path)
    write(steps(0, level=1), path)
    with pytest.raises(ndlake.ConflictError):
        write(old, path)
    with pytest.raises(ndlake.NotFoundError, match="another lake"):
        pickle.loads(lazy).load()
    with pytest.raises(ndlake.StorageError, match="another lake"):
        xr.open_zarr(pickle.loads(store))
    old = opened(path).load()
    write(steps(1), path, append_dim="t")
    ndlake.open(path).expire(keep_last=1)
    with pytest.raises(ndlake.ConflictError, match="version 1, which is gone"):
        write(old, path)
    shutil.rmtree(path)
    assert write(old, path).number == 1


def test_blocks_keep_their_origin_in_a_cluster(path):
    write(steps(0, 1), path, chunks={"t": 1})
    options = {"n_workers": 1, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster):
        lazy = steps(0, 1) + opened(path, chunks={})
        results = [lazy.persist(), lazy.compute()]
        write(steps(2), path, append_dim="t")
        for result in results:
            with pytest.raises(ndlake.ConflictError):
                write(result, path)


OPENERS = {
    "dataset": lambda source, **options: opened(source, chunks={}, **options).u,
    "dataarray": lambda source, **options: xr.open_dataarray(source, engine="ndlake", chunks={}, **options),
    "datatree": lambda source, **options: xr.open_datatree(source, engine="ndlake", chunks={}, **options).u,
    "groups": lambda source, **options: xr.open_groups(source, engine="ndlake", chunks={}, **options)["/"].u,
    "mfdataset": lambda source, **options: xr.open_mfdataset([source], engine="ndlake", **options).u,
    "dataset chunked later": lambda source, **options: opened(source, **options).chunk().u,
    "variable chunked later": lambda source, **options: opened(source, **options).u.variable.chunk(),
}


def check_apart(before, after):
    for name in before:
        assert float((after[name] - before[name]).mean()) == 4, name


def open_all(source, **options):
    return {name: opener(source, **options) for name, opener in OPENERS.items()}


def test_dask_tells_the_states_behind_a_url_and_a_tag_apart(location):
    url = location if "://" in location else Path(location).as_uri()
    lake = ndlake.open(location)
    write(steps(0, level=1), lake)
    lake.create_tag("best")
    before = open_all(url)
    tagged = open_all(url, version="best")
    write(steps(0, level=5), lake)
    lake.create_tag("best", force=True)
    check_apart(before, open_all(url))
    check_apart(tagged, open_all(url, version="best"))
    assert OPENERS["dataset"](url).data.name == OPENERS["dataset"](url).data.name


def test_dask_tells_a_lake_from_one_made_anew(path):
    states = []
    for level in (1, 5):
        shutil.rmtree(path, ignore_errors=True)
        write(steps(0, level=level), path)
        os.utime(path, (0, 0))
        lake = ndlake.open(path)
        arrays = open_all(path) | {
            "lake": opened(lake, chunks={}).u,
            "snapshot": opened(lake.head(), chunks={}).u,
            "store": xr.open_zarr(Store(lake)).u,
        }
        states.append(dask.persist(arrays)[0])
    check_apart(*states)


def test_dask_tells_groups_and_the_states_of_a_transaction_apart(path):
    write(xr.DataTree.from_dict({"a": steps(0, level=1), "b": steps(0, level=5)}), path)
    groups = xr.open_groups(path, engine="ndlake", chunks={})
    assert float((groups["/b"].u - groups["/a"].u).mean()) == 4
    with ndlake.open(path).commit() as tx:
        before = xr.open_zarr(Store(tx), group="a", consolidated=False).persist()
        tx["a/u"][...] = 9
        after = xr.open_zarr(Store(tx), group="a", consolidated=False)
        assert (after.u - before.u).values.tolist() == [[8, 7.5]]


def test_data_goes_back_to_each_branch_that_has_not_changed(path):
    lake = ndlake.open(path)
    write(steps(0, 1), lake, "g")
    read = xr.open_dataset(lake, group="g").load()
    branches = [lake.create_branch("a"), lake.create_branch("b"), lake]
    for added, branch in enumerate(2 * branches, 1):
        write(read + added, branch, "g")
        xr.testing.assert_equal(xr.open_dataset(branch, group="g"), read + added)
    write(steps(0, 1, level=99.0), lake, "g")
    with pytest.raises(ndlake.ConflictError, match="read at version 1"):
        write(read, lake, "g")
