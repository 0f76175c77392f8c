"""The fixtures and helpers that the tests of ndlake.torch.Dataset share. Without PyTorch, importing this skips them."""

from contextlib import contextmanager

import numpy as np
import pytest

import ndlake

torch = pytest.importorskip("torch")
from torch.utils.data import DataLoader  # noqa: E402

from ndlake.torch import Dataset  # noqa: E402

ignore_loader_warnings = pytest.mark.filterwarnings(
    "ignore:This DataLoader will create", "ignore:.*set_vital", "ignore:This process .* is multi-threaded"
)

ROWS = 203
EVERY_ROW = list(range(ROWS))


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """The location of a lake in which each cell holds its row's number."""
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
