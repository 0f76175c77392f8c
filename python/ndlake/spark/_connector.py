"""The JAR of the native connector, which takes over `format("ndlake")` and `read` if a session has it."""

from collections.abc import Mapping

from pyspark.sql import DataFrame, SparkSession

SOURCE = "ndlake.spark.LakeSource"

#: With this option a read gives one column, whose name is the number of the version that it would read.
ASK_VERSION = "ndlake.askVersion"


def is_in(spark: SparkSession) -> bool:
    """Whether a session has the JAR. It asks through a read, since a remote session has no JVM to ask."""
    try:
        return not spark.read.format(SOURCE).option(ASK_VERSION, "true").load().columns
    except Exception as error:
        if "DATA_SOURCE_NOT_FOUND" not in str(error):
            raise
        return False


def load(spark: SparkSession, url: str, options: Mapping[str, str], storage: Mapping[str, str] | None) -> DataFrame:
    """Reads through the connector. Spark hides options with "secret" in their names, and links may have keys."""
    hidden = {**(storage or {}), **{name: value for name, value in options.items() if name == "allowlinks"}}
    shown = {name: value for name, value in options.items() if name != "allowlinks"}
    return spark.read.format(SOURCE).options(**shown, **{f"secret.{name}": hidden[name] for name in hidden}).load(url)
