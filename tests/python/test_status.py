"""The status tells the truth: no error is dropped or misnamed, and a failure means that nothing was committed."""

import itertools
import json
import os
import signal
import time
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
import zarr
from conftest import run
from harness import NDLAKE, PATIENCE, actions, attempt, entries, names, proxy, put, started, wait_until

import ndlake

CELLS = np.arange(1.0, 65)


def loop(file):
    """Puts a link to itself in the file's place, which not even root can open."""
    os.remove(file)
    os.symlink(os.path.basename(file), file)


@pytest.mark.parametrize("versions", [1, 3, 11, 13])
def test_an_unreadable_newest_entry_never_shows_an_older_version(versions, path):
    for number in range(1, versions + 1):
        earlier = ndlake.open(path)
        ndlake.open(path).save({"x": number})
    loop(Path(path, entries(path)[-1]))
    for read in (lambda: ndlake.open(path).log(), earlier.refresh, lambda: ndlake.open(path).save({"y": 1})):
        with pytest.raises(ndlake.StorageError):
            read()
    assert run("slice", path, "x", status=1).stdout == ""


@pytest.mark.parametrize("commit", range(5), ids=["creation", "write", "tag", "compaction", "newest"])
def test_an_entry_that_is_cut_at_any_line_is_damage(commit, path):
    for name in "ab":
        ndlake.open(path).save({name: CELLS})
    ndlake.open(path).create_tag("second")
    ndlake.open(path).compact()
    for checkpoint in Path(path).glob("_delta_log/*checkpoint*"):
        checkpoint.unlink()
    ndlake.open(path).save({"a": -CELLS})
    log = [Path(path, entry) for entry in entries(path)]
    position = commit if commit < 4 else len(log) - 1
    lines = log[position].read_bytes().splitlines(keepends=True)
    # First in the middle of the log, and then at its end.
    for later in ([], log[position + 1 :]):
        for entry in later:
            entry.unlink()
        for kept in range(len(lines)):
            log[position].write_bytes(b"".join(lines[:kept]))
            with pytest.raises(ndlake.DamagedError):
                ndlake.open(path).load()
    run("verify", path, status=1)


def assert_each_refusal_is_reported(part, work):
    """Runs `work(storage_options)` with its first read of a path with `part` refused, then its second, and so on.

    Returns the result of the run that had no read left to refuse.
    """

    def refuse(method, path):
        # The hints would spare the reads that are to be refused.
        if method == "GET" and "/_ndlake/" in path:
            return 404
        if method == "GET" and part in path and "list-type" not in path and next(reads) == victim:
            refused.append(path)
            return 403

    with proxy(refuse) as endpoint:
        for victim in itertools.count():
            reads, refused = itertools.count(), []
            try:
                result = work({"endpoint": endpoint})
            except ndlake.StorageError:
                assert refused
            else:
                assert victim > 0 and not refused, "a refusal went unreported"
                return result


@pytest.mark.parametrize(
    "query", ["SHOW TABLES", "SELECT * FROM information_schema.tables", "SELECT * FROM information_schema.columns"]
)
def test_a_list_of_tables_is_whole_or_an_error(query, s3):
    tensors = [f"t{number:02}" for number in range(70)]
    ndlake.open(s3).save(dict.fromkeys(tensors, 0))
    # The catalog's root is now in another file than its first pages.
    ndlake.open(s3).save({tensors[-1]: 1})
    table = assert_each_refusal_is_reported("meta", lambda options: ndlake.open(s3, storage_options=options).sql(query))
    assert sorted({row["table_name"] for row in table.to_pylist() if row["table_schema"] == "public"}) == tensors


@pytest.fixture
def inputs(path):
    """The folder `in`, with the tensor `v` in several formats."""
    os.makedirs("in/model")
    zarr.open_group("in/a.zarr").create_array("v", data=CELLS, chunks=(32,))
    zarr.open_group("in/shards.zarr").create_array("v", data=CELLS, chunks=(16,), shards=(32,))
    pq.write_table(pa.table({"v": CELLS}), "in/a.parquet", row_group_size=32)
    np.savez_compressed("in/a.npz", v=CELLS)
    with h5py.File("in/a.h5", "w") as file:
        file.create_dataset("v", data=CELLS, chunks=(32,))
    for name in "uv":
        safetensors.numpy.save_file({name: CELLS}, f"in/model/{name}.safetensors")
    index = {"weight_map": {name: f"{name}.safetensors" for name in "uv"}}
    Path("in/model/model.safetensors.index.json").write_text(json.dumps(index))


