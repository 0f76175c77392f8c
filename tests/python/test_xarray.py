"""`ndlake.xarray.write` beside `to_zarr`, and under Dask's schedulers."""

import os
import pickle
import time
from pathlib import Path

import dask
import dask.array
import distributed
import numpy as np
import pytest
import xarray as xr
from conftest import files

import ndlake
from ndlake.xarray import write

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:zarr")


def cube(steps=range(6), seed=0):
    cells = np.random.default_rng(seed).random((len(steps), 8, 10))
    times = np.datetime64("2024-01-01", "ns") + np.array(steps) * np.timedelta64(1, "D")
    return xr.Dataset(
        {"t": (("time", "y", "x"), cells, {"units": "K"})},
        {"time": times, "y": np.arange(8.0), "x": list("abcdefghij")},
    )


def opened(path, **options):
    return xr.open_dataset(path, engine="ndlake", **options)


@pytest.mark.parametrize("prepare", [lambda data: data, lambda data: data.chunk(time=3)], ids=["numpy", "dask"])
def test_each_call_of_to_zarr_means_the_same(path, prepare):
    packing = {"t": {"dtype": "i2", "scale_factor": 0.001, "_FillValue": -1, "chunks": (3, 8, 10)}}
    calls = [
        (cube(), {"encoding": packing}),
        (cube(range(6, 9), 1), {"append_dim": "time"}),
        (cube(range(9), 2).t.rename("u"), {"mode": "a"}),
        (cube(range(9), 3).isel(time=slice(3, 6), y=slice(2, 5), x=slice(1, 3)), {"region": "auto"}),
        (cube(range(3), 4).drop_vars(["time", "y", "x"]), {"region": {"time": slice(6, 9)}}),
        (cube(range(9), 5).where(lambda data: data.t > 0.5), {"mode": "r+"}),
        (cube(range(2), 6).rename(t="v"), {"mode": "w"}),
    ]
    for number, (data, options) in enumerate(calls, 1):
        prepare(data).to_zarr("peer.zarr", safe_chunks=False, **options)
        assert write(prepare(data), path, **options).number == number
        xr.testing.assert_equal(opened(path), xr.open_zarr("peer.zarr", chunks=None))
    assert ndlake.open(path).at(6)["t"].dtype == "i2" and ndlake.open(path).at(6)["t"].chunks == (3, 8, 10)
    with pytest.raises(FileExistsError):
        write(cube(), path, mode="w-")


def test_what_is_stored_keeps_its_attributes_and_a_template_no_cells(path):
    first = cube().assign_attrs(a=1, b=1).assign(edges=(("time", "side"), np.stack([cube().time] * 2, 1)))
    first.time.attrs |= {"long_name": "T", "bounds": "edges"}
    write(first, path, encoding={"time": {"units": "hours since 1990-01-01"}})
    write(cube().rename(t="u"), path, mode="a")
    write(opened(path).isel(time=[0]).assign_coords(time=cube([6]).time).assign_attrs(b=2), path, append_dim="time")
    found = opened(path)
    assert (found.attrs, found.time.attrs["long_name"], found.time.encoding["units"]) == (
        {"a": 1, "b": 2},
        "T",
        "hours since 1990-01-01",
    )
    found.to_netcdf("again.nc")
    later = write(cube(seed=1).chunk(), path, mode="w", compute=False)
    assert opened(path).t.isnull().all()
    later.compute()
    xr.testing.assert_identical(opened(path), cube(seed=1))


def test_a_tree_is_one_version_and_a_lazy_dataset_keeps_its_own(path):
    tree = xr.DataTree.from_dict({"/": cube().drop_vars("t"), "/a": cube(), "/a/b": cube(seed=1), "/empty": None})
    assert write(tree, path).number == 1
    lazy = pickle.dumps(opened(path, group="a/b", chunks={}))
    xr.testing.assert_identical(xr.open_datatree(path, engine="ndlake"), tree)
    write(tree.map_over_datasets(lambda data: data * 2), path)
    np.testing.assert_array_equal(pickle.loads(lazy).t, cube(seed=1).t)


