"""The Python interface against NumPy, SciPy, PyTorch and xarray."""

import importlib.util
import multiprocessing
import pickle
import signal
import tempfile
import threading
from datetime import timedelta

import numpy as np
import pytest
import scipy.sparse
import xarray as xr
from conftest import need, same
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst
from samples import DTYPES, noise

import ndlake


def keys(shape):
    basic = npst.basic_indices(shape, allow_newaxis=True)
    if not shape or 0 in shape:
        return basic
    rows = st.lists(st.integers(-shape[0], shape[0] - 1), max_size=4)
    mixed = st.tuples(
        rows, st.sampled_from([..., None]), *[st.sampled_from([0, slice(None, None, -2)])][: len(shape) - 1]
    )
    return (
        basic
        | basic
        | rows
        | mixed
        | npst.integer_array_indices(shape)
        | npst.arrays(bool, shape)
        | npst.arrays(bool, shape[:1])
    )


@pytest.mark.usefixtures("same_examples")
@settings(
    max_examples=150,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
@given(
    st.data(),
    npst.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=6),
    st.sampled_from(DTYPES),
    st.sampled_from(["ftsf", "bsgs", "csf"]),
)
def test_indexing_and_assignment_equal_numpy(data, shape, dtype, layout):
    random = np.random.default_rng(0)
    model, layout = noise(random, dtype, shape), layout if shape else "ftsf"
    chunks = None if layout == "csf" else [data.draw(st.integers(1, 7)) for _ in shape]
    with tempfile.TemporaryDirectory() as folder:
        lake = ndlake.open(folder)
        with lake.commit() as tx:
            tx.write("x", model, layout=layout, chunks=chunks)
            for key in data.draw(st.lists(keys(shape), max_size=3)):
                target = np.shape(model[key])
                value = data.draw(
                    st.sampled_from(
                        [noise(random, dtype, target), noise(random, dtype, target[-1:]), np.zeros((), dtype)]
                    )
                )
                model[key] = tx["x"][key] = value
        assert same(lake["x"][...], model)
        for key in data.draw(st.lists(keys(shape), max_size=4)):
            found, expected = lake["x"][key], model[key]
            assert type(found) is type(expected) and same(np.asarray(found), np.asarray(expected))


def test_any_memory_layout_and_take(location):
    cells, lake = np.arange(60, dtype="i4").reshape(3, 4, 5), ndlake.open(location)
    arrays = {
        "fortran": np.asfortranarray(cells),
        "strided": cells[::-1, 1::2],
        "broadcast": np.broadcast_to(cells[0, 0], (7, 5)),
        "big": cells.astype(">i4"),
    }
    lake.save(arrays)
    assert all(same(lake[name][...], array.astype("<i4")) for name, array in arrays.items())
    assert same(lake["big"].take([[4, 0], [-1, 2]], axis=2), cells.take([[4, 0], [-1, 2]], axis=2))


@pytest.mark.parametrize("layout", ["ftsf", "bsgs", "csf"])
def test_scattered_points_do_not_need_their_outer_product(path, layout):
    random, lake = np.random.default_rng(0), ndlake.open(path, memory_budget=16 << 20)
    rows, columns = random.permutation(3000).reshape(2, 1500), random.permutation(3000).reshape(2, 1500)
    model = np.zeros((3000, 3000, 2), "i1")
    model[rows, columns] = random.integers(1, 100, (2, 1500, 2))
    with lake.commit() as tx:
        tx.write("x", model, layout=layout)
    for key in [(rows, columns), (rows, columns - 3000, slice(None, None, -1)), (rows, columns, 1), model[..., 0] > 0]:
        assert same(lake["x"][key], model[key])


def test_cells_take_masks(path):
    lake, model = ndlake.open(path), np.arange(6).reshape(3, 2)
    lake.save({"m": model})
    for key in [np.array([False, False, True]), (..., [False, True]), (slice(1, None), [1, 1, 0])]:
        assert same(lake["m"].sparse(key).toarray(), model[key])


