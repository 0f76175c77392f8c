"""What a forked child may do with its parent's handles, and what happens when the last handle goes."""

import contextlib
import gc
import multiprocessing
import os
import sys
import threading
import time

import numpy as np
import pytest
from harness import PATIENCE, isolated, proxy, wait_until

import ndlake

# Large enough that a data file, or on S3 a multipart upload, is begun before the commit.
LARGE = (20, 2**17)


def fork(work, method="os"):
    """Runs `work` in a child. With "os" the child unwinds its parent's stack and shuts the interpreter down."""
    if method == "multiprocessing":
        child = multiprocessing.get_context("fork").Process(target=work)
        child.start()
        child.join()
        assert child.exitcode == 0
    elif pid := os.fork():
        assert os.waitpid(pid, 0)[1] == 0
    else:
        work()
        sys.exit()


def large_cells():
    return np.random.default_rng(0).random(LARGE)


def write_around_a_child(location, ending):
    def is_under_way():
        unreferenced = ndlake.open(location).vacuum(grace=0, dry_run=True)
        return unreferenced["uploads_aborted" if "://" in location else "files_deleted"] > 0

    def collect():
        held.clear()
        gc.collect()

    def leave():
        with contextlib.suppress(ndlake.InvalidError), held[0]:
            pass

    def fail():
        with pytest.raises(ZeroDivisionError), held[0]:
            raise ZeroDivisionError

    held = [ndlake.open(location).commit("parent")]
    held[0].write("x", large_cells(), codec="raw")
    wait_until(is_under_way)
    work = {"exit": lambda: None, "abort": lambda: held[0].abort(), "collect": collect, "leave": leave, "fail": fail}
    for method in ("os", "multiprocessing"):
        fork(work[ending], method)
    held[0]["after"] = np.arange(3)
    held[0].commit()


@pytest.mark.parametrize("ending", ["exit", "abort", "collect", "leave", "fail"])
def test_a_child_harms_nothing_of_an_open_transaction(ending, location):
    ndlake.open(location).save({"before": 1}, message="first")
    isolated(write_around_a_child, location, ending)
    lake = ndlake.open(location)
    assert [version.message for version in lake.log()] == ["parent", "first"]
    assert np.array_equal(lake["x"][...], large_cells()) and lake["after"][...].tolist() == [0, 1, 2]


def use_an_inherited_transaction(location):
    worker = ndlake.open(location).commit()
    worker["staged"] = np.ones(2)
    receipt = worker.stage()
    with ndlake.open(location).commit() as tx:
        tx["x"] = np.arange(4)
        tensor = tx["x"]
        uses = {
            "write": lambda: tx.write("y", np.ones(2)),
            "create": lambda: tx.create("y", (2,), "f4"),
            "save": lambda: tx.save({"y": 1}),
            "import": lambda: tx.import_files("a.npy"),
            "assign": lambda: tensor.__setitem__(0, 9),
            "append": lambda: tensor.append([9]),
            "set_cells": lambda: tensor.set_cells([[0]], [9]),
            "resize": lambda: tensor.resize([1]),
            "rechunk": lambda: tensor.rechunk(chunks=(1,)),
            "set_attrs": lambda: tensor.set_attrs({"by": "child"}),
            "set_group_attrs": lambda: tx.set_group_attrs("", {"by": "child"}),
            "delete": lambda: tx.__delitem__("x"),
            "rename": lambda: tx.rename("x", "y"),
            "copy": lambda: tx.copy("x", "y"),
            "absorb": lambda: tx.absorb(receipt),
            "stage": tx.stage,
            "commit": tx.commit,
        }
        for name, use in uses.items():
            print(name, file=sys.stderr, flush=True)

            def is_refused(use=use):
                with pytest.raises(ndlake.InvalidError, match="process"):
                    use()

            fork(is_refused, "multiprocessing")


def test_an_inherited_transaction_refuses_every_change(location):
    np.save("a.npy", np.ones(2))
    isolated(use_an_inherited_transaction, location)
    lake = ndlake.open(location)
    assert (len(lake.log()), lake.keys(), lake["x"][...].tolist()) == (1, ["x"], [0, 1, 2, 3])


