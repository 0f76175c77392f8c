"""The JAR, on a cluster with two executors and a lake on S3. CI runs this on Spark 3.5 too."""

import itertools
import os
import random
import re
import shutil
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta

import harness
import numpy as np
import pyarrow.parquet as pq
import pytest
import spark_cluster
import spark_queries
import unity_mock
from conftest import same
from spark_cluster import chunks, setting
from spark_queries import comparable

import ndlake

SECRET = os.environ["AWS_SECRET_ACCESS_KEY"]
DAYS = {"units": "days since 2024-01-01"}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with spark_cluster.started(tmp_path_factory.mktemp("spark")) as cluster:
        yield cluster


@pytest.fixture
def spark(cluster):
    return cluster.spark


@pytest.fixture
def lake(s3):
    return ndlake.open(s3)


def catalog_of(spark, location, **settings):
    name = f"nd{uuid.uuid4().hex[:8]}"
    spark.conf.set(f"spark.sql.catalog.{name}", "ndlake.spark.LakeCatalog")
    for key, value in {"location": location, **settings}.items():
        spark.conf.set(f"spark.sql.catalog.{name}.{key}", value)
    return name


@pytest.fixture
def sql(spark, s3):
    """Runs a statement in which `nd` is the catalog of the lake."""
    name = catalog_of(spark, s3, partitionBytes="300")

    def run(statement):
        return spark.sql(re.sub(r"\bnd\b", name, statement))

    run.catalog = name
    return run


def rows(frame):
    return sorted(map(tuple, frame.collect()))


def own_rows(lake, query):
    lake.refresh()
    return list(zip(*lake.sql(query).to_pydict().values(), strict=True))


def weather(lake):
    """Eight days of four latitudes, in eight chunks."""
    with lake.commit() as tx:
        tx.write("era/time", np.arange(8), dims=["time"], attrs=DAYS)
        tx.write("era/lat", np.float32([0.1, 30, 60, 90]), dims=["lat"], attrs={"units": "degrees_north"})
        tx.write("era/u", np.arange(32, dtype="f4").reshape(8, 4), dims=["time", "lat"], chunks=(2, 2))


def day(number):
    return datetime(2024, 1, 1) + timedelta(number)


def leftovers(location):
    return [name for name in harness.names(location) if name.endswith(".scratch")]


def test_drawn_queries_equal_those_of_a_plain_table(spark, sql, lake, tmp_path):
    names, draws = spark_queries.build(lake), random.Random(int(os.environ.get("NDLAKE_TEST_SEED", 0)))
    queries = {}
    for name in dict.fromkeys(names):
        table = spark_queries.in_sparks_types(lake.sql(f"SELECT * FROM {name}"))
        pq.write_table(table, tmp_path / name)
        plain = spark.read.parquet(str(tmp_path / name))
        plain.createOrReplaceTempView(f"plain_{name}")
        assert sql(f"SELECT * FROM nd.{name}").dtypes == plain.dtypes
        queries[name] = spark_queries.Queries(draws, table)

    def answer(query):
        try:
            return comparable(sql(query).collect())
        except Exception as error:
            assert "ARITHMETIC_OVERFLOW" in str(error), query
            return "overflow"

    def check(name, query):
        found = answer(query.format(f"nd.{name}"))
        assert found == answer(query.format(f"plain_{name}")), f"{name}: {query}"
        return found

    for is_ansi, zone in (("true", "UTC"), ("false", "America/New_York")):
        with setting(spark, "spark.sql.ansi.enabled", is_ansi), setting(spark, "spark.sql.session.timeZone", zone):
            drawn = [(name, queries[name].draw()) for name in names * int(os.environ.get("NDLAKE_TEST_ROUNDS", 3))]
            with ThreadPoolExecutor(3) as threads:
                assert sum(map(bool, threads.map(check, *zip(*drawn, strict=True)))) > len(drawn) / 2
            assert (check("longs", "SELECT d1, sum(value) FROM {} GROUP BY d1") == "overflow") == (is_ansi == "true")
            check("longs", "SELECT avg(value), try_sum(value) FROM {}")
            check("longs", "SELECT d0 % 2, try_sum(value), count(*) FROM {} GROUP BY 1")
            assert check("g", "SELECT count(*), count(u), sum(sst) FROM {} WHERE lat > 90") == [["0", "0", "None"]]


