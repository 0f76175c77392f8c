"""Commits and merges check what each side depends on, and appends in one call take turns."""

import multiprocessing
import os
import threading
from concurrent.futures import ProcessPoolExecutor

import dask
import numpy as np
import pytest
import xarray as xr
from conftest import run

import ndlake


def begin(path, is_labelled=True):
    lake = ndlake.open(path)
    with lake.commit() as tx:
        attrs = {"coordinates": "height", "units": "K"}
        tx.write("u", np.zeros((4, 2)), dims=["time", "lat"], chunks=(1, 2), attrs=attrs)
        tx.write("w", np.zeros(4), dims=["time"], chunks=(1,))
        tx.write("lat", np.array([5.0, 6.0]), dims=["lat"])
        tx["height"] = np.float64(2)
        if is_labelled:
            tx.write("time", np.arange(4), dims=["time"])
    return lake


def append(tx):
    tx["u"].append(np.zeros((1, 2)))
    tx["w"].append([0.0])
    if "time" in tx.keys():
        tx["time"].append([9])


def roll(tx):
    append(tx)
    tx.drop("time", keep_last=4)
    tx["u"].set_attrs(tx["u"].attrs | {"note": "rolled"})


def replace_last_step(tx):
    tx.drop("time", [-1])
    append(tx)


def create(tx):
    tx.write("v", np.ones(4), dims=["time"])


def create_below(tx):
    tx.write("ocean/v", np.ones(4), dims=["time"])


def create_on_lat(tx):
    tx.write("mask", np.ones(2), dims=["lat"])


def correct(tx):
    tx["u"][3] = 7


def correct_other(tx):
    tx["w"][3] = 7


def reverse_lat(tx):
    tx["lat"][...] = [6, 5]


def raise_mast(tx):
    tx["height"][...] = 10


def limit(tx):
    tx["u"].set_attrs(tx["u"].attrs | {"valid_max": 5.0})


def rechunk_time(tx):
    tx["time"].rechunk(chunks=(2,))


def describe_time(tx):
    tx["time"].set_attrs({"long_name": "day"})


OF_ANY_DIMENSION = [
    (create, append, True),
    (create, roll, True),
    (create, replace_last_step, True),
    (create_below, roll, True),
    (correct, roll, True),
    (correct, replace_last_step, True),
    (correct, append, False),
    (create, correct, False),
    (create_on_lat, roll, False),
]
OF_LABELS = [
    (correct, reverse_lat, True),
    (create_on_lat, reverse_lat, True),
    (correct, raise_mast, True),
    (correct, limit, True),
    (correct_other, reverse_lat, False),
    (correct_other, raise_mast, False),
    (create, rechunk_time, False),
    (create, describe_time, False),
]
PAIRS = [(*pair, True) for pair in OF_ANY_DIMENSION + OF_LABELS] + [(*pair, False) for pair in OF_ANY_DIMENSION]


def by_commit(lake, early, late):
    waiting = lake.commit()
    late(waiting)
    with lake.commit() as tx:
        early(tx)
    waiting.commit()


def by_merge(lake, early, late):
    with lake.create_branch("side").commit() as tx:
        late(tx)
    with lake.commit() as tx:
        early(tx)
    lake.merge("side")


def by_receipt(lake, early, late):
    worker = lake.commit()
    late(worker)
    receipt = worker.stage()
    with lake.commit() as tx:
        early(tx)
    with lake.commit() as tx:
        tx.absorb(receipt)


@pytest.mark.parametrize("meet", [by_commit, by_merge, by_receipt])
@pytest.mark.parametrize("is_swapped", [False, True])
@pytest.mark.parametrize("first, second, conflicts, is_labelled", PAIRS)
def test_changes_conflict_if_one_depends_on_the_other(first, second, conflicts, is_labelled, is_swapped, meet, path):
    lake = begin(path, is_labelled)
    sides = (second, first) if is_swapped else (first, second)
    if conflicts:
        pytest.raises(ndlake.ConflictError, meet, lake, *sides)
        return
    meet(lake, *sides)
    in_turn = begin(path + "-in-turn", is_labelled)
    for change in (first, second):
        with in_turn.commit() as tx:
            change(tx)
    assert xr.load_dataset(lake, engine="ndlake").identical(xr.load_dataset(in_turn, engine="ndlake"))


