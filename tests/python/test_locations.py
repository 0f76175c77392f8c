"""The spellings of a location: each means the place that it names, or is refused."""

import os
from pathlib import Path

import numpy as np
import pytest
from conftest import report, run

import ndlake

CELLS = [[1, 2], [3, 4]]
NO_FOLDERS = ["dbfs:/Volumes/a", "s3:/one-slash", "abfss:/x", "S3:/upper", "hdfs:/user/a", "my-fs+v2.0:/a"]


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A home folder with a.npy in it. The test runs in an empty folder beside it."""
    for folder in ("home", "work"):
        (tmp_path / folder).mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path / "work")
    np.save(tmp_path / "home/a.npy", CELLS)
    return tmp_path / "home"


@pytest.fixture(params=["file:{}", "file://{}", "~"])
def spelled(request, home):
    """Another way to write the home folder."""
    return request.param.format(home)


def test_the_command_line_finds_a_lake(spelled, home):
    run("write", f"{spelled}/lake", "x", home / "a.npy")
    assert os.listdir() == []
    assert report("slice", home / "lake", "x")["values"] == report("slice", f"{spelled}/lake", "x")["values"] == CELLS


def test_python_finds_a_lake(spelled, home):
    ndlake.open(f"{spelled}/lake").save({"x": np.array(CELLS)})
    assert os.listdir() == []
    assert ndlake.open(home / "lake")["x"][...].tolist() == ndlake.open(f"{spelled}/lake")["x"][...].tolist() == CELLS


def test_sql_finds_other_lakes(spelled, home):
    ndlake.open(home / "other").save({"x": np.array(CELLS)})
    ndlake.open(home / "lake").save({"x": 0})
    query = f"SELECT sum(value) FROM cells('x', lakes => ['{spelled}/other'])"
    assert ndlake.open(home / "lake").sql(query)[0].to_pylist() == [10]


def test_inputs_are_found(spelled, home):
    run("write", home / "lake", "written", f"{spelled}/a.npy")
    run("export", home / "lake", "-o", home / "a.zarr")
    run("import", home / "lake", f"{spelled}/a.npy", f"{spelled}/a.zarr", "--prefix", "cli")
    with ndlake.open(home / "lake").commit() as tx:
        tx.import_files(f"{spelled}/a.npy", f"{spelled}/a.zarr", prefix="python")
    found = {name: cells.tolist() for name, cells in ndlake.open(home / "lake").load().items()}
    assert found == dict.fromkeys(["written", "cli/a", "cli/written", "python/a", "python/written"], CELLS)


def test_outputs_go_where_they_are_sent(spelled, home):
    run("import", home / "lake", home / "a.npy")
    run("export", home / "lake", "-o", f"{spelled}/all.npz")
    run("export", home / "lake", "-o", f"{spelled}/all.zarr")
    run("slice", home / "lake", "a", "1", "-o", f"{spelled}/row.npy")
    run("sql", home / "lake", "SELECT sum(value) AS total FROM a", "-o", f"{spelled}/total.csv")
    assert os.listdir() == [] and (home / "all.zarr/a/zarr.json").is_file()
    assert np.load(home / "all.npz")["a"].tolist() == CELLS and np.load(home / "row.npy").tolist() == CELLS[1]
    assert (home / "total.csv").read_text() == "total\n10\n"


def test_a_path_object_may_begin_with_a_tilde(home):
    ndlake.open(Path("~/lake")).save({"x": 5})
    assert os.listdir() == [] and ndlake.open(home / "lake")["x"][...] == 5


@pytest.mark.parametrize("place", NO_FOLDERS)
def test_no_lake_is_made_under_a_scheme_with_one_slash(place, home):
    assert place.split(":")[0].lower() in run("write", f"{place}/lake", "x", home / "a.npy", status=1).stderr.lower()
    run("demo", f"{place}/lake", status=1)
    with pytest.raises(ndlake.InvalidError):
        ndlake.open(f"{place}/lake").save({"x": 1})
    assert os.listdir() == []


@pytest.mark.parametrize("place", NO_FOLDERS[:3])
def test_a_scheme_is_not_taken_for_a_folder_that_has_its_name(place, home):
    run("import", home / "lake", home / "a.npy")
    os.makedirs(place)
    np.save(f"{place}/decoy.npy", np.zeros(1))
    run("import", home / "lake", f"{place}/decoy.npy", status=1)
    with pytest.raises(ndlake.InvalidError), ndlake.open(home / "lake").commit() as tx:
        tx.import_files(f"{place}/decoy.npy")
    run("export", home / "lake", "-o", f"{place}/all.npz", status=1)
    run("slice", home / "lake", "a", "-o", f"{place}/a.npy", status=1)
    run("sql", home / "lake", "SELECT 1", "-o", f"{place}/one.csv", status=1)
    assert os.listdir(place) == ["decoy.npy"] and ndlake.open(home / "lake").keys() == ["a"]


@pytest.mark.parametrize("folder", ["run:7", "runs/12:30/lake", "./dbfs:/lake", "~draft", "old/~/lake"])
def test_a_colon_or_tilde_inside_a_folder_name_is_ordinary(folder, home):
    run("write", folder, "x", home / "a.npy")
    ndlake.open(folder).save({"y": 1})
    run("slice", folder, "x", "-o", "part:1.npy")
    run("write", folder, "z", "part:1.npy")
    lake = ndlake.open(Path.cwd() / folder)
    assert lake.keys() == ["x", "y", "z"] and lake["z"][...].tolist() == CELLS and os.listdir(home) == ["a.npy"]
