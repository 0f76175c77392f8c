"""What `torch.Writer` replaces, and what `torch.Reader` finds and trusts, in one process."""

import argparse
import io
import pickle
import random
import threading
from pathlib import Path

import numpy as np
import pytest

import ndlake

torch = pytest.importorskip("torch")
dcp = pytest.importorskip("torch.distributed.checkpoint")
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:Sparse")


@pytest.fixture
def lake(path):
    return ndlake.open(path)


def save(state, lake, group=""):
    dcp.save(state, storage_writer=ndlake.torch.Writer(lake, group))


def loaded(state, lake, group="", **options):
    dcp.load(state, storage_reader=ndlake.torch.Reader(lake, group, **options))
    return state


def listed(lake, group=""):
    return set(ndlake.torch.Reader(lake, group).read_metadata().state_dict_metadata)


def full(value):
    return torch.full((2,), float(value))


def saved_bytes(value, **options):
    file = io.BytesIO()
    torch.save(value, file, **options)
    return file.getvalue()


def put_member(tx, name, path, value):
    """A checkpoint's tensor, with the note that every release writes."""
    cells = np.frombuffer(value, np.uint8) if isinstance(value, bytes) else value
    tx.write(name, cells, attrs={"_ndlake:dcp": {"path": path, "is_bytes": isinstance(value, bytes)}})


@pytest.mark.parametrize("group", ["", "run"])
def test_a_save_replaces_its_own_checkpoint_and_nothing_else(lake, group):
    prefix = f"{group}/" if group else ""
    lake.save({"images": np.ones(3), "days": np.array(["2025-01-01"], "M8[D]"), "title": "cats"}, group=group)
    save({"w": full(1), "best_only": 1}, lake, f"{prefix}best")
    save({"w": full(2), "old": full(2), "best/old": 2, "tagged": 2}, lake, group)
    with lake.commit() as tx:
        tx.copy(f"{prefix}w", f"{prefix}backup")
        tx[f"{prefix}tagged"].set_attrs({"by": "me"})
    save({"w": full(3)}, lake, group)
    assert lake.keys() == [prefix + name for name in ("backup", "best/best_only", "best/w", "days", "images", "w")]
    assert [lake[prefix + name][0] for name in ("best/w", "backup", "w")] == [1, 2, 3]
    assert listed(lake, group) == {"w"} and listed(lake, f"{prefix}best") == {"w", "best_only"}
    assert loaded({"title": "", "w": full(0)}, lake, group)["title"] == "cats"


@pytest.mark.parametrize("key", ["images", "best/w"])
def test_a_key_does_not_overwrite_the_tensor_of_another(lake, key):
    lake.save({"images": full(1)}, group="run")
    save({"w": full(1)}, lake, "run/best")
    with pytest.raises(dcp.CheckpointException, match=f"would overwrite 'run/{key}'"):
        save({key: full(2)}, lake, "run")
    assert len(lake.log()) == 2


def test_a_checkpoint_with_unescaped_names_loads_and_is_replaced(lake):
    with lake.commit() as tx:
        put_member(tx, "run/model.a/w", ["model", "a/w"], full(1))
        put_member(tx, "run/../up", ["../up"], full(2))
        put_member(tx, "run/groups.0.lr", ["groups", 0, "lr"], saved_bytes(0.5))
        put_member(tx, "run/best/w", ["w"], full(3))
    state = loaded({"model": {"a/w": full(0)}, "../up": full(0), "groups": [{"lr": 0}]}, lake, "run")
    assert (state["model"]["a/w"][0], state["../up"][0], state["groups"]) == (1, 2, [{"lr": 0.5}])
    save({"../up": full(4)}, lake, "run")
    assert len(lake.keys()) == 2 and lake["run/best/w"][0] == 3
    assert loaded({"../up": full(0)}, lake, "run")["../up"][0] == 4


KEYS = ["s3://runs/3.ckpt", "", "/", "a/", "/a", "a", "a/b", "..", "a/../b", "\0", "a\nb", "\x85", "\ud800", "%2F", "ü"]


def test_any_key_comes_back_and_goes(lake):
    save({"a//b": 0}, lake, "run")
    (taken,) = (name.removeprefix("run/") for name in lake)
    keys = [*KEYS, "a//b", taken, "k" * 1020, "k" * 1021, "é" * 600, "k" * 50_000, "k" * 50_001]
    save({key: full(n) for n, key in enumerate(keys)} | {"inner": {key: key for key in keys}}, lake, "run")
    state = loaded({key: full(-1) for key in keys} | {"inner": dict.fromkeys(keys)}, lake, "run")
    assert [state[key][0] for key in keys] == list(range(len(keys))) and state["inner"] == {key: key for key in keys}
    save({"w": full(1)}, lake, "run")
    assert lake.keys() == ["run/w"]


@pytest.mark.parametrize("shape", [(), (1,), (0, 3), (4, 3)])
def test_float4_of_any_shape(lake, shape):
    pairs = torch.arange(17, 17 + np.prod(shape, dtype=int), dtype=torch.uint8).reshape(shape)
    dcp.async_save({"w": pairs.view(torch.float4_e2m1fn_x2)}, storage_writer=ndlake.torch.Writer(lake)).result()
    found = torch.zeros_like(pairs)
    loaded({"w": found.view(torch.float4_e2m1fn_x2)}, lake)
    assert torch.equal(found, pairs)


