"""A standalone Spark cluster on loopback with the connector's JAR.

Its two workers count as different hosts, since Spark starts the speculative twin of a task only on another.
"""

import contextlib
import importlib.util
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import harness
from conftest import ROOT, need
from spark_settings import JAVA_OPTIONS, SMALL

SETTINGS = SMALL | {
    "spark.sql.session.timeZone": "UTC",
    "spark.default.parallelism": "2",
    "spark.executor.memory": "600m",
    "spark.locality.wait": "0",
    "spark.shuffle.io.maxRetries": "0",
    "spark.eventLog.enabled": "true",
    "spark.eventLog.compress": "false",
    # Parquet's own filters miss NaN, and its tables are what the answers are compared with.
    "spark.sql.parquet.filterPushdown": "false",
    # No task gets a twin until a test lowers the multiplier.
    "spark.speculation": "true",
    "spark.speculation.multiplier": "1000000",
    "spark.speculation.quantile": "0.5",
    "spark.speculation.efficiency.enabled": "false",
}


def jar():
    found = os.environ.get("NDLAKE_SPARK_JAR") or next((ROOT / "spark/target").glob("ndlake-spark-*.jar"), None)
    need(found and shutil.which("java") and importlib.util.find_spec("pyspark"), "Java, pyspark and spark/build")
    return str(found)


def end_jvm():
    """A JVM keeps the JARs that it began with, and other files' sessions have other ones."""
    from pyspark import SparkContext

    if SparkContext._gateway is not None:
        SparkContext._gateway.shutdown()
        SparkContext._gateway.proc.kill()
        SparkContext._gateway = SparkContext._jvm = None


class Cluster:
    def __init__(self, folder, spark, workers):
        self.folder = folder
        self.spark = spark
        self.workers = workers

    def executors(self):
        found = []
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                is_ours = os.getsid(int(process.name)) in [worker.pid for worker in self.workers]
                if is_ours and b"CoarseGrainedExecutorBackend" in (process / "cmdline").read_bytes():
                    found.append(int(process.name))
        return found

    def native_threads(self):
        """How many threads of the executors are making rows."""
        count = 0
        for name in [name for process in self.executors() for name in Path(f"/proc/{process}/task").glob("*/comm")]:
            with contextlib.suppress(OSError):
                count += name.read_text() == "ndlake-ahead\n"
        return count

    def memory(self):
        """The bytes that the executors hold, apart from mapped files."""
        states = [Path(f"/proc/{process}/status").read_text() for process in self.executors()]
        return sum(int(state.split("RssAnon:")[1].split()[0]) << 10 for state in states)

    def wait_for_executors(self):
        """The list has the driver too."""
        harness.wait_until(lambda: self.spark._jsc.sc().getExecutorMemoryStatus().size() == 3)

    def kill_executors(self):
        for process in self.executors():
            os.kill(process, signal.SIGKILL)

    @contextlib.contextmanager
    def speculating(self):
        settings = self.spark._jsc.sc().conf()
        settings.set("spark.speculation.multiplier", "1")
        try:
            yield
        finally:
            settings.set("spark.speculation.multiplier", SETTINGS["spark.speculation.multiplier"])

    def logs(self):
        """All that the driver and the executors have logged, with the event log."""
        self.spark._jsc.sc().listenerBus().waitUntilEmpty()
        files = [*self.folder.rglob("stderr"), *self.folder.rglob("*.log"), *(self.folder / "events").rglob("*")]
        return "".join(file.read_text(errors="replace") for file in files if file.is_file())


@contextlib.contextmanager
def started(folder):
    path = jar()
    import pyspark
    from py4j.protocol import Py4JJavaError
    from pyspark.sql import SparkSession

    home = pyspark.__path__[0]
    os.environ.update(PYSPARK_PYTHON=sys.executable, SPARK_LOCAL_IP="127.0.0.1", SPARK_HOME=home)
    os.environ["SPARK_SCALA_VERSION"] = "2.12" if pyspark.__version__ < "4" else "2.13"
    (folder / "events").mkdir()
    logging = folder / "log4j2.properties"
    logging.write_text(
        "rootLogger.level = info\nrootLogger.appenderRef.file.ref = file\nappender.file.type = File\n"
        f"appender.file.name = file\nappender.file.fileName = {folder}/driver.log\n"
        "appender.file.layout.type = PatternLayout\nappender.file.layout.pattern = %p %c{1}: %m%n%ex\n"
    )

    with contextlib.ExitStack() as stack:

        def daemon(kind, host, *arguments):
            command = [f"{home}/bin/spark-class", f"org.apache.spark.deploy.{kind}", "--host", host, "--webui-port", 0]
            options = f"{JAVA_OPTIONS} -Dspark.master.rest.enabled=false"
            variables = os.environ | {"SPARK_LOCAL_IP": host, "SPARK_DAEMON_JAVA_OPTS": options}
            log = stack.enter_context((folder / f"{kind}-{host}.log").open("w"))
            running = harness.started(*command, *arguments, env=variables, stdout=log, stderr=subprocess.STDOUT)
            return stack.enter_context(running)

        port = stack.enter_context(harness.reserved_port())
        url = f"spark://127.0.0.1:{port}"
        daemon("master.Master", "127.0.0.1", "--port", port)
        harness.wait_until(lambda: socket.socket().connect_ex(("127.0.0.1", port)) == 0)
        workers = [
            daemon("worker.Worker", host, "--cores", 1, "--memory", "600m", "--work-dir", folder / host, url)
            for host in ("127.0.0.1", "127.0.0.2")
        ]

        end_jvm()
        stack.callback(end_jvm)
        own = {
            "spark.jars": path,
            "spark.eventLog.dir": str(folder / "events"),
            "spark.sql.warehouse.dir": str(folder / "warehouse"),
            "spark.driver.extraJavaOptions": f"{JAVA_OPTIONS} -Dlog4j2.configurationFile={logging}",
        }
        if pyspark.__version__ >= "4":
            own["spark.plugins"] = "org.apache.spark.sql.connect.SparkConnectPlugin"
            own["spark.connect.grpc.binding.address"] = "127.0.0.1"
            own["spark.connect.grpc.binding.port"] = stack.enter_context(harness.reserved_port())
        try:
            spark = stack.enter_context(SparkSession.builder.master(url).config(map=SETTINGS | own).getOrCreate())
            spark.sparkContext.setLogLevel("INFO")
            cluster = Cluster(folder, spark, workers)
            cluster.wait_for_executors()
        except Py4JJavaError as error:
            # Its text is in the JVM, which will have ended when pytest asks for it.
            raise RuntimeError(str(error)) from None
        yield cluster


@contextlib.contextmanager
def setting(spark, name, value):
    before = spark.conf.get(name)
    spark.conf.set(name, value)
    try:
        yield
    finally:
        spark.conf.set(name, before)


def scans(frame):
    """The nodes that read a lake in the plan of a frame that has been run."""
    found, left = [], [frame._jdf.queryExecution().executedPlan()]
    while left:
        node = left.pop()
        kind = node.getClass().getSimpleName()
        if kind == "AdaptiveSparkPlanExec":
            left.append(node.executedPlan())
        elif kind.endswith("QueryStageExec"):
            left.append(node.plan())
        elif kind == "BatchScanExec":
            found.append(node)
        left += [node.children().apply(index) for index in range(node.children().size())]
    return found


def chunks(frame, metric="chunksRead"):
    """Runs a frame, and returns how many chunks that has read."""
    frame.collect()
    return sum(scan.metrics().apply(metric).value() for scan in scans(frame))