def read_and_write_in_a_child(location, method):
    lake = ndlake.open(location)
    lake.save({"x": np.full(2, 1)})
    side, snapshot, tensor = lake.create_branch("side"), lake.head(), lake["x"]
    lake.save({"x": np.full(2, 2)})
    assert lake.sql("SELECT sum(value) FROM x")[0].to_pylist() == [4]
    other = ndlake.open(location)
    other.save({"x": np.full(2, 3), "late": 0})
    other.on("side").save({"x": np.full(2, 4)})

    def child():
        assert [found[0] for found in (tensor, snapshot["x"], side["x"], lake["x"])] == [1, 1, 1, 2]
        assert lake.keys() == ["x"] and [version.number for version in lake.log()] == [2, 1]
        assert [at.sql("SELECT sum(value) FROM x")[0][0].as_py() for at in (snapshot, lake)] == [2, 4]
        lake.refresh()
        assert [found[0] for found in (tensor, snapshot["x"], lake["x"])] == [1, 1, 3]
        lake.save({"own": np.arange(2)})
        lake.sql("INSERT INTO own VALUES (0, 7)")
        assert lake["own"][...].tolist() == [7, 1]

    fork(child, method)
    assert lake["x"][0] == 2
    lake.refresh()
    assert lake["own"][...].tolist() == [7, 1] and lake.verify()["damage"] == []


@pytest.mark.parametrize("method", ["os", "multiprocessing"])
def test_a_child_starts_at_the_version_that_its_parent_knew(method, location):
    isolated(read_and_write_in_a_child, location, method)


def import_in_three_generations(location, sources):
    def load(generation):
        with lake.commit() as tx:
            for source in sources:
                tx.import_files(source, prefix=f"{generation}/{source}")
        if generation < 2:
            fork(lambda: load(generation + 1), ["multiprocessing", "os"][generation])

    lake = ndlake.open(location)
    load(0)


def test_children_import_what_their_parent_has_imported(location):
    import h5py
    import xarray as xr

    cells, sources = np.arange(4096.0).reshape(64, 64), ["a.zarr", "shards.zarr", "a.h5", "a.nc"]
    dataset = xr.Dataset({"v": (("y", "x"), cells)})
    dataset.to_zarr("a.zarr", consolidated=False, encoding={"v": {"chunks": (16, 16)}})
    dataset.to_zarr("shards.zarr", consolidated=False, encoding={"v": {"chunks": (8, 8), "shards": (32, 32)}})
    dataset.to_netcdf("a.nc", encoding={"v": {"chunksizes": (16, 16), "zlib": True}})
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("v", data=cells, chunks=(16, 16), compression="gzip")
    isolated(import_in_three_generations, location, sources)
    found = ndlake.open(location).load()
    assert found.keys() == {f"{generation}/{source}/v" for generation in range(3) for source in sources}
    assert all(np.array_equal(array, cells) for array in found.values())


def drop_during_a_checkpoint(location, last):
    begun, dropping, done = threading.Event(), threading.Event(), threading.Event()

    def delay(method, path):
        if method == "PUT" and path.endswith(".checkpoint.parquet"):
            begun.set()
            dropping.wait()
            # To wake from this, the thread needs the GIL.
            time.sleep(0.2)
        elif method == "PUT" and path.endswith("_last_checkpoint"):
            done.set()

    with proxy(delay) as endpoint:
        lake = ndlake.open(location, storage_options={"endpoint": endpoint})
        for step in range(10):
            lake.save({"x": step})
        handle = {"lake": lake, "snapshot": lake.head(), "tensor": lake["x"]}[last]
        assert begun.wait(PATIENCE)
        del lake
        dropping.set()
        del handle
        assert done.wait(PATIENCE)


@pytest.mark.parametrize("last", ["lake", "snapshot", "tensor"])
def test_dropping_the_last_handle_lets_other_threads_run(last, s3):
    isolated(drop_during_a_checkpoint, s3, last)
    assert ndlake.open(s3)["x"][...] == 9
