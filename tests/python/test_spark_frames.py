"""`ndlake.spark.read` and `write`, with executors in processes of their own. CI runs this on Spark 3.5 too."""

import importlib.util
import os
import shutil
import sys
from datetime import timedelta

import numpy as np
import pytest
from conftest import need, same
from spark_settings import SMALL

import ndlake


@pytest.fixture(scope="module")
def spark():
    need(shutil.which("java") and importlib.util.find_spec("pyspark"), "Java and pyspark")
    import pyspark
    from pyspark.sql import SparkSession

    os.environ.update(PYSPARK_PYTHON=sys.executable, SPARK_LOCAL_IP="127.0.0.1", SPARK_HOME=pyspark.__path__[0])
    os.environ["SPARK_SCALA_VERSION"] = "2.12" if pyspark.__version__ < "4" else "2.13"
    settings = SMALL | {"spark.sql.shuffle.partitions": "3"}
    session = SparkSession.builder.master("local-cluster[2,1,1024]").config(map=settings).getOrCreate()
    yield session
    session.stop()


def test_a_write_partitions_itself_and_a_read_takes_a_version(spark, s3):
    rows = spark.range(600).selectExpr("id DIV 20 AS `y.z`", "id % 20 AS x", "float(id) AS value").repartition(4)
    first = ndlake.spark.write(rows, s3, "t", shape=(30, 20), chunks=(5, 20))
    assert ndlake.spark.write(rows.where("x = 3").withColumn("value", -rows.value), s3, "t").number == 2
    expected = np.arange(600, dtype="f4").reshape(30, 20)

    def cells(**options):
        return {(row[0], row[1]): row[2] for row in ndlake.spark.read(spark, s3, "t", **options).collect()}

    spark.conf.set("spark.sql.session.timeZone", "Asia/Tokyo")
    in_tokyo = (first.time + timedelta(hours=9)).replace(tzinfo=None)
    assert cells(timestampAsOf=in_tokyo, partitionBytes=800) == dict(np.ndenumerate(expected))
    expected[:, 3] *= -1
    assert cells(slice="7,2:5") == {(7, x): expected[7, x] for x in (2, 3, 4)}
    with pytest.raises(ndlake.InvalidError, match="variables"):
        cells(variables=["t"])


def test_a_group_has_labels_and_no_fill_values(spark, path):
    lake, packed = ndlake.open(path), np.arange(240, dtype="i2").reshape(6, 5, 8)
    packed[:, 1, ::2] = -999
    with lake.commit() as tx:
        attrs = {"scale_factor": 0.5, "_FillValue": -999}
        tx.write("o'cean/sst", packed, dims=["time", "lat", "x"], chunks=(2, 2, 3), attrs=attrs)
        tx.write("o'cean/time", np.arange(6), dims=["time"], attrs={"units": "days since 2024-01-01"})
        tx.write("o'cean/lat", np.float32([50.1, -3, np.nan, 7, -3]), dims=["lat"], attrs={"_FillValue": np.nan})
        tx.write("o'cean/flag", np.arange(8, dtype="u1"), dims=["x"])
    frame = ndlake.spark.read(spark, path, "o'cean", partitionBytes=100)
    expected = lake.sql("SELECT * FROM dataset('o''cean')").to_pylist()
    rows = [row.asDict() for row in frame.collect()]
    assert frame.rdd.getNumPartitions() > 6 and sorted(map(str, rows)) == sorted(map(str, expected))
    assert np.mean([row["sst"] for row in rows if row["sst"] is not None]) == packed[packed >= 0].mean() / 2


def test_the_decoded_values_of_a_group_are_packed_again(spark, path):
    lake, packed = ndlake.open(path), np.int16([100, 200, -999])
    with lake.commit() as tx:
        tx.write("g/sst", packed, dims=["x"], attrs={"scale_factor": 0.5, "_FillValue": -999})
    frame = ndlake.spark.read(spark, path, "g")
    ndlake.spark.write(frame.withColumn("sst", frame.sst + 1), path, "g/sst")
    # A tensor's own frame has stored cells.
    ndlake.spark.write(ndlake.spark.read(spark, path, "g/sst"), path, "g/sst")
    lake.refresh()
    assert lake["g/sst"][...].tolist() == [102, 202, -999]


def test_executors_compact(spark, s3):
    lake, cells = ndlake.open(s3), np.random.default_rng(0).random((8, 2000))
    for step in range(4):
        with lake.commit() as tx:
            tx.write("x", np.where(np.arange(2000) < step, 0, cells), chunks=(1, 2000))
    assert ndlake.spark.compact(spark, s3, tasks=2)["chunks_recoded"] == 8
    lake.refresh()
    assert lake.usage()["data_files"] == 2 and np.array_equal(lake.at(1)["x"], cells) and not lake.verify()["damage"]


