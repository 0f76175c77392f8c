"""`save` and `load(nested=True)` on dicts of tensors, numbers and settings."""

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
