"""Maintenance and searches cost what has changed, and not what the lake holds."""

import itertools
import shutil
from pathlib import Path

import deltalake
import numpy as np
import pyarrow as pa
import pytest
import reader
import scipy.sparse
import xarray as xr
from conftest import report, run, same, stats

import ndlake


def noise(seed, *shape):
    return np.random.default_rng(seed).random(shape, np.float32)


def moved(*arguments):
    cost = stats(*arguments)
    return cost["bytes_fetched"] + cost["bytes_written"]


@pytest.mark.parametrize("storing", [{}, {"layout": "bsgs"}], ids=["dense", "bsgs"])
def test_a_night_of_a_rolling_window_costs_the_step(tmp_path, storing):
    def nights(days):
        path = tmp_path / str(days)
        lake, cells = ndlake.open(path), noise(0, days + 24, 32, 32)
        with lake.commit() as tx:
            tx.write("u", cells[:days], chunks=(1, 32, 32), **storing)
        lake.set_retention(keep_last=2)
        costs = []
        for day in range(days, days + 24):
            lake = ndlake.open(path)
            with lake.commit() as tx:
                tx["u"].append(cells[day : day + 1])
                tx.drop("d0", keep_last=days, group="u")
            costs.append(lake.stats()["bytes_written"] + moved("maintain", path, "--grace", 0))
        assert same(ndlake.open(path)["u"][...], cells[24:])
        # The reference reader takes a minute for the longer window.
        assert days > 200 or reader.Lake(path).read(25, "u").tobytes() == cells[24:].tobytes()
        # The first expiry splits the one file of the first write.
        return sum(costs[4:])

    assert nights(2000) < 2.5 * nights(200)


def test_a_window_is_not_merged_into_one_file_that_the_next_night_splits(path):
    lake = ndlake.open(path)
    with lake.commit() as tx:
        tx.create("u", (0, 128, 128), "f4", chunks=(1, 128, 128))
    lake.set_retention(keep_last=2)
    for day in range(104):
        with lake.commit() as tx:
            tx["u"].append(noise(day, 1, 128, 128))
            tx.drop("d0", keep_last=100, group="u")
        if day >= 102:
            cost = moved("maintain", path, "--grace", 0)
    lake.refresh()
    assert cost < lake["u"].usage()["stored_bytes"] / 3
    assert same(lake["u"][...], np.concatenate([noise(day, 1, 128, 128) for day in range(4, 104)]))


def test_a_name_that_is_missing_costs_little_of_a_large_catalog(path):
    ndlake.open(path).save({f"g{n // 100}/t{n}": n for n in range(20_000)})
    whole = ndlake.open(path).usage()["metadata_bytes"]
    lake = ndlake.open(path)
    pytest.raises(ndlake.NotFoundError, lambda: lake["new"])
    assert lake.stats()["bytes_fetched"] < whole / 2


def test_a_small_group_costs_little_of_a_wide_commit(path):
    ndlake.open(path).save({"small/w": np.arange(9)} | {f"t{n}": np.arange(2) + n for n in range(20_000)})
    lake = ndlake.open(path)
    before = lake.stats()["bytes_fetched"]
    assert same(lake.load("small")["w"], np.arange(9))
    assert lake.stats()["bytes_fetched"] - before < lake.usage()["metadata_bytes"] / 4


def test_a_night_of_an_archive_does_not_read_its_settled_years(tmp_path):
    def nights(days):
        path = tmp_path / str(days)
        lake = ndlake.open(path)
        with lake.commit() as tx:
            for name in "abc":
                tx.write(name, noise(0, days, 256), chunks=(1, 256))
        # The first expiry splits the one metadata file of the first write.
        lake.append({name: noise(9, 1, 256) for name in "abc"})
        lake.expire(keep_last=1)
        lake.maintain(grace=0)
        stats("info", path)
        costs = dict.fromkeys(["expire", "compact", "vacuum", "info"], 0)
        for night in range(6):
            lake.append({name: noise(night, 1, 256) for name in "abc"})
            for job, flags in zip(costs, [("--keep-last", 3), (), ("--grace", 0), ()], strict=True):
                costs[job] += moved(job, path, *flags)
        remembered = report("info", path)
        shutil.rmtree(path / "_ndlake")
        assert report("info", path) == remembered
        return costs

    short, long = nights(1000), nights(10_000)
    assert all(long[job] < 2.5 * short[job] for job in short), (short, long)