def test_scipy_in_and_out(path):
    lake, matrix = ndlake.open(path), scipy.sparse.random_array((50, 2**40), density=1e-11, rng=1, format="csr")
    with lake.commit() as tx:
        tx["m"] = matrix
        tx["m"].append(matrix[:2])
        tx["m"][3] = 0
    expected = scipy.sparse.vstack([matrix, matrix[:2]]).tocoo()
    found = lake["m"].sparse()
    assert found.shape == (52, 2**40)
    assert sorted(zip(*found.coords, found.data, strict=True)) == sorted(
        cell for cell in zip(*expected.coords, expected.data, strict=True) if cell[0] != 3
    )
    with pytest.raises(ndlake.InvalidError, match="sparse"):
        lake["m"][0]


@pytest.fixture
def torch():
    need(importlib.util.find_spec("torch"), "PyTorch")
    return importlib.import_module("torch")


def test_a_state_dict_round_trips(path, torch):
    model = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.BatchNorm1d(3)).to(torch.bfloat16)
    lake = ndlake.open(path)
    assert lake.save({"model": model.state_dict(), "step": 7}, group="run").number == 1
    loaded = lake.load("run/model", torch=True)
    assert loaded.keys() == model.state_dict().keys() and lake["run/step"][()] == 7
    assert all(
        loaded[name].dtype == value.dtype and torch.equal(loaded[name], value)
        for name, value in model.state_dict().items()
    )


def test_training_resumes_from_a_saved_optimizer(path, torch):
    def step(model, optimizer):
        optimizer.zero_grad()
        model(torch.ones(4)).square().sum().backward()
        optimizer.step()

    models = [torch.nn.Linear(4, 3) for _ in range(2)]
    first, second = [
        (model, torch.optim.Adam(model.parameters(), lr=rate)) for model, rate in zip(models, (0.1, 9), strict=True)
    ]
    step(*first)
    lake = ndlake.open(path)
    lake.save({"model": first[0].state_dict(), "optimizer": first[1].state_dict(), "note": "warm"})
    state = lake.load(nested=True, torch=True)
    second[0].load_state_dict(state["model"])
    second[1].load_state_dict(state["optimizer"])
    step(*first)
    step(*second)
    assert state["note"] == "warm" and torch.equal(first[0].weight, second[0].weight)
    lake.save({"model": first[0].state_dict(), "optimizer": first[1].state_dict()})
    assert [change["name"] for change in lake.diff(1, name="model")] == ["model/bias", "model/weight"]


def test_a_schedule_resumes(path, torch):
    def schedule():
        return torch.optim.lr_scheduler.MultiStepLR(torch.optim.SGD([torch.ones(1, requires_grad=True)], lr=1), [1])

    lake, resumed = ndlake.open(path), schedule()
    lake.save(schedule().state_dict())
    resumed.load_state_dict(lake.load(nested=True, torch=True))
    resumed.optimizer.step()
    resumed.step()
    assert resumed.get_last_lr() == [0.1]


