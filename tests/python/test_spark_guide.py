"""The Spark guides print what they show, on real Spark."""

import importlib.util
import shutil
import sys

import harness
import pytest
import spark_cluster
from conftest import ROOT, need
from doc_examples import check_page
from spark_settings import QUICK_PLANS, SMALL

SETTINGS = SMALL | QUICK_PLANS | {"spark.databricks.delta.snapshotPartitions": "1"}


def run_the_guide(page):
    check_page(ROOT / "docs/guides" / page)


@pytest.mark.parametrize("page", ["spark.md", "spark-sql.md"])
def test_the_guide_prints_what_it_shows(page, path, monkeypatch):
    """The guide runs in a new process, since another file may have started this process's JVM without Delta."""
    need(shutil.which("java") and importlib.util.find_spec("delta"), "Java, pyspark and delta-spark")
    if page == "spark-sql.md":
        monkeypatch.setenv("NDLAKE_SPARK_JAR", spark_cluster.jar())
    flags = " ".join(f"--conf '{key}={value}'" for key, value in SETTINGS.items())
    monkeypatch.setenv("PYSPARK_SUBMIT_ARGS", f"{flags} pyspark-shell")
    monkeypatch.setenv("PYSPARK_PYTHON", sys.executable)
    monkeypatch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
    with harness.started(*harness.calling(run_the_guide, page)) as process:
        errors = process.communicate(timeout=10 * harness.PATIENCE)[1]
    assert process.returncode == 0, errors[-6000:]