def test_saves_that_overlap_do_not_mix(lake):
    save({"a": full(0), "b": full(0)}, lake)
    both_have_planned = threading.Barrier(2)

    class Overlapping(ndlake.torch.Writer):
        def write_data(self, *arguments):
            both_have_planned.wait(90)
            return super().write_data(*arguments)

    writer = Overlapping(lake)
    states = [{"a": full(1), "b": full(0)}, {"a": full(0), "b": full(2), "c": full(2)}]
    errors = [future.exception() for future in [dcp.async_save(state, storage_writer=writer) for state in states]]
    assert None in errors and all(error is None or "ConflictError" in str(error) for error in errors)
    assert {name: cells[0] for name, cells in lake.load().items()} in [{"a": 1, "b": 0}, {"a": 0, "b": 2, "c": 2}]


def plain_values():
    return {
        "step": 3,
        "vast": 2**130,
        "loss": 0.25,
        "done": True,
        "root": 1j,
        "name": "run",
        "none": None,
        "bytes": b"\0\xff",
        "no bytes": b"",
        "list": [1, 2],
        "mixed": [1, 2.5, "x"],
        "tuple": (0.9, 0.99),
        "sets": ({1}, frozenset("a"), range(3)),
        "scalar": np.float32(0.5),
        "dtype": torch.bfloat16,
        "schedule": {"mode": "min", "best": 0.5},
        "python rng": random.Random(1).getstate(),
        "generator": np.random.default_rng(1).bit_generator.state,
    }


def blanked(value):
    return {key: blanked(item) for key, item in value.items()} if isinstance(value, dict) else None


@pytest.mark.parametrize("write", [save, lambda state, lake: lake.save(state)], ids=["Writer", "save"])
def test_plain_values_load_without_trust(lake, write):
    def optimizer(rate):
        weight = torch.ones(2, requires_grad=True)
        weight.grad = full(rate)
        made = torch.optim.AdamW([weight], lr=rate)
        made.step()
        return made.state_dict()

    generators = (np.random.RandomState(1).get_state(), torch.Generator().manual_seed(1).get_state())
    write({"plain": plain_values(), "optimizer": optimizer(0.5), "rng": generators, "both": [full(1), full(2)]}, lake)
    blank = {"plain": blanked(plain_values()), "optimizer": optimizer(9), "rng": None, "both": [full(0), full(0)]}
    state = loaded(blank, lake)
    assert repr(state["plain"]) == repr(plain_values()) and repr(state["optimizer"]) == repr(optimizer(0.5))
    assert [own[0] for own in state["both"]] == [1, 2] and torch.equal(state["rng"][1], generators[1])
    resumed = np.random.RandomState(2)
    resumed.set_state(state["rng"][0])
    assert resumed.random() == np.random.RandomState(1).random()


def test_a_saved_number_fills_a_tensor_in_place(lake):
    lake.save({"step": 3, "a/w": full(1)})
    step = torch.tensor(0)
    assert loaded({"step": step, "a": {"w": full(0)}}, lake)["a"]["w"][0] == 1 and step == 3
    assert loaded({"a/w": full(0)}, lake)["a/w"][0] == 1


class Touch:
    """Unpickling it makes the file `touched` in the test's folder."""

    def __reduce__(self):
        return Path.touch, (Path("touched"),)


@pytest.mark.parametrize(
    "payload",
    [
        lambda: saved_bytes(Touch()),
        lambda: saved_bytes((1, np.array([Touch()]))),
        lambda: saved_bytes(Touch(), pickle_protocol=4),
        lambda: saved_bytes(Touch(), _use_new_zipfile_serialization=False),
        lambda: pickle.dumps(Touch()),
    ],
)
@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
def test_pickled_code_does_not_run_without_trust(lake, payload):
    with lake.commit() as tx:
        put_member(tx, "w", ["w"], full(1))
        put_member(tx, "hook", ["hook"], payload())
    weight = full(0)
    with pytest.raises(dcp.CheckpointException, match="'hook' is not plain data.*trust=True"):
        loaded({"w": weight, "hook": None}, lake)
    assert not Path("touched").exists() and weight[0] == 0


def test_any_object_loads_with_trust(lake):
    save({"hook": Touch(), "options": argparse.Namespace(rate=1)}, lake)
    assert loaded({"hook": None, "options": None}, lake, trust=True)["options"].rate == 1 and Path("touched").exists()


def test_a_snapshot_has_its_own_version(lake):
    first = lake.at(lake.save({"step": 1}))
    lake.save({"step": 2})
    assert loaded({"step": 0}, first) == {"step": 1}
    with pytest.raises(ndlake.InvalidError, match="Snapshot"):
        ndlake.torch.Reader(first, version=2)


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_sparse_tensors_are_refused_by_their_key(lake, layout):
    edges = torch.eye(3).to_sparse(layout=layout)
    with pytest.raises(dcp.CheckpointException, match="'edges' is torch.sparse.*Lake.save"):
        save({"edges": edges}, lake)
    lake.save({"edges": edges})
    with pytest.raises(dcp.CheckpointException, match="sparse tensor 'edges'.*Lake.load"):
        loaded({"edges": edges}, lake)
    assert torch.equal(loaded({"edges": torch.zeros(3, 3)}, lake)["edges"], torch.eye(3))
