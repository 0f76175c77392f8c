"""Tensors whose cells stay in their files."""

import json
import os
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import deltalake
import h5py
import harness
import numcodecs
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import reader
import safetensors.numpy
import xarray as xr
import xxhash
import zarr
from conftest import files, report, run, same
from test_open_codec import duck

import ndlake

CELLS = np.random.default_rng(0).normal(280, 9, (21, 60, 70)).astype("f4")
#: The steps of each day's file, and how it is saved.
DAYS = [
    (np.s_[:5], "NETCDF4", {"zlib": True, "shuffle": True, "chunksizes": (2, 60, 70)}),
    (np.s_[5:8], "NETCDF3_64BIT", {}),
    (np.s_[8:15], "NETCDF4", {"zlib": True, "fletcher32": True, "chunksizes": (7, 16, 9)}),
    (np.s_[15:], "NETCDF4", {}),
]


@pytest.fixture
def days(path):
    os.mkdir("archive")
    for number, (steps, kind, encoding) in enumerate(DAYS):
        day = xr.Dataset(
            {"u": (("time", "y", "x"), CELLS[steps]), "depth": (("y", "x"), CELLS[0])},
            {"time": np.arange(21.0)[steps], "y": np.arange(60.0)},
        )
        day = day.transpose("x", "time", "y") if number == 3 else day
        day.to_netcdf(
            f"archive/{number}.nc", format=kind, encoding={"u": encoding}, unlimited_dims=["time"][: number < 3]
        )
    return [f"archive/{number}.nc" for number in range(len(DAYS))]


@pytest.fixture
def lake(path, days):
    run("import", path, *days, "--link", "--append", "time")
    return ndlake.open(path, allow_links=["archive"])


def is_linked(tensor):
    return tensor.usage()["linked_chunks"] == tensor.usage()["chunks"] > 0


def test_files_that_differ_in_format_codec_chunks_and_axis_order_join(lake, path):
    assert is_linked(lake["u"]) and lake["u"].usage()["stored_bytes"] < 0.05 * CELLS.nbytes
    for key in [..., np.s_[3:17, 5], np.s_[::-2, 50:, ::7], np.s_[:, 3, 4], np.s_[[20, 1, 8]]]:
        assert same(lake["u"][key], CELLS[key])
    assert reader.Lake(path, "archive").read(1, "u").tobytes() == CELLS.tobytes()
    dataset = xr.open_dataset(path, engine="ndlake", allow_links=["archive"], chunks={})
    assert same(dataset.u.values, CELLS) and same(pickle.loads(pickle.dumps(lake["u"]))[7], CELLS[7])
    assert same(zarr.open_array(ndlake.zarr.Store(lake), path="u", mode="r")[4:9], CELLS[4:9])
    query = "SELECT max(value), count(*), sum(CAST(value > 290 AS INT)) FROM u WHERE time < 9"
    assert [own[0].as_py() for own in lake.sql(query)] == [CELLS[:9].max(), CELLS[:9].size, (CELLS[:9] > 290).sum()]
    assert lake.sql("SELECT value FROM u ORDER BY value DESC LIMIT 1")[0][0].as_py() == CELLS.max()
    assert lake.sql("SELECT sum(count) FROM chunks('u')")[0][0].as_py() == CELLS.size
    assert lake.verify()["damage"] == [] and "linked" in run("info", path, "u").stdout
    listed = duck(path)("SELECT DISTINCT url FROM ndlake_links WHERE name = 'u' AND version = 1 ORDER BY url")
    assert [row["url"] for row in listed] == [os.path.abspath(f"archive/{number}.nc") for number in range(4)]


def test_appending_one_file_at_a_time_opens_no_other(path, days):
    os.mkdir("away")
    for day in days:
        run("import", path, day, "--link", "--append", "time")
        shutil.move(day, "away")
    os.rename("away", "archive")
    lake = ndlake.open(path, allow_links="archive")
    assert is_linked(lake["u"]) and same(lake["u"][...], CELLS) and same(lake.at(2)["u"][...], CELLS[:8])