def test_counts_of_chunks_show_what_is_pushed_down(spark, sql, lake):
    weather(lake)
    assert chunks(sql("SELECT * FROM nd.era")) == 8
    assert chunks(sql("SELECT time, lat FROM nd.era")) == chunks(sql("SELECT count(*), max(time) FROM nd.era")) == 0
    assert chunks(sql("SELECT * FROM nd.era.u WHERE time = 3 AND lat IN (0, 1)")) == 1
    assert chunks(sql("SELECT * FROM nd.era WHERE lat BETWEEN 45 AND 90 AND time >= '2024-01-07'")) == 1
    assert chunks(sql("SELECT * FROM nd.era WHERE time < TIMESTAMP '2024-01-02 12:00:00' AND lat = 0.1")) == 1
    assert chunks(sql("SELECT * FROM nd.era WHERE u > 29.5")) == 1
    assert chunks(sql("SELECT * FROM nd.era LIMIT 2")) == 1

    totals = sql("SELECT avg(u), min(u), count(u) FROM nd.era WHERE time < '2024-01-06'")
    assert chunks(totals) == 2 and chunks(totals, "chunksFromStatistics") == 4 and rows(totals) == [(9.5, 0, 20)]
    means = sql("SELECT time, avg(u) FROM nd.era WHERE lat BETWEEN 30 AND 45 GROUP BY time")
    assert chunks(means) == 4 and rows(means) == [(day(n), 4 * n + 1) for n in range(8)]
    by_day = sql("SELECT time, sum(u) FROM nd.era GROUP BY time")
    assert chunks(by_day, "numOutputRows") <= 16, "the tasks give totals, and no cells"

    days = spark.createDataFrame([(day(n), n) for n in range(8)], "time timestamp_ntz, n long")
    days.createOrReplaceTempView("days")
    joined = sql("SELECT /*+ BROADCAST(days) */ u FROM nd.era JOIN days USING (time) WHERE n = 5")
    assert chunks(joined) == 2 and rows(joined) == [(20,), (21,), (22,), (23,)]
    assert "rowCount=8" in sql("EXPLAIN COST SELECT * FROM nd.era WHERE lat = 60").first()[0]

    for frame in (sql("SELECT * FROM nd.era"), ndlake.spark.read(spark, lake.location, "era")):
        assert chunks(frame.where("lat = 60")) == 4 and frame.where("lat = 60").count() == 8
        assert frame.count() == len(frame.collect()) == 32, "unfiltered after filtered"


def test_tables_and_their_versions(spark, sql, lake):
    weather(lake)
    first = lake.head().version
    lake.create_tag("v1")
    with lake.create_branch("trial").commit() as tx:
        tx["era/u"][0, 0] = 200
    with lake.commit() as tx:
        tx["era/u"][0, 0] = 100
        tx.write("era/depth", np.arange(3), dims=["station"])
        tx.write("Deep/er/Weights", np.complex64([1 + 2j]))
        tx["step"] = 7

    assert [row.tableName for row in sql("SHOW TABLES IN nd").collect()] == ["era", "step"]
    assert [row.tableName for row in sql("SHOW TABLES IN nd.ERA").collect()] == ["depth", "lat", "time", "u"]
    assert rows(sql("SHOW NAMESPACES IN nd")) == [("Deep",), ("era",)]
    assert [row[:2] for row in sql("DESCRIBE nd.era.u").collect()] == [
        ("time", "bigint"),
        ("lat", "bigint"),
        ("value", "float"),
    ]
    assert rows(sql("SELECT value.im FROM nd.deep.er.weights")) == [(2,)]
    assert rows(sql("SELECT * FROM nd.step")) == rows(sql("SELECT * FROM nd.`/`")) == [(7,)]
    assert rows(sql("SELECT count(*), sum(u) FROM nd.era")) == [(32, 596)]

    def corner(clause):
        return sql(f"SELECT value FROM nd.era.u {clause} WHERE time = 0 AND lat = 0").first()[0]

    clauses = ["", "VERSION AS OF 1", "VERSION AS OF 'v1'", "VERSION AS OF 'trial'", f"TIMESTAMP AS OF '{first.time}'"]
    assert list(map(corner, clauses)) == [100, 0, 0, 200, 0]
    table = f"{sql.catalog}.era.u"
    assert spark.read.option("branch", "trial").table(table).first().value == 200
    assert spark.read.option("versionAsOf", 1).table(table).first().value == 0

    frame = spark.table(table)
    with lake.commit() as tx:
        tx["era/u"][0, 0] = 300
    assert frame.first().value == 100 and corner("") == 300
    sql("CACHE TABLE nd.era.u")
    sql("INSERT INTO nd.era.u VALUES (0, 0, 400)")
    assert corner("") == 400 and corner("VERSION AS OF 1") == 0

    for statement, message in {
        "SELECT * FROM nd.nothing": "TABLE_OR_VIEW_NOT_FOUND",
        "SELECT * FROM nd.era VERSION AS OF 99": "version 99",
        "SELECT sum(depth) FROM nd.era": '"depth" lies along a dimension',
        "SHOW TABLES IN nd.nothing": "SCHEMA_NOT_FOUND",
    }.items():
        with pytest.raises(Exception, match=message):
            sql(statement).collect()


