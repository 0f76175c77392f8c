"""ndlake.torch.Dataset: its order, what it reads, and its options."""

import gc
import shutil
import tempfile
from itertools import islice
from pathlib import Path

import loaders
import numpy as np
import pytest
from loaders import EVERY_ROW, ROWS, epoch_of, flat, ids, loader

import ndlake

torch = pytest.importorskip("torch")
from torch.utils.data import DataLoader  # noqa: E402

from ndlake.torch import Dataset  # noqa: E402

pytestmark = loaders.ignore_loader_warnings

# pytest finds a fixture by its name in the test's module.
stored = loaders.stored
make = loaders.make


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
