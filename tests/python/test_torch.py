"""Distributed checkpoints with real processes, and saves of tensors in the background."""

import contextlib
import os
import subprocess
import sys
from unittest import mock

import harness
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
    lake = ndlake.open(location)
    weight = torch.randn(600, 1000, generator=torch.Generator().manual_seed(0)).bfloat16()
    dcp.save({"w": weight, "old": torch.ones(0), "n": torch.tensor(3)}, storage_writer=ndlake.torch.Writer(lake, "c"))
    weight[::50, 0] += 1
    dcp.save({"w": weight, "note": {"lr": 0.1}}, storage_writer=(writer := ndlake.torch.Writer(lake, "c")))
    assert writer.version.bytes_added < weight.nbytes / 50 and lake.keys() == ["c/note.lr", "c/w"]
    state = {"w": torch.empty_like(weight), "note": {"lr": 0}}
    dcp.load(state, storage_reader=ndlake.torch.Reader(location, "c"))
    assert torch.equal(state["w"], weight) and state["note"] == {"lr": 0.1}
    dcp.load(state := {"n": torch.tensor(0)}, storage_reader=ndlake.torch.Reader(lake, "c", version=1))
    assert state["n"] == 3


def on_two_ranks(function, *arguments):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    with contextlib.ExitStack() as stack:
        commands = [harness.calling(function, rank, *arguments) for rank in (0, 1)]
        for child in [stack.enter_context(harness.started(*command, env=environment)) for command in commands]:
            errors = child.communicate(timeout=3 * harness.PATIENCE)[1]
            assert child.returncode == 0, errors[-3000:]


def join(rank):
    torch.distributed.init_process_group("gloo", init_method=f"file://{os.getcwd()}/meet", rank=rank, world_size=2)


def load_with_troubles(rank):
    join(rank)
    lake = ndlake.open("lake")
    state = {"w": torch.zeros(3)}
    # Rank 1 finds the store down, only once.
    troubles = [ndlake.StorageError("the store is down"), None, None] if rank else [None] * 3
    with mock.patch.object(ndlake.Lake, "refresh", side_effect=troubles):
        with pytest.raises(dcp.CheckpointException, match="the store is down"):
            dcp.load(state, storage_reader=ndlake.torch.Reader(lake, "run"))
    assert state["w"].tolist() == [0, 0, 0]

    # Rank 1 has opened an older version than the coordinator.
    state["step"] = 0
    dcp.load(state, storage_reader=ndlake.torch.Reader(lake, "run", version=1 if rank else 2))
    assert state["w"].tolist() == [2, 2, 2] and state["step"] == 2
    torch.distributed.destroy_process_group()


def test_ranks_fail_together_and_load_one_version(path):
    for step in (1, 2):
        ndlake.open(path).save({"w": torch.full((3,), float(step)), "step": step}, group="run")
    on_two_ranks(load_with_troubles)


def pairs():
    return torch.randint(0, 256, (301, 514), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def reshard_float4(rank):
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh

    join(rank)
    mesh = init_device_mesh("cpu", (2,))

    def spread(whole, axis):
        own = whole.chunk(2, axis)[rank].clone().view(torch.float4_e2m1fn_x2)
        return DTensor.from_local(own, mesh, [Shard(axis)], shape=whole.shape, stride=whole.stride())

    dcp.save({"a": spread(pairs(), 0), "b": spread(pairs(), 1)}, storage_writer=ndlake.torch.Writer("lake"))
    state = {"a": spread(pairs() * 0, 1), "b": spread(pairs() * 0, 0)}
    dcp.load(state, storage_reader=ndlake.torch.Reader("lake"))
    for key, axis in (("a", 1), ("b", 0)):
        assert torch.equal(state[key].to_local().view(torch.uint8), pairs().chunk(2, axis)[rank])
    torch.distributed.destroy_process_group()


def test_float4_is_resharded_along_either_axis(path):
    on_two_ranks(reshard_float4)
    for cells in ndlake.open(path).load().values():
        halves = cells.view(np.uint8)
        assert np.array_equal(halves[:, ::2], pairs() % 16) and np.array_equal(halves[:, 1::2], pairs() // 16)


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


def test_a_save_in_the_background_takes_strided_float4(path):
    lake = ndlake.open(path)
    lake.save({"w": pairs().T.view(torch.float4_e2m1fn_x2)}, wait=False).result()
    assert torch.equal(lake.load(torch=True)["w"].view(torch.uint8), pairs().T)
