"""Calls on one handle take effect in their order, and nothing that outlives a lake reaches its successor."""

import pickle
import shutil
import threading

import numpy as np
import pytest

import ndlake


@pytest.fixture
def saving(path, monkeypatch):
    """A lake at version 1, and a save of version 2 that goes on only once somebody waits for it."""
    lake = ndlake.open(path)
    lake.save({"x": np.ones(2)})
    early = lake.commit()
    early["y"] = np.ones(1)
    awaited, wait, save = threading.Event(), ndlake._background.wait, ndlake.Transaction._save

    def noting_wait(saves):
        if saves and threading.current_thread() is threading.main_thread():
            awaited.set()
        return wait(saves)

    monkeypatch.setattr(ndlake._background, "wait", noting_wait)
    monkeypatch.setattr(ndlake.Transaction, "_save", lambda *arguments: awaited.wait() and save(*arguments))
    future = lake.save({"x": np.full(2, 2.0)}, wait=False)
    yield lake, early
    awaited.set()
    future.result()
    early.abort()


CALLS = {
    "create_tag": (lambda lake: lake.create_tag("best"), 2),
    "move a tag": (lambda lake: lake.create_tag("best", "main", force=True), 2),
    "create_branch": (lambda lake: lake.create_branch("side").head().version.number, 2),
    "read": (lambda lake: lake["x"][0], 2),
    "at": (lambda lake: lake.at(2)["x"][0], 2),
    "load": (lambda lake: lake.load()["x"][0], 2),
    "log": (lambda lake: len(lake.log()), 2),
    "branches": (lambda lake: lake.branches()["main"], 2),
    "select": (lambda lake: lake.sql("SELECT max(value) FROM x")[0][0].as_py(), 2),
    "update": (lambda lake: (lake.sql("UPDATE x SET value = value * 5"), lake["x"][0])[1], 10),
    "expire": (lambda lake: lake.expire(keep_last=1)["expired"], [1]),
    "verify": (lambda lake: lake.verify()["versions"], 2),
    "pickle": (lambda lake: pickle.loads(pickle.dumps(lake))["x"][0], 2),
    "base": (lambda lake: lake.save({"x": np.ones(2)}, base="main").number, 3),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_call_comes_after_a_save_in_the_background(name, saving):
    call, expected = CALLS[name]
    assert call(saving[0]) == expected


def test_so_does_the_commit_of_an_earlier_transaction(saving):
    assert saving[1].commit().number == 3


def test_the_error_of_a_save_stops_the_tag_that_would_name_it(path):
    lake = ndlake.open(path)
    first = lake.save({"x": 1})
    lake.save({"x": 2})
    lake.save({"x": 3}, base=first, wait=False)
    with pytest.raises(ndlake.ConflictError):
        lake.create_tag("best")
    assert lake.tags() == {}


def test_a_callback_of_a_save_may_use_the_lake(path):
    lake, tagged = ndlake.open(path), threading.Event()

    def tag(save):
        lake.create_tag("saved", save.result())
        tagged.set()

    lake.save({"x": np.ones(1 << 20)}, wait=False).add_done_callback(tag)
    assert tagged.wait(90) and lake.tags() == {"saved": 1}


def test_pickles_and_versions_of_a_lake_do_not_read_its_successor(path):
    lake = ndlake.open(path)
    version = lake.save({"x": np.ones(2)})
    pickles = [pickle.dumps(held) for held in (lake, lake.head(), {"x": lake["x"]})]
    shutil.rmtree(path)
    successor = ndlake.open(path)
    successor.save({"x": np.zeros(2)})
    for pickled in pickles:
        with pytest.raises(ndlake.NotFoundError, match="another lake"):
            pickle.loads(pickled)["x"][...]
    for call in (successor.at, successor.restore, lambda version: successor.create_tag("old", version)):
        with pytest.raises(ndlake.NotFoundError, match="another lake"):
            call(version)


@pytest.mark.parametrize("is_backup", [False, True])
@pytest.mark.parametrize("later", [0, 1, 12])
def test_a_pickled_lake_does_not_write_to_its_successor(is_backup, later, path):
    lake = ndlake.open(path)
    lake.save({"x": np.ones(2)})
    shutil.copytree(path, "backup")
    lake.save({"x": np.zeros(2)})
    pickled = pickle.dumps(lake)
    shutil.rmtree(path)
    if is_backup:
        shutil.copytree("backup", path)
    for step in range(later + 1 - is_backup):
        ndlake.open(path).save({"precious": step})
    before = ndlake.open(path).log()
    for call in (lambda old: old.save({"x": 1}, replace=True), lambda old: old.expire(keep_last=1), ndlake.Lake.vacuum):
        with pytest.raises(ndlake.NotFoundError, match="another lake"):
            call(pickle.loads(pickled))
    assert ndlake.open(path).log() == before


def test_a_pickled_lake_outlives_its_version_and_its_log(path):
    lake = ndlake.open(path)
    lake.save({"x": 0})
    pickled = pickle.dumps(lake)
    for step in range(25):
        lake.create_tag(f"t{step}")
        lake.delete_tag(f"t{step}")
    lake.save({"x": 1})
    lake.expire(keep_last=1)
    assert lake.vacuum(grace=0)["log_files_deleted"] > 5
    assert pickle.loads(pickled).save({"x": 2}).number == 3
