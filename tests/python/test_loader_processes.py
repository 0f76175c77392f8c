"""ndlake.torch.Dataset across processes: copies, late workers, real ranks and Accelerate."""

import copy
import json
import os
import pickle
import subprocess
import sys
from itertools import count

import loaders
import numpy as np
import pytest
from loaders import EVERY_ROW, epoch_of, flat, ids, loader, process_group

torch = pytest.importorskip("torch")

from ndlake.torch import Dataset, _cursor  # noqa: E402

pytestmark = loaders.ignore_loader_warnings

# pytest finds a fixture by its name in the test's module.
stored = loaders.stored
make = loaders.make


# Copies and workers


def test_the_rank_is_found_when_iterating(make):
    dataset = make()
    right = ids(make(rank=1, world_size=2))
    with process_group(1, 2):
        assert len(dataset) == len(right)
        assert ids(dataset) == ids(loader(dataset, 2)) == right
        assert ids(loader(dataset, 1, method="forkserver")) == right
        assert ids(make(rank=1)) == ids(make(world_size=2)) == right
        dataset.set_epoch(0)
    assert ids(loader(dataset, 1)) == ids(make())


@pytest.mark.parametrize(
    ("copied", "method"),
    [(copy.copy, "fork"), (copy.deepcopy, "fork"), (lambda dataset: pickle.loads(pickle.dumps(dataset)), "spawn")],
)
def test_a_copy_has_its_own_epoch_and_its_workers_see_that(make, copied, method):
    original = make()
    original.set_epoch(1)
    twin = copied(original)
    original.set_epoch(5)
    batches = loader(twin, 2, persistent=True, method=method)
    assert ids(batches) == epoch_of(make(), 1)
    twin.set_epoch(2, start=7)
    assert ids(batches) == epoch_of(make(), 2)[7:]
    assert ids(original) == epoch_of(make(), 5)


def begin_late(stored, late_pass, gate, *, opens_in_next_pass=False):
    """A dataset and its loader, whose second worker waits at `gate` before it begins a pass that is broken off."""
    passes = count()

    class Slow(Dataset):
        def __iter__(self):
            place = (torch.utils.data.get_worker_info().id, next(passes))
            if place == (1, late_pass):
                gate.wait()
            batches = super().__iter__()
            if opens_in_next_pass and place == (0, late_pass + 1):
                gate.set()
            return batches

    dataset = Slow(stored, ["id"], 8, buffer=4000)
    batches = loader(dataset, 2, persistent=True)
    for _ in range(late_pass + 1):
        next(iter(batches))
    return dataset, batches


@pytest.mark.parametrize("is_overtaken", [False, True])
@pytest.mark.parametrize("late_pass", [0, 1])
def test_a_worker_that_begins_late_leaves_the_next_passes_start_alone(stored, make, late_pass, is_overtaken):
    gate = torch.multiprocessing.get_context("fork").Event()
    dataset, batches = begin_late(stored, late_pass, gate, opens_in_next_pass=is_overtaken)
    dataset.set_epoch(1, start=3)
    if not is_overtaken:
        gate.set()
    assert ids(batches) == epoch_of(make(), 1)[3:]


@pytest.mark.parametrize("late_pass", [0, 1])
def test_a_worker_that_begins_late_leaves_the_state_alone(stored, make, late_pass):
    gate = torch.multiprocessing.get_context("fork").Event()
    dataset, batches = begin_late(stored, late_pass, gate)
    dataset.set_epoch(1, start=3)
    gate.set()
    # The second batch of the pass that was broken off comes from the late worker.
    next(batches._iterator)
    resumed = make()
    resumed.load_state_dict(dataset.state_dict())
    assert ids(resumed) == epoch_of(make(), 1)[3:]


def test_a_request_waits_for_a_worker_that_is_half_way_into_a_pass(stored, make, monkeypatch):
    context = torch.multiprocessing.get_context("fork")
    is_half_way = context.Event()
    is_posted = context.Event()
    offer = _cursor._offer

    def slow_offer(record, worker):
        if worker is not None and worker.id == 1 and not is_half_way.is_set():
            is_half_way.set()
            # The request cannot come while this worker has the board's lock, so the wait runs out.
            is_posted.wait(1)
        return offer(record, worker)

    monkeypatch.setattr(_cursor, "_offer", slow_offer)
    dataset = make()
    batches = loader(dataset, 2, persistent=True)
    iter(batches)
    is_half_way.wait()
    dataset.set_epoch(1, start=3)
    is_posted.set()
    assert ids(batches) == epoch_of(make(), 1)[3:]


def test_persistent_loaders_with_one_seed_can_take_turns(make):
    dataset = make()
    first, second = (loader(dataset, 2, persistent=True, generator=torch.Generator().manual_seed(0)) for _ in "ab")
    for epoch, batches in enumerate([first, second, first, second, first, first, second]):
        dataset.set_epoch(epoch, start=3)
        assert ids(batches) == epoch_of(make(), epoch)[3:]


# Real ranks, and Accelerate

