"""ndlake.torch.Dataset: its order, resuming, ranks, workers and what it reads."""

import copy
import gc
import json
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import traceback
from contextlib import contextmanager
from itertools import count, islice
from pathlib import Path

import numpy as np
import pytest

import ndlake

torch = pytest.importorskip("torch")
from torch.utils.data import DataLoader, IterableDataset  # noqa: E402

from ndlake.torch import Dataset, _cursor  # noqa: E402

pytestmark = pytest.mark.filterwarnings(
    "ignore:This DataLoader will create", "ignore:.*set_vital", "ignore:This process .* is multi-threaded"
)

ROWS = 203
EVERY_ROW = list(range(ROWS))


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """Each cell holds its row's number."""
    lake = ndlake.open(tmp_path_factory.mktemp("loader") / "lake")
    lengths = np.arange(ROWS) % 4
    with lake.commit() as tx:
        tx.write("images", np.arange(ROWS, dtype="u1")[:, None].repeat(300, 1), chunks=(10, 300))
        tx.write("id", np.arange(ROWS), chunks=(10,))
        tx.write("tokens", np.arange(ROWS).repeat(lengths), chunks=(16,))
        tx["ends"] = np.r_[0, lengths.cumsum()]
        tx["text"] = np.array([f"row {row}" for row in EVERY_ROW], object)
    return lake.location


@pytest.fixture
def make(stored):
    """Datasets whose epochs have several windows."""
    return lambda batch_size=8, **options: Dataset(stored, ["id"], batch_size, **{"buffer": 4000, **options})


def ids(batches):
    return [batch["id"].tolist() for batch in batches]


def flat(batches):
    return [row for batch in batches for row in batch]


def loader(dataset, workers=0, *, persistent=False, method="fork", kind=DataLoader, **options):
    if workers:
        options |= {"persistent_workers": persistent, "multiprocessing_context": method}
    return kind(dataset, batch_size=None, num_workers=workers, **options)


def stateful(dataset, workers=0, **options):
    kind = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    return loader(dataset, workers, kind=kind, **options)


def epoch_of(dataset, epoch):
    dataset.set_epoch(epoch)
    return ids(dataset)


@contextmanager
def process_group(rank, world_size):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=rank, world_size=world_size)
    try:
        yield
    finally:
        torch.distributed.destroy_process_group()


# The order


@pytest.mark.parametrize("workers", [0, 2])
def test_the_tensors_of_a_batch_hold_the_same_rows(stored, workers):
    names = ["id", "images", "tokens", "text"]
    batches = list(loader(Dataset(stored, names, 8, buffer=10_000, ragged={"tokens": "ends"}), workers))
    assert sorted(flat(ids(batches))) == EVERY_ROW
    for batch in batches:
        rows = batch["id"].tolist()
        assert batch["images"].tolist() == [[row] * 300 for row in rows]
        assert [tokens.tolist() for tokens in batch["tokens"]] == [[row] * (row % 4) for row in rows]
        assert batch["text"] == [f"row {row}" for row in rows]


def test_a_dataset_stays_at_its_version(path):
    lake = ndlake.open(path)
    lake.save({"id": np.arange(5)})
    dataset = Dataset(lake, "id", 5, shuffle=False)
    lake.save({"id": np.zeros(5, int)})
    assert ids(dataset) == ids(Dataset(path, "id", 5, shuffle=False, version=1)) == [[0, 1, 2, 3, 4]]
    assert dataset.version == 1


def test_the_seed_and_the_epoch_pick_the_order(make):
    orders = [flat(epoch_of(make(seed=seed), epoch)) for seed in (0, 1) for epoch in (0, 1)]
    assert len(set(map(tuple, orders))) == 4
    for order in orders:
        assert sorted(order) == EVERY_ROW
        assert np.mean(np.abs(np.diff(order)) == 1) < 0.1
    assert flat(ids(make(5))) == flat(ids(make(500))) == orders[0]


@pytest.mark.parametrize("workers", [1, 2, 3])
def test_workers_do_not_change_the_batches(make, workers):
    in_order = [batch.tolist() for batch in DataLoader(np.arange(ROWS), batch_size=8)]
    assert ids(loader(make(shuffle=False), workers)) == in_order
    assert ids(loader(make(rank=1, world_size=3), workers)) == ids(make(rank=1, world_size=3))
    assert ids(loader(make(120), workers)) == ids(make(120))