def test_stacking_every_kind_of_file(path):
    np.save("0.npy", CELLS[0])
    np.save("1.npy", np.asfortranarray(CELLS[1]).astype(">f4"))
    zarr.create_array("2.zarr", data=CELLS[2], chunks=(16, 16), shards=(32, 48))
    zarr.create_array("3.zarr", data=CELLS[3], chunks=(25, 70), order="F", zarr_format=2)
    partial = zarr.create_array("4.zarr", shape=(60, 70), dtype="f4", chunks=(30, 35), fill_value=7)
    partial[:30] = CELLS[4, :30]
    run("import", path, "0.npy", "1.npy", "2.zarr", "3.zarr", "4.zarr", "--link", "--stack", "t", "--prefix", "x")
    lake, expected = ndlake.open(path, allow_links=["."]), np.stack([*CELLS[:4], partial[...]])
    assert is_linked(lake["x"]) and same(lake["x"][...], expected) and same(lake["x"][:, 40, 3:], expected[:, 40, 3:])
    assert reader.Lake(path, ".").read(1, "x").tobytes() == expected.tobytes()


def test_what_is_tiny_or_cannot_be_linked_is_copied(path):
    safetensors.numpy.save_file({"weight": CELLS, "bias": CELLS[0, 0]}, "model.safetensors")
    np.savez_compressed("packed.npz", packed=CELLS)
    with h5py.File("other.h5", "w") as file:
        file["names"] = np.array(["a name"] * 2000, "S6")
        file.create_dataset("scaled", data=np.arange(5000), scaleoffset=0)
    said = run("import", path, "model.safetensors", "packed.npz", "other.h5", "--link").stderr
    assert [name for name in ("weight", "bias", "packed", "names", "scaled") if f'"{name}"' in said] == [
        "packed",
        "names",
        "scaled",
    ]
    lake = ndlake.open(path)
    assert same(lake["bias"][...], CELLS[0, 0]) and same(lake["packed"][...], CELLS) and lake["scaled"][77] == 77
    assert is_linked(lake["weight"]) and same(ndlake.open(path, allow_links=["."])["weight"][...], CELLS)
    assert (
        "no codec, tolerance" in run("import", path, "model.safetensors", "--link", "--tolerance", 1, status=1).stderr
    )


@pytest.mark.parametrize("order", "CF")
def test_a_read_of_bare_cells_fetches_little_more_than_them(order, path):
    cells = np.asarray(np.random.default_rng(0).random((64, 256, 512), "f4"), order=order)
    np.save("x.npy", cells)
    for name, chunks in (("own", []), ("across", ["--chunks", "64,32,32"])):
        run("import", path, "x.npy", "--link", "--prefix", name, *chunks)
        lake = ndlake.open(path, allow_links=["x.npy"])
        assert same(lake[f"{name}/x"][:, 7, 9], cells[:, 7, 9]) and lake.stats()["payload_bytes"] < 1 << 16
        assert same(lake[f"{name}/x"][...], cells)


def test_a_chunk_of_a_file_that_many_chunks_share_is_fetched_once(path):
    with h5py.File("in.h5", "w") as file:
        stored = file.create_dataset("x", data=CELLS, chunks=(21, 20, 35), compression="gzip").id.get_storage_size()
    run("import", path, "in.h5", "--link", "--chunks", "1,60,70")
    lake = ndlake.open(path, allow_links=["in.h5"])
    assert same(lake["x"][...], CELLS) and lake.stats()["payload_bytes"] < 2.1 * stored


def test_writes_on_top_and_maintenance_leave_the_files_alone(lake, path, days):
    def state():
        return {name: (Path(name).read_bytes(), os.stat(name).st_mtime_ns) for name in days}

    before, newer = state(), CELLS.copy()
    for value in range(3):
        with lake.commit() as tx:
            tx["u"][9, 5, value] = newer[9, 5, value] = value
    assert [change["cells_changed"] for change in lake.diff(1)] == [3]
    # Neither replacing whole chunks nor maintenance follows a link.
    closed = ndlake.open(path)
    with closed.commit() as tx:
        tx["u"][:5] = newer[:5] = 1
    closed.compact()
    assert same(lake.at(1)["u"][...], CELLS) and closed.compact()["files_removed"] == 0
    closed.expire(keep_last=1)
    assert closed.vacuum(grace=0)["files_deleted"] > 0
    lake.refresh()
    assert same(lake["u"][...], newer) and lake.verify()["damage"] == [] and state() == before
    with lake.commit() as tx:
        tx.drop("time", slice(5))
        tx.copy("u", "v")
    assert same(lake["v"][:, 7], newer[5:, 7]) and lake["v"].usage()["linked_chunks"] == 3
    shutil.rmtree("archive")
    assert same(lake.at(5)["u"][:10], newer[:10])


