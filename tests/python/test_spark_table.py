"""Reading by a table's name over Spark Connect: `read_table` and the views. CI runs this on Spark 3.5 too."""

import contextlib
import math
import os
import re
import shutil
import uuid
from datetime import timedelta
from pathlib import Path

import harness
import ml_dtypes
import numpy as np
import pyarrow.parquet as pq
import pytest
import samples
import spark_server
from conftest import run
from spark_cluster import setting
from spark_settings import QUICK_PLANS

import ndlake

STORAGES = {
    "auto": {"layout": "ftsf", "chunks": (4, 40)},
    "raw": {"layout": "ftsf", "chunks": (5, 25), "codec": "raw"},
    "open": {"layout": "ftsf", "chunks": (4, 30), "codec": "open"},
    "bsgs": {"layout": "bsgs", "chunks": (4, 30)},
    "csf": {"layout": "csf", "axis_order": (1, 0)},
}
NARROW = [ml_dtypes.float8_e4m3fnuz, ml_dtypes.float8_e5m2fnuz, ml_dtypes.float8_e8m0fnu, ml_dtypes.float4_e2m1fn]
DTYPES = [*samples.DTYPES, *map(np.dtype, NARROW)]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("spark")
    with harness.reserved_port() as port, spark_server.connect(folder, port) as (spark, workers):
        ndlake.spark.register(spark)
        yield spark, workers


@pytest.fixture
def spark(server):
    return server[0]


@contextlib.contextmanager
def failing(spark, message):
    """Expects a job to fail. If two adaptive stages fail together, Spark 3.5 tells a remote client of neither."""
    with setting(spark, "spark.sql.adaptive.enabled", "false"), pytest.raises(Exception, match=message):
        yield


def copied(spark, path, using="delta"):
    """Copies a lake's rows into a new table of the catalog, and returns its name."""
    name = f"t{uuid.uuid4().hex}"
    spark.sql(f"CREATE TABLE {name} USING {using} AS SELECT * FROM delta.`{path}`")
    return name


def registered(spark, path):
    name = f"t{uuid.uuid4().hex}"
    spark.sql(f"CREATE TABLE {name} USING delta LOCATION '{path}'")
    return name


def printed(path, table, tensor, *flags):
    """The name of a view, and the statement that creates it."""
    name = f"v{uuid.uuid4().hex}"
    arguments = ["--dialect", "spark", "--table", table, "--tensor", tensor, "--name", name, *flags]
    return name, run("views", path, *arguments).stdout


def view(spark, path, table, tensor, *flags):
    name, statement = printed(path, table, tensor, *flags)
    spark.sql(statement)
    return spark.table(name)


def plain(value):
    """A value of Spark or NumPy in a form that tells -0.0 from 0.0, and takes all NaNs for equal."""
    if isinstance(value, tuple | complex):
        return tuple(map(plain, (value.real, value.imag) if isinstance(value, complex) else value))
    return repr(value) if isinstance(value, float) else bytes(value) if isinstance(value, bytearray) else value


def rows_of(frame):
    return sorted((plain(tuple(row)) for row in frame.collect()), key=str)


def expected_rows(lake, query):
    return sorted((plain(tuple(row.values())) for row in lake.sql(query).to_pylist()), key=str)


def some_cells(random, dtype, shape):
    if dtype == "O":
        return random.choice(np.array(["", "a", "é;'\\\t\n${x}", "NaN", "x" * 300], object), shape)
    if dtype.kind in "mM":
        ticks = random.integers(-(10**5), 10**5, shape) * (10**12 if dtype.kind == "M" else 1)
        return np.where(random.random(shape) < 0.1, np.iinfo("i8").min, ticks).view(dtype)
    cells = samples.noise(random, dtype, shape)
    return (cells.view("u1") & 15).view(dtype) if dtype == ml_dtypes.float4_e2m1fn else cells


def as_decoded(cells):
    """The values that a group's table has for cells, in C order."""
    if cells.dtype.kind in "mM":
        return cells.astype(f"{cells.dtype.kind}8[us]").ravel().tolist()
    if "float" not in cells.dtype.name:
        return cells.ravel().tolist()
    with np.errstate(invalid="ignore"):
        return [None if math.isnan(value) else value for value in cells.astype("f8").ravel().tolist()]


