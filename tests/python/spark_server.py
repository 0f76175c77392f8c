"""A Spark Connect server with Delta on loopback, whose Python workers are watched."""

import contextlib
import importlib.util
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from importlib.metadata import version
from pathlib import Path

from conftest import need
from spark_settings import DELTA, SMALL

SETTINGS = SMALL | DELTA | {"spark.connect.grpc.binding.address": "127.0.0.1", "spark.driver.memory": "2g"}


def packages():
    spark, delta = version("pyspark"), version("delta-spark")
    if spark >= "4":
        return [
            f"io.delta:delta-spark_{spark[:3]}_2.13:{delta}" if delta >= "4.1" else f"io.delta:delta-spark_2.13:{delta}"
        ]
    # Spark 3.5 comes without its Connect server.
    return [f"io.delta:delta-spark_2.12:{delta}", "org.apache.spark:spark-connect_2.12:3.5.7"]


class Workers:
    """The most memory that any Python process in the server's session has held."""

    def __init__(self, session_id):
        self.session_id = session_id
        self.peak = 0

    def look(self):
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError, KeyError):
                if os.getsid(int(folder.name)) == self.session_id:
                    status = dict(line.split(":", 1) for line in (folder / "status").read_text().splitlines())
                    if "python" in status["Name"]:
                        self.peak = max(self.peak, int(status["VmHWM"].split()[0]) * 1024)

    def watch(self, stopped):
        while not stopped.wait(0.2):
            self.look()


@contextlib.contextmanager
def connect(folder, port):
    """Yields a remote session, and its `Workers`."""
    has_packages = all(importlib.util.find_spec(name) for name in ("pyspark", "delta", "grpc"))
    need(shutil.which("java") and has_packages, "Java, pyspark, delta-spark and grpcio")
    import pyspark
    from pyspark.sql.connect.session import SparkSession

    settings = SETTINGS | {"spark.connect.grpc.binding.port": port, "spark.sql.warehouse.dir": folder / "warehouse"}
    home = pyspark.__path__[0]
    command = [f"{home}/bin/spark-submit", "--master", "local[2]", "--packages", ",".join(packages())]
    command += [part for key, value in settings.items() for part in ("--conf", f"{key}={value}")]
    command += ["--class", "org.apache.spark.sql.connect.service.SparkConnectServer", "spark-internal"]
    environment = os.environ | {"PYSPARK_PYTHON": sys.executable, "SPARK_LOCAL_IP": "127.0.0.1", "SPARK_HOME": home}
    log = folder / "server.log"
    with log.open("w") as output:
        server = subprocess.Popen(
            command, env=environment, cwd=folder, stdout=output, stderr=output, start_new_session=True
        )
    workers, stopped = Workers(server.pid), threading.Event()
    threading.Thread(target=workers.watch, args=(stopped,), daemon=True).start()
    try:
        while socket.socket().connect_ex(("127.0.0.1", port)):
            assert server.poll() is None, log.read_text()[-4000:]
            time.sleep(0.2)
        session = SparkSession(f"sc://127.0.0.1:{port}")
        # This variable makes `pyspark.sql.functions` build remote columns. Other files' sessions are not remote.
        os.environ["SPARK_CONNECT_MODE_ENABLED"] = "1"
        session._set_default_and_active_session(session)
        yield session, workers
        session.stop()
    finally:
        os.environ.pop("SPARK_CONNECT_MODE_ENABLED", None)
        stopped.set()
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()