def test_vacuum_keeps_linked_files_in_the_lakes_own_folder(path):
    ndlake.open(path).save({"a": 1})
    names = [f"{path}/{name}" for name in ("x.npy", "kind=ftsf/y.npy")]
    for name in names:
        np.save(name, CELLS)
        os.utime(name, (0, 0))
    run("import", path, *names, "--link")
    lake = ndlake.open(path, allow_links=[path])
    lake.vacuum(grace=0)
    assert same(lake["x"][...], CELLS) and same(lake["y"][...], CELLS)
    run("rm", path, "x", "y")
    run("expire", path, "--keep-last", 1)
    lake.vacuum(grace=0)
    assert all(same(np.load(name), CELLS) for name in names)


@pytest.mark.parametrize("executor", [None, ThreadPoolExecutor(2)], ids=["here", "tasks"])
def test_materializing_changes_no_version(executor, lake, path):
    newer = CELLS.copy()
    with lake.commit() as tx:
        tx["u"][9, 5] = newer[9, 5] = 0
    before, log = files(path), lake.log()
    assert "allowed prefix" in run("compact", path, "--materialize", status=1).stderr and files(path) == before
    assert lake.compact(materialize=True, dry_run=True)["bytes_added"] > CELLS.nbytes / 2
    lake.compact(materialize=True, executor=executor)
    shutil.rmtree("archive")
    lake = ndlake.open(path)
    assert lake.log() == log and same(lake.at(1)["u"][...], CELLS) and same(lake["u"][...], newer)
    assert lake.verify()["damage"] == [] and reader.Lake(path).read(2, "u").tobytes() == newer.tobytes()
    assert lake.sql("SELECT min(value) FROM u")[0][0].as_py() == 0 and lake.compact()["chunks_recoded"] == 0


def test_linking_a_file_again_stores_nothing_unless_it_has_changed(path):
    np.save("x.npy", CELLS)
    assert [report("import", path, "x.npy", "--link")["tensors_changed"] for _ in range(2)] == [1, 0]
    np.save("x.npy", -CELLS)
    run("import", path, "x.npy", "--link")
    lake = ndlake.open(path, allow_links=["."])
    assert same(lake["x"][...], -CELLS) and [damage["versions"] for damage in lake.verify()["damage"]] == [[1, 2]]


SPOILERS = {
    "changed": lambda content: content[:-9] + b"different",
    "longer": lambda content: content + b"\0",
    "truncated": lambda content: content[:200],
    "empty": lambda content: b"",
    "missing": None,
}


@pytest.mark.parametrize("how", SPOILERS)
def test_a_file_that_is_not_as_it_was_is_an_error_that_names_it(how, location, days):
    archive = f"{location}-archive"
    for day in days:
        harness.put(archive, day, Path(day).read_bytes())
    run("import", "linked", f"{archive}/archive/*.nc", "--link", "--append", "time")
    lake = ndlake.open("linked", allow_links=[archive])
    assert same(lake["u"][...], CELLS)
    if SPOILERS[how]:
        harness.put(archive, days[2], SPOILERS[how](Path(days[2]).read_bytes()))
    else:
        harness.remove(archive, days[2])
    for read in (
        lambda: lake["u"][9, 3, 3],
        lambda: lake.sql("SELECT sum(value) FROM u"),
        lambda: lake.compact(materialize=True),
    ):
        with pytest.raises(ndlake.DamagedError, match=rf'2\.nc" {"is missing" if how == "missing" else "has changed"}'):
            read()
    assert same(lake["u"][:8], CELLS[:8]) and same(lake["u"][15:], CELLS[15:])
    assert "2.nc" in run("verify", "linked", "--allow-links", archive, status=1).stdout