def test_executors_follow_allowed_links_and_copy_them_in(spark, path):
    np.save("x.npy", cells := np.arange(3000.0).reshape(30, 100))
    with ndlake.open(path).commit() as tx:
        tx.import_files("x.npy", link=True, chunks=(10, 100))
    with pytest.raises(Exception, match="no allowed prefix"):
        ndlake.spark.read(spark, path, "x").count()
    rows = ndlake.spark.read(spark, path, "x", allow_links=["."]).collect()
    assert {tuple(row[:2]): row[2] for row in rows} == dict(np.ndenumerate(cells))
    ndlake.spark.compact(spark, path, tasks=2, materialize=True, allow_links=["."])
    assert np.array_equal(ndlake.open(path)["x"], cells)


def test_vectors_go_in_and_out_and_an_append_grows_the_axis(spark, path):
    def embeddings(start, stop):
        return spark.range(start, stop).selectExpr("id", "transform(sequence(0, 7), k -> float(id * 8 + k)) AS v")

    ndlake.spark.write(embeddings(0, 50).repartition(3), path, "emb", chunks=(16,))
    ndlake.spark.write(embeddings(50, 70), path, "emb")
    ndlake.spark.write(embeddings(0, 70).where("id % 9 = 0").selectExpr("id", "reverse(v)"), path, "emb")
    expected = np.arange(560, dtype="f4").reshape(70, 8)
    expected[::9] = expected[::9, ::-1]
    tensor = ndlake.open(path)["emb"]
    assert same(tensor[...], expected) and tensor.chunks == (16, 8) and tensor.dims[0] == "id"

    frame = ndlake.spark.read(spark, path, "emb", rows="vectors", slice="5::2,::-1", partitionBytes=100)
    assert frame.dtypes == [("id", "bigint"), ("value", "array<float>")]
    assert sorted(map(tuple, frame.collect())) == [(row, expected[row, ::-1].tolist()) for row in range(5, 70, 2)]
    for rows, message in [
        (embeddings(0, 2).selectExpr("id", "slice(v, 1, 8 - int(id))"), "an array has 7 items"),
        (embeddings(0, 2).selectExpr("0 AS id", "v"), "more than once"),
        (embeddings(0, 2).selectExpr("id - 1 AS id", "v"), "negative"),
    ]:
        with pytest.raises(ndlake.Error, match=message):
            ndlake.spark.write(rows, path, "emb")
    ndlake.spark.write(embeddings(0, 1), path, "emb", chunks=(16,), dtype="float32", layout="ftsf")
    for options in [{"chunks": (8,)}, {"dtype": "float64"}, {"tolerance": 0.5}, {"codec": "raw"}, {"layout": "csf"}]:
        with pytest.raises(ndlake.InvalidError, match="change"):
            ndlake.spark.write(embeddings(0, 1), path, "emb", **options)
    assert len(ndlake.open(path).log()) == 4


def test_several_columns_become_a_group_and_bytes_take_a_shape(spark, path):
    images = np.random.default_rng(0).integers(0, 2**15, (5, 2, 3), "i2")
    rows = [(n, n % 2, f"é{n}", bytearray(image.tobytes()), image.tolist()) for n, image in enumerate(images)]
    frame = spark.createDataFrame(rows, "n long, label int, name string, raw binary, nested array<array<short>>")
    ndlake.spark.write(frame.where("n < 3"), path, "set", dtype="int16", shape=(2, 3))
    ndlake.spark.write(frame.where("n >= 3").select("nested", "raw", "name", "label", "n"), path, "set")
    lake = ndlake.open(path)
    assert same(lake["set/raw"][...], images) and same(lake["set/nested"][...], images)
    assert same(lake["set/label"][...], np.int32([0, 1, 0, 1, 0]))
    back = ndlake.spark.read(spark, path, "set", rows="vectors").select("n", "label", "name", "raw", "nested")
    assert sorted(map(tuple, back.collect())) == [(*row[:3], row[4], row[4]) for row in rows]
    with pytest.raises(Exception, match="has the dimension too"):
        ndlake.spark.write(frame.selectExpr("n + 5 AS n", "label"), path, "set")