def build_groups(path):
    """Writes three versions of the groups `coded` and `listed`, with every dtype in each of their storages.

    The second group needs no decoder. Returns the arrays of each version, by group and name.
    """
    random, lake, states = np.random.default_rng(0), ndlake.open(path), {}
    arrays = {"coded": {}, "listed": {}}
    for storage in STORAGES:
        group = arrays["coded" if storage in ("auto", "raw") else "listed"]
        for dtype in DTYPES + [np.dtype("O")] * (storage in ("auto", "open")):
            cells = group[f"{storage}_{re.sub('[^a-z0-9]', '', dtype.name)}"] = some_cells(random, dtype, (9, 40))
            cells[4:8] = "" if dtype == "O" else np.zeros((), f"V{dtype.itemsize}").view(dtype)
        if storage in ("auto", "open"):
            group[f"{storage}_bytes"] = np.frompyfunc(str.encode, 1, 1)(group[f"{storage}_object"])
    for version in (1, 2, 3):
        with lake.commit() as tx:
            for group, members in arrays.items():
                for name, cells in members.items():
                    if version > 1:
                        cells[version, :3] = cells[8, 5:8]
                        cells[0, version] = cells[5, 0]
                    tx.write(f"{group}/{name}", cells, dims=["y", "x"], **STORAGES[name.split("_")[0]])
        states[version] = {group: {name: cells.copy() for name, cells in own.items()} for group, own in arrays.items()}
    assert lake["coded/auto_float64"].usage()["max_chain"] and lake["listed/csf_float64"].usage()["max_chain"]
    return states


def check_group(frame, arrays):
    rows = sorted(frame.collect(), key=lambda row: (row.y, row.x))
    assert [(row.y, row.x) for row in rows] == list(np.ndindex(9, 40)) and len(frame.columns) == 2 + len(arrays)
    for name, cells in arrays.items():
        assert [plain(row[name]) for row in rows] == [plain(value) for value in as_decoded(cells)], name


@pytest.fixture
def quick_plans(spark):
    """For views of a hundred tensors, which take longer to plan than to read. The other tests keep Spark's defaults."""
    with contextlib.ExitStack() as stack:
        for name, value in (QUICK_PLANS | {"spark.sql.constraintPropagation.enabled": "false"}).items():
            stack.enter_context(setting(spark, name, value))
        yield


@pytest.mark.usefixtures("quick_plans")
@pytest.mark.parametrize("is_compacted", [False, pytest.param(True, marks=pytest.mark.newest_spark)])
def test_every_dtype_codec_and_layout_in_a_copy_of_the_rows(is_compacted, spark, path):
    """Reads the version that is made of deltas, which covers whole rows too."""
    states = build_groups(path)
    if is_compacted:
        assert ndlake.open(path).compact()["chunks_recoded"] > 0
    table = copied(spark, path)
    version, pin = (1, ("--version", "1")) if is_compacted else (3, ())
    views = {group: printed(path, table, group, *pin) for group in states[version]}
    shutil.rmtree(path)

    for group, (name, statement) in views.items():
        assert ("TRANSFORM(" in statement) == (group == "coded") and "TEMP" not in statement
        spark.sql(statement)
        check_group(spark.table(name), states[version][group])
        check_group(ndlake.spark.read_table(spark, table, group, version=version), states[version][group])


@pytest.fixture
def weather(path):
    """A packed variable with labels, and one that lacks a dimension."""
    lake, packed = ndlake.open(path), np.arange(240, dtype="i2").reshape(6, 5, 8)
    packed[:, 1, ::2] = -999
    with lake.commit() as tx:
        attrs = {"scale_factor": np.float32(0.1), "add_offset": np.float32(3), "_FillValue": -999, "valid_max": 230}
        tx.write("o'cean/sst", packed, dims=["time", "lat", "Value"], chunks=(2, 2, 3), attrs=attrs)
        tx.write("o'cean/time", np.arange(6) / 4, dims=["time"], attrs={"units": "days since 2024-01-01"})
        tx.write("o'cean/lat", np.float32([50.1, -3, 2.5, 7, 8]), dims=["lat"])
        tx.write("o'cean/flag", np.int8([-1, *range(7)]), dims=["Value"], attrs={"_Unsigned": "true"})
    return lake