def test_a_corrupt_chunk_is_an_error_though_the_stamp_agrees(lake, days):
    with h5py.File(days[0]) as file:
        start = file["u"].id.get_chunk_info(0).byte_offset
    times = os.stat(days[0])
    with open(days[0], "r+b") as file:
        file.seek(start + 999)
        file.write(b"rot")
    os.utime(days[0], ns=(times.st_atime_ns, times.st_mtime_ns))
    with pytest.raises(ndlake.DamagedError, match=rf'0\.nc" at byte {start}'):
        lake["u"][0]


@pytest.mark.parametrize(
    "allowed", [[], ["arch"], ["archive2"], ["archive/inner"], ["archive/../lake"], ["s3://ndlake-test"]]
)
def test_a_link_outside_the_allowed_prefixes_is_refused(allowed, lake, path):
    flags = [word for prefix in allowed for word in ("--allow-links", prefix)]
    for command in (
        ["slice", path, "u", "0,0"],
        ["sql", path, "SELECT max(value) FROM u"],
        ["verify", path],
        ["export", path, "-o", "out.nc"],
    ):
        assert '.nc" is under no allowed prefix' in run(*command, *flags, status=1).stderr
    assert ndlake.open(path, allow_links=allowed)["time"][20] == 20


def test_symbolic_links_are_resolved_on_both_sides(lake, path, days):
    os.symlink("archive", "alias")
    assert same(ndlake.open(path, allow_links=["alias"])["u"][0], CELLS[0])
    os.rename(days[0], "secret.nc")
    os.symlink("../secret.nc", days[0])
    with pytest.raises(ndlake.InvalidError, match="leads to .*secret.nc.* no allowed prefix"):
        lake["u"][0]
    os.remove(days[0])
    os.mkfifo(days[0])
    with pytest.raises(ndlake.StorageError, match="not a regular file"):
        lake["u"][0]


def forge(path, url):
    """Points every link to `url`, with valid checksums."""
    rows = [row | {"kind": "ftsf" if row["tensor_id"] else "meta"} for row in reader.Lake(path).rows.values()]
    for row in (row for row in rows if row.get("codec") == "link"):
        pieces = json.loads(row["chunk"])
        for piece in pieces:
            piece["file"]["url"] = url
        row["chunk"] = json.dumps(pieces).encode()
        header = {
            name: xxhash.xxh3_64_intdigest(row["chunk"]) if name == "checksum" else row[name] for name in reader.HEADER
        }
        row["checksum"] = int.from_bytes(xxhash.xxh3_64_digest(reader.canonical(header)), signed=True)
    schema = pa.schema(deltalake.DeltaTable(path).schema().to_arrow())
    deltalake.write_deltalake(path, pa.Table.from_pylist(rows, schema), mode="overwrite")


def test_a_forged_link_reaches_no_other_file_or_host(path):
    os.mkdir("open")
    np.save("secret.npy", CELLS)
    run("import", path, "secret.npy", "--link")
    here, seen = os.getcwd(), []
    with harness.proxy(lambda method, target: seen.append(target) or 404) as endpoint:
        options = {"allow_links": ["open", "s3://bucket/open"], "storage_options": {"endpoint": endpoint}}
        for url in [
            *(f"{start}/open/../secret.npy" for start in (here, f"file://{here}", ".", "s3://bucket")),
            *("open/x.npy", f"{here}/open/none/../../secret.npy", "s3://bucket/opener/x", "s3://bucket2/open/x"),
            *(f"{endpoint}/bucket/open/x", "s3://bucket/open/..\\x", "", "s3:/é"),
        ]:
            forge(path, url)
            with pytest.raises(ndlake.InvalidError, match="no allowed prefix"):
                ndlake.open(path, **options)["secret"][0]
        assert seen == []
        forge(path, "s3://bucket/open/x")
        with pytest.raises(ndlake.DamagedError, match="missing"):
            ndlake.open(path, **options)["secret"][0]
    assert seen == ["/bucket/open/x"]


