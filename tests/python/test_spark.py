"""Real Spark: as a Delta table, through the views, and from 4.0 on through the data source."""

import importlib.util
import os
import re
import shutil
import sys
from datetime import timedelta
from pathlib import Path

import harness
import numpy as np
import pyarrow.parquet as pq
import pytest
import samples
from conftest import need, run, same
from spark_cluster import setting
from spark_settings import DELTA, QUICK_PLANS, SMALL

import ndlake

SOME_DTYPES = [np.dtype(name) for name in ("?", "i2", "u8", "f2", "f4", "f8", "c8")]


@pytest.fixture(scope="module")
def spark(tmp_path_factory):
    need(shutil.which("java") and importlib.util.find_spec("delta"), "Java, pyspark and delta-spark")
    import delta
    from pyspark.sql import SparkSession

    os.environ.update(PYSPARK_PYTHON=sys.executable, SPARK_LOCAL_IP="127.0.0.1")
    settings = SMALL | DELTA | QUICK_PLANS
    settings["spark.sql.warehouse.dir"] = str(tmp_path_factory.mktemp("warehouse"))
    # With a class loader for each session, generated code is compiled again and again.
    settings["spark.sql.artifact.isolation.enabled"] = "false"
    session = delta.configure_spark_with_delta_pip(
        SparkSession.builder.master("local[2]").config(map=settings)
    ).getOrCreate()
    yield session
    session.stop()


@pytest.fixture
def source(spark):
    if spark.version < "4":
        pytest.skip("this Spark has no Python data sources")
    ndlake.spark.register(spark)


def create_views(spark, path):
    """Each view keeps its plan, so that those on top of it need not make it again. The guide's test does without."""
    with setting(spark, "spark.sql.legacy.storeAnalyzedPlanForView", "true"):
        for statement in re.sub(r"^ *--.*", "", run("views", path).stdout, flags=re.M).split(";")[:-1]:
            spark.sql(statement)


def checkpoint(spark, path):
    spark._jvm.org.apache.spark.sql.delta.DeltaLog.forTable(spark._jsparkSession, path).checkpoint()


def maintain(spark, path):
    spark.sql(f"OPTIMIZE delta.`{path}`").collect()
    spark.conf.set("spark.databricks.delta.retentionDurationCheck.enabled", "false")
    spark.sql(f"VACUUM delta.`{path}` RETAIN 0 HOURS").collect()
    checkpoint(spark, path)


def is_set(cells):
    return cells[..., None].view(np.uint8).any(-1)


@pytest.mark.parametrize("is_compacted", [False, pytest.param(True, marks=pytest.mark.newest_spark)])
def test_the_views_equal_numpy_before_and_after_compaction(is_compacted, spark, path):
    states, lake = samples.build(path, SOME_DTYPES), ndlake.open(path)
    with lake.commit() as tx:
        tx.write("paged", np.arange(1, 5001), layout="bsgs", chunks=(1,))
    lake.create_tag("second", 2)
    if is_compacted:
        lake.compact()

    create_views(spark, path)
    assert sorted(map(tuple, spark.table("ndlake_refs").collect())) == [("main", "branch", 5), ("second", "tag", 2)]
    assert [
        row.message for row in spark.sql("SELECT message FROM ndlake_versions ORDER BY version LIMIT 2").collect()
    ] == ["step 1", "step 2"]
    assert sorted(
        row.name for row in spark.sql("SELECT name FROM ndlake_tensors WHERE version = 3").collect()
    ) == sorted(states[3])
    (raw,) = spark.sql(
        "SELECT chunk FROM ndlake_rows r JOIN ndlake USING (tensor_id, write_id, ordinal)"
        " WHERE r.version = 2 AND name = 'raw'"
    ).collect()
    assert bytes(raw.chunk) == states[2]["raw"].tobytes()
    sparse = "version IN (1, 4) AND (name LIKE 'bsgs/%' OR name LIKE 'csf/%')"
    rows = spark.sql(f"SELECT * FROM ndlake_cells WHERE {sparse} OR name = 'paged'").collect()
    assert sorted(row.integer for row in rows if row.name == "paged") == list(range(1, 5001))
    samples.check_view([row for row in rows if row.name != "paged"], {at: states[at] for at in (1, 4)}, lake)