@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize("drop_last", [True, False])
@pytest.mark.parametrize(("ranks", "batch_size"), [(2, 8), (3, 5), (7, 1), (4, 70), (5, 20)])
def test_ranks_take_the_next_rows_of_one_order_at_each_step(make, ranks, batch_size, drop_last, shuffle):
    order = flat(ids(make(shuffle=shuffle)))
    stride = ranks * batch_size
    order = order[: ROWS // stride * stride] if drop_last else order + order[: -ROWS % ranks]
    options = {"shuffle": shuffle, "drop_last": drop_last, "world_size": ranks}
    datasets = [make(batch_size, rank=rank, **options) for rank in range(ranks)]
    steps = list(zip(*map(ids, datasets), strict=True))
    assert {len(dataset) for dataset in datasets} == {len(steps)} == {-(-len(order) // stride)}
    for number, step in enumerate(steps):
        right = order[number * stride : (number + 1) * stride]
        assert len({len(batch) for batch in step}) == 1
        assert sorted(flat(step)) == sorted(right) if shuffle else flat(step) == right


@pytest.mark.parametrize("rows", [0, 1, 2])
def test_fewer_rows_than_ranks(path, rows):
    ndlake.open(path).save({"id": np.arange(rows)})
    found = [ids(Dataset(path, "id", 4, shuffle=False, rank=rank, world_size=5)) for rank in range(5)]
    assert found == [[[rank % rows]] if rows else [] for rank in range(5)]
    assert len(flat(ids(loader(Dataset(path, "id", 4), 2)))) == rows


@pytest.mark.parametrize(("chunk", "buffer"), [(400, 1 << 20), (400, 3000), (100, 1 << 20), (7, 3000)])
def test_over_epochs_a_rank_sees_all_kinds_of_rows(path, chunk, buffer):
    with ndlake.open(path).commit() as tx:
        tx.write("id", np.arange(400), chunks=(chunk,))
    dataset = Dataset(path, "id", 25, buffer=buffer, rank=0, world_size=4)
    seen = {row for epoch in range(16) for row in flat(epoch_of(dataset, epoch))}
    assert {row // 100 for row in seen} == {0, 1, 2, 3}
    assert len(seen) > 350


# Resuming


@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (3, True)])
def test_start_holds_for_one_pass(make, workers, persistent):
    right = epoch_of(make(), 1)
    dataset = make()
    batches = loader(dataset, workers, persistent=persistent)
    for start in (7, 2):
        dataset.set_epoch(1, start=start)
        assert len(dataset) == len(right) - start
        # The same seed for the workers of both passes must not make them one pass.
        torch.manual_seed(0)
        assert ids(batches) == right[start:]
        assert len(dataset) == len(right)
        torch.manual_seed(0)
        assert ids(batches) == right


def test_start_is_spent_by_a_pass_that_is_broken_off(make):
    right = ids(make())
    dataset = make()
    dataset.set_epoch(0, start=5)
    assert ids(islice(loader(dataset, 2), 1)) == right[5:6]
    assert ids(loader(dataset, 3)) == right
    dataset.set_epoch(0, start=len(right))
    assert len(dataset) == 0
    assert ids(dataset) == []


def test_start_resumes_on_other_ranks(make):
    rows = flat(flat(ids(make(rank=rank, world_size=2))[:6] for rank in range(2)))
    for rank in range(3):
        dataset = make(rank=rank, world_size=3)
        dataset.set_epoch(0, start=4)
        rows += flat(ids(dataset))
    assert sorted(set(rows)) == EVERY_ROW
    assert len(rows) == ROWS + 1


@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (3, True)])
def test_a_stateful_loader_resumes_again_and_again(make, workers, persistent):
    right = epoch_of(make(), 3)
    dataset = make()
    dataset.set_epoch(3)
    batches = stateful(dataset, workers, persistent=persistent)
    found = []
    for taken in (1, 1, 8):
        found += ids(islice(batches, taken))
        state = pickle.loads(pickle.dumps(batches.state_dict()))
        batches = stateful(make(), workers, persistent=persistent)
        batches.load_state_dict(state)
    assert found + ids(batches) == right
    assert ids(batches) == right


