"""A command removes or replaces only what it was asked to, and honours or refuses each of its options."""

import os
import stat
from pathlib import Path

import harness
import numpy as np
import pytest
import scipy.sparse
import xarray as xr
from conftest import files, run

import ndlake


@pytest.fixture
def lake(path):
    np.save("a.npy", np.arange(6.0).reshape(2, 3))
    Path("a.tns").write_text("1 1 5\n")
    lake = ndlake.open(path)
    with lake.commit() as tx:
        tx.write("x", np.ones((4, 3)), chunks=(2, 3), attrs={"units": "K"})
        for name in ("a/u", "a/v", "b/w"):
            tx[name] = np.ones(2)
        tx.set_group_attrs("a", {"title": "A"})
        tx.set_group_attrs("b", {"licence": "B"})
    return lake


def after(lake, command, *arguments):
    run(command, lake.location, *arguments)
    lake.refresh()
    return lake.head()


@pytest.mark.parametrize(
    "command, cause",
    [
        ("write y a.npy --dtype float32", "only for a text file"),
        ("write y a.npy --coordinates", "coordinates"),
        ("import a.npy --header", "only for CSV"),
        ("import a.npy --decimal-comma", "text files"),
        ("import a.npy --index-base 1", "index base"),
        ("import a.npy --prefix x --append 0 --chunks 1,3", "rechunk it"),
        ("import a.npy --prefix x --append 0 --codec open", "rechunk it"),
        ("import a.npy --prefix x --append 0 --tolerance 0.5", "rechunk it"),
        ("write x a.npy --append --tolerance 0.5", "rechunk it"),
        ("write x a.npy --append --shape 5,3", "does not fit"),
        ("write x a.tns --update --shape 9,9", "does not fit"),
        ("write x a.tns --add --duplicates error", "always summed"),
        ("import a.npy --prefix new --like b", "nothing that was written is like"),
        ("write y --sql SELECT --header", "cannot be used"),
        ("rechunk x --chunk-size 4MiB", "--for"),
        ("slice x --dense -o x.csv", "cannot be used"),
        ("tag --version 1", "go with a name"),
        ("sql SELECT --json --format csv", "one of them"),
        ("ls --chain-factor 3", "chain factor 2"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused(command, cause, lake):
    name, *arguments = command.split()
    before = files(lake.location)
    done = harness.attempt(name, lake.location, *arguments)
    assert done.returncode in (1, 2) and cause in done.stderr and files(lake.location) == before, done.stderr


def test_so_is_one_of_python(lake):
    with pytest.raises(ndlake.InvalidError, match="executor"):
        lake.compact(tasks=32)
    with pytest.raises(ndlake.InvalidError, match="memory budget"):
        ndlake.sql("SELECT 1", memory_budget=1)
    with pytest.raises(ndlake.InvalidError, match="at most one"), lake.commit() as tx:
        tx.import_files("a.npy", prefix="x", append="0", add=True)


def test_an_append_honours_its_options(lake):
    options = "--prefix x --append d0 --chunks 2,3 --dims t,y --attr units=K --attr source=radar --keep-last 3"
    found = after(lake, "import", "a.npy", "--dtype", "float64", *options.split())["x"]
    assert (found.dims, found.attrs) == (("t", "y"), {"units": "K", "source": "radar"})
    assert found[...].tolist() == [[1, 1, 1], [0, 1, 2], [3, 4, 5]]


@pytest.mark.parametrize("how, shape", [("--append", (6, 3)), ("--stack", (3, 2, 3))])
def test_each_file_that_is_joined_has_the_shape_that_was_given(how, shape, lake):
    found = after(lake, "import", *["a.tns"] * 3, "--prefix", "s", how, "0", "--shape", "2,3")["s"]
    assert np.array_equal(found[...], np.tile([[5, 0, 0], [0, 0, 0]], (3, 1)).reshape(shape))


def test_a_fine_tune_keeps_its_own_codec(lake):
    with lake.commit() as tx:
        tx.write("tuned/u", np.ones(2), codec="open")
    lake.save({"u": np.zeros(2), "v": np.zeros(2)}, group="tuned", like="a")
    assert lake["tuned/u"].codec == "open"


def test_a_copy_adds_to_the_attributes_of_its_target(lake):
    assert after(lake, "cp", "a", "b").group_attrs("b") == {"title": "A", "licence": "B"}
    with lake.commit() as tx:
        tx["c/z"] = np.ones(1)
        tx.set_group_attrs("c", {"title": "C"})
    assert '"title"' in run("mv", lake.location, "c", "b", status=1).stderr
    assert after(lake, "mv", "c", "b", "--force").group_attrs("b") == {"title": "C"}


def test_rm_takes_a_group_by_its_name_before_any_pattern(lake):
    lake.save({"run[1]/w": np.ones(1), "run1": np.ones(1)})
    with lake.commit() as tx:
        tx["a"] = np.ones(1)
    after(lake, "rm", "run[1]")
    head = after(lake, "rm", "a/")
    assert head.keys() == ["a", "b/w", "run1", "x"] and head.group_attrs("a") == {}


def test_what_is_not_named_stays(lake):
    assert after(lake, "rechunk", "x", "--dims", "t,y")["x"].chunks == (2, 3)
    Path("x.csv").write_text("p,q\n1.5,2\n")
    assert list(after(lake, "write", "x", "x.csv")["x"].attrs) == ["columns", "units"]
    assert "x" in after(lake, "import", "a.npy", "--prefix", "x", "--replace")


def test_a_correction_leaves_the_attributes_of_its_group(lake):
    days = xr.Dataset({"u": ("t", [1.0, 2.0])}, {"t": [0, 1]}, {"end": 1})
    days.to_netcdf("all.nc")
    days.isel(t=[0]).assign_attrs(end=0, fixed="yes").to_netcdf("first.nc")
    after(lake, "import", "all.nc", "--prefix", "g")
    assert after(lake, "import", "first.nc", "--prefix", "g", "--region", "t").group_attrs("g") == {
        "end": 1,
        "fixed": "yes",
    }


def test_an_export_replaces_a_zarr_store_only_if_it_loses_no_array(lake):
    lake.export("a.zarr", "a")
    lake.export("a.zarr", "a")
    before = files("a.zarr")
    assert "would delete" in run("slice", lake.location, "a/u", "-o", "a.zarr", status=1).stderr
    assert files("a.zarr") == before


def test_an_output_keeps_its_link_and_its_permissions_and_may_be_a_device(lake):
    os.chmod("a.npy", 0o600)
    os.symlink("a.npy", "latest.npy")
    lake["x"].export("latest.npy")
    assert os.path.islink("latest.npy") and stat.S_IMODE(os.stat("a.npy").st_mode) == 0o600
    assert np.load("a.npy").shape == (4, 3)
    os.symlink("/dev/stdout", "out.csv")
    assert run("sql", lake.location, "SELECT 7 AS n", "-o", "out.csv").stdout == "n\n7\n"


def test_no_output_replaces_a_file_that_any_version_links_to(lake):
    np.save("big.npy", np.ones(3000))
    after(lake, "import", "big.npy", "--link")
    after(lake, "rm", "big")
    for arguments in (["slice", "x"], ["sql", "SELECT 1", "--format", "csv"]):
        assert "cells only in" in run(arguments[0], lake.location, *arguments[1:], "-o", "big.npy", status=1).stderr
    assert np.load("big.npy").shape == (3000,)


def test_a_dense_file_that_replaces_a_sparse_array_loads_dense(lake):
    lake.save({"a": scipy.sparse.eye_array(2, 3)}, group="g")
    loaded = after(lake, "import", "a.npy", "--prefix", "g").load("g", nested=True)["a"]
    assert type(loaded) is np.ndarray and np.array_equal(loaded, np.load("a.npy"))


@pytest.mark.parametrize("saved", [{"data/images": np.ones(2)}, {"data/set": {"images": np.ones(2)}}])
@pytest.mark.parametrize("value", ["imagenet", {}])
def test_a_key_does_not_displace_one_that_only_begins_with_it(saved, value, path):
    lake = ndlake.open(path)
    lake.save({"run": saved})
    with pytest.raises(ndlake.ExistsError, match="run/data/"):
        lake.save({"run": {"data": value}})
    assert lake.load(nested=True)["run"].keys() == saved.keys()