def test_a_query_sees_one_version_although_its_tables_are_loaded_in_turn(spark, lake):
    lake.save({"a": np.array([0]), "b": np.array([0])})
    numbers = itertools.count(1)
    lock = threading.Lock()

    def commit_before_each_listing(method, path):
        if "list-type" in path and is_racing:
            with lock:
                lake.save(dict.fromkeys("ab", np.array([next(numbers)])))

    with harness.proxy(commit_before_each_listing) as url:
        name, is_racing = catalog_of(spark, lake.location, **{"storage.endpoint": url}), True
        frame = spark.sql(f"SELECT a.value, b.value FROM {name}.a JOIN {name}.b USING (d0)")
        is_racing = False
        (found,) = rows(frame)
    assert found[0] == found[1] > 0


def test_a_lake_that_is_made_anew_is_not_read_from_a_cache(spark, path):
    name = catalog_of(spark, path)
    for number in (1, 2):
        ndlake.open(path).save({"x": np.array([number])})
        frame = spark.table(f"{name}.x")
        assert rows(frame) == [(0, number)]
        shutil.rmtree(path)
    ndlake.open(path).save({"x": np.array([3])})
    with pytest.raises(Exception, match="another (lake|is in its place)"):
        frame.select("value").collect()


def test_the_format_and_read_give_what_python_gives(spark, lake, s3):
    spark_queries.build(lake)
    lake.save({"words": np.array([["a", ""], ["é", "b"]]), "pairs": np.complex64([[1j, 2]]), "half": np.float16([1.5])})
    keys = {"access_key_id": os.environ["AWS_ACCESS_KEY_ID"], "secret_access_key": SECRET}
    ndlake.spark.register(spark)
    for name, options in [
        ("g", {"slice": "lat=30:70", "variables": ["sst", "name"]}),
        ("g/sst", {"slice": "::5,1", "version": 1}),
        ("g", {"rows": "vectors", "variables": ["u", "sst"]}),
        ("blocks", {"rows": "chunks"}),
        ("ranges", {"rows": "vectors", "slice": "3:20"}),
        *((name, {}) for name in ("stamps", "huge", "words", "pairs", "half")),
    ]:
        native = ndlake.spark.read(spark, s3, name, **options)
        python = ndlake.spark.read(spark, s3, name, credentials=lambda: keys, **options)
        assert native.schema == python.schema and sorted(map(str, native.collect())) == sorted(
            map(str, python.collect())
        )
        assert spark_cluster.scans(native) and not spark_cluster.scans(python)

    vectors = spark.read.format("ndlake").options(tensor="g", rows="vectors", variables="u,sst").load(s3)
    assert chunks(vectors.where("time < '1969-10-01'").select("u")) == 2 + 1, "and the coordinate"
    with pytest.raises(Exception, match='no option "verison" here; did you mean version'):
        spark.read.format("ndlake").options(tensor="g", verison=1).load(s3)