def test_read_table_has_the_options_and_results_of_read(spark, weather, path):
    first = weather.head().version
    with weather.commit() as tx:
        tx["o'cean/sst"][1, 2] = 5
        tx.write("counts", np.eye(200, dtype="u8")[:, ::-1], layout="csf", axis_order=(1, 0))
    weather.create_tag("first", 1)
    table = copied(spark, path, using="parquet")
    spark.conf.set("spark.sql.session.timeZone", "UTC")
    for tensor, options, count in [
        ("o'cean", {"partitionBytes": 200, "version": "first"}, 240),
        ("o'cean", {"variables": ["sst"], "slice": "time=2024-01-02,lat=2:7", "rows": "vectors"}, 2),
        ("o'cean/sst", {"slice": "1,::-2", "timestampAsOf": first.time.replace(tzinfo=None)}, 24),
        ("o'cean/sst", {"slice": "1", "rows": "chunks"}, 9),
        ("counts", {"slice": "10:20", "rows": "vectors"}, 10),
        ("counts", {"slice": "0,:5"}, 0),
    ]:
        through_table = ndlake.spark.read_table(spark, table, tensor, **options)
        direct = ndlake.spark.read(spark, path, tensor, **options)
        assert through_table.schema == direct.schema and rows_of(through_table) == rows_of(direct), options
        assert len(rows_of(direct)) == count
    assert rows_of(ndlake.spark.read(spark, path, "o'cean")) == expected_rows(
        weather, "SELECT * FROM dataset('o''cean')"
    )
    assert ndlake.spark.read(spark, path, "o'cean/sst").columns == ["time", "lat", "Value_2", "value"]

    with pytest.raises(ndlake.InvalidError, match="'verison'.*did you mean version"):
        ndlake.spark.read_table(spark, table, "counts", verison=1)
    with pytest.raises(ndlake.NotFoundError, match="did you mean"):
        ndlake.spark.read_table(spark, spark.table(table), "Counts")
    with pytest.raises(ndlake.NotFoundError, match="lacks the column"):
        ndlake.spark.read_table(spark, spark.range(1), "counts")


def test_only_the_files_of_the_selected_chunks_are_read(spark, path):
    lake, cells = ndlake.open(path), np.random.default_rng(0).random((6, 20_000))
    for step in range(6):
        before = set(os.listdir(f"{path}/kind=ftsf")) if step else set()
        with lake.commit() as tx:
            if not step:
                tx.create("x", cells.shape, "f8", chunks=(1, 20_000))
            tx["x"][step] = cells[step]
        if step == 3:
            (wanted,) = set(os.listdir(f"{path}/kind=ftsf")) - before
    lake.save({"x": np.where(np.arange(6)[:, None] == 3, 1 - cells, cells)})
    table = registered(spark, path)
    for name in set(os.listdir(f"{path}/kind=ftsf")) - {wanted}:
        os.remove(f"{path}/kind=ftsf/{name}")
    (row,) = ndlake.spark.read_table(spark, table, "x", slice="3", version=6, rows="vectors").collect()
    assert row.d0 == 3 and row.value == cells[3].tolist()


@pytest.mark.parametrize("codec", ["auto", "open"])
def test_only_the_pages_of_the_selected_chunks_are_read(spark, path, codec):
    """One file has all chunks. Some pages of other chunks are overwritten with zeros, which no reader would take."""
    cells = np.random.default_rng(0).integers(0, 2**62, (5, 8 * 20_000))
    with ndlake.open(path).commit() as tx:
        tx.write("x", cells, chunks=(1, 20_000), codec=codec)
    table = registered(spark, path)
    (file,) = Path(path).glob("kind=ftsf/*.parquet")
    payload = pq.read_table(file)
    assert payload.num_rows == 40 and pq.read_metadata(file).num_row_groups == 1
    columns = pq.read_metadata(file).row_group(0).to_dict()["columns"]
    column = max(columns, key=lambda column: column["total_compressed_size"])
    row_bytes = column["total_compressed_size"] / 40
    with file.open("r+b") as opened:
        for row, origin in enumerate(payload["origin"].to_pylist()):
            if 4 * 20_000 <= origin[1] < 7 * 20_000:
                opened.seek(column["data_page_offset"] + int((row + 0.25) * row_bytes))
                opened.write(bytes(int(row_bytes)))

    found = ndlake.spark.read_table(spark, table, "x", slice=":,19999:20001", rows="vectors").orderBy("d0").collect()
    assert [row.value for row in found] == cells[:, 19_999:20_001].tolist()
    with failing(spark, "FAILED_READ_FILE|error while reading"):
        ndlake.spark.read_table(spark, table, "x", slice=":,100000").collect()