def test_a_prefix_with_its_own_options_gets_none_of_the_lakes(s3, path):
    np.save("x.npy", CELLS)
    harness.put(s3, "archive/x.npy", Path("x.npy").read_bytes())
    of_lake, of_files = [], []
    with (
        harness.proxy(lambda _, target: of_lake.append(target)) as first,
        harness.proxy(lambda _, target: of_files.append(target)) as second,
    ):
        lake = ndlake.open(
            f"{s3}/lake", storage_options={"endpoint": first}, allow_links={f"{s3}/archive": {"endpoint": second}}
        )
        with lake.commit() as tx:
            tx.import_files(f"{s3}/archive/x.npy", link=True)
        assert same(lake["x"][3], CELLS[3])
    assert all("lake" in target.rpartition(s3[-32:])[2] for target in of_lake)
    assert len(of_files) == 2 and all(target.endswith("archive/x.npy") for target in of_files)


def test_linking_reads_only_the_ends_of_files_on_an_object_store(s3, path):
    cells = np.random.default_rng(0).random((6, 700, 700), "f4")
    for day in range(6):
        xr.Dataset({"u": (("time", "y", "x"), cells[day : day + 1])}, {"time": [day], "y": range(700)}).to_netcdf(
            "day.nc", encoding={"u": {"zlib": day % 2}}
        )
        harness.put(s3, f"{day}.nc", Path("day.nc").read_bytes())
    asked = []

    def note(request, size):
        asked.append(request.headers.get("Range"))
        return request.rfile.read(size)

    with harness.proxy(lambda *_: None, receive=note) as endpoint:
        lake = ndlake.open(path, storage_options={"endpoint": endpoint}, allow_links=[s3])
        with lake.commit() as tx:
            tx.import_files(f"{s3}/?.nc", link=True, append="time")
        ranges = [tuple(map(int, text[6:].split("-"))) for text in asked if text]
        assert len(asked) <= 1 + 3 * 6 and sum(last - first for first, last in ranges) < 0.05 * cells.nbytes
        assert same(lake["u"][:, 9], cells[:, 9])


def test_a_moved_archive_is_pointed_to_again_in_every_version(lake, path, days, s3):
    with lake.commit() as tx:
        tx["u"][0, 0, 0] = 0
    log = lake.log()
    shutil.copytree("archive", "copy", copy_function=shutil.copy)
    os.rename("archive", "moved")
    os.rename("moved/3.nc", "3.nc")
    before = files(path)
    for old, new, cause in (
        ("archive", "moved", '3.nc" is missing'),
        ("archive", "copy", "--copied"),
        ("other", "moved", "no link"),
    ):
        assert cause in run("relink", path, old, new, status=1).stderr and files(path) == before
    os.rename("3.nc", "moved/3.nc")
    assert report("relink", path, "archive", "moved") == {"chunks": 5}
    assert same(ndlake.open(path, allow_links=["moved"]).at(1)["u"][...], CELLS)
    for day in days:
        harness.put(s3, day, Path("copy", day[-4:]).read_bytes())
    lake = ndlake.open(path, allow_links=[s3])
    assert lake.relink("moved", f"{s3}/archive", copied=True) == 5
    assert same(lake.at(1)["u"][...], CELLS) and lake["u"][0, 0, 0] == 0 and lake.log() == log
    assert lake.verify()["damage"] == []


def test_cells_that_were_never_written_are_what_h5py_reads(path):
    with h5py.File("in.h5", "w", userblock_size=512) as file:
        file.create_dataset("unwritten", (40, 64), "f4", fillvalue=3)
        file.create_dataset("never", (40, 64), "f4", fillvalue=3, chunks=(8, 8), fill_time="never")[:8] = 1
        file["written"] = CELLS
    run("import", path, "in.h5", "--link")
    with h5py.File("in.h5") as file:
        assert all(same(ndlake.open(path, allow_links=["."])[name][...], file[name][...]) for name in file)


def test_steps_that_move_by_part_of_a_chunk_stay_linked(path, days):
    run("import", path, *days[::2], "--link", "--append", "time")
    run("import", path, days[1], "--link", "--insert", "time")
    run("import", path, days[3], "--link", "--append", "time", "--keep-last", 18)
    lake, expected = ndlake.open(path, allow_links=["archive"]), CELLS[3:].copy()
    assert is_linked(lake["u"]) and same(lake["u"][...], expected) and same(lake.at(2)["u"][...], CELLS[:15])
    with lake.commit() as tx:
        tx["u"][0, 0] = expected[0, 0] = 0
        tx.drop("time", [2, 9, 10])
    assert same(lake["u"][...], np.delete(expected, [2, 9, 10], 0)) and lake["u"].usage()["linked_chunks"] == 2
    assert lake.verify()["damage"] == []