def test_sparks_types_and_their_nulls(spark, path):
    spark.conf.set("spark.sql.session.timeZone", "Asia/Tokyo")
    columns = {
        "stamp": ("TIMESTAMP '2024-01-01 09:00:00.000001'", np.array(["2024-01-01T00:00:00.000001", "NaT"], "M8[us]")),
        "local": ("TIMESTAMP_NTZ '2024-01-01 09:00:00'", np.array(["2024-01-01T09", "NaT"], "M8[us]")),
        "day": ("DATE '2024-02-29'", np.array(["2024-02-29", "NaT"], "M8[D]")),
        "span": ("INTERVAL 90 MINUTES", np.array([90, "NaT"], "m8[m]").astype("m8[us]")),
        "months": ("INTERVAL '1-2' YEAR TO MONTH", np.array([14, "NaT"], "m8[M]")),
        "price": ("1.5", np.array([1.5, np.nan])),
        "count": ("7", np.array([7, np.nan])),
        "flag": ("true", np.array([1, np.nan])),
        "single": ("float(0.1)", np.float32([0.1, np.nan])),
        "wave": ("named_struct('re', 1F, 'im', 2F)", np.complex64([1 + 2j, complex(np.nan, np.nan)])),
        "pair": ("array(1D, NULL)", np.array([[1, np.nan], [np.nan, np.nan]])),
    }
    gaps = [f"IF(id = 0, {value}, NULL) AS {name}" for name, (value, _) in columns.items()]
    others = [
        "IF(id = 0, 'a', NULL) AS text",
        "CAST(18446744073709551615BD - id AS DECIMAL(20, 0)) AS big",
        "tinyint(id) AS small",
        "id = 0 AS yes",
    ]
    frame = spark.range(2).selectExpr("id", *gaps, *others)
    ndlake.spark.write(frame, path, "all")
    lake = ndlake.open(path)
    assert [name for name, (_, cells) in columns.items() if not same(lake[f"all/{name}"][...], cells)] == []
    assert lake["all/text"][...].tolist() == ["a", ""] and same(lake["all/big"][...], np.uint64([2**64 - 1, 2**64 - 2]))
    assert same(lake["all/small"][...], np.int8([0, 1])) and same(lake["all/yes"][...], np.array([True, False]))

    # A tensor's own frame goes back unchanged, though Spark has it in a wider type, or as ticks.
    for name in ("big", "wave", "day"):
        ndlake.spark.write(ndlake.spark.read(spark, path, f"all/{name}"), path, f"all/{name}")
        assert same(ndlake.open(path)[f"all/{name}"][...], lake[f"all/{name}"][...])
    for name, value, message in [
        ("small", "1.5D", "fraction"),
        ("small", "int(NULL)", "no _FillValue"),
        ("small", "'1'", "cannot hold"),
        ("day", "TIMESTAMP_NTZ '2024-01-01 09:00:00'", "finer"),
        ("new", "map(1, 2)", "cannot hold"),
    ]:
        with pytest.raises(Exception, match=message):
            ndlake.spark.write(spark.range(1).selectExpr("id", f"{value} AS value"), path, f"all/{name}")


def test_the_layout_follows_the_cells_and_a_key_makes_a_write_safe_to_repeat(spark, path):
    few = spark.range(40).selectExpr("id * 9 AS day", "id * 250 AS user", "id * 25 AS item", "id + 1 AS value")
    version = ndlake.spark.write(few, path, "few", shape=(365, 10_000, 1000), idempotency_key="job 1")
    assert ndlake.spark.write(few.limit(1), path, "few", mode="overwrite", idempotencyKey="job 1") == version
    assert sorted(ndlake.spark.read(spark, path, "few").collect()) == few.collect()

    many = spark.range(1_200_000).selectExpr("id DIV 40 AS y", "id % 40 * 1000 AS x", "1F AS value")
    ndlake.spark.write(many, path, "many")
    lake = ndlake.open(path)
    assert (lake["few"].layout, lake["many"].layout, lake["many"].shape) == ("csf", "bsgs", (30_000, 39_001))
    assert lake["many"].usage()["stored_cells"] == 1_200_000 and len(lake.log()) == 2
    with pytest.raises(ndlake.InvalidError, match="did you mean chunks"):
        ndlake.spark.write(few, path, "few", chunk=(1, 1, 1))


def test_labels_make_coordinates_and_find_their_steps(spark, path):
    def days(start, stop):
        columns = ["DATE '2024-01-01' + int(id DIV 2) AS time", "500 + id % 2 * 350 AS level", "id / 2 AS t", "id AS n"]
        return spark.range(2 * start, 2 * stop).selectExpr(*columns)

    ndlake.spark.write(days(1, 3), path, "air", index=["time", "level"])
    with ndlake.open(path).commit() as tx:
        tx.write(
            "air/p", np.int16([[2, 4], [6, 8]]), dims=["time", "level"], attrs={"scale_factor": 0.5, "_FillValue": -1}
        )
    # One day goes before the stored ones and one after, and `p` gets a value for only some of their cells.
    rows = days(0, 4).where("n NOT IN (2, 3)").selectExpr("*", "IF(n = 0, NULL, t) AS p")
    ndlake.spark.write(rows, path, "air")
    ndlake.spark.write(days(3, 4).where("level = 850").selectExpr("time", "level", "-t AS t"), path, "air/t")
    lake = ndlake.open(path)
    assert lake["air/level"][...].tolist() == [500, 850] and str(lake["air/time"][0]) == "2024-01-01"
    assert lake["air/t"][...].ravel().tolist() == [0, 0.5, 1, 1.5, 2, 2.5, 3, -3.5]
    assert lake["air/n"][...].ravel().tolist() == list(range(8))
    assert lake["air/p"][...].tolist() == [[-1, 1], [2, 4], [4, 5], [6, 7]] and lake.verify()["damage"] == []

    for rows, name, message in [
        (days(4, 5).select("time", "level", "t"), "air", "'?air/n.? cannot have missing cells"),
        (days(4, 5).where("level = 500"), "air", "need all their 2 rows"),
        (spark.sql("SELECT 4 AS time, 0 AS level, 1D AS value"), "air/t", "new steps need labels"),
        (spark.sql("SELECT 0 AS time, 1 AS level, 1D AS t"), "air/t", "indices, or labels"),
    ]:
        with pytest.raises(Exception, match=message):
            ndlake.spark.write(rows, path, name)