RANKS = """
import json, os, sys
from itertools import islice

import torch
from torch.utils.data import DataLoader

import ndlake.torch


def make(names="id", **options):
    return ndlake.torch.Dataset(sys.argv[1], names, 8, buffer=4000, **options)


def ids(batches):
    return [batch["id"].flatten().tolist() for batch in batches]


def refusal(batches):
    try:
        ids(batches)
    except ndlake.InvalidError as error:
        return str(error)


def run(rank, early):
    from accelerate import Accelerator, DataLoaderConfiguration

    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    torch.distributed.init_process_group("gloo", "file://" + os.path.abspath("group"), rank=rank, world_size=2)

    def prepared(dataset, workers=0, method="fork", batch_size=None, **settings):
        accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**settings))
        method = method if workers else None
        return accelerator.prepare(DataLoader(dataset, batch_size, num_workers=workers, multiprocessing_context=method))

    found = {"early": ids(DataLoader(early, None, num_workers=2, multiprocessing_context="fork"))}
    for name, workers, method in [("plain", 0, None), ("fork", 2, "fork")]:
        batches = prepared(make(), workers, method)
        found[name] = [len(batches), ids(batches), ids(batches)]
        batches.dataset.set_epoch(3, start=4)
        found[name] += [len(batches), ids(islice(batches, 2))]
        resumed = prepared(make(), workers, method)
        resumed.dataset.load_state_dict(batches.dataset.state_dict(batches=2))
        found[name] += [ids(resumed), ids(resumed)]
    found["unprepared"] = ids(resumed.dataset)
    found["spawn"] = ids(prepared(make(), 1 - rank, "spawn"))
    found["drop_last"] = ids(prepared(make(drop_last=True)))
    found["sharded"] = ids(prepared(make(), batch_size=1, dispatch_batches=False))
    accelerator = Accelerator(cpu=True)
    batches = prepared(make())
    found["skipped"] = ids(accelerator.skip_first_batches(batches, 5))
    found["after skipped"] = ids(batches)
    batches = accelerator.prepare(DataLoader(make(shuffle=False), None))
    found["gathered"] = torch.cat([accelerator.gather_for_metrics(batch["id"]) for batch in batches]).tolist()
    for workers in (0, 3):
        batches = prepared(make(), workers, use_stateful_dataloader=True)
        batches.set_epoch(3)
        had = []
        for count in (1, 4):
            had += ids(islice(batches, count))
            state = batches.state_dict()
            batches = prepared(make(), workers, use_stateful_dataloader=True)
            batches.load_state_dict(state)
        had += ids(batches)
        after = prepared(make(), workers, use_stateful_dataloader=True)
        after.load_state_dict(batches.state_dict())
        found[f"stateful {workers}"] = [had, ids(batches), ids(after)]
    spent = make()
    spent.set_epoch(0, start=13)
    found["refused"] = [
        refusal(prepared(make(rank=rank, world_size=2))),
        refusal(prepared(make(["id", "tokens"], ragged={"tokens": "ends"}))),
        refusal(prepared(spent)),
    ]
    with open(f"{rank}.json", "w") as file:
        json.dump(found, file)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    early = make()
    early.set_epoch(2, start=3)
    torch.multiprocessing.spawn(run, (early,), nprocs=2)
"""


@pytest.fixture(scope="module")
def on_two_ranks(stored, tmp_path_factory):
    """What each of two gloo ranks got from each of the program's loaders."""
    pytest.importorskip("accelerate")
    pytest.importorskip("torchdata")
    folder = tmp_path_factory.mktemp("ranks")
    (folder / "ranks.py").write_text(RANKS)
    settings = {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, "ranks.py", stored], cwd=folder, env=os.environ | settings, check=True, timeout=600)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


def dealt(order, rank):
    """What Accelerate gives a rank: half of each 16 rows. It pads the last step with the first row."""
    padded = order + order[: len(order) % 2]
    return [np.split(step, 2)[rank].tolist() for step in np.split(np.array(padded), range(16, len(padded), 16))]


@pytest.mark.parametrize("rank", [0, 1])
def test_ranks_share_a_dataset_from_their_parent(make, on_two_ranks, rank):
    assert on_two_ranks[rank]["early"] == epoch_of(make(rank=rank, world_size=2), 2)[3:]
    assert on_two_ranks[rank]["unprepared"] == epoch_of(make(rank=rank, world_size=2), 4)


@pytest.mark.parametrize("rank", [0, 1])
def test_accelerate_deals_out_every_row_once(make, on_two_ranks, rank):
    found = on_two_ranks[rank]
    first, second = (flat(epoch_of(make(), epoch)) for epoch in (0, 1))
    assert found["plain"][:3] == found["fork"][:3] == [13, dealt(first, rank), dealt(second, rank)]
    assert found["spawn"] == dealt(first, rank)
    assert found["drop_last"] == dealt(first[:192], rank)
    assert found["gathered"] == EVERY_ROW
    assert found["sharded"] == ids(make())[rank::2]
    assert "leave out rank" in found["refused"][0]
    assert "'tokens' are lists" in found["refused"][1]
    assert "set the next epoch" in found["refused"][2]


@pytest.mark.parametrize("rank", [0, 1])
def test_accelerate_resumes(make, on_two_ranks, rank):
    found = on_two_ranks[rank]
    first, third, fourth = (flat(epoch_of(make(), epoch)) for epoch in (0, 3, 4))
    assert found["skipped"] == dealt(first, rank)[5:]
    assert found["after skipped"] == dealt(flat(epoch_of(make(), 1)), rank)
    right = [9, dealt(third, rank)[4:6], dealt(third[96:], rank), dealt(fourth, rank)]
    assert found["plain"][3:] == found["fork"][3:] == right
    right = [dealt(third, rank)[:5] + dealt(third[80:], rank), dealt(fourth, rank), dealt(fourth, rank)]
    assert found["stateful 0"] == found["stateful 3"] == right
