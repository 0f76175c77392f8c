"""ndlake.torch.Dataset: resuming an epoch from a start or a state."""

import json
import pickle
import traceback
from itertools import islice

import loaders
import numpy as np
import pytest
from loaders import EVERY_ROW, ROWS, epoch_of, flat, ids, loader, stateful

import ndlake

torch = pytest.importorskip("torch")
from torch.utils.data import IterableDataset  # noqa: E402

from ndlake.torch import Dataset  # noqa: E402

pytestmark = loaders.ignore_loader_warnings

# pytest finds a fixture by its name in the test's module.
stored = loaders.stored
make = loaders.make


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