def drifting(share):
    """States of two chunks, each with new values in a `share` of the cells."""
    random, cells = np.random.default_rng(0), noise(1, 2, 8192)
    while True:
        cells = np.where(random.random(cells.shape) < share, random.random(cells.shape, np.float32), cells)
        yield cells


@pytest.mark.parametrize("share, expires", [(1, False), (0.2, False), (0.2, True), (0.01, True)])
def test_a_night_does_not_rewrite_the_history_of_its_chunks(path, share, expires):
    lake, states = ndlake.open(path), list(itertools.islice(drifting(share), 212))
    written = []
    for number, cells in enumerate(states, 1):
        with lake.commit() as tx:
            tx.write("x", cells, chunks=(1, 8192))
        if number == 200 and expires:
            lake.set_retention(keep_last=200)
        if number >= 200:
            before = set(Path(path).glob("kind=ftsf/*"))
            lake.maintain(grace=0)
            written.append(sum(file.stat().st_size for file in set(Path(path).glob("kind=ftsf/*")) - before))
    # The first run encodes the history, and the second cuts it by age.
    assert np.mean(written[2:]) < lake.usage()["data_bytes"] / 4, written
    assert all(same(lake.at(number)["x"][...], states[number - 1]) for number in range(13, 213, 3))


def test_nightly_compaction_stores_about_as_little_as_a_single_one(tmp_path):
    nightly, once = ndlake.open(tmp_path / "nightly"), ndlake.open(tmp_path / "once")
    for cells in itertools.islice(drifting(0.2), 60):
        once.save({"x": cells})
        nightly.save({"x": cells})
        nightly.compact()
    once.compact()
    assert nightly.usage()["data_bytes"] < 1.1 * once.usage()["data_bytes"]


def test_a_restored_state_of_a_long_history_is_stored_whole(path):
    lake, states = ndlake.open(path), list(itertools.islice(drifting(0.01), 80))
    for cells in states:
        lake.save({"x": cells})
    lake.compact()
    assert lake.at(40)["x"].usage()["max_chain"] > 1
    run("restore", path, "--version", 40)
    lake.compact()
    assert lake["x"].usage()["max_chain"] == 0
    assert all(same(lake.at(number)["x"][...], cells) for number, cells in enumerate(states, 1))


def test_expiring_a_page_of_a_large_write_does_not_read_its_other_pages(path):
    lake = ndlake.open(path, memory_budget=32 << 20)
    with lake.commit() as tx:
        tx.write("x", noise(0, 100_000, 1), chunks=(1, 1))
    lake.maintain()
    with lake.commit() as tx:
        tx["x"][-1] = 7
    assert stats("expire", path, "--keep-last", 1)["bytes_fetched"] < lake.usage()["metadata_bytes"] / 2


def test_one_changed_cell_does_not_rewrite_its_neighbours(path):
    lake = ndlake.open(path)
    counts = scipy.sparse.random_array((20_000, 5000), density=0.01, rng=np.random.default_rng(0)).tocsr()
    lake.save({"x": counts})
    lake.compact()
    size = lake.usage()["data_bytes"]
    for value in range(1, 9):
        with lake.commit() as tx:
            tx["x"][777, value] = value
        assert stats("compact", path)["bytes_written"] < size / 20
    lake = ndlake.open(path)
    assert lake["x"].usage()["max_chain"] == 1 and lake["x"][777, 1:9].tolist() == list(range(1, 9))
    lake.compact(full=True)
    assert lake["x"].usage()["max_chain"] == 0 and lake.verify()["damage"] == []


