"""Clean-up deletes only what is ours and unneeded, and keeps to Delta's properties and flags."""

import contextlib
import io
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
import uuid
from pathlib import Path

import deltalake
import numpy as np
import pyarrow.parquet as pq
import pytest
from conftest import files, need, run
from harness import actions, append_entry, entries, get, names, put, wait_until

import ndlake

DAY = 86_400
NOISE = np.random.default_rng(0).random(512)


def own_name(days_ago=60):
    return f"nd-{int((time.time() - days_ago * DAY) * 1e6):014x}-{uuid.uuid4().hex[:16]}.parquet"


def set_properties(location, properties):
    metadata = actions(location, "metaData")[-1]
    append_entry(location, {"metaData": metadata | {"configuration": metadata["configuration"] | properties}})


def move_data(location, to, days_ago=0):
    """Moves the rows of the newest data file to another path, as OPTIMIZE would have some days ago."""
    add = [add for add in actions(location, "add") if add["partitionValues"]["kind"] == "ftsf"][-1]
    put(location, to, get(location, add["path"]))
    when = int((time.time() - days_ago * DAY) * 1e3)
    remove = {"path": add["path"], "deletionTimestamp": when, "dataChange": False}
    append_entry(location, {"remove": remove}, {"add": add | {"path": to, "dataChange": False, "tags": None}})


def replaced_files(path, *ages):
    """Makes a lake, and for each age an old file that was replaced so many days ago."""
    ndlake.open(path).save({"x": NOISE})
    paths = [f"kind=ftsf/{own_name()}" for _ in range(len(ages) + 1)]
    for to, days_ago in zip(paths, (0, *ages), strict=True):
        move_data(path, to, days_ago)
    return paths[:-1]


def checkpoint(path):
    """Commits until there is a new checkpoint, and returns it."""
    known = set(Path(path).glob("_delta_log/*.checkpoint.parquet"))
    for _ in range(10):
        ndlake.open(path).create_tag(f"tag-{uuid.uuid4().hex}")
    wait_until(lambda: set(Path(path).glob("_delta_log/*.checkpoint.parquet")) - known)
    return max(Path(path).glob("_delta_log/*.checkpoint.parquet"))


def age_log(path, days):
    for file in Path(path).glob("_delta_log/*"):
        os.utime(file, (time.time() - days * DAY,) * 2)


def three_versions(path):
    """A dense and a sparse tensor, whose later versions are deltas. Returns the cells of each version."""
    states = {number: np.r_[number, NOISE[1:]] for number in (1, 2, 3)}
    for cells in states.values():
        with ndlake.open(path).commit() as tx:
            tx.write("dense", cells, chunks=(256,))
            tx.write("sparse", cells, layout="csf")
    return states


def assert_reads(path, states):
    lake = ndlake.open(path)
    for number, cells in states.items():
        assert [np.array_equal(found, cells) for found in lake.at(number).load().values()] == [True, True]
    assert lake.verify()["damage"] == []


@pytest.mark.parametrize(
    "rows",
    [
        "kind = 'ftsf' AND slot = 1",
        "codec = 'changes'",
        "codec = 'cells'",
        "kind = 'meta' AND slot = 1 AND ordinal > 0",
    ],
)
def test_a_damaged_lake_keeps_what_repairs_it(rows, path):
    states, table = three_versions(path), deltalake.DeltaTable(path)
    sound = table.version()
    assert table.delete(rows)["num_deleted_rows"] > 0
    before = files(path)
    with pytest.raises(ndlake.DamagedError):
        ndlake.open(path).vacuum(grace=0)
    run("vacuum", path, "--grace", "0", status=1)
    assert files(path) == before
    table.restore(sound)
    ndlake.open(path).vacuum(grace=0)
    assert_reads(path, states)


def test_the_files_of_strangers_stay(location):
    ndlake.open(location).save({"x": NOISE})
    orphans = {f"kind={kind}/{own_name()}" for kind in ("ftsf", "bsgs", "csf", "meta")}
    strangers = {"README.md", "kind=cat/part-0.parquet", "kind=ftsf/notes.parquet", "kind=meta/nd-ab-notes.txt"}
    strangers |= {f"{folder}{own_name()}" for folder in ("", "kind=cat/", "kind=ftsf/saved/", "backup/kind=ftsf/")}
    strangers |= {f"kind=ftsf/{own_name()}.bak", "_delta_log/notes.txt"}
    for name in orphans | strangers:
        put(location, name, b"content")
    assert ndlake.open(location).vacuum(grace=0, dry_run=True)["files_deleted"] == len(orphans)
    ndlake.open(location).vacuum(grace=0)
    assert names(location) & (orphans | strangers) == strangers
    assert np.array_equal(ndlake.open(location)["x"][...], NOISE)