@pytest.mark.parametrize("is_swapped", [False, True])
def test_a_transposed_variable_does_not_merge_with_an_append(is_swapped, path):
    lake = ndlake.open(path)
    with lake.commit() as tx:
        tx.write("u", np.arange(4).reshape(2, 2), dims=["time", "lat"], chunks=(2, 2))
    sides = [lambda tx: tx.write("u", tx["u"][...].T, dims=["lat", "time"]), lambda tx: tx["u"].append([[4, 5]])]
    with pytest.raises(ndlake.ConflictError, match="dimensions"):
        by_merge(lake, *(reversed(sides) if is_swapped else sides))


def test_tensors_that_only_share_a_name_roll_side_by_side(path):
    lake = ndlake.open(path)
    with lake.commit() as tx:
        for name in "ab":
            tx.write(name, np.arange(3), dims=["t"])

    def roll_alone(name):
        return lambda tx: (tx[name].append([3]), tx.drop("t", keep_last=3, group=name))

    by_commit(lake, roll_alone("a"), roll_alone("b"))
    assert lake["a"][...].tolist() == lake["b"][...].tolist() == [1, 2, 3]


def test_workers_may_fill_in_the_labels_of_a_template(path):
    lake = ndlake.open(path)
    with lake.commit() as tx:
        for name in ("time", "u"):
            tx.create(name, (4,), "i8", dims=["time"], chunks=(1,))

    def fill(step):
        return lambda tx: [tx[name].__setitem__(step, 10 + step) for name in ("time", "u")]

    by_commit(lake, fill(0), fill(1))
    assert lake["time"][...].tolist() == lake["u"][...].tolist() == [10, 11, 0, 0]


def test_setting_attributes_erases_no_note(path):
    data = xr.Dataset({"name": ("x", np.array(["a"], "U3"))})
    data.encoding["unlimited_dims"] = {"x"}
    lake = ndlake.open(path)
    ndlake.xarray.write(data, lake)
    with lake.commit() as tx:
        tx["name"].set_attrs({})
        tx.set_group_attrs("", {})
    found = xr.load_dataset(lake, engine="ndlake")
    assert (found.name.dtype, found.encoding["unlimited_dims"]) == ("U3", {"x"})


def step(label):
    return xr.Dataset({"u": (("time", "x"), np.full((1, 2), label))}, {"time": [label]})


def through_xarray(location, label):
    ndlake.xarray.write(step(label), location, append_dim="time")


def through_dask(location, label):
    # Dask's threads do not survive the fork.
    with dask.config.set(scheduler="synchronous"):
        ndlake.xarray.write(step(label).chunk(), location, append_dim="time")


def through_import(location, label):
    step(label).to_netcdf(f"{label}.nc")
    run("import", location, f"{label}.nc", "--append", "time")


def through_lake(location, label):
    ndlake.open(location).append({"u": np.full((1, 2), label), "time": np.array([label])})


def through_a_pipe(location, label):
    run("write", location, "u", "/dev/stdin", "--append", input=f"{label},{label}\n")


def job(append, location, number):
    for index in range(4):
        append(location, 10 * number + index)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("append", [through_xarray, through_dask, through_import, through_lake, through_a_pipe])
