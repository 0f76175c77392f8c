"""`save` and `load(nested=True)` on dicts of tensors, numbers and settings."""

import collections
import random
import struct
import subprocess
import sys

import numpy as np
import pytest

import ndlake

STATES = [
    {"best": 0.5, "schedule": {"mode": "min", "step": 1}},
    {"best": None, "schedule": {"mode": "max"}},
    {"best": {"so far": "none"}, "schedule": None},
    {"best": (1.5, 2.5), "schedule": {}},
    {"best": [[1, 2], [3, 4]], "schedule": {30: True}},
]


@pytest.mark.parametrize("group", ["", "run"])
def test_with_replace_a_dict_loads_as_it_was_last_saved(path, group):
    lake = ndlake.open(path)
    for first in STATES:
        for second in [*STATES, {"other": 1}]:
            lake.save(first, group=group, replace=True)
            lake.save(second, group=group, replace=True)
            found = lake.load(group, nested=True)
            assert found == second and all(type(found[key]) is type(second[key]) for key in second)


def test_without_replace_only_the_given_keys_change(path):
    lake = ndlake.open(path)
    lake.save(STATES[0])
    lake.save({"best": None})
    assert lake.load(nested=True) == {"best": None, "schedule": {"mode": "min", "step": 1}}
    lake.save(STATES[2])
    assert lake.load(nested=True) == STATES[2]


def test_an_array_in_the_place_of_a_number_loads_as_an_array(path):
    lake = ndlake.open(path)
    lake.save({"x": 1})
    assert isinstance(lake.load()["x"], np.ndarray)
    lake.save({"x": np.int64(1)})
    assert isinstance(lake.load(nested=True)["x"], np.ndarray) and lake["x"].attrs == {}


def drawn(draw, torch, depth):
    arrays = [
        np.arange(3.0),
        np.ones((2, 0), "i2"),
        torch.ones(3),
        torch.ones(2, dtype=torch.bfloat16),
        torch.tensor(1),
    ]
    plain = [
        None,
        True,
        0,
        -7,
        2**63 + 1,
        2**130,
        -0.0,
        0.1,
        float("nan"),
        1j,
        "",
        "NaN",
        b"\0",
        range(2),
        torch.float16,
    ]
    if depth == 0 or draw.random() < 0.3:
        return draw.choice(plain + arrays)
    items = [drawn(draw, torch, depth - 1) for _ in range(draw.randrange(4))]
    kind = draw.choice([list, tuple, dict, dict, collections.OrderedDict])
    if kind in (list, tuple):
        return kind(items[:1] * 2 if draw.random() < 0.3 else items)
    keys = draw.sample(["a", "b.c", "a/z", "7", 3, -1, 2.5, (1, 2), None, "ü"], len(items))
    return kind(zip(keys, items, strict=True))