def test_history_and_errors(location):
    lake = ndlake.open(location)
    first = lake.save({"x": np.zeros(4) + 1})
    with pytest.raises(ZeroDivisionError), lake.commit() as tx:
        tx["x"][0] = 5
        tx["x"][1] = 1 / 0
    side = lake.create_branch("side")
    one, two = side.commit(), side.commit()
    one["x"][0] = two["x"][1] = 2
    one.commit()
    with pytest.raises(ndlake.ConflictError) as raised:
        two.commit()
    assert raised.value.conflicts == [("x", ([0], [4]))]
    assert (lake["x"][0], lake.merge("side").number, lake["x"][0], lake.at(first.time)["x"][0]) == (1, 2, 2, 1)
    assert [lake.create_tag("best", version, force=True) for version in (1, 2)] == [1, 2] and lake.tags() == {"best": 2}
    assert lake.diff(1)[0]["cells_changed"] == 1 and [version.number for version in lake.log("x")] == [2, 1]
    assert (
        lake.restore(1).number == 3
        and lake.expire(keep_last=1)["expired"] == [1]
        and lake.vacuum(grace=timedelta(0))["files_deleted"]
    )
    for error, call in [
        (KeyError, lambda: lake["nope"]),
        (ndlake.NotFoundError, lambda: lake.at(1)),
        (IndexError, lambda: lake["x"][4]),
        (ValueError, lambda: lake.save({"s": np.array([object()])})),
        (ndlake.InvalidError, lambda: lake.sql("SELECT nope FROM x")),
    ]:
        with pytest.raises(error):
            call()


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_handles_keep_their_version_in_workers(method, location):
    lake = ndlake.open(location)
    with lake.commit() as tx:
        tx.write("x", np.arange(64).reshape(2, 32), chunks=(1, 4))
    tensor, pickled = lake["x"], pickle.dumps(lake)
    expected = tensor[0]
    lake.save({"x": np.zeros((2, 32), int)})
    assert same(pickle.loads(pickled)["x"][0], expected)
    context = multiprocessing.get_context(method)
    results = context.Queue()
    # A forked worker gets the object itself, with the parent's threads and connections gone.
    worker = context.Process(target=send_first_row, args=(tensor, results))
    worker.start()
    assert same(results.get(timeout=120), expected)
    worker.join()


def send_first_row(tensor, results):
    results.put(tensor[0])


def test_other_threads_run_and_ctrl_c_stops_a_write(path):
    lake = ndlake.open(path)
    endless = np.broadcast_to(np.arange(1.0, 1025), (2**40, 1024))

    def interrupt():
        while not lake.stats()["bytes_processed"]:
            pass
        signal.raise_signal(signal.SIGINT)

    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        lake.save({"x": endless})
    assert not lake.exists()


@pytest.mark.filterwarnings("ignore")
def test_era_interim_round_trips_through_xarray(data, location):
    original, lake = xr.open_dataset(data / "netcdf/xarray/eraint_uvz.nc"), ndlake.open(location)
    ndlake.xarray.write(original, lake, "written", chunks={"month": 1, "level": 1})
    ndlake.xarray.write(original.isel(month=[0]).chunk(level=1), lake, "appended", append_dim="month")
    ndlake.xarray.write(original.isel(month=[1]), lake, "appended", append_dim="month")
    with lake.commit() as tx:
        tx.import_files(data / "netcdf/xarray/eraint_uvz.nc", prefix="imported")
    for group in ("written", "appended", "imported"):
        xr.testing.assert_identical(xr.open_dataset(location, engine="ndlake", group=group), original)
    assert lake["written/u"].dtype == np.int16
    lazy = xr.open_dataset(location, engine="ndlake", group="written", chunks={})
    assert lazy.u.data.chunksize == (1, 1, 241, 480)
    xr.testing.assert_identical(
        lazy.isel(level=[2, 0], latitude=slice(None, None, -7)).compute(),
        original.isel(level=[2, 0], latitude=slice(None, None, -7)),
    )
    later = original.assign_coords(month=original.month + 12)
    with pytest.raises(ndlake.InvalidError, match="level"):
        ndlake.xarray.write(later.assign_coords(level=later.level + 1), lake, "appended", append_dim="month")
    ndlake.xarray.write(later.isel(level=slice(None, None, -1)), lake, "appended", append_dim="month")
    appended = xr.open_dataset(location, engine="ndlake", group="appended")
    xr.testing.assert_equal(appended, xr.concat([original, later], "month"))


def test_appending_a_dataset_keeps_its_times(path):
    times = np.datetime64("2020-01-01", "ns") + np.arange(8) * np.timedelta64(6, "h")
    dataset, lake = xr.Dataset({"v": ("time", np.arange(8.0))}, {"time": times}), ndlake.open(path)
    for part in (slice(0, 1), slice(1, 8)):
        ndlake.xarray.write(dataset.isel(time=part), lake, append_dim="time")
    xr.testing.assert_identical(xr.open_dataset(path, engine="ndlake"), dataset)
