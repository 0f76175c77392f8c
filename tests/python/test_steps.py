"""The operations of a running archive."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import reader
import scipy.sparse
import xarray as xr
from conftest import files, report, run

import ndlake
from ndlake.xarray import write


def days(numbers, **options):
    numbers = np.array(numbers)
    maps = np.stack([np.random.default_rng(day).random((40, 50), "f4") for day in numbers])
    times = xr.date_range("2024-01-01", periods=400, **options)[numbers]
    variables = {
        "t": (("time", "y", "x"), maps),
        "note": ("time", [f"day {day}" for day in numbers]),
        "mask": ("y", np.arange(40)),
    }
    return xr.Dataset(variables | {"edge": (("y", "time"), maps[:, :, 0].T)}, {"time": times})


def opened(path, **options):
    return xr.open_dataset(path, engine="ndlake", group="era", **options)


@pytest.mark.parametrize(
    "storing",
    [{"chunks": (2, 3, 2)}, {"chunks": (1, 1, 5)}, {"layout": "bsgs", "chunks": (2, 2, 2)}, {"layout": "csf"}],
    ids=str,
)
def test_drops_appends_and_writes_equal_numpy_through_maintenance(path, storing):
    random, lake, states = np.random.default_rng(3), ndlake.open(path), {}
    model = random.integers(0, 3, (12, 9, 6)) * random.integers(1 << 40, size=(12, 9, 6))
    with lake.commit() as tx:
        tx.write("x", model, **storing)
    for step in range(40):
        with lake.commit() as tx:
            for _ in range(3):
                axis, way = random.integers(3), random.integers(4)
                if way == 0 or model.shape[axis] < 5:
                    new = random.integers(1 << 40, size=model.take(range(4), axis, mode="wrap").shape)
                    tx["x"].append(new, axis)
                    model = np.concatenate([model, new], axis)
                elif way == 1:
                    point = tuple(random.integers(model.shape))
                    model = model.copy()
                    tx["x"][point] = model[point] = step
                else:
                    low = 2 * int(random.integers(2))
                    steps = (
                        slice(low, low + int(random.integers(2, 4)))
                        if way == 2
                        else random.integers(model.shape[axis], size=2)
                    )
                    tx.drop(f"d{axis}", steps, group="x")
                    model = np.delete(model, steps, axis)
                np.testing.assert_array_equal(tx["x"][...], model)
            # Under the open transaction, whose deltas must then be checked.
            if step % 9 == 8:
                lake.compact()
        states[tx.version.number] = model
    for maintain in (lambda: None, lake.compact, lambda: lake.expire(keep_last=7), lambda: lake.vacuum(grace=0)):
        maintain()
        plain = reader.Lake(path)
        for version in plain.versions.keys() & states.keys():
            np.testing.assert_array_equal(lake.at(version)["x"][...], states[version])
            assert plain.read(version, "x").tobytes() == states[version].tobytes()
        assert lake.verify()["damage"] == []
    assert (
        lake.features()["used"]
        == {None: ["movedChunks", "offsetChunks"], "bsgs": ["offsetChunks"], "csf": []}[storing.get("layout")]
    )


@pytest.mark.parametrize("options", [{}, {"calendar": "360_day", "use_cftime": True}], ids=["standard", "360_day"])
def test_a_late_step_and_a_window_store_no_map_again(path, options):
    lake, one_map = ndlake.open(path), 40 * 50 * 4
    write(days([0, 1, *range(3, 30)], **options), lake, "era", chunks={"time": 1})
    assert write(days([2], **options), lake, "era", insert_dim="time").bytes_added < 3 * one_map
    xr.testing.assert_identical(opened(path), days(range(30), **options))
    assert write(days([30], **options), lake, "era", append_dim="time", keep_last=20).bytes_added < 3 * one_map
    with lake.commit() as tx:
        tx.drop("time", labels=days([15, 20], **options).time.values, group="era")
        tx.drop("time", before="2024-01-14", group="era")
    assert tx.version.bytes_added < 3 * one_map and len(lake.log()) == 4
    xr.testing.assert_identical(opened(path), days([13, 14, *range(16, 20), *range(21, 31)], **options))


def test_steps_that_have_no_place_are_refused(path):
    write(days([3, 2, 0]), path, "era")
    write(days([4, 1]), path, "era", insert_dim="time")
    xr.testing.assert_identical(opened(path), days([4, 3, 2, 1, 0]))
    before = files(path)
    with pytest.raises(ndlake.InvalidError, match="there already"):
        write(days([2]), path, "era", insert_dim="time")
    for arguments, cause in [
        (["era", "time", "--labels", "2030-01-01"], "no label"),
        (["era", "time", "--before", "soon"], "cannot read"),
        (["era", "time", "--steps", "5"], "out of range"),
        (["era", "hour", "--keep-last", "1"], "has the dimension"),
        (["era", "y", "--labels", "1"], "no coordinate"),
        (["era/t", "time", "--steps", "0"], "out of step"),
    ]:
        assert cause in run("drop", path, *arguments, status=1).stderr
    assert files(path) == before


def test_the_command_line_keeps_an_archive(path):
    for day in range(6):
        days([day]).to_netcdf(f"{day}.nc")
    run("import", path, "0.nc", "1.nc", "3.nc", "--prefix", "era", "--append", "time")
    ndlake.open(path).save({"other": 1})
    run("import", path, "2.nc", "--prefix", "era", "--insert", "time")
    run("import", path, "4.nc", "5.nc", "--prefix", "era", "--append", "time", "--keep-last", "5")
    run("drop", path, "era", "time", "--steps", "-2")
    xr.testing.assert_equal(opened(path), days([1, 2, 3, 5]))
    assert [version["number"] for version in report("log", path, "era")] == [5, 4, 3, 1]
    assert report("info", path, "era")["dims"] == [["time", 4], ["x", 50], ["y", 40]]
    assert len(report("diff", path, 4, 5, "era")) == 4
    run("restore", path, "era", "--version", 1)
    xr.testing.assert_equal(opened(path), days([0, 1, 3]))
    assert "other" in ndlake.open(path) and "other" in run("restore", path, "other", "--version", 1, status=1).stderr


@pytest.mark.parametrize("layout", ["ftsf", "bsgs", "csf"])
def test_counts_add_up(path, layout):
    random, lake = np.random.default_rng(0), ndlake.open(path)
    batches = [
        scipy.sparse.random_array(
            (300, 200), density=0.05, dtype="i8", rng=random, data_sampler=lambda size: random.integers(-2, 3, size)
        )
        for _ in range(3)
    ]
    with lake.commit() as tx:
        tx.write("n", batches[0], layout=layout)
        tx["n"].add(batches[1])
        tx["n"].add_cells([[1, 1], [1, 1]], [5, 6])
    scipy.sparse.save_npz("more.npz", batches[2])
    run("write", path, "n", "more.npz", "--add")
    run("import", path, "more.npz", "--prefix", "n", "--add")
    expected = (batches[0] + batches[1] + 2 * batches[2]).toarray()
    expected[1, 1] += 11
    np.testing.assert_array_equal(lake.at(3)["n"][...], expected)
    with pytest.raises(ndlake.InvalidError), lake.commit() as tx:
        tx["n"].add_cells([[1, 1]], [2**63 - 1])


def test_a_window_is_that_of_its_own_coordinate_and_of_the_groups_that_inherit_it(path):
    def tree(numbers):
        return xr.DataTree.from_dict(
            {"/": days(numbers), "/child": days(numbers)[["t"]].rename(t="u").drop_vars("time")}
        )

    write(tree([0, 1, 3]), path, "era")
    write(days(range(9)), path, "era/monthly")
    write(tree([2]), path, "era", insert_dim="time")
    write(tree([4, 5]).chunk(time=1), path, "era", append_dim="time", keep_last=4)
    fixed = tree([3])
    fixed["child/u"] = fixed["child/u"] + 1
    write(fixed, path, "era", region="auto")
    lake = ndlake.open(path)
    xr.testing.assert_identical(opened(path), days([2, 3, 4, 5]))
    np.testing.assert_array_equal(lake["era/child/u"], days([2, 3, 4, 5]).t + np.float32([0, 1, 0, 0])[:, None, None])
    assert len(lake["era/monthly/t"]) == 9


@pytest.mark.parametrize("layout", ["ftsf", "bsgs"])
def test_a_write_conflicts_with_a_move_of_the_empty_step_that_it_aims_at(path, layout):
    lake = ndlake.open(path)
    with lake.commit() as tx:
        tx.write("x", [0, 0, 0, 7], layout=layout, chunks=(1,))
    with lake.create_branch("other").commit() as tx:
        tx["x"][1] = 5
    late = lake.commit()
    late["x"][1] = 5
    with lake.commit() as tx:
        tx.drop("d0", np.array([True, False, False, False]), group="x")
        tx["x"].append([8])
    for finish in (late.commit, lambda: lake.merge("other")):
        with pytest.raises(ndlake.ConflictError, match="order of steps"):
            finish()


def test_ragged_rows_and_the_marks_of_nulls_stay_in_step(path):
    names, rows = [["a", "b"], ["c", None], ["e", "f"]], [[[1], [2, 3]], [[], [4]], [[5, 6], [7]]]
    for number in range(3):
        pq.write_table(pa.table({"name": names[number], "row": rows[number]}), f"{number}.parquet")
    run("import", path, "0.parquet", "1.parquet", "2.parquet", "--append", "d0", "--keep-last", 5)
    run("drop", path, "/", "d0", "--steps", 3)
    found = {name: cells.tolist() for name, cells in ndlake.open(path).load().items()}
    assert (found["name"], found["name_is_null"]) == (["b", "c", "", "f"], [False, False, True, False])
    assert (found["row/lengths"], found["row/values"]) == ([2, 0, 1, 1], [2, 3, 4, 7])
    run("import", path, "0.parquet")
    assert "name_is_null" not in ndlake.open(path)