@pytest.mark.newest_spark
def test_open_tensors_through_the_views_whoever_maintains_them(spark, path):
    states, lake = samples.build_open(path, SOME_DTYPES), ndlake.open(path)
    for change in (lake.compact, lambda: maintain(spark, path)):
        create_views(spark, path)
        samples.check_view(spark.table("ndlake_cells").collect(), states, lake)
        change()
    samples.check(path, states)


@pytest.mark.newest_spark
def test_cells_that_the_views_cannot_give_are_an_error(spark, path):
    samples.build_chained(path)
    ndlake.open(path).save({"x": np.arange(1, 9)})
    # The open tensor loses the base of a delta, and the text loses the delta itself.
    lost = "kind = 'ftsf' AND slot = 0 AND codec IN ('values', 'patch') OR chunk_map IS NOT NULL AND ordinal % 2 = 0"
    spark.sql(f"DELETE FROM delta.`{path}` WHERE {lost}").collect()
    create_views(spark, path)
    for query, message in {
        "cells WHERE name = 'x' AND coordinates[0] = 1 AND low[0] <= 1 AND text = 'a'": "tensor x .*--codec open",
        "cells WHERE name = 'open' AND value = 7": "a data row of the tensor open at version 3 is missing",
        "texts WHERE text = 'new'": "a data row of the tensor text at version 3 is missing",
        "rows WHERE name = 'paged'": "a page of the chunk map of the tensor paged at version 3 is missing",
    }.items():
        with pytest.raises(Exception, match=message):
            spark.sql(f"SELECT count(*) FROM ndlake_{query} AND version = 3").collect()


@pytest.mark.newest_spark
def test_links_are_listed_by_a_view_and_survive_optimize(spark, path):
    np.save("x.npy", cells := np.arange(3000.0).reshape(30, 100))
    run("import", path, "x.npy", "--link", "--chunks", "20,100")
    ndlake.open(path).save({"y": 1})
    maintain(spark, path)
    create_views(spark, path)
    rows = spark.sql("SELECT low, url, `offset`, length FROM ndlake_links WHERE version = 1").collect()
    file = os.path.abspath("x.npy")
    assert sorted(map(tuple, rows)) == [([0, 0], file, 128, 16000), ([20, 0], file, 16128, 8000)]
    assert same(ndlake.open(path, allow_links=["."])["x"][...], cells)


@pytest.mark.newest_spark
def test_a_scan_of_three_gibibytes_fits_default_memory(spark, path):
    with ndlake.open(path).commit() as tx:
        tx.write(
            "x", np.broadcast_to(np.random.default_rng(0).integers(0, 256, 2**20, "u1"), (3072, 2**20)), layout="ftsf"
        )
    (row,) = spark.sql(f"SELECT count(*), sum(length(chunk)) FROM delta.`{path}` WHERE kind = 'ftsf'").collect()
    assert row[0] == 3072 and row[1] >= 3 * 2**30
    shutil.rmtree(path)


def as_array(frame, like):
    table, cells = frame.toArrow(), np.zeros_like(like)
    cells[table["d0"].to_numpy(), table["d1"].to_numpy()] = np.array(table["value"].to_pylist(), like.dtype)
    return cells


