"""Writes that could change what stored values mean either keep the meaning or are refused."""

import numpy as np
import pytest
import scipy.sparse
import xarray as xr
from conftest import run

import ndlake


def value(lake, query):
    lake.refresh()
    return lake.sql(query)[0][0].as_py()


def test_only_auto_stores_a_dense_array_as_sparse(path):
    lake = ndlake.open(path)
    with lake.commit() as tx:
        tx["plain"], tx["full"] = np.eye(256), scipy.sparse.coo_array(np.ones((300, 300)))
        tx.write("auto", np.eye(256), layout="auto")
    assert [lake[name].layout == "ftsf" for name in ("plain", "full", "auto")] == [True, False, False]
    np.save("eye.npy", np.eye(256))
    run("write", path, "file", "eye.npy")
    run("import", path, "eye.npy")
    run("import", path, "eye.npy", "--prefix", "asked", "--layout", "csf")
    names = ["plain", "auto", "file", "eye", '"asked/eye"']
    assert [value(lake, f"SELECT count(*) FROM {name}") for name in names] == [65536] * 4 + [256]
    assert "ftsf" not in (lake["file"].layout, lake["eye"].layout)


def test_a_query_that_replaces_a_tensor_keeps_its_kind_and_shape(path):
    lake = ndlake.open(path)
    lake.save({"dense": np.diag([1, 3]), "sparse": scipy.sparse.coo_array(([2], ([0], [0])), shape=(9, 9))})
    for name in lake:
        run("write", path, name, "--sql", f"SELECT d0, d1, value * 2 FROM {name}")
    run("write", path, "new", "--sql", "SELECT * FROM dense")
    assert [value(lake, f"SELECT avg(value) FROM {name}") for name in ("dense", "new", "sparse")] == [2, 2, 4]
    assert lake["sparse"].shape == (9, 9)


def test_a_packing_is_not_inherited_by_another_dtype(path):
    lake = ndlake.open(path)
    with lake.commit() as tx:
        tx.write("u", np.int16([100]), attrs={"scale_factor": 0.01, "units": "m", "day": np.datetime64("2025-01-31")})
    lake.save({"u": np.int16([200])})
    assert "scale_factor" in lake["u"].attrs
    assert lake.at(lake.save({"u": np.ones(1)}))["u"].attrs == {"units": "m", "day": "2025-01-31"}


def test_what_would_lose_information_is_refused(path):
    lake = ndlake.open(path)
    with lake.commit() as tx:
        tx["days"], tx["small"] = np.array(["2025-01-01"], "M8[D]"), np.int8([1])
        tx.write("gaps", np.ones((2, 2)), fill=np.nan)
    for change in [
        lambda tx: tx["days"].append(np.array(["2025-01-01T06"], "M8[h]")),
        lambda tx: tx["days"].append(["2025-01-01T06"]),
        lambda tx: tx["small"].append([2.7]),
        lambda tx: tx["small"].append(np.array([300])),
        lambda tx: tx["small"].set_cells([[0], [0]], 5),
        lambda tx: tx["gaps"].set_cells(([0, 1], [0, 0]), 5),
        lambda tx: tx["small"].rechunk(fill=3),
        lambda tx: tx["small"].set_attrs({"id": 2**70 + 1}),
        lambda tx: tx["gaps"].append(scipy.sparse.eye_array(2)),
    ]:
        with pytest.raises(ndlake.InvalidError), lake.commit() as tx:
            change(tx)
    with lake.commit() as tx:
        tx["days"].append(["2025-01-02T00"])
        tx["small"].append([2.0])
    assert (tx.version.number, str(lake["days"][1]), lake["small"][1]) == (2, "2025-01-02", 2)


def test_a_change_computed_from_an_old_version_conflicts(path):
    lake = ndlake.open(path)
    first = lake.save({"count": 0})
    lake.save({"count": 1}, base=first)
    with pytest.raises(ndlake.ConflictError):
        lake.save({"count": lake.at(first)["count"][()] + 5}, base=first.number)


def test_a_time_is_one_of_the_branch_that_is_restored(path):
    lake = ndlake.open(path)
    lake.save({"x": 1})
    side = lake.create_branch("side")
    time = side.save({"x": 2}).time
    side.save({"x": 3})
    run("restore", path, "--branch", "side", "--as-of", time.isoformat())
    assert value(side, "SELECT value FROM x") == 2


def test_dask_tells_two_versions_of_a_folder_apart(path):
    opened = []
    for level in (1, 5):
        ndlake.xarray.write(xr.Dataset({"u": ("x", [level])}), ndlake.open(path))
        opened.append(xr.open_dataset(path, engine="ndlake", chunks={}))
    assert (opened[1].u - opened[0].u).values.tolist() == [4]


def test_grouping_by_an_axis_that_a_tensor_lacks(path):
    lake = ndlake.open(path)
    lake.save({"a": np.ones(3), "b": np.ones((2, 2))})
    rows = lake.sql("SELECT d1, sum(value) AS total FROM cells('*') WHERE name = 'a' GROUP BY d1")
    assert rows.to_pylist() == [{"d1": None, "total": 3}]


def test_what_is_left_out_stays_on_every_route(path):
    lake = ndlake.open(path)
    with lake.commit() as tx:
        tx.write("u", np.ones((4, 4)), dims=["y", "x"], chunks=(1, 2), attrs={"scale_factor": 0.5})
    run("write", path, "u", "--sql", "SELECT * FROM u", "--attr", "note=x")
    with lake.commit() as tx:
        tx.create("u", (6, 4), "f8")
    found = lake["u"]
    assert (found.dims, found.chunks, found.attrs) == (("y", "x"), (1, 2), {"scale_factor": 0.5, "note": "x"})
    assert not found[...].any()


def test_a_group_that_dask_writes_again_costs_what_changed(path):
    lake, cells = ndlake.open(path), np.random.default_rng(0).random((9, 5000))
    ndlake.xarray.write(xr.Dataset({"u": (("t", "x"), cells[:8])}), lake, chunks={"t": 1})
    stored = xr.open_dataset(lake, engine="ndlake", chunks={})
    version = ndlake.xarray.write(xr.concat([stored, xr.Dataset({"u": (("t", "x"), cells[8:])})], "t"), lake)
    assert np.array_equal(lake["u"][...], cells) and version.bytes_added < 1.5 * cells[8].nbytes


def test_an_age_in_months_is_not_read_as_minutes(path):
    assert "minutes" in run("expire", path, "--older-than", "6M", status=2).stderr