def test_a_frame_outlasts_a_compaction_and_lost_rows_are_an_error(spark, path):
    lake, cells = ndlake.open(path), np.random.default_rng(0).random((2, 20_000))
    with lake.commit() as tx:
        tx.write("x", cells, chunks=(1, 20_000))
    with lake.commit() as tx:
        tx["x"][0, 0] = 5
    table, copy = registered(spark, path), copied(spark, path, using="parquet")
    old = ndlake.spark.read_table(spark, table, "x", version=1, slice=":,0")
    lake.compact()
    assert rows_of(old) == [(0, 0, plain(cells[0, 0].item())), (1, 0, plain(cells[1, 0].item()))]

    is_first = "kind = 'ftsf' AND codec <> 'patch' AND slot = 0"
    name, statement = printed(path, f"{copy}_part", "x")
    spark.sql(f"CREATE VIEW {copy}_part AS SELECT * FROM {copy} WHERE NOT ({is_first})")
    spark.sql(statement)
    with pytest.raises(ndlake.DamagedError, match="missing"):
        ndlake.spark.read_table(spark, f"{copy}_part", "x", version=1)
    with failing(spark, "row of its chain is missing"):
        ndlake.spark.read_table(spark, f"{copy}_part", "x").count()
    with failing(spark, "lost a row"):
        spark.table(name).count()


def test_linked_chunks_are_an_error(spark, path):
    np.save("x.npy", np.arange(3000.0))
    run("import", path, "x.npy", "--link")
    table = registered(spark, path)
    with pytest.raises(ndlake.InvalidError, match="linked"):
        ndlake.spark.read_table(spark, table, "x")
    with failing(spark, "x is linked"):
        view(spark, path, table, "x").count()


def test_a_view_follows_main_until_its_tensor_means_something_else(spark, weather, path):
    table = registered(spark, path)
    name, statement = printed(path, table, "o'cean/sst")
    spark.sql(statement)
    with weather.commit() as tx:
        tx.drop("time", slice(2), group="o'cean")
    steps = {"o'cean/time": np.arange(7, 300), "o'cean/sst": np.ones((293, 5, 8), "i2")}
    weather.append(steps, axis="time")
    assert spark.table(name).columns == ["time", "lat", "Value_2", "value"]
    query = "SELECT * FROM dataset('o''cean', variables => ['sst'])"
    assert rows_of(spark.table(name)) == expected_rows(weather, query)

    with weather.commit() as tx:
        tx["o'cean/sst"].set_attrs({"scale_factor": 2})
    with failing(spark, "other attributes.*print the view again"):
        spark.table(name).where("lat > 0").count()


@pytest.mark.newest_spark
def test_windows_that_have_moved_and_tensors_that_have_expired(spark, path):
    lake, cells = ndlake.open(path), np.arange(1.0, 49).reshape(8, 6)
    storages = {"coded": {}, "listed": {"codec": "open"}, "blocks": {"layout": "bsgs"}}
    with lake.commit() as tx:
        for name, storing in storages.items():
            tx.write(name, cells, chunks=(2, 3), dims=["y", "x"], **storing)
    with lake.commit() as tx:
        tx.drop("y", slice(4))
        tx.drop("x", slice(3))
    table = registered(spark, path)
    expected = sorted(plain((*at, value.item())) for at, value in np.ndenumerate(cells[4:, 3:]))
    for name in storages:
        assert (
            rows_of(view(spark, path, table, name)) == rows_of(ndlake.spark.read_table(spark, table, name)) == expected
        )

    old = view(spark, path, table, "listed", "--version", "1")
    lake.expire("listed", keep_last=1)
    with failing(spark, "has expired in its version"):
        old.count()
    with failing(spark, "has expired"):
        ndlake.spark.read_table(spark, table, "listed", version=1).count()
    assert ndlake.spark.read_table(spark, table, "coded", version=1).count() == 48


