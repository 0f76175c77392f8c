"""Distributed checkpoints and batches, with real processes."""

import os
import subprocess
import sys

import numpy as np
import pytest

import ndlake

torch = pytest.importorskip("torch")
dcp = pytest.importorskip("torch.distributed.checkpoint")
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

TRAINING = """
import os, sys, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp, ndlake
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

rank, ranks, steps = map(int, sys.argv[1:])
dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/meet{ranks}", rank=rank, world_size=ranks)
mesh, lake, random = init_device_mesh("cpu", (ranks,)), ndlake.open("lake"), torch.Generator().manual_seed(0)
def spread(shape, axis):
    return distribute_tensor(torch.randn(shape, generator=random), mesh, [Shard(axis)]).requires_grad_()
weights = {"rows": spread((1001, 600), 0), "columns": spread((40, 1001), 1), "bias": spread((7,), 0)}
optimizer = torch.optim.SGD(weights.values(), lr=0.125, momentum=0.5, foreach=False)
for own in weights.values():
    optimizer.state[own]["momentum_buffer"] = torch.zeros_like(own)
momenta = {name: optimizer.state[own]["momentum_buffer"] for name, own in weights.items()}
state = {"model": weights, "momenta": momenta, "step": 0}
if lake.exists():
    dcp.load(state, storage_reader=ndlake.torch.Reader(lake, "run"))

class Dying(ndlake.torch.Writer):
    def write_data(self, *arguments):
        done = super().write_data(*arguments)
        return os.kill(os.getpid(), 9) if (rank, state["step"]) == (1, 3) else done

while state["step"] < steps:
    optimizer.zero_grad()
    for own in weights.values():
        (own * own).sum().full_tensor().backward()
    optimizer.step()
    state["step"] += 1
    dcp.async_save(state, storage_writer=Dying(lake, "run")).result()
"""


def test_a_run_on_two_processes_is_killed_and_resumes_on_one(path):
    def run(ranks, steps):
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
        commands = [[sys.executable, "-c", TRAINING, str(rank), str(ranks), str(steps)] for rank in range(ranks)]
        return [child.wait(300) for child in [subprocess.Popen(command, env=environment) for command in commands]]

    assert run(2, 5) == [1, -9] and len(ndlake.open(path).log()) == 2
    assert run(1, 5) == [0]
    lake, random = ndlake.open(path), torch.Generator().manual_seed(0)
    for name, shape in (("rows", (1001, 600)), ("columns", (40, 1001)), ("bias", (7,))):
        weight, momentum = torch.randn(shape, generator=random), 0
        for step in range(1, 6):
            momentum = 0.5 * momentum + 2 * weight
            weight = weight - 0.125 * momentum
            assert np.array_equal(lake.at(step)[f"run/model.{name}"][...], weight)
    assert lake.verify()["damage"] == []


def test_a_checkpoint_adds_deltas_and_drops_what_it_lacks(location):
    lake, weight = ndlake.open(location), torch.randn(600, 1000).bfloat16()
    dcp.save({"w": weight, "old": torch.ones(0), "n": torch.tensor(3)}, storage_writer=ndlake.torch.Writer(lake, "c"))
    weight[::50, 0] += 1
    dcp.save({"w": weight, "note": {"lr": 0.1}}, storage_writer=(writer := ndlake.torch.Writer(lake, "c")))
    assert writer.version.bytes_added < weight.nbytes / 50 and lake.keys() == ["c/note.lr", "c/w"]
    state = {"w": torch.empty_like(weight), "note": {"lr": 0}}
    dcp.load(state, storage_reader=ndlake.torch.Reader(location, "c"))
    assert torch.equal(state["w"], weight) and state["note"] == {"lr": 0.1}
    dcp.load(state := {"n": torch.tensor(0)}, storage_reader=ndlake.torch.Reader(lake, "c", version=1))
    assert state["n"] == 3


@pytest.fixture
def rows(path):
    lengths = np.arange(203) % 4
    with ndlake.open(path).commit() as tx:
        tx.write("images", np.arange(203, dtype="u1")[:, None].repeat(300, 1), chunks=(10, 300))
        tx.save(
            {"labels": np.arange(203), "tokens": np.arange(203).repeat(lengths), "ends": np.r_[0, lengths.cumsum()]}
        )
    return ndlake.open(path)


def test_ranks_share_an_epoch_and_read_each_chunk_about_once(rows):
    options = {"buffer": 10_000, "world_size": 2, "ragged": {"tokens": "ends"}}
    parts = [ndlake.torch.Dataset(rows, ["images", "labels", "tokens"], 8, rank=rank, **options) for rank in (0, 1)]
    rows.save({"labels": np.zeros(203, int)})
    batches = [list(part) for part in parts]
    assert [len(own) for own in batches] == [len(parts[0])] * 2 == [13, 13]
    labels = [label for batch in batches[0] + batches[1] for label in batch["labels"].tolist()]
    assert set(labels) == set(range(203)) and len(labels) == 204 and np.mean(np.abs(np.diff(labels)) == 1) < 0.2
    for batch in batches[0]:
        assert torch.equal(batch["images"][:, 7], batch["labels"].byte())
        assert [own.tolist() for own in batch["tokens"]] == [[n] * (n % 4) for n in batch["labels"].tolist()]
    lake = ndlake.open(rows.location)
    assert len(list(ndlake.torch.Dataset(lake, ["images"], 8, buffer=30_000))) == 26
    assert lake.stats()["chunks_read"] <= 21 + 2


@pytest.mark.parametrize(("workers", "method"), [(0, None), (2, "fork"), (2, "spawn")])
def test_an_epoch_resumes_in_the_same_order(rows, workers, method):
    dataset = ndlake.torch.Dataset(rows, ["images", "labels"], 8, buffer=10_000)
    options = {"num_workers": workers, "multiprocessing_context": method, "persistent_workers": workers > 0}
    loader = torch.utils.data.DataLoader(dataset, batch_size=None, **options)

    def epoch(*position):
        dataset.set_epoch(*position)
        return [batch["labels"].tolist() for batch in loader]

    first = epoch(1)
    assert sorted(sum(first, [])) == list(range(203)) and epoch(2) != first and epoch(1, 7) == first[7:]


def test_saves_in_the_background_that_share_their_memory_keep_their_own_cells(path):
    lake, weights = ndlake.open(path), torch.zeros(300, 200, dtype=torch.bfloat16).T
    state = {
        "w": weights,
        "tied": weights,
        "n": np.zeros((90, 400))[:, ::2],
        "odd": torch.zeros(70_001, dtype=torch.bool),
    }
    saves = []
    for step in range(1, 7):
        weights += 1
        state["n"] += 1
        state["odd"][step] = True
        saves.append(lake.save(state, wait=False))
    for step, saving in enumerate(saves, 1):
        found = lake.at(saving.result()).load(torch=True)
        assert all((found[name] == step).all() for name in ("w", "tied", "n")) and found["odd"].sum() == step
