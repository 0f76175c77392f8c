"""`ndlake.spark.read` and `write`, with executors in processes of their own. CI runs this on Spark 3.5 too."""

import importlib.util
import os
import shutil
import sys
from datetime import timedelta

import numpy as np
import pytest
from conftest import need

import ndlake


@pytest.fixture(scope="module")
def spark():
    need(shutil.which("java") and importlib.util.find_spec("pyspark"), "Java and pyspark")
    import pyspark
    from pyspark.sql import SparkSession

    os.environ.update(PYSPARK_PYTHON=sys.executable, SPARK_LOCAL_IP="127.0.0.1", SPARK_HOME=pyspark.__path__[0])
    os.environ["SPARK_SCALA_VERSION"] = "2.12" if pyspark.__version__ < "4" else "2.13"
    settings = {"spark.driver.host": "127.0.0.1", "spark.ui.enabled": "false", "spark.sql.shuffle.partitions": "3"}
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
    frame = ndlake.spark.read(spark, path, "o'cean", partitionBytes=600)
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
