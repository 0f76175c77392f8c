"""Makes `load()` of the data source choose its version over Spark Connect, as it does without.

Connect sends a plan only when an action needs it, and the server would choose the version anew for each action.
"""

from typing import Any

from pyspark.sql.connect.dataframe import DataFrame
from pyspark.sql.connect.readwriter import DataFrameReader
from pyspark.sql.connect.session import SparkSession

from ndlake.spark._connector import ASK_VERSION
from ndlake.spark._options import VERSION_OPTIONS

_VERSION_KEYS = {name.lower() for name in VERSION_OPTIONS}


class _PinningReader(DataFrameReader):
    def load(self, path: Any = None, format: str | None = None, schema: Any = None, **options: Any) -> DataFrame:
        frame = super().load(path, format, schema, **options)
        if (self._format or "").lower() != "ndlake":
            return frame

        def load_with(options: dict[str, Any]) -> DataFrame:
            return DataFrameReader(self._client).format("ndlake").options(**options).load(path)

        (number,) = load_with(self._options | {ASK_VERSION: "true"}).columns
        others = {
            key: value for key, value in self._options.items() if key.lower().replace("_", "") not in _VERSION_KEYS
        }
        # A range of versions stays as it is, since a number alone would read the whole tensor.
        is_range = any(".." in str(value) for key, value in self._options.items() if key not in others)
        return frame if is_range else load_with(others | {"version": number})


def pin_loads(spark: SparkSession) -> None:
    """Gives one session a `read` that pins the loads of ndlake, and leaves other formats alone."""
    spark.__class__ = type(type(spark).__name__, (type(spark),), {"read": property(_PinningReader)})
