"""Forked writers, threads and spawned processes commit at once, and none fails or is lost.

NDLAKE_TEST_EFFORT=50 makes it over 10,000 commits in each place.
"""

import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from harness import actions, calling, started

import ndlake

EFFORT = int(os.environ.get("NDLAKE_TEST_EFFORT", 1))
FORKED, THREADS, SPAWNED, ROUNDS = 4, 2, 2, 2
COMMITS = 13 * EFFORT


def write(location, row):
    """Sets the cells of its own row one by one, and returns the version of each."""
    lake, numbers = ndlake.open(location), []
    for step in range(COMMITS):
        with lake.commit(f"{row} {step}") as tx:
            tx["x"][row, step] = 1000 * row + step + 1
        numbers.append(tx.version.number)
    return numbers


def race(location):
    writers = FORKED + THREADS + SPAWNED
    with ndlake.open(location).commit() as tx:
        tx.create("x", (ROUNDS * writers, COMMITS), "i8", chunks=(1, COMMITS))
    acknowledged = {}
    for first in range(0, ROUNDS * writers, writers):
        # The children are forked from a process that has written, and all from one state of it.
        with (
            multiprocessing.get_context("fork").Pool(FORKED) as forked,
            multiprocessing.get_context("spawn").Pool(SPAWNED) as spawned,
            ThreadPoolExecutor(THREADS) as threads,
        ):
            rows = iter(range(first, first + writers))
            results = {}
            for pool, count in [(forked, FORKED), (spawned, SPAWNED)]:
                for row in [next(rows) for _ in range(count)]:
                    results[row] = pool.apply_async(write, (location, row)).get
            for row in rows:
                results[row] = threads.submit(write, location, row).result
            acknowledged |= {row: result() for row, result in results.items()}

    lake = ndlake.open(location)
    messages = {version.number: version.message for version in lake.log()}
    assert len(messages) == 1 + ROUNDS * writers * COMMITS
    for row, numbers in acknowledged.items():
        assert [messages[number] for number in numbers] == [f"{row} {step}" for step in range(COMMITS)]
    assert np.array_equal(lake["x"][...], 1000 * np.arange(ROUNDS * writers)[:, None] + np.arange(1, COMMITS + 1))
    assert lake.verify()["damage"] == []


def test_no_commit_fails_or_is_lost(location):
    with started(*calling(race, location)) as process:
        errors = process.communicate(timeout=300 * EFFORT)[1]
    assert process.returncode == 0, errors[-3000:]


def save_once(location, name):
    ndlake.open(location).save({name: 1})


def test_a_writer_that_never_pauses_lets_others_in(location):
    lake = ndlake.open(location)
    lake.save({"busy": 0})
    with ThreadPoolExecutor(4) as threads:
        others = [threads.submit(save_once, location, f"other{number}") for number in range(4)]
        for value in range(1, 2000):
            lake.save({"busy": value})
            if all(other.done() for other in others):
                break
        else:
            raise AssertionError("the others never got their turn")
    assert len(ndlake.open(location).keys()) == 5


def test_a_writer_that_never_pauses_lets_maintenance_finish(location):
    lake = ndlake.open(location)
    for value in range(10):
        lake.save({"busy": value})
    lake.set_retention(keep_last=2)
    with ThreadPoolExecutor(1) as threads:
        job = threads.submit(lambda: ndlake.open(location).maintain())
        for value in range(10, 10_000):
            lake.save({"busy": value})
            if job.done():
                break
        else:
            raise AssertionError("maintenance never got its turn")
    assert job.result()["expired"][:8] == list(range(1, 9))
    lake.refresh()
    assert lake["busy"][...] == value and lake.verify()["damage"] == []


def make_lakes_in_children(folder):
    ndlake.open(f"{folder}/parent").save({"x": 1})
    for child in range(4):
        if (pid := os.fork()) == 0:
            ndlake.open(f"{folder}/{child}").save({"x": 1})
            os._exit(0)
        assert os.waitpid(pid, 0)[1] == 0


def test_children_of_one_parent_draw_ids_of_their_own(tmp_path):
    with started(*calling(make_lakes_in_children, str(tmp_path))) as process:
        assert process.wait(90) == 0
    lakes = [str(tmp_path / str(child)) for child in range(4)]
    drawn = [actions(lake, "metaData")[0]["id"] for lake in lakes]
    drawn += [actions(lake, "commitInfo")[0]["txnId"] for lake in lakes]
    drawn += [add["path"].rpartition("-")[2] for lake in lakes for add in actions(lake, "add")]
    assert len(set(drawn)) == len(drawn) == 16