def test_the_data_source_equals_numpy(spark, source, path):
    states = samples.build(path, [np.dtype("u8"), np.dtype("f8")])
    assert ndlake.open(path).at(2)["csf/float64"].usage()["max_chain"] == 1

    def load(name, **options):
        return spark.read.format("ndlake").options(tensor=name, partitionBytes=1, **options).load(path)

    for layout in samples.LAYOUTS:
        assert same(as_array(load(f"{layout}/uint64"), states[4]["ftsf/uint64"]), states[4][f"{layout}/uint64"])
        cells, frame = states[2][f"{layout}/float64"], load(f"{layout}/float64", version=2)
        assert frame.where("d0 = 20").count() == (40 if layout == "ftsf" else is_set(cells[20]).sum())
        assert np.array_equal(as_array(frame, cells), cells, equal_nan=True), "unfiltered after filtered"
    assert same(as_array(load("ftsf/uint64", versionAsOf=2), states[2]["ftsf/uint64"]), states[2]["ftsf/uint64"])
    cells = states[4]["ftsf/uint64"]
    sliced = load("ftsf/uint64", slice="20:,::3")
    assert sliced.rdd.getNumPartitions() == 1 and sliced.count() == cells[20:, ::3].size
    assert [row.cells for row in load("ftsf/uint64", rows="chunks").orderBy("origin").collect()] == [
        cells[:16].ravel().tolist(),
        cells[16:].ravel().tolist(),
    ]

    spark.conf.set("spark.sql.session.timeZone", "+09:00")
    ndlake.spark.register(spark)
    ahead = (ndlake.open(path).log()[2].time + timedelta(hours=9)).replace(tzinfo=None)
    assert same(as_array(load("ftsf/uint64", timestampAsOf=str(ahead)), cells), states[2]["ftsf/uint64"])
    spark.conf.unset("spark.sql.session.timeZone")


def test_a_multi_task_write_is_one_version_or_none(spark, source, path):
    rows = spark.range(0, 600, numPartitions=3).selectExpr("id DIV 20 AS y", "id % 20 AS x", "float(id) AS value")

    def save(frame, mode):
        frame.write.format("ndlake").options(tensor="t", shape="30,20", chunks="5,20").mode(mode).save(path)

    save(rows, "overwrite")
    save(ndlake.spark.by_chunk(rows.where("x = 3").withColumn("value", -rows.value).repartition(3), (5, 20)), "append")
    with pytest.raises(Exception, match="not in the order"):
        save(rows.where("y < 20").select("x", "y", "value"), "append")
    with pytest.raises(Exception, match="out of range"):
        save(rows.withColumn("y", rows.y + 5), "append")
    with pytest.raises(Exception, match="by_chunk"):
        save(rows.repartition(2), "append")
    lake, expected = ndlake.open(path), np.arange(600, dtype="f4").reshape(30, 20)
    assert (
        same(lake.at(1)["t"][...], expected) and lake.at(1)["t"].usage()["files"] == 3 and lake["t"].dims == ("y", "x")
    )
    expected[:, 3] *= -1
    assert same(lake["t"][...], expected) and len(lake.log()) == 2


def test_the_data_source_grows_an_axis_and_chooses_the_layout(spark, source, path):
    def save(frame, **options):
        frame.write.format("ndlake").options(**options).mode("append").save(path)

    vectors = spark.range(0, 40, numPartitions=2).selectExpr("id", "array(id, -id) AS v")
    save(vectors.where("id < 20"), tensor="v", shape="-1,2", chunks="10,2", idempotencyKey="first")
    save(vectors, tensor="v", idempotencyKey="first")
    save(ndlake.spark.by_chunk(vectors.where("id >= 20"), (10, 2)), tensor="v")
    save(
        spark.range(40).selectExpr("id * 9", "id * 250", "id * 25", "id + 1").coalesce(1),
        tensor="few",
        shape="365,10000,1000",
    )
    lake = ndlake.open(path)
    assert lake["v"][...].tolist() == [[n, -n] for n in range(40)] and len(lake.log()) == 3
    assert spark.read.format("ndlake").load(path, tensor="few").count() == 40 and lake["few"][351, 9750, 975] == 40
    with pytest.raises(Exception, match="no option 'chunk'"):
        save(vectors, tensor="v", chunk="1,2")