def test_each_statement_that_writes_is_one_version(sql, lake, s3):
    sql(
        "CREATE TABLE nd.air TBLPROPERTIES (chunks = '2,3') AS SELECT date_add(DATE '2024-01-01', int(id / 3)) AS time,"
        " id % 3 * 30D AS lat, float(id) AS t, id * 2 AS n FROM range(0, 12, 1, 3)"
    )
    expected = [(day(n // 3), n % 3 * 30, n, 2 * n) for n in range(12)]
    assert own_rows(lake, "SELECT time, lat, t, n FROM air") == expected and lake["air/t"].chunks == (2, 3)

    sql("INSERT INTO nd.air (time, lat, n, t) SELECT DATE '2023-12-31', id * 30, id, NULL FROM range(3)")
    sql("INSERT INTO nd.air.t VALUES (1, 0, 0.5)")
    expected = [(day(-1), 30 * n, None, n) for n in range(3)] + [(day(0), 0, 0.5, 0), *expected[1:]]
    assert own_rows(lake, "SELECT time, lat, t, n FROM air") == expected and len(lake.log()) == 3

    for statement, message in {
        "INSERT INTO nd.air (time, lat, t) VALUES (DATE '2024-01-01', 0, 1)": "would erase|Cannot find data",
        "INSERT INTO nd.air (time, lat, n) SELECT time, lat, 1 FROM nd.air": "would erase|Cannot find data",
        "INSERT INTO nd.air.t VALUES (0, 0, 1), (0, 0, 2)": "more than once",
        "INSERT INTO nd.air.t VALUES (9, 0, 1)": "out of range",
        "INSERT INTO nd.air (time, lat, t, n) VALUES (NULL, 0, 1, 1)": "a coordinate is NULL",
        "CREATE TABLE nd.air AS SELECT 1 AS i, 2 AS value": "already exists",
        "CREATE TABLE nd.bad AS SELECT 1 AS i, map(1, 2) AS value": 'cannot hold the column "value"',
        "CREATE TABLE nd.bad TBLPROPERTIES (chunk = '1') AS SELECT 1, 2": "did you mean chunks",
    }.items():
        with pytest.raises(Exception, match=message):
            sql(statement)
    assert own_rows(lake, "SELECT time, lat, t, n FROM air") == expected and len(lake.log()) == 3

    sql("INSERT OVERWRITE nd.air SELECT * FROM nd.air WHERE time >= '2024-01-04'")
    assert own_rows(lake, "SELECT time, lat, t, n FROM air") == expected[-3:]
    sql("CREATE OR REPLACE TABLE nd.air AS SELECT id, array(id, -id) AS pair, string(id) AS word FROM range(2)")
    assert own_rows(lake, "SELECT word, pair FROM air") == [("0", 0), ("0", 0), ("1", 1), ("1", -1)]
    sql("DROP TABLE nd.air")
    lake.refresh()
    assert not list(lake.keys()) and len(lake.log()) == 6 and not leftovers(s3)


def test_a_materialized_view_is_a_table_that_only_a_refresh_writes(sql, lake):
    weather(lake)
    lake.sql('CREATE MATERIALIZED VIEW "peak/u" AS SELECT time, max(u) FROM era GROUP BY time')
    sql("INSERT INTO nd.era.u VALUES (1, 0, 99)")
    lake.refresh()
    lake.refresh_views()
    assert rows(sql("SELECT time, u FROM nd.peak")) == rows(sql("SELECT time, max(u) FROM nd.era GROUP BY time"))
    with pytest.raises(Exception, match="materialized view"):
        sql("INSERT INTO nd.peak.u VALUES (1, 0)")


def test_a_table_keeps_its_packing_and_a_blank_one_takes_its_chunks_from_its_first_rows(sql, lake):
    weather(lake)
    with lake.commit() as tx:
        tx.write("packed", np.float32([1, 2]), attrs={"scale_factor": np.float32(10)})
        tx.write("bytes", np.uint8([1, 2]))
    for statement in ("INSERT INTO nd.{} VALUES (1, 200)", "INSERT OVERWRITE nd.{} VALUES (0, 30), (1, 200)"):
        sql(statement.format("packed"))
        sql(statement.format("bytes"))
        lake.refresh()
        assert lake["packed"][1] == 20 and lake["bytes"][1] == 200 and lake["bytes"].dtype == "u1"

    sql("INSERT OVERWRITE nd.era SELECT * FROM nd.era WHERE lat < 50")
    with lake.commit() as tx:
        tx.write("era/height", np.arange(2), dims=["lat"])
    assert same(lake["era/lat"][:], np.float32([0.1, 30])) and lake["era/time"].attrs == DAYS
    sql("INSERT INTO nd.era VALUES (DATE '2024-01-09', 0.1, -1, NULL)")
    assert own_rows(lake, "SELECT u, height FROM era WHERE time = '2024-01-09'") == [(-1, 0), (None, 1)]
    with pytest.raises(Exception, match='would remove "height"'):
        sql("INSERT OVERWRITE nd.era SELECT time, lat, u + 1, NULL FROM nd.era")
    with pytest.raises(Exception, match='"height" has other dimensions'):
        sql("INSERT INTO nd.era SELECT * FROM nd.era")

    with lake.commit() as tx:
        tx.write("few", np.diag([1, 2, 3, 0]), layout="bsgs", chunks=(2, 2))
    sql("INSERT OVERWRITE nd.few SELECT * FROM nd.few WHERE value < 2")
    assert rows(sql("SELECT * FROM nd.few VERSION AS OF 'main~1..main'")) == [(1, 1, 0), (2, 2, 0)]
    assert own_rows(lake, "SELECT * FROM few") == [(0, 0, 1)] and lake["few"].shape == (4, 4)

    sql("CREATE TABLE nd.maps (t BIGINT, y BIGINT, x BIGINT, value SMALLINT)")
    assert rows(sql("SELECT count(*) FROM nd.maps")) == [(0,)]
    sql("INSERT INTO nd.maps SELECT 0, id DIV 20, id % 20, id FROM range(200)")
    lake.refresh()
    assert same(lake["maps"][0], np.arange(200, dtype="i2").reshape(10, 20)) and lake["maps"].chunks[1:] == (10, 20)


def test_a_write_conflicts_with_a_commit_that_it_should_have_seen(spark, lake):
    cells, others = np.random.default_rng(0).integers(0, 99, 10_000), []
    lake.save({"x": cells})

    def commit_during_the_query(method, path):
        if method == "GET" and "kind%3Dftsf" in path.replace("=", "%3D") and others:
            with lake.commit() as tx:
                tx["x"][0] = others.pop()

    with harness.proxy(commit_during_the_query) as url:
        table = f"{catalog_of(spark, lake.location, **{'storage.endpoint': url})}.x"
        for number, statement in enumerate(["INSERT INTO", "INSERT OVERWRITE", "REPLACE TABLE"], 1):
            others.append(number)
            with pytest.raises(Exception, match="(?i)conflict"):
                spark.sql(f"{statement} {table} {'AS' * (number == 3)} SELECT d0, value + 100 FROM {table}")
            assert own_rows(lake, "SELECT value FROM x LIMIT 2") == [(number,), (cells[1],)]


def test_an_insert_goes_by_the_order_in_which_the_columns_were_created(sql, lake):
    sql("CREATE TABLE nd.g (time TIMESTAMP_NTZ, lon DOUBLE, lat DOUBLE, v INT, u INT)")
    sql("INSERT INTO nd.g SELECT DATE '2024-01-01', id DIV 2, id % 2 + 5, id, -id FROM range(4)")
    sql("INSERT INTO nd.g VALUES (DATE '2024-01-01', 0, 5, 1, 2)")
    assert own_rows(lake, "SELECT lon, lat, v, u FROM g") == [(0, 5, 1, 2), (0, 6, 1, -1), (1, 5, 2, -2), (1, 6, 3, -3)]
    assert sql("SELECT * FROM nd.g").columns == ["time", "lon", "lat", "v", "u"]
    with pytest.raises(Exception, match="more than once"):
        sql("CREATE TABLE nd.twice AS SELECT id DIV 2 AS i, id / 7 AS a, id / 3 AS b FROM range(40)")


def test_a_new_table_has_the_rows_of_its_query(spark, sql, lake):
    weather(lake)
    sql("CREATE SCHEMA IF NOT EXISTS nd.made")
    assert rows(sql("SHOW TABLES IN nd.made")) == []
    queries = [
        "SELECT lat, count(nullif(u, 5)) AS n, min(u) AS low FROM nd.era GROUP BY lat",
        "SELECT day(time) AS day, avg(u) AS mean FROM nd.era GROUP BY 1",
        "SELECT k, count(*) AS n, avg(v) AS a FROM VALUES ('a', 1D), ('a', 2D), ('b', 3D) AS v(k, v) GROUP BY k",
        "SELECT time, lat, u, -u AS v FROM nd.era WHERE u IN (0, 5, 10, 11, 30)",
    ]
    for number, query in enumerate(queries):
        sql(f"CREATE TABLE nd.made.t{number} COMMENT 'a try' AS {query}")
        assert [row for row in rows(sql(f"SELECT * FROM nd.made.t{number}")) if row[-1] is not None] == rows(sql(query))
    assert sql("SELECT * FROM nd.made.t0").count() == 4 and sql("SELECT * FROM nd.made.t3").count() == 4 * 4

    with setting(spark, "spark.sql.session.timeZone", "America/New_York"):
        noon = "TIMESTAMP '2020-06-01 12:00:00'"
        sql(f"CREATE TABLE nd.made.zoned AS SELECT {noon} AS time, 1D AS v")
        sql(f"INSERT INTO nd.made.zoned VALUES ({noon}, 2)")
        assert rows(sql("SELECT * FROM nd.made.zoned")) == [(datetime(2020, 6, 1, 12), 2)]

    for name, properties, count in (("cube", "", 4), ("track", "TBLPROPERTIES (index = 'time')", 1)):
        sql(f"CREATE TABLE nd.made.{name} (time DATE, lat DOUBLE, lon DOUBLE, t FLOAT) {properties}")
        for place in ("1, 2", "5, 6"):
            sql(f"INSERT INTO nd.made.{name} VALUES (DATE '2020-01-01', {place}, 3)")
        assert sql(f"SELECT * FROM nd.made.{name}").count() == count

    with pytest.raises(Exception, match="another catalog"):
        spark.range(2).selectExpr("id", "id").toDF("i", "value").writeTo(f"{sql.catalog}.b").option(
            "branch", "b"
        ).create()
    with pytest.raises(Exception, match="CASCADE"):
        sql("DROP SCHEMA nd.made")
    sql("DROP SCHEMA nd.made CASCADE")
    assert rows(sql("SHOW NAMESPACES IN nd")) == [("era",)]


def test_sparks_types_go_in_as_python_writes_them(spark, lake, s3):
    columns = {
        "flag": "id = 1",
        "small": "tinyint(id)",
        "gap": "nullif(id, 1)",
        "huge": "decimal(id) + 18446744073709551000",
        "price": "CAST(id / 4 AS DECIMAL(5, 2))",
        "text": "nullif(repeat('é', id), '')",
        "raw": "binary(string(id))",
        "date": "date_add(DATE '1969-12-31', int(id))",
        "stamp": "timestamp_seconds(nullif(id, 2))",
        "span": "make_dt_interval(0, int(id))",
        "wave": "if(id = 0, NULL, named_struct('re', float(id), 'im', 1F))",
        "image": "if(id = 1, NULL, array(array(1F, NULL), array(float(id), 2F)))",
    }
    frame = spark.range(3).selectExpr("id", *(f"{value} AS {name}" for name, value in columns.items()))
    frame = frame.withColumn("huge", frame.huge.cast("decimal(20, 0)"))
    frame.write.format("ndlake").option("tensor", "native").mode("append").save(s3)
    ndlake.spark.write(frame, s3, "python")
    lake.refresh()
    for name in columns:
        native, python = lake[f"native/{name}"][...], lake[f"python/{name}"][...]
        assert native.dtype == python.dtype and str(native.tolist()) == str(python.tolist()), name


#: Enough rows that the executors, and not the driver, survey, shuffle and store them.
LARGE = (8, 250, 200)
CELLS = np.arange(np.prod(LARGE), dtype="f4").reshape(LARGE)


def large(spark, condition="true"):
    cells = spark.range(0, CELLS.size, 1, 2).where(condition)
    return cells.selectExpr("id DIV 50000 AS t", "id DIV 200 % 250 AS y", "id % 200 AS x", "float(id) AS value")


def save(frame, location, tensor="x", **options):
    frame.write.format("ndlake").options(tensor=tensor, **options).mode("append").save(location)


def test_many_rows_in_any_order_reach_their_chunks(spark, lake, s3):
    from pyspark.sql.functions import rand

    save(large(spark).sortWithinPartitions(rand(0)), s3, chunks="3,100,70")
    labelled = large(spark, "id % 7 > 0").selectExpr("0.5D - t AS t", "y", "x", "value AS v", "string(x) AS w")
    save(labelled, s3, "g", chunks="2,250,200")
    save(large(spark).selectExpr("t * 1000", "y * 1000", "x", "value + 1F"), s3, "ranges")
    save(large(spark).selectExpr("t", "y * 8", "x", "value + 1F"), s3, "blocks", layout="bsgs")
    with pytest.raises(Exception, match="more than once"):
        save(large(spark).replace(7, 6, "x"), s3)

    lake.refresh()
    assert same(lake["x"][...], CELLS) and lake["x"].usage()["files"] == 2 and len(lake.log()) == 4
    assert np.array_equal(lake["g/v"][::-1], np.where(CELLS % 7 > 0, CELLS, np.nan), equal_nan=True)
    assert lake["g/w"][0, 1, :3].tolist() == ["0", "1", "2"]
    assert same(lake["ranges"][::1000, ::1000], CELLS + 1) and same(lake["blocks"][:, ::8], CELLS + 1)
    assert not leftovers(s3)
    lake.verify()


class Gate:
    """Lets a proxy act once at the first upload of each kind of file."""

    def __init__(self, act):
        self.act = act
        self.left = {".scratch", ".parquet"}
        self.lock = threading.Lock()

    def __call__(self, method, path):
        kind = os.path.splitext(path.split("?")[0])[1]
        with self.lock:
            is_first = method in ("PUT", "POST") and "ftsf" in path and kind in self.left
            self.left -= {kind} if is_first else set()
        return self.act() if is_first else None


def test_killed_executors_leave_every_cell_once(cluster, spark, lake, s3):
    before = cluster.executors()
    gate = Gate(cluster.kill_executors)
    with harness.proxy(gate) as url:
        save(large(spark), s3, chunks="1,250,200", **{"storage.endpoint": url})
    assert not gate.left and len(before) == 2 and not set(before) & set(cluster.executors())
    cluster.wait_for_executors()

    lake.refresh()
    lake.vacuum(grace=timedelta(0))
    assert same(lake["x"][...], CELLS) and len(lake.log()) == 1 and not leftovers(s3)
    lake.verify()


def test_speculative_twins_leave_every_cell_once(cluster, spark, lake, s3):
    """The first attempts cannot end before the whole write has."""
    is_over = threading.Event()
    gate = Gate(lambda: is_over.wait(10 * harness.PATIENCE) and None)
    with harness.proxy(gate) as url, cluster.speculating():
        try:
            save(large(spark), s3, chunks="1,250,200", **{"storage.endpoint": url})
        finally:
            is_over.set()
    lake.refresh()
    assert not gate.left and same(lake["x"][...], CELLS) and len(lake.log()) == 1
    assert cluster.logs().count('"Speculative":true') >= 2
    lake.verify()


@pytest.mark.parametrize(
    "query", ["sum(value * 2) FROM {}", "* FROM {} WHERE reflect('java.lang.Thread', 'sleep', 900000L) = ''"]
)
def test_a_task_holds_little_memory_and_ends_when_it_is_killed(cluster, spark, path, query):
    """Each task has terabytes to read. The first never gives Spark a row, and Spark takes only one of the second."""
    with ndlake.open(path).commit() as tx:
        tx.create("x", (2**20, 2**20), "f8", chunks=(1, 2**17))
    table = f"{catalog_of(spark, path, partitionBytes=str(2**60))}.x"
    threads, memory = cluster.native_threads(), cluster.memory()

    def run():
        spark.sparkContext.setJobGroup("endless", "", interruptOnCancel=True)
        spark.sql(f"SELECT {query.format(table)}").collect()

    with ThreadPoolExecutor(1) as pool:
        ended = pool.submit(run)
        harness.wait_until(lambda: cluster.native_threads() == threads + 2)
        time.sleep(2)
        grown = cluster.memory() - memory
        spark.sparkContext.cancelJobGroup("endless")
        assert "cancel" in str(ended.exception())
    harness.wait_until(lambda: cluster.native_threads() == threads)
    assert grown < 2 * 128 << 20
    still_open = spark.range(0, 8, 1, 8).selectExpr("reflect('ndlake.spark.Metrics', 'openTasks')")
    assert set(rows(still_open)) == {("0",)}


def read_remotely(port, location):
    from pyspark.sql import SparkSession

    spark, lake = SparkSession.builder.remote(f"sc://127.0.0.1:{port}").getOrCreate(), ndlake.open(location)
    ndlake.spark.register(spark)
    frames = [spark.read.format("ndlake").load(location, tensor="x"), ndlake.spark.read(spark, location, "x")]
    lake.save({"x": np.array([2])})
    for frame in frames:
        assert rows(frame) == [(0, 1)] and "BatchScan" in frame._explain_string()


def test_a_remote_session_uses_the_jar_and_keeps_its_version(spark, lake, s3):
    if spark.version < "4":
        pytest.skip("this Spark comes without a Connect server")
    lake.save({"x": np.array([1])})
    harness.isolated(read_remotely, spark.conf.get("spark.connect.grpc.binding.port"), s3)


def test_changes_follow_labels_and_read_only_the_chunks_that_differ(spark, sql, lake):
    weather(lake)
    with lake.commit() as tx:
        tx["era/u"][3, 1] = np.nan
        tx.write("counts", np.eye(40, dtype="i8"), layout="bsgs", chunks=(4, 4))
    lake.sql("INSERT INTO era (time, lat, u) VALUES ('2024-01-09', 30, 1), ('2024-01-10', 30, 2)")
    lake.sql("DELETE FROM era WHERE time < '2024-01-03'")
    lake.sql("INSERT INTO era (time, lat, u) VALUES ('2024-01-05 12:00', 45, 5), ('2024-01-08', 60, 6)")
    with lake.commit() as tx:
        tx["counts"][3, 3:5] = [0, 9]

    def whole(version):
        return set(own_rows(lake, f"SELECT * FROM dataset('era', version => {version})")) if version else set()

    for old, new in [(1, 2), (2, 3), (3, 4), (4, 5), (1, 6), (0, 2), (5, 2), (5, 6)]:
        found = sql(f"SELECT * FROM nd.era VERSION AS OF '{old}..{new}'").collect()
        assert comparable(found) == comparable(whole(new) - whole(old)), (old, new)
    assert chunks(sql("SELECT * FROM nd.era VERSION AS OF '1..2'")) == 2
    assert chunks(sql("SELECT * FROM nd.era VERSION AS OF '3..4'")) == 0
    assert rows(sql("SELECT count(*), sum(u) FROM nd.era VERSION AS OF '1..3' WHERE lat = 30")) == [(3, 3)]
    assert rows(spark.read.option("changesSince", 2).table(f"{sql.catalog}.counts")) == [(3, 3, 0), (3, 4, 9)]


def test_a_stream_that_restarts_from_its_checkpoint_leaves_every_cell_once(spark, sql, lake, s3, tmp_path):
    weather(lake)
    checkpoint = tmp_path / "copy"

    def copy(since=0):
        changes = spark.readStream.option("changesSince", since).table(f"{sql.catalog}.era")
        changes = changes.selectExpr("time", "lat", "u", "-u AS v")
        writer = changes.writeStream.option("checkpointLocation", str(checkpoint)).trigger(availableNow=True)
        writer.toTable(f"{sql.catalog}.copy").awaitTermination()
        assert set(own_rows(lake, "SELECT time, lat, -v FROM copy")) == set(own_rows(lake, "SELECT * FROM era"))

    copy()
    for value in (-1, -2):
        lake.sql(f"UPDATE era SET u = {value} WHERE lat = 30 AND time = '2024-01-02'")
    lake.save({"other": np.arange(3)})
    lake.sql("INSERT INTO era (time, lat, u) VALUES ('2024-01-09', 30, 1)")
    copy()

    # Without its last mark of success, Spark runs a batch again that has already landed.
    count, done = len(lake.log()), sorted((checkpoint / "commits").glob("[0-9]*"))
    assert len(done) == 4
    for file in (done[-1], done[-1].with_name(f".{done[-1].name}.crc")):
        file.unlink()
    copy()
    assert len(lake.log()) == count and done[-1].exists()

    batches = []
    cells = spark.readStream.format("ndlake").options(tensor="era/u", changesSince=1).load(s3)
    query = cells.writeStream.foreachBatch(lambda batch, _: batches.append(rows(batch))).start()
    query.processAllAvailable()
    with lake.commit() as tx:
        tx["era/u"][0, 0] = 5
    harness.wait_until(lambda: query.processAllAvailable() or len(batches) == 4)
    query.stop()
    assert batches[:2] == [[(1, 1, -1)], [(1, 1, -2)]] and len(batches[2]) == 4 and batches[3] == [(0, 0, 5)]

    copy()
    lake.expire(keep_last=3)
    lake.sql("UPDATE era SET u = 7 WHERE lat = 60")
    lake.compact()
    copy(since=1)


def test_links_are_followed_only_where_they_are_allowed(spark, path, tmp_path):
    np.save(tmp_path / "x.npy", np.arange(100_000) % 5)
    with ndlake.open(path, allow_links=[tmp_path]).commit() as tx:
        tx.import_files(str(tmp_path / "x.npy"), link=True)
    with pytest.raises(Exception, match="use the option allowLinks"):
        spark.table(f"{catalog_of(spark, path)}.x").collect()
    assert rows(spark.sql(f"SELECT sum(value) FROM {catalog_of(spark, path, allowLinks=str(tmp_path))}.x")) == [
        (200_000,)
    ]
    assert ndlake.spark.read(spark, path, "x", allow_links=[tmp_path]).where("value > 0").count() == 80_000


@pytest.fixture
def registered(s3):
    """The URL of a lake in a mock of Unity Catalog, and the options that open it."""
    with (
        unity_mock.Catalog().served() as catalog,
        unity_mock.S3(f"{s3}-uc", os.environ["NDLAKE_TEST_S3"]).served() as store,
    ):
        options = {"databricks_host": catalog.host, "databricks_token": unity_mock.TOKEN} | store.options
        yield catalog.add("main.weather.lake", store), options


def test_keys_come_from_the_settings_or_unity_catalog_and_stay_secret(cluster, spark, registered, lake, s3, tmp_path):
    url, options = registered
    unity = catalog_of(spark, url, **{f"storage.{key}": value for key, value in options.items()})
    spark.sql(f"CREATE TABLE {unity}.x AS SELECT id, id * id AS value FROM range(4)")
    assert ndlake.open(url, storage_options=options)["x"][:].tolist() == [0, 1, 4, 9]

    weather(lake)
    keyed = {"storage.access_key_id": os.environ["AWS_ACCESS_KEY_ID"], "secret.secret_access_key": SECRET}
    with pytest.raises(Exception, match="(?i)signature|denied|refuse") as refusal:
        spark.table(f"{catalog_of(spark, s3, **keyed | {'secret.secret_access_key': 'wrong-secret-key'})}.era")
    stream = spark.readStream.format("ndlake").options(tensor="era", **keyed).load(s3).writeStream.format("ndlake")
    query = (
        stream.options(tensor="copy", checkpointLocation=str(tmp_path), **keyed).trigger(availableNow=True).start(s3)
    )
    query.awaitTermination()
    frames = [spark.table(f"{unity}.x"), ndlake.spark.read(spark, url, "x", storage_options=options)]
    assert [frame.where("id > 1").count() for frame in frames] == [2, 2]
    save(frames[0], s3, **keyed)

    plans = "".join(frame._jdf.queryExecution().toString() for frame in frames)
    checkpoint = "".join(file.read_text(errors="replace") for file in tmp_path.rglob("*") if file.is_file())
    shown = f"{plans} {checkpoint} {query.lastProgress} {refusal.value} {cluster.logs()}"
    assert '"x" at version 1' in plans and "Finished task" in shown
    for secret in (SECRET, unity_mock.TOKEN, "wrong-secret-key"):
        assert secret not in shown, shown[shown.find(secret) - 500 :][:600]