@pytest.mark.parametrize("source", ["a.zarr", "shards.zarr", "a.parquet", "a.npz", "a.h5", "model"])
def test_each_refused_read_of_an_input_is_a_storage_error(source, inputs, path, s3):
    def load(options):
        with ndlake.open(path, storage_options=options).commit() as tx:
            tx.import_files(f"{s3}/{source}")

    for name in names("in"):
        if name.startswith(source):
            put(s3, name, Path("in", name).read_bytes())
    assert_each_refusal_is_reported(source, load)
    assert len(ndlake.open(path).log()) == 1 and np.array_equal(ndlake.open(path)["v"][...], CELLS)


@pytest.mark.parametrize(
    "file", ["a.zarr/v/c/1", "a.zarr/v/zarr.json", "shards.zarr/v/c/0", "a.parquet", "a.h5", "model/v.safetensors"]
)
def test_an_input_that_the_disk_cannot_open_is_a_storage_error(file, inputs, path):
    loop(f"in/{file}")
    with pytest.raises(ndlake.StorageError), ndlake.open(path).commit() as tx:
        tx.import_files(f"in/{file.split('/')[0]}")
    assert not ndlake.open(path).exists()


@pytest.mark.parametrize("ending", ["commit", "stage"])
@pytest.mark.parametrize("second", ["missing.npy", "in/a.parquet", "in/a.zarr"])
def test_half_an_import_cannot_be_committed(second, ending, inputs, path):
    np.savez("first.npz", first=CELLS, **({"v": CELLS} if second == "in/a.parquet" else {}))
    Path("in/a.zarr/v/c/1").write_bytes(b"no chunk")
    ndlake.open(path).save({"x": 1})
    tx = ndlake.open(path).commit()
    with pytest.raises(ndlake.Error):
        tx.import_files("first.npz", second)
    with pytest.raises(ndlake.InvalidError):
        getattr(tx, ending)()
    assert ndlake.open(path).keys() == ["x"] and len(ndlake.open(path).log()) == 1


WRITES = {
    "insert": ("sql", "INSERT INTO x SELECT d0, -value FROM x"),
    "query": ("write", "x", "--sql", "SELECT d0, -value FROM x"),
    "import": ("import", "x.npy"),
    "compact": ("compact",),
}


def assert_all_or_nothing(location, command, cells, interrupt, **options):
    """Runs a command that negates `cells` or compacts them, which `interrupt(process)` disturbs."""
    np.save("x.npy", -cells)
    for state in (cells + 1, cells):
        ndlake.open(location).save({"x": state})
    with started(NDLAKE, WRITES[command][0], location, *WRITES[command][1:], "--memory", "8MiB", **options) as process:
        interrupt(process)
        errors = process.communicate(timeout=PATIENCE)[1]
    assert process.returncode == 0 or (process.returncode == 1 and "interrupted" in errors), errors
    lake, has_committed = ndlake.open(location), process.returncode == 0 and command != "compact"
    assert len(lake.log()) == 2 + has_committed, errors
    assert np.array_equal(lake["x"][...], -cells if has_committed else cells)
    data_files = {name for name in names(location) if name.startswith("kind=ftsf/")}
    assert data_files == {add["path"] for add in actions(location, "add") if add["path"].startswith("kind=ftsf/")}


@pytest.mark.parametrize("command", WRITES)
def test_ctrl_c_in_the_middle_of_a_write(command, path):
    def interrupt(process):
        wait_until(lambda: len(os.listdir(f"{path}/kind=ftsf")) > 2 or process.poll() is not None)
        process.send_signal(signal.SIGINT)

    assert_all_or_nothing(path, command, np.random.default_rng(0).random(1_500_000), interrupt)


