"""What ndlake adds to a Spark session."""

from collections.abc import Iterator

import pandas as pd
from pyspark.sql import SparkSession, functions

from ndlake import _native, decoder
from ndlake.spark import _connector


def _answer(requests: Iterator[pd.Series]) -> Iterator[pd.Series]:
    """`decoder.answer` with the annotations by which Spark tells the kind of a function."""
    return decoder.answer(requests)


def register(spark: SparkSession) -> None:
    """Add the function `ndlake_decode` to a session, and from Spark 4.0 on the data source `format("ndlake")`.

    The views that `ndlake views --tensor NAME --temporary` prints call that function. A session with the JAR of the
    connector has the data source already.

    Args:
        spark: The `SparkSession`.
    """
    spark.udf.register(_native.FUNCTION, functions.pandas_udf(_answer, "array<string>"))  # type: ignore[call-overload]
    if not _connector.is_in(spark):
        if not hasattr(type(spark), "dataSource"):
            return
        from ndlake.spark._source import Source

        class InSessionZone(Source):
            zone = spark.conf.get("spark.sql.session.timeZone") or "UTC"

        spark.dataSource.register(InSessionZone)
    if type(spark.read).__module__.startswith("pyspark.sql.connect"):
        from ndlake.spark._pinning import pin_loads

        pin_loads(spark)  # type: ignore[arg-type]