@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])
def test_a_state_from_the_end_of_an_epoch_goes_on_with_the_next(make, workers, persistent):
    first = stateful(make(), workers)
    first.dataset.set_epoch(3)
    ids(first)
    for epoch in (4, None):
        batches = stateful(make(), workers, persistent=persistent)
        batches.load_state_dict(first.state_dict())
        if epoch is not None:
            batches.dataset.set_epoch(epoch)
        assert ids(batches) == epoch_of(make(), epoch or 3)


@pytest.mark.parametrize(("workers", "interval"), [(0, 1), (3, 1), (2, 3)])
def test_a_loaders_state_resumes_with_other_workers_ranks_and_batches(make, workers, interval):
    order = flat(epoch_of(make(), 2))
    first = stateful(make(rank=1, world_size=2), workers, snapshot_every_n_steps=interval)
    first.dataset.set_epoch(2)
    ids(islice(first, 5))
    rest = []
    for rank in range(3):
        dataset = make(6, rank=rank, world_size=3)
        dataset.load_state_dict(first.state_dict())
        dataset.set_epoch(2)
        assert len(dataset) == 7
        rest += flat(ids(loader(dataset, rank)))
    assert sorted(rest) == sorted(order[80:])


def test_a_stateful_loader_with_as_many_workers_resumes_on_other_ranks(make):
    first = stateful(make(rank=1, world_size=2), 2)
    ids(islice(first, 3))
    batches = stateful(make(), 2)
    batches.load_state_dict(first.state_dict())
    assert ids(batches) == ids(make())[6:]


class Wrapped(IterableDataset):
    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        yield from self.inner

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


def test_a_dataset_inside_another_resumes(make):
    dataset = make()
    dataset.set_epoch(1, start=4)
    first = stateful(Wrapped(dataset), 3)
    found = ids(islice(first, 2))
    batches = stateful(Wrapped(make()), 3)
    batches.load_state_dict(first.state_dict())
    assert found + ids(batches) == epoch_of(make(), 1)[4:]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_datasets_own_state(make, workers):
    right = epoch_of(make(), 3)
    dataset = make()
    dataset.set_epoch(3, start=2)
    ids(islice(loader(dataset, workers), 5))
    if workers:
        with pytest.raises(ndlake.InvalidError, match="batches=n"):
            dataset.state_dict()
    state = dataset.state_dict(batches=5) if workers else dataset.state_dict()
    resumed = make()
    resumed.load_state_dict(json.loads(json.dumps(state)))
    assert resumed.state_dict() == state
    assert ids(resumed) == right[7:]
    resumed.load_state_dict(state)
    assert epoch_of(resumed, 4) == epoch_of(make(), 4)


def test_a_state_for_another_order_or_other_data_is_refused(path):
    def dataset(location=path, names="id", **options):
        return Dataset(location, names, 4, **options)

    lake = ndlake.open(path)
    lake.save({"id": np.arange(40), "other": np.arange(40)})
    ndlake.open("elsewhere").save({"id": -np.arange(40)})
    state = dataset().state_dict(batches=3)
    others = [
        dataset(seed=1),
        dataset(shuffle=False),
        dataset(buffer=500),
        dataset(names="other"),
        dataset("elsewhere"),
    ]
    lake.save({"weights": np.ones(3)})
    resumed = dataset(buffer=1 << 20)
    resumed.load_state_dict(state)
    assert ids(resumed) == ids(dataset())[3:]
    lake.save({"id": np.arange(40) + 1})
    for other in [*others, dataset()]:
        with pytest.raises(ndlake.InvalidError, match="the state is for"):
            other.load_state_dict(state)
    with pytest.raises(ndlake.InvalidError, match="neither"):
        resumed.load_state_dict({"epoch": 1})


def test_workers_refuse_a_state_for_another_seed(make):
    first = stateful(make(), 1)
    next(iter(first))
    batches = stateful(make(seed=1), 1)
    batches.load_state_dict(first.state_dict())
    with pytest.raises(ndlake.InvalidError, match="seed=0") as refusal:
        ids(batches)
    # Left to the garbage collector, the failed iterator would wait seconds for its worker.
    traceback.clear_frames(refusal.tb)


# Processes and copies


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


# What is read


def with_chunks_read(lake):
    """A collate_fn that tells how many chunks its worker has read so far."""
    return lambda batch: (torch.utils.data.get_worker_info().id, lake.stats()["chunks_read"])