@pytest.mark.parametrize("moved", ["Ab/part-1.parquet", "part-1.parquet", "kind=ftsf/part-1.parquet"])
def test_expired_cells_go_from_wherever_another_engine_put_them(moved, location):
    def holders():
        return [name for name in names(location) if get(location, name) == content]

    with ndlake.open(location).commit() as tx:
        tx.write("x", NOISE, codec="raw")
    move_data(location, moved)
    content = get(location, moved)
    put(location, "Ab/part-2.parquet", b"content")
    lake = ndlake.open(location)
    lake.save({"x": -NOISE})
    lake.vacuum(grace=0)
    assert holders() == [moved]
    lake.expire(keep_last=1)
    lake.vacuum(grace=0)
    assert holders() == [] and "Ab/part-2.parquet" in names(location) and np.array_equal(lake["x"][...], -NOISE)


@pytest.mark.parametrize("spelling", ["../outside.parquet", "%2E%2E/outside.parquet", "{}", "file://{}"])
def test_a_removed_file_outside_the_lake_stays(spelling, path):
    ndlake.open(path).save({"x": NOISE})
    outside = Path("outside.parquet").absolute()
    outside.write_text("content")
    append_entry(path, {"remove": {"path": spelling.format(outside), "deletionTimestamp": 1, "dataChange": True}})
    with contextlib.suppress(ndlake.Error):
        ndlake.open(path).vacuum(grace=0)
    assert outside.read_text() == "content"


@pytest.mark.parametrize("owner", ["ndlake", "delta"])
def test_a_table_that_we_may_not_write_is_left_alone(owner, path):
    replaced_files(path)
    checkpoint(path)
    if owner == "ndlake":
        set_properties(path, {"ndlake.writerFeatures": "future"})
    else:
        append_entry(path, {"protocol": {"minReaderVersion": 1, "minWriterVersion": 7, "writerFeatures": ["future"]}})
    age_log(path, 60)
    before = files(path)
    # With the longer grace, only the log has anything to delete.
    for grace in ("1h", "0"):
        assert "future" in run("vacuum", path, "--grace", grace, status=1).stderr and files(path) == before


@pytest.mark.parametrize(("days_ago", "grace"), [(8, 9), (10, 30), (45, 50)])
def test_a_long_grace_outlasts_checkpoints(days_ago, grace, path):
    [replaced] = replaced_files(path, days_ago)
    for _ in range(2):
        checkpoint(path)
        ndlake.open(path).vacuum(grace=grace * DAY)
        assert replaced in names(path)
    ndlake.open(path).vacuum(grace=5 * DAY)
    assert replaced not in names(path) and np.array_equal(ndlake.open(path)["x"][...], NOISE)


@pytest.mark.parametrize(("interval", "days"), [("2 days", 2), ("72 hours", 3), ("3 weeks", 21)])
def test_the_retention_of_deleted_files_holds_for_vacuum_and_checkpoints(interval, days, path):
    older, younger = replaced_files(path, days + 0.5, days - 0.5)
    set_properties(path, {"delta.deletedFileRetentionDuration": f"interval {interval}"})
    ndlake.open(path).vacuum(grace=(days + 1) * DAY)
    assert {older, younger} <= names(path), "the property never shortens the grace"
    tombstones = {remove["path"] for remove in pq.read_table(checkpoint(path))["remove"].to_pylist() if remove}
    assert tombstones & {older, younger} == {younger}
    ndlake.open(path).vacuum(grace=0)
    assert names(path) & {older, younger} == {younger}


@pytest.mark.parametrize(
    ("properties", "is_kept"),
    [
        ({}, False),
        ({"delta.logRetentionDuration": "interval 2 days"}, False),
        ({"delta.logRetentionDuration": "interval 4 days"}, True),
        ({"delta.logRetentionDuration": "interval 1 week"}, True),
        ({"delta.enableExpiredLogCleanup": "true"}, False),
        ({"delta.enableExpiredLogCleanup": "false"}, True),
    ],
)
def test_properties_keep_a_log_of_three_days_ago(properties, is_kept, path):
    replaced_files(path)
    set_properties(path, properties)
    checkpoint(path)
    age_log(path, 3)
    before = set(entries(path))
    assert (ndlake.open(path).vacuum(grace=0)["log_files_deleted"] == 0) == is_kept
    assert (before <= set(entries(path))) == is_kept and np.array_equal(ndlake.open(path)["x"][...], NOISE)