def described(value, is_in_a_list=False):
    """Under a key of a dict, `torch=True` makes every array a tensor."""
    if isinstance(value, dict):
        return type(value), [(repr(key), described(item, is_in_a_list)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [described(item, True) for item in value]
    if hasattr(value, "shape"):
        return is_in_a_list and type(value), str(value.dtype).removeprefix("torch."), tuple(value.shape), value.tolist()
    return type(value), struct.pack("d", value) if isinstance(value, float) else value


def test_random_states_come_back_as_they_were_saved(path):
    torch, lake, draw = pytest.importorskip("torch"), ndlake.open(path), random.Random(0)
    for _ in range(60):
        state = {key: drawn(draw, torch, 3) for key in ("z", "y", 0)}
        lake.save(state, group="run", replace=True)
        assert described(lake.load("run", nested=True, torch=True)) == described(state)


def test_generators_and_schedules_resume(path):
    torch, lake = pytest.importorskip("torch"), ndlake.open(path)
    optimizer, kinds = torch.optim.AdamW([torch.ones(1, requires_grad=True)]), torch.optim.lr_scheduler
    schedule = kinds.ChainedScheduler([kinds.LinearLR(optimizer), kinds.MultiStepLR(optimizer, [2])], optimizer)
    model, first = torch.nn.BatchNorm1d(2), [random.Random(1), np.random.RandomState(1), np.random.default_rng(1)]
    states = [first[0].getstate(), first[1].get_state(), first[2].bit_generator.state]
    lake.save({"rng": states, "schedule": schedule.state_dict(), "model": model.state_dict()})
    found = lake.load(nested=True, torch=True)
    second = [random.Random(2), np.random.RandomState(2), np.random.default_rng(2)]
    second[0].setstate(found["rng"][0])
    second[1].set_state(found["rng"][1])
    second[2].bit_generator.state = found["rng"][2]
    assert [own.random() for own in second] == [own.random() for own in first]
    assert found["schedule"] == schedule.state_dict() and found["model"]._metadata == model.state_dict()._metadata


@pytest.mark.parametrize(
    ("state", "cause"),
    [({"a": [{"b": len}]}, "'a/0/b' is of the type"), ({1: 1, "1": 2}, "both"), ({"a/b": 1, "a": {"b": 2}}, "'a/b'")],
)
def test_what_cannot_come_back_is_refused(path, state, cause):
    with pytest.raises(ndlake.InvalidError, match=cause):
        ndlake.open(path).save(state)
    assert not ndlake.open(path).exists()


def test_a_later_change_wins_over_what_was_saved(path):
    lake = ndlake.open(path)
    lake.save({"mixed": [1, 2.5], "names": ("a", "b"), "parts": [np.ones(1), np.ones(2)]})
    with lake.commit() as tx:
        tx["mixed"][0] = 4
        tx.save({"names": "c", "parts": {"new": 1}})
    assert lake.load(nested=True) == {"mixed": [4, 2.5], "names": "c", "parts": {"new": 1}}


def test_saves_without_waiting_hold_a_copy_and_land_in_order(path):
    lake, cells, saves = ndlake.open(path), np.zeros(1000), []
    for step in range(5):
        cells[:] = step
        saves.append(lake.save({"w": cells}, wait=False))
    assert lake.save({"last": 1}).number == 6
    assert [lake.at(save.result())["w"][-1] for save in saves] == [0, 1, 2, 3, 4]


def test_the_error_of_such_a_save_is_raised_once(path):
    lake = ndlake.open(path)
    with pytest.raises(ndlake.InvalidError, match="valid name"):
        lake.save({"a//b": np.ones(1)}, wait=False).result()
    lake.save({"a//b": np.ones(1)}, wait=False)
    with pytest.raises(ndlake.InvalidError, match="earlier save"):
        lake.save({"x": 1})
    assert lake.save({"x": 1}).number == 1


def test_exit_waits_for_such_saves(path):
    program = (
        "import ndlake, numpy; [ndlake.open('lake').save({'w': numpy.ones(2**20) * n}, wait=False) for n in (1, 2)]"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
    assert ndlake.open(path)["w"][-1] == 2


@pytest.mark.parametrize(
    "add",
    [
        lambda tx: tx.write("data/images", np.ones(2)),
        lambda tx: tx.write("data", np.ones(2)),
        lambda tx: tx.save({"images": np.ones(2)}, group="data"),
        lambda tx: tx.save({"licence": "free"}, group="data"),
        lambda tx: tx.set_group_attrs("data/raw", {"licence": "free"}),
    ],
)
@pytest.mark.parametrize("before", [{"step": 0}, {"data": "mnist"}, {"data": {"name": "mnist"}}])
def test_a_key_does_not_remove_a_group_that_was_not_saved_under_it(path, add, before):
    lake = ndlake.open(path)
    lake.save(before)
    with lake.commit() as tx:
        add(tx)
    with pytest.raises(ndlake.ExistsError, match="would remove 'data"):
        lake.save({"data": "imagenet"})
    assert len(lake.log()) == 2


def test_a_key_removes_all_that_was_saved_under_it(path):
    lake = ndlake.open(path)
    parts = [np.ones(1), {"more": np.ones(2)}]
    lake.save({"parts": parts, "dict": {"a/b": 1, "c/d": "e", "inner": {"parts": parts, "w": np.ones(1)}}})
    with lake.commit() as tx:
        tx["parts/mine"] = np.ones(1)
    lake.save({"parts": 1, "dict": None})
    assert lake.keys() == ["parts", "parts/mine"] and lake.head().group_attrs("dict/inner") == {}


def test_new_attributes_leave_the_saved_types(path):
    lake = ndlake.open(path)
    state = {"names": ("a", "b"), "mixed": [1, 2.5]}
    lake.save(state)
    with lake.commit() as tx:
        tx.set_group_attrs("", tx.group_attrs() | {"by": "me"})
        tx["mixed"].set_attrs(tx["mixed"].attrs | {"units": "m"})
    assert repr(lake.load(nested=True)) == repr(state | {"by": "me"})


def test_bytes_and_text_keep_their_containers(path):
    lake = ndlake.open(path)
    lake.save({"pairs": [(b"aa", b"bb")], "names": [np.array(["a", "b"]), np.array(["c", "d"])]})
    found = lake.load(nested=True)
    assert found["pairs"] == [(b"aa", b"bb")]
    assert isinstance(found["names"], list) and [names.tolist() for names in found["names"]] == [["a", "b"], ["c", "d"]]


def test_a_setting_under_the_key_of_a_note_is_refused(path):
    with pytest.raises(ndlake.InvalidError, match="_dtype:x"):
        ndlake.open(path).save({"_dtype:x": "lost", "y": 1})
