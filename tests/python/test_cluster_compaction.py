"""Compaction whose tasks run in other processes."""

from concurrent.futures import ThreadPoolExecutor

import harness
import numpy as np
import pytest
import samples

import ndlake


def test_dask_rewrites_and_one_commit_replaces_the_data(location):
    from distributed import Client

    states, lake = samples.build(location), ndlake.open(location)
    before = harness.entries(location)
    with Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as client:
        report = lake.compact(executor=client, tasks=3)
    added = [harness.actions(location, "add", [entry]) for entry in harness.entries(location)[len(before) :]]
    (data,) = filter(None, [[add for add in adds if "kind=meta" not in add["path"]] for adds in added])
    assert len(data) > 4 and report["chunks_recoded"] > 90 and lake.stats()["payload_bytes"] == 0
    assert lake["ftsf/int32"].usage()["max_chain"] == 0
    lake.vacuum(grace=0)
    samples.check(location, states)


def test_a_failed_task_changes_nothing_and_a_writer_beside_it_loses_nothing(path):
    states, lake = samples.build(path, [np.dtype("i4")]), ndlake.open(path)

    class Failing:
        def map(self, work, tasks):
            return [work(tasks[0]), 1 / 0]

    class Overtaken(ThreadPoolExecutor):
        def map(self, work, tasks):
            if 5 not in states:
                states[5] = {name: cells.copy() for name, cells in states[4].items()}
                with ndlake.open(path).commit() as tx:
                    tx["ftsf/int32"][0, 0] = states[5]["ftsf/int32"][0, 0] = 5
            return super().map(work, tasks)

    before = harness.entries(path)
    with pytest.raises(ZeroDivisionError):
        lake.compact(executor=Failing())
    assert harness.entries(path) == before
    with Overtaken() as pool:
        assert lake.compact(executor=pool)["incomplete"]
    samples.check(path, states)