def test_spark_may_optimize_and_vacuum(spark, path):
    states = samples.build(path, versions=11)
    retention = "delta.setTransactionRetentionDuration = 'interval 0 seconds'"
    spark.sql(f"ALTER TABLE delta.`{path}` SET TBLPROPERTIES ({retention})")
    maintain(spark, path)
    usage = ndlake.open(path).usage()
    assert usage["foreign_files"] == usage["data_files"] + usage["metadata_files"] == 4
    samples.check(path, states)
    ndlake.open(path).save({"later": np.ones(3)})
    run("compact", path)
    samples.check(path, states)
    assert spark.sql(f"SELECT count(version) FROM delta.`{path}`").first()[0] == 12


@pytest.mark.parametrize("with_vectors", [False, True])
@pytest.mark.newest_spark
def test_rows_that_spark_deleted_are_damage(with_vectors, spark, path):
    with ndlake.open(path).commit() as tx:
        tx.write("x", np.arange(1, 9), chunks=(4,))
    if with_vectors:
        spark.sql(f"ALTER TABLE delta.`{path}` SET TBLPROPERTIES (delta.enableDeletionVectors = true)")
        assert ndlake.open(path)["x"][7] == 8
    spark.sql(f"DELETE FROM delta.`{path}` WHERE kind = 'ftsf' AND slot = 1").collect()
    with pytest.raises(ndlake.DamagedError, match="missing"):
        ndlake.open(path)["x"][7]
    assert ndlake.open(path)["x"][:4].tolist() == [1, 2, 3, 4]
    assert "x [4:8] at versions 1" in run("verify", path, status=1).stdout


@pytest.mark.newest_spark
def test_text_and_moved_chunks_through_the_views_and_the_source(spark, path):
    lake, cells = (
        ndlake.open(path),
        np.array([f"é{n * 7919 % 1000}" * (n % 5) for n in range(600)], object).reshape(6, 100),
    )
    with lake.commit() as tx:
        tx.write("t", cells, chunks=(2, 64))
    with lake.commit() as tx:
        tx.drop("d0", slice(2), group="t")
    with lake.commit() as tx:
        tx["t"][0, 1:3] = ["new", ""]
    newer = cells[2:].copy()
    newer[0, 1:3] = "new", ""
    assert lake["t"].usage()["max_chain"] == 1
    create_views(spark, path)
    for version, state in ((1, cells), (3, newer)):
        rows = spark.sql(f"SELECT coordinates, text FROM ndlake_cells WHERE version = {version}").collect()
        assert {tuple(row[0]): row[1] for row in rows} == {at: text for at, text in np.ndenumerate(state) if text}
    rows = ndlake.spark.read(spark, path, "t").collect()
    assert {tuple(row[:2]): row[2] for row in rows} == dict(np.ndenumerate(newer))


def test_the_change_data_feed_lists_our_commits_and_a_constraint_stops_them(spark, path):
    lake, table = ndlake.open(path), f"delta.`{path}`"
    for value in range(1, 4):
        lake.save({"x": np.full(4, value)})
    spark.sql(f"ALTER TABLE {table} SET TBLPROPERTIES (delta.enableChangeDataFeed = true)")
    spark.sql(f"OPTIMIZE {table}").collect()
    checkpoint(spark, path)
    for value in range(4, 16):
        lake.save({"x": np.full(4, value)})
    lake.compact()
    assert [lake.at(number)["x"][0] for number in range(1, 16)] == list(range(1, 16)) and not lake.verify()["damage"]
    assert not os.path.exists(f"{path}/_delta_log/._last_checkpoint.crc")
    changes = spark.read.format("delta").options(readChangeFeed=True, startingVersion=3).load(path)
    added = changes.where("version IS NOT NULL AND _change_type = 'insert'").select("version.number")
    assert {row[0] for row in added.collect()} >= set(range(4, 16))
    spark.sql(f"ALTER TABLE {table} ADD CONSTRAINT positive CHECK (write_id > 0)")
    with pytest.raises(ndlake.InvalidError, match="CHECK constraints"):
        lake.save({"x": 1})
    spark.sql(f"ALTER TABLE {table} DROP CONSTRAINT positive")
    assert lake.save({"x": 1}).number == 16