@pytest.mark.parametrize("moment", ["ftsf/", "meta/", ".json"])
@pytest.mark.parametrize("command", WRITES)
def test_ctrl_c_during_each_upload_of_a_commit(command, moment, path, s3):
    running = []

    def interrupt(method, path):
        if method == "PUT" and moment in path and running:
            running.pop().send_signal(signal.SIGINT)
            time.sleep(0.2)

    with proxy(interrupt) as endpoint:
        assert_all_or_nothing(s3, command, CELLS, running.append, env={**os.environ, "AWS_ENDPOINT_URL": endpoint})
    assert not running


@pytest.mark.parametrize(
    "command",
    [
        ("write", "y", "x.npy"),
        ("import", "x.npy", "--json"),
        ("sql", "INSERT INTO x VALUES (0, 5)"),
        ("rm", "x"),
        ("restore", "--version", 1),
        ("tag", "first"),
        ("expire", "--keep-last", 1),
    ],
    ids=lambda command: command[0],
)
def test_a_commit_that_cannot_be_printed_is_still_announced(command, path):
    np.save("x.npy", CELLS)
    for state in (CELLS + 1, CELLS + 2):
        ndlake.open(path).save({"x": state})
    with open("/dev/full", "w") as full:
        assert "committed" not in attempt("log", path, stdout=full).stderr
        result = attempt(command[0], path, *command[1:], stdout=full)
    assert len(entries(path)) > 2 and "committed" in result.stderr


def test_a_closed_pipe_skips_no_work_and_hides_no_damage(path):
    ndlake.open(path).save({"x": CELLS})
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer) as closed:
        script = "SELECT * FROM x; INSERT INTO x VALUES (0, 9);"
        assert attempt("sql", path, "--format", "csv", input=script, stdout=closed).returncode == 0
        assert ndlake.open(path)["x"][0] == 9
        next(Path(path).glob("kind=ftsf/*")).unlink()
        assert attempt("verify", path, stdout=closed).returncode == 1


@pytest.mark.parametrize("lands", [True, False])
@pytest.mark.parametrize("how", ["save", "insert"])
def test_a_signal_during_a_commit_does_not_hide_its_outcome(how, lands, s3):
    def late(*_):
        raise TimeoutError

    def disturb(method, path):
        if method == "PUT" and path.endswith("1.json") and not struck:
            struck.append(os.kill(os.getpid(), signal.SIGUSR1))
            time.sleep(0.3)
            return None if lands else 500
        return 403 if struck and not lands else None

    ndlake.open(s3).save({"x": CELLS})
    struck, previous = [], signal.signal(signal.SIGUSR1, late)
    with proxy(disturb) as endpoint, pytest.raises(TimeoutError) as raised:
        lake = ndlake.open(s3, storage_options={"endpoint": endpoint})
        lake.save({"x": -CELLS}) if how == "save" else lake.sql("INSERT INTO x VALUES (0, 9)")
    signal.signal(signal.SIGUSR1, previous)
    notes = " ".join(getattr(raised.value, "__notes__", []))
    assert ("had been committed" in notes) == lands and (lands or "unknown" in notes)
    assert len(ndlake.open(s3).log()) == 1 + lands


def test_a_refusal_after_a_lost_reply_is_no_failure(s3):
    def refuse(method, path):
        if method == "PUT" and path.endswith("1.json"):
            tries.append(path)
            return 403 if len(tries) > 1 else None

    ndlake.open(s3).save({"x": CELLS})
    tries = []
    with proxy(refuse, lambda method, path: 500 if method == "PUT" and path.endswith("1.json") else None) as endpoint:
        ndlake.open(s3, storage_options={"endpoint": endpoint}).save({"x": -CELLS})
    assert len(tries) == 2 and np.array_equal(ndlake.open(s3)["x"][...], -CELLS)


def test_a_failed_checkpoint_is_a_warning(path, s3):
    np.save("x.npy", CELLS)
    lake = ndlake.open(s3)
    for number in range(9):
        lake.save({"count": number})
    with proxy(lambda method, path: 403 if method == "PUT" and "checkpoint" in path else None) as endpoint:
        errors = run("import", s3, "x.npy", env={**os.environ, "AWS_ENDPOINT_URL": endpoint}).stderr
    assert "warning" in errors and "checkpoint" in errors and np.array_equal(ndlake.open(s3)["x"][...], CELLS)