@pytest.mark.parametrize("every", [1, 7, 60])
def test_shorter_states_of_a_chunk_take_no_cells_however_often_it_is_compacted(path, every):
    lake = ndlake.open(path)
    maps, notes = noise(0, 60, 100, 100), np.array([f"{day} " * 500 for day in range(60)], object)
    for day in range(60):
        one = xr.Dataset({"u": (("time", "y", "x"), maps[day : day + 1]), "note": ("time", notes[day : day + 1])})
        ndlake.xarray.write(one, lake, append_dim="time")
        if (day + 1) % every == 0 or day == 59:
            lake.compact()
    assert lake.usage()["data_bytes"] < 1.1 * sum(lake[name].usage()["stored_bytes"] for name in lake)
    lake.vacuum(grace=0)
    plain = reader.Lake(path)
    for days in (1, 2, 17, 59, 60):
        assert same(lake.at(days)["u"][...], maps[:days]) and plain.read(days, "u").tobytes() == maps[:days].tobytes()
        assert lake.at(days)["note"][...].tolist() == notes[:days].tolist()
        assert plain.read(days, "note").tolist() == [note.encode() for note in notes[:days]]
    assert lake.verify()["damage"] == []


def test_searches_of_the_history_read_few_versions(path):
    lake = ndlake.open(path)
    costs = []
    for count in (150, 1500):
        for value in range(len(lake.log()) if lake.exists() else 0, count):
            lake.save({"x": value})
        lake.compact()
        middle = lake.at(count // 2)
        lake.create_branch(f"b{count}", middle.version).save({f"y{count}": 1})
        searches = [
            ("slice", "x", "--as-of", middle.version.time.isoformat()),
            ("log", "-n", 5),
            ("merge", f"b{count}"),
        ]
        costs.append([stats(job, path, *arguments)["requests"] for job, *arguments in searches])
        lake.refresh()
        assert lake.at(middle.version.time).version == middle.version
    assert all(long < 2 * short for short, long in zip(*costs, strict=True)), costs


def test_wide_and_narrow_commits_leave_each_version_in_one_file(path):
    for number in range(60):
        with ndlake.open(path).commit() as tx:
            for name in range(1 if number % 3 else 20):
                tx.write(f"t{name}", np.arange(20) + number, chunks=(1,))
    files = pa.table(deltalake.DeltaTable(path).get_add_actions(flatten=True)).to_pylist()
    spans = sorted((file["min.slot"], file["max.slot"]) for file in files if file["partition.kind"] == "meta")
    assert len(spans) < 30 and all(older[1] < newer[0] for older, newer in itertools.pairwise(spans)), spans


@pytest.mark.parametrize("mishap", ["lost", "corrupt", "stale", "of another lake", "optimized"])
def test_a_wrong_hint_costs_no_data(path, mishap):
    def history(location, steps):
        lake = ndlake.open(location)
        for step in steps:
            with lake.commit() as tx:
                tx.write("x", noise(step // 2, 3000, 4), chunks=(1, 4))
                if step % 3 == 0:
                    tx.copy("x", "copy")
        lake.expire(keep_last=3)
        lake.maintain(grace=0)
        stats("info", location)
        return lake

    hints = Path(path, "_ndlake")
    history(path, range(4))
    shutil.copytree(hints, "old")
    history(path, range(4, 8))
    assert {"ledger", "usage"} <= {file.name for file in hints.iterdir()}
    if mishap == "optimized":
        deltalake.DeltaTable(path).optimize.compact()
    elif mishap == "corrupt":
        for file in hints.iterdir():
            file.write_bytes(file.read_bytes()[:-1])
    else:
        shutil.rmtree(hints)
        if mishap == "of another lake":
            history("other", range(8))
        if mishap != "lost":
            shutil.copytree("old" if mishap == "stale" else "other/_ndlake", hints)

    lake = history(path, range(8, 9))
    for version in (7, 8, 9):
        found = lake.at(version).load()
        assert same(found["x"], noise((version - 1) // 2, 3000, 4)) and same(found["copy"], noise(3, 3000, 4))
    assert lake.verify()["damage"] == [] and lake.compact(full=True)["rows_dropped"] == 0
    assert lake["x"].usage()["chunks"] == 3000
