"""Expiry of single tensors and groups, stored rules, and `maintain`."""

import json
import time
from datetime import UTC, datetime, timedelta

import deltalake
import numpy as np
import pytest
import reader
import xarray as xr
from conftest import files, report, run
from test_open_codec import duck

import ndlake

SECRET = 32


def weights(step):
    """Noise in single bytes is stored as it is, so it can be searched for."""
    return np.random.default_rng(step).integers(0, 256, 40_000, np.uint8)


def training(location, steps=6):
    """Odd versions append to the archive, and even ones save a checkpoint."""
    lake = ndlake.open(location)
    for step in range(steps):
        lake.append({"archive/t": np.array([step])}, axis="day")
        lake.save({"w": weights(step), "step": step}, group="model")
    return lake


def is_stored(path, step):
    return any(weights(step)[500 : 500 + SECRET].tobytes() in file.read_bytes() for file in files(path))


def test_a_group_is_thinned_and_the_rest_keeps_its_history(path):
    # A handle that is dropped waits for the checkpoint that it writes in the background.
    training(path).create_tag("best", 4)
    lake, before = ndlake.open(path), files(path)
    assert lake.expire("model", keep_last=2, dry_run=True)["expired"] == [1, 2, 3, 5, 6, 7, 8, 9]
    assert files(path) == before and all(is_stored(path, step) for step in range(6))

    assert report("expire", path, "model", "--keep-last", 2)["expired"] == [1, 2, 3, 5, 6, 7, 8, 9]
    run("vacuum", path, "--grace", 0)
    assert [step for step in range(6) if is_stored(path, step)] == [1, 4, 5]
    lake, plain = ndlake.open(path), reader.Lake(path)
    for version in range(1, 13):
        assert lake.at(version)["archive/t"][...].tolist() == list(range((version + 1) // 2))
        assert ("model/w" in plain.tensors(version)) == (version in (4, 10, 11, 12))
    for version in (4, 10, 11, 12):
        np.testing.assert_array_equal(lake.at(version)["model/w"][...], weights(version // 2 - 1))
    assert lake.verify()["damage"] == [] and "expiredTensors" in lake.features()["used"]
    assert lake.expire("model", keep_last=2)["expired"] == []


def test_every_way_to_an_expired_tensor_says_why(location):
    lake = training(location)
    held = ndlake.open(location).at(2)["model/w"]
    lake.expire("model", keep_last=1)
    lake.vacuum(grace=0)

    def copy():
        with lake.commit() as tx:
            tx.copy(lake.at(2)["model/w"], "again")

    before = len(lake.log())
    for way in [
        lambda: held[...],
        lambda: lake.at(2)["model/step"][...],
        lambda: lake.at(2).load("model"),
        lambda: lake.at(2).export("old.npz"),
        lambda: lake.sql('SELECT max(value) FROM "model/w" VERSION AS OF 2'),
        lambda: lake.sql('SELECT count(*) FROM "model/w" VERSION AS OF 2 WHERE value >= 0'),
        lambda: xr.open_dataset(location, engine="ndlake", group="model", version=2).load(),
        lambda: lake.diff(2, 4),
        lambda: lake.restore(2),
        lambda: lake.restore(2, name="model/w"),
        lambda: lake.revert(4),
        lambda: lake.create_branch("old", 2),
        copy,
    ]:
        with pytest.raises(ndlake.NotFoundError, match=r'has expired at version \d, because old states of "model"'):
            way()
    assert (
        len(lake.log()) == before
        and "has expired" in run("slice", location, "model/w", "--version", 2, status=1).stderr
    )
    assert lake.restore(2, name="archive").number == before + 1
    run("info", location, "--version", 2)
    run("log", location, "model")


def test_a_copy_outlives_the_tensor_that_it_shares_rows_with(path):
    lake = ndlake.open(path)
    lake.save({"model/w": weights(0)})
    with lake.commit() as tx:
        tx.copy("model/w", "published")
    lake.save({"model/w": weights(1)})
    with lake.commit() as tx:
        del tx["published"]
    assert lake.expire("model/w", keep_last=1)["expired"] == [1, 2]
    lake.maintain(grace=0)
    np.testing.assert_array_equal(lake.at(2)["published"][...], weights(0))
    assert lake.expire("published", keep_last=1)["expired"] == [1, 2, 3]
    lake.vacuum(grace=0)
    assert not is_stored(path, 0) and lake.verify()["damage"] == []


@pytest.mark.parametrize("name", [None, "x"])
def test_an_age_keeps_what_was_current_within_it(path, name):
    lake = ndlake.open(path)
    for value in (1, 2):
        lake.save({"x": value})
    time.sleep(3)
    before_the_mistake = datetime.now(UTC)
    mistake = lake.save({"x": 0})
    # The limit lies between the second version and the mistake.
    age = datetime.now(UTC) - mistake.time + timedelta(seconds=2.9)
    assert lake.expire(name, older_than=age)["expired"] == [1]
    assert lake.at(before_the_mistake)["x"][...] == lake.at(lake.revert(mistake))["x"][...] == 2


def test_a_rule_or_a_tag_that_may_miss_its_aim_gets_a_warning(path):
    training(path, 2).expire("model", keep_last=1)
    assert "only a part" in run("tag", path, "late", "--version", 2).stderr
    assert 'no tensor or group "modle"' in run("retention", path, "modle", "--keep-last", 1).stderr
    assert run("tag", path, "whole").stderr == run("retention", path, "model", "--keep-last", 1).stderr == ""


def test_a_rule_can_be_set_through_a_handle_whose_head_has_expired(path):
    training(path, 1)
    stale = ndlake.open(path)
    other = training(path, 2)
    other.expire(keep_last=1)
    other.vacuum(grace=0)
    stale.set_retention("model", keep_last=3)
    assert list(ndlake.open(path).retention()) == ["model"]


def test_a_name_that_no_version_has_is_refused(path):
    training(path, 2)
    before = files(path)
    assert '"model"' in run("expire", path, "Model", "--keep-last", 1, status=1).stderr
    assert files(path) == before


def test_maintain_expires_by_the_stored_rules_and_by_nothing_else(location):
    lake = training(location)
    done = report("maintain", location, "--grace", 0)
    assert (done["expired"], done["expired_in"]) == ([], {}) and done["vacuumed"]["files_deleted"] > 12
    assert "every version is kept" in run("retention", location).stdout

    run("retention", location, "--keep-last", 8)
    run("retention", location, "model/", "--keep-last", 2)
    run("retention", location, "archive", "--older-than", "30d")
    lake.refresh()
    assert lake.retention() == {
        "": {"keep_last": 8, "older_than": None},
        "archive": {"keep_last": None, "older_than": timedelta(days=30)},
        "model": {"keep_last": 2, "older_than": None},
    }
    for dry_run in (True, False):
        done = lake.maintain(dry_run=dry_run)
        assert (done["expired"], done["expired_in"]) == ([1, 2, 3, 4], {"model": [5, 6, 7, 8, 9]})
    assert lake.maintain()["compacted"]["files_removed"] == 0

    lake.set_retention("model")
    run("retention", location, "--delete")
    lake.refresh()
    assert list(lake.retention()) == ["archive"] and len(lake.log()) == 12 and lake.verify()["damage"] == []


def test_the_rules_are_a_table_property_that_other_engines_keep(path):
    training(path, 3).set_retention(keep_last=2, older_than=0)
    table = deltalake.DeltaTable(path)
    assert json.loads(table.metadata().configuration["ndlake.retention"]) == {
        "": {"keepLast": 2, "olderThanSeconds": 0}
    }
    table.optimize.compact()
    assert ndlake.open(path).maintain()["expired"] == [1, 2, 3, 4]

    later = {"ndlake.retention": '{"": {"keepLast": 1, "keepEvery": 10}}'}
    deltalake.DeltaTable(path).alter.set_table_properties(later, raise_if_not_exists=False)
    before = files(path)
    assert "ndlake.retention" in run("maintain", path, status=1).stderr and files(path) == before


def test_the_views_for_duckdb_leave_out_expired_tensors(path):
    training(path, 3).expire("model", keep_last=1)
    found = duck(path)("SELECT name, count(*) AS versions FROM ndlake_tensors GROUP BY name")
    assert {row["name"]: row["versions"] for row in found} == {"archive/t": 6, "model/step": 1, "model/w": 1}