def test_six_jobs_append_at_once(append, location):
    with ProcessPoolExecutor(6, multiprocessing.get_context("fork")) as pool:
        for done in [pool.submit(job, append, location, number) for number in range(6)]:
            done.result()
    lake = ndlake.open(location)
    cells = lake["u"][:, 0].tolist()
    assert len(lake.log()) == 24
    assert sorted(cells, key=lambda label: label // 10) == [10 * job + index for job in range(6) for index in range(4)]
    assert append is through_a_pipe or lake["time"][...].tolist() == cells


def overtaken(data, by):
    """The data as a Dask array, whose first computation lets another writer commit."""
    once = iter([by])

    def block(cells):
        for write in once if cells.size else ():
            write()
        return cells

    return data.assign(u=data.u.copy(data=data.u.chunk().data.map_blocks(block, meta=np.empty((0, 0), int))))


@pytest.mark.filterwarnings("ignore:.*out of order")
@pytest.mark.parametrize(
    "how, times", [("append_dim", [0, 2, 1]), ("insert_dim", [0, 1, 2]), ("upsert_dim", [0, 1, 2])]
)
def test_the_loser_goes_after_the_winner_unless_it_has_the_same_label(how, times, path):
    through_xarray(path, 0)
    ndlake.xarray.write(overtaken(step(1), lambda: through_xarray(path, 2)), path, **{how: "time"})
    assert ndlake.open(path)["u"][:, 0].tolist() == ndlake.open(path)["time"][...].tolist() == times
    with pytest.raises(ndlake.ConflictError):
        ndlake.xarray.write(overtaken(step(3), lambda: through_xarray(path, 3)), path, **{how: "time"})
    assert len(ndlake.open(path).log()) == 4


def test_a_twin_with_the_same_key_is_no_rival(path):
    def write(data):
        return ndlake.xarray.write(data, path, append_dim="time", idempotency_key="day 1")

    through_xarray(path, 0)
    assert write(overtaken(step(1), lambda: write(step(1)))).number == 2


def test_an_append_in_a_transaction_or_with_a_base_still_conflicts(path):
    lake = ndlake.open(path)
    through_xarray(path, 0)
    with pytest.raises(ndlake.ConflictError), lake.commit() as tx:
        ndlake.xarray.write(step(1), tx, append_dim="time")
        through_xarray(path, 2)
    with pytest.raises(ndlake.ConflictError):
        ndlake.xarray.write(step(1), lake, append_dim="time", base=1)


def test_an_import_from_a_pipe_is_done_again(path):
    os.mkfifo("pipe")
    run("import", path, "/dev/stdin", "--append", "0", "--prefix", "u", input="0,0\n")

    def feed():
        # The command has begun its transaction once it opens the pipe.
        with open("pipe", "w") as pipe:
            through_a_pipe(path, 1)
            pipe.write("2,2\n")

    feeder = threading.Thread(target=feed)
    feeder.start()
    run("import", path, "pipe", "--append", "0", "--prefix", "u")
    feeder.join()
    assert ndlake.open(path)["u"][:, 0].tolist() == [0, 1, 2]


def test_an_append_of_a_dict(path):
    lake = ndlake.open(path)
    dates = np.array(["2025-01-01", "2025-01-02"], "M8[ns]")
    data = xr.Dataset({"u": (("x", "time"), np.int16([[1, 2]]))}, {"time": dates})
    ndlake.xarray.write(data.isel(time=[0]), lake, encoding={"time": {"units": "hours since 2020-01-01"}})
    for values, cause in [({"u": [[2]]}, '"time" would have'), ({"u": [[2.5]], "time": dates[1:]}, "exactly")]:
        with pytest.raises(ndlake.InvalidError, match=cause):
            lake.append(values, "time")
    assert lake.append({"u": [[2]], "time": dates[1:]}, axis=-1, message="a day").message == "a day"
    assert xr.load_dataset(lake, engine="ndlake").identical(data)


def test_an_append_names_the_axis_of_the_tensors_that_it_creates(path):
    lake = ndlake.open(path)
    for label in (1, 2):
        lake.append({"u": np.full((1, 2), label), "time": [label]}, axis="time")
    assert xr.load_dataset(lake, engine="ndlake").u.sel(time=2).values.tolist() == [2, 2]