FEATURES = {
    "deletionVectors": "delta.enableDeletionVectors = true",
    "v2Checkpoint": "delta.checkpointPolicy = 'v2'",
    "inCommitTimestamp": "delta.enableInCommitTimestamps = true",
    "rowTracking": "delta.enableRowTracking = true",
    "columnMapping": "delta.columnMapping.mode = 'name'",
    "changeDataFeed": "delta.enableChangeDataFeed = true",
}


@pytest.mark.parametrize("features", [list(FEATURES)[:3], list(FEATURES)[3:]], ids="+".join)
@pytest.mark.newest_spark
def test_spark_turns_features_on_and_both_go_on(features, spark, path):
    states, table = samples.build(path, [np.dtype("f4")], versions=3), f"delta.`{path}`"
    lake = ndlake.open(path)

    def write(count):
        for _ in range(count):
            arrays = states[len(states) + 1] = {name: cells.copy() for name, cells in states[len(states)].items()}
            arrays["ftsf/float32"][2, 2] = len(states)
            ndlake.open(path).save({"ftsf/float32": arrays["ftsf/float32"]})

    spark.sql(f"ALTER TABLE {table} SET TBLPROPERTIES ({', '.join(map(FEATURES.get, features))})")
    write(1)
    maintain(spark, path)
    if "deletionVectors" in features:
        spark.sql(f"UPDATE {table} SET step = step WHERE slot = 0 AND kind = 'ftsf' OR version.number = 2").collect()
        assert len([add for add in harness.actions(path, "add") if "deletionVector" in add]) == 2
    if "columnMapping" in features:
        spark.sql(f"ALTER TABLE {table} RENAME COLUMN chunk TO payload")
    samples.check(path, states)
    write(11)
    total = spark.sql(f"SELECT count(*) FROM {table}").first()[0]
    spark._jvm.org.apache.spark.sql.delta.DeltaLog.clearCache()
    assert spark.sql(f"SELECT count(DISTINCT write_id, ordinal), count(write_id) FROM {table}").first() == (
        total,
        total,
    )
    lake.compact()
    lake.vacuum(grace=0)
    assert not list(Path(path).glob("deletion_vector_*.bin"))
    samples.check(path, states)
    spark._jvm.org.apache.spark.sql.delta.DeltaLog.clearCache()
    assert sorted(
        row[0] for row in spark.sql(f"SELECT version.number FROM {table} WHERE ordinal = 0 AND kind = 'meta'").collect()
    ) == list(states)
    write(2)
    if "rowTracking" in features:
        ids = [row[0] for row in spark.sql(f"SELECT _metadata.row_id FROM {table}").collect()]
        assert len(set(ids) - {None}) == len(ids)
        ours = [info for info in harness.actions(path, "commitInfo") if info["engineInfo"].startswith("ndlake")]
        kept = {(info["operation"], info["tags"]["delta.rowTracking.preserved"]) for info in ours}
        assert ("WRITE", "true") in kept and not kept & {("WRITE", "false"), ("OPTIMIZE", "true")}
    if "inCommitTimestamp" in features:
        times = [info["inCommitTimestamp"] for info in harness.actions(path, "commitInfo")]
        assert [
            round(row.timestamp.timestamp() * 1000) for row in spark.sql(f"DESCRIBE HISTORY {table} LIMIT 2").collect()
        ] == times[:-3:-1]
    if "columnMapping" in features:
        for add in harness.actions(path, "add", harness.entries(path)[-1:]):
            assert all(b"PARQUET:field_id" in field.metadata for field in pq.read_schema(f"{path}/{add['path']}"))
    maintain(spark, path)
    samples.check(path, states)
    if "columnMapping" in features:
        spark.sql(f"ALTER TABLE {table} DROP COLUMN floats")
        with pytest.raises(ndlake.InvalidError, match="columnMapping.*floats"):
            ndlake.open(path).keys()