def test_writing_back_cannot_drop_what_another_has_appended(path):
    write(cube(), path)
    mine = opened(path).load()
    write(mine * 2, path)
    write(cube([6]), path, append_dim="time")
    with pytest.raises(ndlake.ConflictError, match="changed since"):
        write(mine.assign(t=mine.t + 1), f"file://{path}")
    assert opened(path).sizes["time"] == 7
    assert write(mine, path, base=3, idempotency_key="k") == write(cube(seed=9), path, idempotency_key="k")
    xr.testing.assert_identical(opened(path), mine)


def test_a_transaction_takes_several_writes_and_reads_them(path):
    with ndlake.open(path).commit() as tx:
        write(cube().chunk(time=2), tx, "a")
        write(cube([6, 7], 1).chunk(time=1), tx, "a", append_dim="time")
        np.testing.assert_array_equal(
            tx["a/t"][5:7, [0, 3]], np.concatenate([cube().t[5:], cube([6, 7], 1).t[:1]])[:, [0, 3]]
        )
    assert tx.version.number == 1 and opened(path, group="a").sizes["time"] == 8


def test_each_block_is_computed_once_and_straddling_costs_no_disk(path):
    calls = []

    def counted(block):
        calls.append(block.shape)
        return block

    cells = np.random.default_rng(0).random((24, 60, 60))
    source = xr.DataArray(
        dask.array.from_array(cells, (1, 60, 60)).map_blocks(counted, meta=cells), dims=["time", "y", "x"]
    )
    data = xr.Dataset({"anomaly": source - source.mean("time"), "double": 2 * source})
    write(data, path, encoding={name: {"chunks": (5, 16, 16)} for name in data})
    assert len(calls) == 24 and sum(files(path).values()) < 1.2 * 2 * cells.nbytes
    np.testing.assert_allclose(opened(path).anomaly, cells - cells.mean(0))


def test_a_failed_task_changes_nothing_and_processes_work(path):
    def broken(block):
        raise OSError("no such block")

    write(cube(), path)
    with pytest.raises(OSError, match="no such block"):
        write(
            cube().assign(
                t=lambda data: data.t.copy(
                    data=data.t.chunk(time=1).data.map_blocks(broken, dtype="f8", meta=np.ones(0))
                )
            ),
            path,
        )
    with dask.config.set(scheduler="processes", num_workers=2):
        assert write(cube(seed=1).chunk(time=2), path).number == 2
    xr.testing.assert_identical(opened(path), cube(seed=1))


def test_the_result_is_whole_though_a_worker_is_killed(path):
    marker, lake_folder = Path("killed").resolve(), Path(path)

    def block(block_id):
        if block_id[0] == 31 and not marker.exists():
            # Until the other worker has uploaded something.
            for _ in range(200):
                time.sleep(0 if any(lake_folder.rglob("*.parquet")) else 0.1)
            marker.touch()
            os._exit(1)
        return np.random.default_rng(block_id[0]).random((1, 300, 300))

    cells = dask.array.map_blocks(block, chunks=((1,) * 32, (300,), (300,)), meta=np.ones((0, 0, 0)))
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster):
        lake = ndlake.open(path)
        assert write(xr.DataArray(cells, name="t"), lake).number == 1
        with ndlake.open("other").commit() as tx:
            write(cube(), tx)
            write(cube([6], 1).chunk().persist(), tx, append_dim="time")
            np.testing.assert_array_equal(tx["t"][6:], cube([6], 1).t)
    assert marker.exists() and lake.stats()["bytes_written"] < cells.nbytes / 100 and lake.verify()["damage"] == []
    np.testing.assert_array_equal(lake["t"][...], np.concatenate([block((step,)) for step in range(32)]))


def test_summaries_and_progress_say_what_there_is(path, capsys):
    lake, told = ndlake.open(path), []
    assert "without a version" in repr(lake)
    with lake.progress(told.append), lake.progress():
        write(cube().rename(t="<b>"), lake)
    assert told[-1]["bytes_processed"] >= cube().t.nbytes and "MiB written" in capsys.readouterr().err
    for shown in (lake, lake.head(), lake["<b>"]):
        assert "<b>" in repr(shown) and "&lt;b&gt;" in shown._repr_html_() and "time: 6, y: 8" in shown._repr_html_()