def test_an_append_says_when_it_copies(path, days):
    run("import", path, days[0])
    assert "copied and not linked" in run("import", path, days[1], "--link", "--append", "time").stderr
    run("rechunk", path, "u", "--codec", "raw")
    assert "has a codec" in run("import", path, days[2], "--link", "--append", "time").stderr
    assert same(ndlake.open(path)["u"][...], CELLS[:15])


def test_an_export_does_not_replace_what_it_links_to(path):
    np.save("a.npy", CELLS)
    zarr.create_array("b.zarr", data=CELLS)
    run("import", path, "a.npy", "b.zarr", "--link")
    lake = ndlake.open(path, allow_links=["."])
    for export in (lambda: lake["a"].export("a.npy", 0), lambda: lake.export("b.zarr")):
        with pytest.raises(ndlake.InvalidError, match="which the output would replace"):
            export()
    for _ in range(2):
        lake["a"].export("c.npy")
    assert same(lake["a"][...], CELLS) and same(lake["b"][...], CELLS)


def test_an_open_tensor_follows_what_another_process_does_to_its_links(lake, path):
    tensor = lake["u"]
    assert same(tensor[0], CELLS[0])
    os.makedirs("archive/old")
    for file in Path("archive").glob("*.nc"):
        shutil.move(file, "archive/old")
    run("relink", path, "archive", "archive/old")
    assert same(tensor[0], CELLS[0])
    run("compact", path, "--materialize", "--allow-links", "archive")
    shutil.rmtree("archive")
    assert same(tensor[...], CELLS)


def test_a_file_that_was_linked_again_moves_and_its_old_links_stay_errors(path):
    os.mkdir("old")
    for sign in (1, -1):
        np.save("old/x.npy", sign * CELLS)
        run("import", path, "old/x.npy", "--link")
    shutil.copytree("old", "new", copy_function=shutil.copy)
    run("relink", path, "old", "new", "--copied")
    lake = ndlake.open(path, allow_links=["new"])
    assert same(lake["x"][...], -CELLS) and [damage["versions"] for damage in lake.verify()["damage"]] == [[1]]


def test_a_name_that_looks_like_a_pattern_is_that_file(location):
    for name in ("a[1].npy", "a1.npy"):
        np.save(name, CELLS[0])
        harness.put(f"{location}-files", name, Path(name).read_bytes())
    run("import", "linked", f"{location}-files/a[1].npy", "--link")
    assert ndlake.open("linked").keys() == ["a[1]"]


def test_a_zarr_array_with_an_unknown_codec_is_skipped(path):
    group = zarr.open_group("in.zarr", mode="w", zarr_format=2)
    group.create_array("known", data=CELLS)
    group.create_array("other", data=CELLS, compressors=numcodecs.JenkinsLookup3())
    assert 'skipped "other"' in run("import", path, "in.zarr", "--link").stderr and ndlake.open(path).keys() == [
        "known"
    ]


def test_many_files_make_one_data_file(path):
    for day in range(12):
        xr.Dataset({"u": (("time", "y", "x"), CELLS[day : day + 1])}, {"time": [day]}).to_netcdf(f"{day:02}.nc")
    run("import", path, "*.nc", "--link", "--append", "time")
    (file,) = Path(path).glob("kind=ftsf/*")
    assert sorted(pq.read_table(file)["codec"].to_pylist()).count("link") == 12 == pq.read_metadata(file).num_rows - 1


def test_many_small_chunks_share_few_rows(path):
    cells = np.arange(2**22, dtype="i4").reshape(2048, 2048)
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("x", data=cells, chunks=(8, 16))
    run("import", path, "in.h5", "--link", "--memory", "8MiB")
    lake = ndlake.open(path, allow_links=["."])
    assert is_linked(lake["x"]) and lake["x"].usage()["chunks"] == 128 and same(lake["x"][...], cells)
    assert "memory budget" in run("import", path, "in.h5", "--link", "--memory", "1MiB", status=1).stderr