def test_open_and_sparse_tensors_need_no_decoder(spark, weather, path):
    for name in ("sst", "time"):
        run("rechunk", path, f"o'cean/{name}", "--codec", "open")
    run("rechunk", path, "o'cean/flag", "--layout", "bsgs")
    counts = np.zeros((4, 5, 6), "f4")
    counts[1, 2:4, 3] = 1, 2
    counts[3, 0, 1] = np.nan
    weather.refresh()
    with weather.commit() as tx:
        tx.write(
            "counts", np.concatenate([counts, np.random.default_rng(0).random((9, 5, 6), "f4")]), axis_order=(2, 0, 1)
        )
    with weather.commit() as tx:
        tx["counts"][1, 2, 3] = 0
    assert weather["counts"].usage()["max_chain"] == 1
    table = registered(spark, path)

    for tensor, query in [("counts", "SELECT * FROM counts"), ("o'cean", "SELECT * FROM dataset('o''cean')")]:
        name, statement = printed(path, table, tensor)
        assert "decode" not in statement
        spark.sql(statement)
        assert rows_of(spark.table(name)) == expected_rows(weather, query)
    # The labels of `lat` stand in the view, since SQL cannot decode their chunk.
    with weather.commit() as tx:
        tx["o'cean/lat"][0] = 60
    with failing(spark, "lat has changed"):
        spark.table(name).count()


def test_the_function_for_databricks_is_the_one_that_a_session_gets(spark, weather, path):
    table = registered(spark, path)
    arguments = ["--table", table, "--tensor", "o'cean", "--name", "main.w.sea", "--wheel", "/Volumes/a/b/n.whl"]
    function, permanent = run("views", path, *arguments).stdout.split(";\n\n")
    assert function.startswith("CREATE OR REPLACE FUNCTION `main`.`w`.ndlake_decode(request STRING)")
    assert "'[\"/Volumes/a/b/n.whl\"]'" in function
    body = {}
    exec(function.split("$$")[1], body)
    assert body[re.search("HANDLER '(.*)'", function)[1]] is ndlake.decoder.answer

    name, temporary = printed(path, table, "o'cean", "--temporary")
    assert temporary.split("\n", 1)[1] == permanent.split("\n", 1)[1].replace("`main`.`w`.", "")
    spark.sql(temporary)
    assert rows_of(spark.table(name)) == expected_rows(weather, "SELECT * FROM dataset('o''cean')")


def test_the_data_source_chooses_its_version_at_load(spark, path):
    if spark.version < "4":
        pytest.skip("this Spark has no Python data sources")
    lake = ndlake.open(path)
    first = lake.save({"x": np.array([1])})
    frame = spark.read.format("ndlake").option("tensor", "x").load(path)
    lake.save({"x": np.array([2])})
    assert rows_of(frame) == [(0, 1)] and rows_of(spark.read.load(path, "ndlake", tensor="x")) == [(0, 2)]

    spark.conf.set("spark.sql.session.timeZone", "JST")
    ndlake.spark.register(spark)
    in_tokyo = first.time.replace(tzinfo=None) + timedelta(hours=9)
    assert rows_of(spark.read.format("ndlake").options(tensor="x", timestampAsOf=str(in_tokyo)).load(path)) == [(0, 1)]
    spark.conf.set("spark.sql.session.timeZone", "UTC")
    with pytest.raises(Exception, match="no option 'verison'"):
        spark.read.format("ndlake").options(tensor="x", verison=1).load(path)


@pytest.mark.newest_spark
def test_no_worker_exceeds_512_mib(server, path):
    """The tensor does not compress, and so is twice that limit in the table too."""
    spark, workers = server
    lake, rows = ndlake.open(path), 1024
    image = np.random.default_rng(0).integers(0, 256, 2**20, "u1")
    with lake.commit() as tx:
        tx.write("x", np.broadcast_to(image, (rows, 2**20)), layout="ftsf")
        tx.write("y", np.broadcast_to(np.float32(1), (64, 2**18)), layout="ftsf")
    with lake.commit() as tx:
        tx["x"][: rows // 2, 0] = 9
    table = registered(spark, path)

    firsts = ndlake.spark.read_table(spark, table, "x", slice=":,0")
    assert firsts.selectExpr("count(*)", "sum(value)").first() == (rows, (9 + int(image[0])) * rows // 2)
    assert view(spark, path, table, "y", "--temporary").selectExpr("sum(value)").first() == (2**24,)
    images = spark.range(700).selectExpr("id", "binary(repeat(char(id % 100), 1048576)) AS image")
    ndlake.spark.write(images, path, "z", dtype="uint8", shape=(1024, 1024))
    lake.refresh()
    assert lake["z"][:, 5, 5].tolist() == [n % 100 for n in range(700)]

    workers.look()
    assert 50 << 20 < workers.peak < 512 << 20
    shutil.rmtree(path)