def test_labels_never_reach_a_tensor_that_only_shares_the_name_of_a_column(spark, path):
    def write(name, schema, *rows):
        ndlake.spark.write(spark.createDataFrame(rows, schema), path, name)

    def read(name):
        return sorted(map(tuple, ndlake.spark.read(spark, path, name, rows="vectors").collect()))

    write("old", "id long, e array<float>", (0, [1.0]), (1, [2.0]))
    write("new", "id string, v double", ("z", 1.0), ("k", 2.0))
    write("new", "id string, v double", ("a", 3.0))
    assert read("new") == [("a", 3), ("k", 2), ("z", 1)] and read("old") == [(0, [1]), (1, [2])]
    with pytest.raises(ndlake.MismatchError, match=r"those of .old. too"):
        write("price", "id string, price double", ("z", 1.0), ("k", 2.0))

    # Groups inside one that has labels share those if they can, and else get their own.
    write("new/some", "id string, p double, q double", ("k", 4.0, 5.0))
    write("new/other", "id string, p double, q double", ("k", 4.0, 5.0), ("y", 6.0, 7.0))
    write("new/numbered", "id long, p double, q double", (0, 1.0, 1.0), (1, 2.0, 2.0), (2, 3.0, 3.0))
    assert read("new/some") == [("a", None, None), ("k", 4, 5), ("z", None, None)]
    assert read("new/other") == [("k", 4, 5), ("y", 6, 7)] and [row[0] for row in read("new/numbered")] == [0, 1, 2]
    assert ndlake.open(path)["new/v"].shape == (3,)

    documents = [(-(2**60), [0.0], "a"), (7, [1.0], "b"), (2**60, [2.0], "c")]
    for name, first, later in [("hashed", documents[::2], documents[1:2]), ("far", documents[1:], documents[:1])]:
        for rows in (first, later):
            write(name, "doc long, e array<float>, text string", *rows)
        assert read(name) == documents


def test_numbers_that_were_read_packed_are_not_packed_again(spark, path):
    with ndlake.open(path).commit() as tx:
        tx.write("air/t", np.int16([280, 290]), dims=["x"], attrs={"scale_factor": 0.5})
    stored = ndlake.spark.read(spark, path, "air/t")
    for rows in (stored.withColumn("value", stored.value * 1.0), stored.withColumnRenamed("value", "t")):
        with pytest.raises(ndlake.InvalidError, match="could be packed or not"):
            ndlake.spark.write(rows, path, "air/t")
    for rows, expected in [
        (stored.selectExpr("x", "value + 1 AS value"), [281, 291]),
        (stored.selectExpr("x", "value * 0.5D + 1 AS t"), [282, 292]),
        (spark.sql("SELECT 0 AS x, 100D AS value"), [200, 292]),
    ]:
        ndlake.spark.write(rows, path, "air/t")
        assert ndlake.open(path)["air/t"][...].tolist() == expected


@pytest.mark.parametrize("layout", ["ftsf", "bsgs"])
def test_a_task_that_holds_only_some_of_its_rows_at_once_writes_each_in_its_place(spark, path, layout):
    """The rows have 40 MB, and an edge of a chunk falls inside each batch."""
    count = 50_000
    first = "IF(id % 1000 = 7, NULL, transform(sequence(0, 49), n -> double(IF(n % 25 = 0, id + n, 0))))"
    rows = spark.range(count).selectExpr("id", f"array({first}, array_repeat(0D, 50)) AS value")
    ndlake.spark.write(rows, path, "x", chunks=(30_001, 2, 50) if layout == "ftsf" else (30_001, 1, 1), layout=layout)
    expected = np.zeros((count, 2, 50))
    expected[:, 0, ::25] = np.arange(count)[:, None] + [0, 25]
    expected[7::1000, 0] = np.nan
    assert np.array_equal(ndlake.open(path)["x"][...], expected, equal_nan=True)
