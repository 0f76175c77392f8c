"""Object stores that refuse, throttle and break, and many processes at once."""

import http.client
import http.server
import os
import signal
import subprocess
import sys
import threading
import time
from datetime import timedelta

import boto3
import numpy as np
import pytest
from conftest import report, run, stats

import ndlake


def environment(**changes):
    merged = {**os.environ, "AWS_CONFIG_FILE": "config", "AWS_SHARED_CREDENTIALS_FILE": "credentials", **changes}
    return {name: value for name, value in merged.items() if value is not None}


def test_refusals_are_specific_and_keep_secrets(s3, path):
    no_keys = {"AWS_ACCESS_KEY_ID": None, "AWS_SECRET_ACCESS_KEY": None}
    for location, changes, cause in [
        (s3, {"AWS_SECRET_ACCESS_KEY": "hunter2-hunter2"}, "access denied"),
        ("s3://no-such-bucket/lake", {}, "bucket does not exist"),
        (s3, no_keys, "no credentials"),
        ("s3://me:hunter2-hunter2@ndlake-test/lake", {}, "never in the URL"),
    ]:
        error = run("ls", location, status=1, env=environment(**changes)).stderr
        assert cause in error and "hunter2" not in error and "ndlake-test-secret" not in error


def test_a_profile_gives_the_keys(s3, path):
    ndlake.open(s3).save({"x": np.ones(1)})
    with open("credentials", "w") as file:
        file.write("[work]\naws_access_key_id = ndlake-test\naws_secret_access_key = ndlake-test-secret\n")
    assert (
        "float64"
        in run("ls", s3, env=environment(AWS_ACCESS_KEY_ID=None, AWS_SECRET_ACCESS_KEY=None, AWS_PROFILE="work")).stdout
    )


@pytest.fixture
def proxy(s3):
    """A proxy to the S3 server. `trouble(method, path)` gives a status to answer, or "drop" to lose the reply."""

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def forward(self):
            body, trouble = (
                self.rfile.read(int(self.headers.get("Content-Length", 0))),
                server.trouble(self.command, self.path),
            )
            status, headers, content = trouble, [], b""
            if not isinstance(trouble, int):
                upstream = http.client.HTTPConnection(os.environ["NDLAKE_TEST_S3"].removeprefix("http://"))
                upstream.request(self.command, self.path, body, dict(self.headers))
                reply = upstream.getresponse()
                status, headers, content = reply.status, reply.getheaders(), reply.read()
            self.close_connection = trouble == "drop"
            if trouble != "drop":
                self.send_response(status)
                for name, value in [
                    (name, value) for name, value in headers if name not in ("Content-Length", "Transfer-Encoding")
                ] + [("Content-Length", len(content))]:
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(content)

        do_GET = do_PUT = do_POST = do_DELETE = forward

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.open = lambda: ndlake.open(s3, storage_options={"endpoint": f"http://127.0.0.1:{server.server_port}"})
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def test_throttling_and_lost_replies_are_retried(proxy, s3):
    calls, troubles = {}, ["drop", 503, 500]

    def first_time_fails(method, path):
        calls[method, path] = calls.get((method, path), 0) + 1
        return troubles[step] if calls[method, path] == 1 else None

    proxy.trouble = first_time_fails
    for step in range(3):
        calls.clear()
        assert proxy.open().save({"x": np.full(9, step + 1)}).number == step + 1
    proxy.trouble = lambda method, path: "drop" if method == "PUT" and path.endswith(".json") else None
    assert proxy.open().save({"x": np.full(9, 4)}).number == 4
    lake = ndlake.open(s3)
    assert [lake.at(version.number)["x"][0] for version in lake.log()] == [4, 3, 2, 1]


def test_a_full_store_is_named_and_retries_are_bounded(proxy, s3):
    calls = []
    proxy.trouble = lambda method, path: calls.append(path) or 507 if "kind" in path and method == "PUT" else None
    with pytest.raises(ndlake.StorageError, match="full"):
        proxy.open().save({"x": np.ones(3)})
    assert 2 < len(calls) < 20 and not ndlake.open(s3).exists()