def test_statistics_that_spark_keeps_as_a_struct_still_prune(spark, path):
    for number in range(8):
        ndlake.open(path).save({f"x{number}": np.ones(3)})

    def requests():
        lake = ndlake.open(path)
        before = lake.stats()["requests"]
        assert lake["x3"][0] == 1
        return lake.stats()["requests"] - before

    expected, stats = (
        requests(),
        "delta.checkpoint.writeStatsAsJson = false, delta.checkpoint.writeStatsAsStruct = true",
    )
    spark.sql(f"ALTER TABLE delta.`{path}` SET TBLPROPERTIES ({stats})")
    checkpoint(spark, path)
    found = requests()
    if spark.version < "4.1":
        pytest.skip("this Delta then writes a checkpoint with no statistics at all, which is read without pruning")
    assert found == expected


def test_our_checkpoint_has_the_structs_that_the_table_asks_for(spark, path):
    lake, table = ndlake.open(path), f"delta.`{path}`"
    lake.save({"x0": np.ones(3)})
    structs = "delta.checkpoint.writeStatsAsJson = false, delta.checkpoint.writeStatsAsStruct = true"
    spark.sql(f"ALTER TABLE {table} SET TBLPROPERTIES ({structs})")
    for number in range(1, 5):
        lake.save({f"x{number}": np.ones(3)})
    lake.compact()
    adds = pq.read_table(max(Path(path).glob("_delta_log/*.checkpoint.parquet")))["add"].drop_null().to_pylist()
    for add in adds:
        slots = pq.read_table(f"{path}/{add['path']}", columns=["slot"])["slot"].to_pylist()
        statistics = add["stats_parsed"]
        assert (statistics["numRecords"], statistics["maxValues"]["slot"]) == (len(slots), max(slots))
        assert add["partitionValues_parsed"] == dict(add["partitionValues"]) and "stats" not in add
    spark._jvm.org.apache.spark.sql.delta.DeltaLog.clearCache()
    assert spark.sql(f"SELECT count(*) FROM {table} WHERE kind = 'ftsf' AND slot = 0").first()[0] == 5
    assert ndlake.open(path).verify()["damage"] == [] and ndlake.open(path)["x3"][0] == 1


def test_vacuum_keeps_the_vectors_and_sidecars_in_use_and_deletes_the_others(spark, path):
    def count(pattern):
        return len(list(Path(path).glob(pattern)))

    states, table = samples.build(path, [np.dtype("f4")], versions=2), f"delta.`{path}`"
    spark.sql(f"ALTER TABLE {table} SET TBLPROPERTIES ({FEATURES['v2Checkpoint']}, {FEATURES['deletionVectors']})")
    checkpoint(spark, path)
    spark.sql(f"UPDATE {table} SET step = step WHERE slot = 0 AND kind = 'ftsf'").collect()
    checkpoint(spark, path)
    vectors = count("deletion_vector_*.bin")
    assert vectors > 0 and count("_delta_log/_sidecars/*.parquet") == 2
    ndlake.open(path).vacuum(grace=0)
    assert (count("deletion_vector_*.bin"), count("_delta_log/_sidecars/*.parquet")) == (vectors, 1)
    samples.check(path, states)
    ndlake.open(path).compact()
    ndlake.open(path).vacuum(grace=0)
    assert (count("deletion_vector_*.bin"), count("_delta_log/_sidecars/*.parquet")) == (0, 0)
    samples.check(path, states)
    spark._jvm.org.apache.spark.sql.delta.DeltaLog.clearCache()
    assert spark.sql(f"SELECT count(version) FROM {table}").first()[0] == 2


def test_a_dropped_feature_leaves_a_protected_log_that_vacuum_keeps(spark, path):
    if spark.version < "4":
        pytest.skip("this Delta drops a feature only with its history")
    ndlake.open(path).save({"x": 1})
    spark.sql(f"ALTER TABLE delta.`{path}` SET TBLPROPERTIES ({FEATURES['v2Checkpoint']})")
    spark.sql(f"ALTER TABLE delta.`{path}` DROP FEATURE v2Checkpoint")
    lake = ndlake.open(path)
    assert lake.save({"x": 2}).number == 2 and "checkpointProtection" in lake.features()["delta"]
    assert lake.vacuum(grace=0)["log_files_deleted"] == 0 and lake.at(1)["x"][...] == 1
