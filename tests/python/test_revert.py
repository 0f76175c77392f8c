"""Reverts, cherry-picks, merges within a chunk, and the messages of tags."""

import numpy as np
import pytest
import reader
import xarray as xr
from conftest import files, report, run

import ndlake
from ndlake.xarray import write

STORAGES = {
    "dense": {"chunks": (8, 8)},
    "open": {"codec": "open"},
    "raw": {"codec": "raw"},
    "bsgs": {"layout": "bsgs", "chunks": (8, 8)},
    "csf": {"layout": "csf"},
}


def assign(lake, name, at, value):
    with lake.commit() as tx:
        tx[name][at] = value
    return tx.version.number


@pytest.mark.parametrize("storage", STORAGES)
def test_changes_to_different_cells_of_one_chunk_are_joined(location, storage):
    lake, cells = ndlake.open(location), np.arange(64.0).reshape(8, 8) % 5
    with lake.commit() as tx:
        tx.write("x", cells, **STORAGES[storage])
    other = lake.create_branch("other")
    for branch, at, value in [(lake, (0, 1), -0.0), (other, (0, 2), 0), (other, (7, 4), np.nan), (lake, (3, 3), 9)]:
        assign(branch, "x", at, value)
        cells[at] = value
    assign(other, "x", (3, 3), 9)
    lake.merge("other")
    lake.maintain(grace=0)
    assert ndlake.open(location)["x"][...].tobytes() == cells.tobytes() and lake.verify()["damage"] == []

    assign(lake, "x", (5, 5), 1.5)
    assign(other, "x", (5, 5), 2.5)
    cause = "this chunk" if storage == "csf" else r"\[5:6, 5:6\]: both sides changed this cell"
    with pytest.raises(ndlake.ConflictError, match=cause):
        lake.merge("other")


def test_text_is_joined_by_cell(path):
    lake = ndlake.open(path)
    lake.save({"names": np.array(["a", "bb", "ccc"], object)})
    assign(lake.create_branch("other"), "names", 0, "first")
    assign(lake, "names", 2, "")
    assert lake.at(lake.merge("other"))["names"][...].tolist() == ["first", "bb", ""]
    assert reader.Lake(path).read(4, "names").tolist() == [b"first", b"bb", b""]


def test_a_revert_keeps_later_changes_and_a_cherry_pick_takes_no_earlier_ones(path):
    lake = ndlake.open(path)
    lake.save({"x": np.arange(4), "gone": 1})
    other = lake.create_branch("other")
    with lake.commit() as tx:
        tx["x"][0] = 10
        tx["x"].set_attrs({"note": "wrong"})
        tx["new"] = 2
        del tx["gone"]
    later = assign(lake, "x", 3, 13)

    assert report("revert", path, 2)["message"] == "revert 2"
    run("cherry-pick", path, later, "--branch", "other")
    lake.refresh()
    other.refresh()
    for branch in (lake, other):
        assert {name: cells.tolist() for name, cells in branch.load().items()} == {"gone": 1, "x": [0, 1, 2, 13]}
        assert branch["x"].attrs == {}
    lake.merge("other")
    assert lake.at(lake.revert(4))["x"][...].tolist() == [10, 1, 2, 13]


def test_what_cannot_be_undone_changes_nothing(path):
    lake = ndlake.open(path)
    lake.save({"x": np.arange(4)})
    changed = assign(lake, "x", 0, 10)
    assign(lake, "x", 0, 11)
    appended = lake.append({"x": [4]}).number
    lake.append({"x": [5]})
    before = files(path)
    for version in (1, changed, appended):
        with pytest.raises(ndlake.ConflictError, match=f"undoing version {version}, and"):
            lake.revert(version)
    assert files(path) == before

    lake.revert("main")
    assert lake["x"][...].tolist() == [11, 1, 2, 3, 4]
    lake.expire(keep_last=1)
    assert "has expired" in run("revert", path, "main", status=1).stderr


def test_no_value_comes_under_another_label(path):
    def days(first, last):
        return xr.Dataset({"t": ("time", np.arange(first, last) * 1.5)}, {"time": np.arange(first, last)})

    lake = ndlake.open(path)
    write(days(0, 6), lake, chunks={"time": 1})
    other = lake.create_branch("other")
    correction = assign(other, "t", 2, -1)
    own = assign(lake, "t", 4, 7.5)
    write(days(6, 7), lake, append_dim="time", keep_last=6)
    for replay in (lambda: lake.cherry_pick(correction), lambda: lake.revert(own)):
        with pytest.raises(ndlake.ConflictError):
            replay()
    lake.revert("main")
    assert lake["time"][...].tolist() == list(range(6)) and lake["t"][...].tolist() == [0, 1.5, 3, 4.5, 7.5, 7.5]


def test_a_tag_has_a_message(path):
    lake, message = ndlake.open(path), "für 'das' Papier\n\x1b[31m/2"
    lake.save({"x": 1})
    lake.save({"x": 2})
    run("tag", path, "paper", "--version", 1, "-m", message)
    lake.create_tag("paper2", message="other")
    lake.maintain(grace=0)
    assert lake.tag_message("paper") == message and lake.tags() == {"paper": 1, "paper2": 2}
    assert lake.sql("SELECT message FROM ndlake.refs WHERE name = 'paper'")[0].to_pylist() == [message]
    assert "Papier" in (listing := run("tag", path).stdout) and "\x1b" not in listing
    assert reader.Lake(path).refs() == {"main": 2, "paper": 1, "paper2": 2}

    lake.create_tag("paper", 2, force=True)
    assert (lake.tag_message("paper"), lake.tag_message("paper2")) == ("", "other")
    with pytest.raises(ndlake.InvalidError, match="limit is 4096"):
        lake.create_tag("long", message="x" * 5000)