def rewrites(path):
    """For each commit that removes files: whether it drops or re-encodes a row, and its `dataChange` flags.

    The file with the commit's own row is left out, once it is seen to be a data change.
    """

    def rows(group):
        tables = [pq.read_table(io.BytesIO(get(path, action["path"]))) for action in group]
        return {(row["write_id"], row["ordinal"], row["checksum"]) for table in tables for row in table.to_pylist()}

    commits = [(actions(path, "remove", [entry]), actions(path, "add", [entry])) for entry in entries(path)]
    found = []
    for old, new in (commit for commit in commits if commit[0]):
        if {file["partitionValues"]["kind"] for file in old} != {"meta"}:
            commit_row = new.pop()
            assert commit_row["partitionValues"]["kind"] == "meta" and commit_row["dataChange"]
        is_change = bool(rows(old) - rows(new))
        assert is_change or rows(old) == rows(new)
        found.append((is_change, {file["dataChange"] for file in old + new}))
    return found


@pytest.mark.parametrize("command", [("compact",), ("expire", "--keep-last", 1)], ids=["compact", "expire"])
def test_dropping_or_re_encoding_rows_is_a_data_change(command, path):
    three_versions(path)
    run(command[0], path, *command[1:])
    found = rewrites(path)
    assert (True, {True}) in found and all(flags == {is_change} for is_change, flags in found), found


def test_moving_rows_is_no_data_change(path):
    for name in "abc":
        ndlake.open(path).save({name: NOISE})
    assert ndlake.open(path).compact()["chunks_recoded"] == 0
    found = rewrites(path)
    assert (False, {False}) in found and all(flags == {is_change} for is_change, flags in found), found


def test_an_append_only_table_loses_no_row(path):
    states = three_versions(path)
    ndlake.open(path).create_tag("first", 1)
    ndlake.open(path).delete_tag("first")
    set_properties(path, {"delta.appendOnly": "true"})
    before = files(path)
    with pytest.raises(ndlake.InvalidError, match="appendOnly"):
        ndlake.open(path).expire(keep_last=1)
    assert "appendOnly" in run("expire", path, "--older-than", "0", status=1).stderr and files(path) == before
    assert ndlake.open(path).compact()["files_removed"] > 0
    assert all(found == (False, {False}) for found in rewrites(path)) and ndlake.open(path).usage()["data_files"] == 2
    assert_reads(path, states)


FAST_CLOCK = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <time.h>
int clock_gettime(clockid_t clock, struct timespec *time) {
    int (*real)(clockid_t, struct timespec *) = dlsym(RTLD_NEXT, "clock_gettime");
    int status = real(clock, time);
    time->tv_sec += clock == CLOCK_REALTIME ? 400 * 86400 : 0;
    return status;
}
"""


@pytest.fixture
def next_year(tmp_path):
    """The environment of a process whose clock is 400 days fast."""
    need(sys.platform == "linux" and shutil.which("cc"), "Linux and a C compiler")
    library = tmp_path / "fast_clock.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=FAST_CLOCK, text=True, check=True)
    return os.environ | {"LD_PRELOAD": str(library)}


def test_a_fast_clock_keeps_the_grace_period_and_fails_no_write(next_year, path):
    three_versions(path)
    ndlake.open(path).compact()
    staged = ndlake.open(path).commit()
    staged["late"] = NOISE
    receipt = staged.stage()
    before = files(path)
    run("vacuum", path, env=next_year)
    assert files(path) == before
    with ndlake.open(path).commit() as tx:
        tx.absorb(receipt)


def test_what_a_fast_clock_has_written_and_replaced_can_be_vacuumed(next_year, path):
    states = three_versions(path)
    run("compact", path, env=next_year)
    run("expire", path, "--keep-last", 1, env=next_year)
    assert ndlake.open(path).vacuum()["files_deleted"] == 0
    vacuumed = ndlake.open(path).vacuum(grace=0)
    assert vacuumed["files_deleted"] > 6 and vacuumed["files_spared"] == 0
    assert_reads(path, {3: states[3]})


def test_a_disk_without_room_for_a_commit_is_still_freed(path):
    def forbid_writing():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))

    states = three_versions(path)
    replaced = ndlake.open(path).compact()["files_removed"]
    before = len(files(path))
    failure = run("vacuum", path, "--grace", "0s", status=1, preexec_fn=forbid_writing).stderr
    assert "disk is full" in failure and "have been deleted" in failure
    assert len(files(path)) == before - replaced
    assert_reads(path, states)