@pytest.fixture
def many_chunks(path):
    with ndlake.open(path).commit() as tx:
        tx.write("x", np.arange(96 * 32)[:, None].repeat(120, 1), chunks=(32, 120))
    return path


@pytest.mark.parametrize(("ranks", "batch_size", "most"), [(1, 50, 96), (2, 1, 96), (4, 7, 96), (3, 32, 130)])
def test_ranks_read_each_chunk_about_once_between_them(many_chunks, ranks, batch_size, most):
    lake = ndlake.open(many_chunks)
    for rank in range(ranks):
        list(Dataset(lake, "x", batch_size, buffer=1 << 20, rank=rank, world_size=ranks))
    assert 96 <= lake.stats()["chunks_read"] <= most


@pytest.mark.parametrize("shuffle", [True, False])
def test_workers_read_each_chunk_once_between_them(many_chunks, shuffle):
    lake = ndlake.open(many_chunks)
    dataset = Dataset(lake, "x", 50, buffer=1 << 19, shuffle=shuffle)
    assert sum(dict(iter(loader(dataset, 3, collate_fn=with_chunks_read(lake)))).values()) == 96


def test_no_more_than_two_buffers_are_read_ahead_and_none_that_was_skipped(many_chunks):
    lake = ndlake.open(many_chunks)
    dataset = Dataset(lake, "x", 32, buffer=8 * 32 * 1024)
    batches = iter(dataset)
    next(batches)
    batches.close()
    assert lake.stats()["chunks_read"] == 16
    dataset.set_epoch(0, start=88)
    list(dataset)
    assert lake.stats()["chunks_read"] == 16 + 8


def test_the_buffer_counts_the_bytes_of_texts(path):
    with ndlake.open(path).commit() as tx:
        tx.write("text", np.array([f"{row:5000}" for row in range(200)], object), chunks=(10,))
    lake = ndlake.open(path)
    batches = iter(Dataset(lake, "text", 4, buffer=110_000))
    next(batches)
    batches.close()
    assert lake.stats()["chunks_read"] == 4


def test_ragged_rows_are_not_read_one_by_one(path):
    with ndlake.open(path).commit() as tx:
        tx.write("tokens", np.arange(3000), chunks=(500,))
        tx["ends"] = np.arange(0, 3001, 3)
    lake = ndlake.open(path)
    list(Dataset(lake, "tokens", 8, ragged={"tokens": "ends"}, shuffle=False, rank=0, world_size=2))
    assert lake.stats()["chunks_read"] == 6 + 1


def test_workers_leave_no_files_and_can_do_without(make, tmp_path, monkeypatch):
    gc.collect()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    dataset = make()
    ids(loader(dataset, 2))
    ids(islice(loader(dataset, 2), 3))
    folder = Path(dataset._cursor.board.folder)
    assert list(folder.iterdir()) == []
    shutil.rmtree(folder)
    assert ids(loader(dataset, 2)) == ids(make())
    folder.mkdir()
    del dataset
    gc.collect()
    assert not folder.exists()


# Options


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ragged": {"tokens": "ends"}}, "only"),
        ({"names": ["tokens"], "ragged": {"tokens": "images"}}, "offsets"),
        ({"names": ["id", "ends"]}, "one number of rows"),
        ({"names": []}, "one number of rows"),
        ({"rank": 0}, "both rank and world_size"),
        ({"world_size": 2}, "both rank and world_size"),
        ({"rank": 2, "world_size": 2}, "no rank 2"),
        ({"batch_size": 0}, "batch_size"),
        ({"batch_size": 2.5}, "batch_size"),
        ({"buffer": 0}, "buffer"),
        ({"seed": -1}, "seed"),
    ],
)
def test_options_that_cannot_be_honoured_are_refused(stored, options, message):
    with pytest.raises(ndlake.InvalidError, match=message):
        Dataset(stored, **{"names": ["id"], **options})


def test_a_version_beside_a_snapshot_and_a_negative_start_are_refused(stored, make):
    with pytest.raises(ndlake.InvalidError, match="its own version"):
        Dataset(ndlake.open(stored).head(), ["id"], version=1)
    with pytest.raises(ndlake.InvalidError, match="start"):
        make().set_epoch(0, start=-1)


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