def test_a_full_disk_is_named(path):
    ndlake.open(path).save({"x": np.ones(3)})
    with open("/dev/full", "w") as full:
        result = subprocess.run(
            [os.environ.get("NDLAKE_BIN", "ndlake"), "slice", path, "x"], stdout=full, stderr=subprocess.PIPE, text=True
        )
    assert result.returncode == 1 and "the disk is full" in result.stderr


def test_vacuum_aborts_stale_uploads_of_its_own_lake(s3):
    client, prefix = boto3.client("s3"), s3.rsplit("/", 1)[1]
    ndlake.open(s3).save({"x": np.ones(1)})
    keys = [f"{lake}/kind=ftsf/nd-{1:014x}-{0:016x}.parquet" for lake in (prefix, prefix + "-other")]
    for key in keys:
        client.create_multipart_upload(Bucket="ndlake-test", Key=key)
    assert report("vacuum", s3)["uploads_aborted"] == 1
    assert [
        len(client.list_multipart_uploads(Bucket="ndlake-test", Prefix=key).get("Uploads", [])) for key in keys
    ] == [0, 1]


def test_one_chunk_of_a_gibibyte_transfers_little(s3):
    chunk = np.random.default_rng(0).random((4, 256, 256), "f4")
    with ndlake.open(s3).commit() as tx:
        tx.write("x", np.broadcast_to(chunk, (1024, *chunk.shape)), chunks=(1, *chunk.shape))
    assert 0.7 * 2**20 < stats("slice", s3, "x", "500,:,:,0", "--all")["bytes_fetched"] < 1.5 * 2**20
    assert stats("slice", s3, "x", "500,0,0,0")["bytes_fetched"] < 0.25 * 2**20
    ndlake.open(s3).save({"x": np.zeros(1)})
    ndlake.open(s3).expire(keep_last=1)
    assert ndlake.open(s3).vacuum(grace=timedelta(0))["bytes_deleted"] > 2**29


WRITER = """
import os, sys, ndlake
lake, row = ndlake.open(sys.argv[1]), int(sys.argv[2])
for step in range(int(sys.argv[3]), int(sys.argv[4])):
    with lake.commit(f"{row} {step}", idempotency_key=f"{row} {step}") as tx:
        tx["x"][row, step] = step + 1
    os.write(1, f"{tx.version.number}\\n".encode())
"""


def test_eight_writers_beside_compaction_a_reader_and_kills(location):
    commits, lake, acknowledged, failures, done = (
        100,
        ndlake.open(location),
        [[] for _ in range(8)],
        [],
        threading.Event(),
    )
    start = np.random.default_rng(0).random((8, 1000), "f4") - 2
    with lake.commit() as tx:
        tx.write("x", start, chunks=(1, 1000))
    kills = []

    def write(row):
        while len(acknowledged[row]) < commits:
            command = [sys.executable, "-c", WRITER, location, str(row), str(len(acknowledged[row])), str(commits)]
            with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
                for line in process.stdout:
                    acknowledged[row].append(int(line))
                    # The writer is somewhere in its next commit by now.
                    if len(acknowledged[row]) in (5 + 7 * row, 60 + row):
                        process.kill()
            assert process.returncode in (0, -signal.SIGKILL)
            kills.append(process.returncode)

    def read():
        for row, cells in enumerate(ndlake.open(location)["x"][...]):
            count = (cells > 0).sum()
            assert np.array_equal(cells, np.r_[1 : count + 1, start[row, count:]])

    def guarded(work, *arguments):
        try:
            work(*arguments)
        except BaseException as error:
            failures.append(error)

    def repeat(work):
        while not done.is_set():
            work()
            time.sleep(1)

    writers = [threading.Thread(target=guarded, args=(write, row)) for row in range(8)]
    others = [
        threading.Thread(target=guarded, args=(repeat, work))
        for work in (read, lambda: ndlake.open(location).compact())
    ]
    for thread in writers + others:
        thread.start()
    for thread in writers:
        thread.join()
    done.set()
    for thread in others:
        thread.join()
    assert failures == [] and -signal.SIGKILL in kills
    lake.refresh()
    messages = {version.number: version.message for version in lake.log()}
    assert len(messages) == 1 + 8 * commits
    assert [[messages[number] for number in numbers] for numbers in acknowledged] == [
        [f"{row} {step}" for step in range(commits)] for row in range(8)
    ]
    assert (lake["x"][:, :commits] == np.arange(1, commits + 1)).all() and lake.verify()["damage"] == []
