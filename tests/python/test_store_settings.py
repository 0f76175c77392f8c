"""Credentials, certificates and other settings of object stores, and the keys and limits that real ones have."""

import http.client
import http.server
import json
import os
import shutil
import ssl
import subprocess
import threading
from datetime import UTC, datetime, timedelta
from pathlib import Path
from urllib.parse import unquote

import google_mock
import harness
import numpy as np
import pandas as pd
import pytest
from conftest import need, run
from test_clouds import Cloud
from test_stores import environment

import ndlake

NO_KEYS = {"AWS_ACCESS_KEY_ID": None, "AWS_SECRET_ACCESS_KEY": None}
KEYS = {"access_key_id": "ndlake-test", "secret_access_key": "ndlake-test-secret"}


def test_the_url_alone_names_the_bucket(s3, monkeypatch):
    monkeypatch.setenv("AWS_BUCKET", "another")
    ndlake.open(s3).save({"x": 1})
    assert harness.entries(s3)
    with pytest.raises(ndlake.InvalidError, match="URL names"):
        ndlake.open(s3, storage_options={"bucket": "another"})


def test_keys_in_options_win_over_the_environment_or_are_refused(s3, monkeypatch):
    monkeypatch.setenv("AWS_SKIP_SIGNATURE", "true")
    assert ndlake.open(s3, storage_options=KEYS).save({"x": 1}).number == 1
    for options in ({"access_key_id": "half"}, KEYS | {"profile": "work"}, KEYS | {"allow_http": "false"}):
        with pytest.raises(ndlake.InvalidError, match="cannot set up"):
            ndlake.open(s3, storage_options=options)


class Empty(http.server.BaseHTTPRequestHandler):
    """A bucket with nothing in it, which notes the headers that it gets."""

    seen = []

    def do_GET(self):
        self.seen.append(self.headers)
        is_listing = "list-type" in self.path
        google_mock.send(self, 200 if is_listing else 404, {}, b"<ListBucketResult/>" if is_listing else b"")


def test_requester_pays_in_the_spelling_of_aws(monkeypatch):
    monkeypatch.setenv("AWS_REQUEST_PAYER", "requester")
    Empty.seen.clear()
    with harness.serving(Empty) as endpoint:
        assert not ndlake.open("s3://box/lake", storage_options={"endpoint": endpoint}).exists()
    assert {headers["x-amz-request-payer"] for headers in Empty.seen} == {"requester"}


@pytest.fixture
def private_endpoint(path):
    """An empty bucket whose certificate only the authority in `ca.pem` vouches for."""
    need(shutil.which("openssl"), "openssl")
    new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2".split()
    subprocess.run([*new, *"-subj /CN=authority -keyout ca.key -out ca.pem".split()], check=True)
    leaf = "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE -CA ca.pem -CAkey ca.key"
    subprocess.run([*new, *f"-subj /CN=store -keyout store.key -out store.pem {leaf}".split()], check=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("store.pem", "store.key")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Empty) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"https://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_private_authority_is_trusted_where_aws_looks_for_it(private_endpoint):
    def failure(**changes):
        return run(
            "ls", "s3://box/lake", status=1, env=environment(AWS_ENDPOINT_URL=private_endpoint, **changes)
        ).stderr

    assert "certificate" in failure()
    assert "no Delta log" in failure(AWS_CA_BUNDLE="ca.pem")
    assert "ca.key" in failure(AWS_CA_BUNDLE="ca.key")
    Path("config").write_text("[default]\nca_bundle = ca.pem\n")
    assert "no Delta log" in failure()
    options = {"endpoint": private_endpoint, "ca_bundle": "ca.pem"}
    assert not ndlake.open("s3://box/lake", storage_options=options).exists()


def test_keys_that_are_still_valid_outlast_a_failing_renewal(s3, path):
    expiry = (datetime.now(UTC) + timedelta(seconds=115)).strftime("%Y-%m-%dT%H:%M:%SZ")
    keys = {"Version": 1, "AccessKeyId": "ndlake-test", "SecretAccessKey": "ndlake-test-secret", "Expiration": expiry}
    Path("keys.json").write_text(json.dumps(keys))
    Path("keys.sh").write_text("echo >> calls; cat keys.json && rm keys.json")
    Path("config").write_text("[default]\ncredential_process = sh keys.sh\n")
    np.save("x.npy", np.ones(3))
    done = run("write", s3, "x", "x.npy", "--stats", env=environment(**NO_KEYS))
    # A try is due every 30 seconds, so this holds until the keys expire.
    assert len(Path("calls").read_text()) <= 5 < json.loads(done.stderr.splitlines()[-1])["requests"]


def test_a_throttled_hint_is_given_up_at_once(caplog):
    hints = []

    def throttle(method, target):
        if method == "PUT" and unquote(target).endswith(("/head", "/pages", "/_last_checkpoint")):
            hints.append(unquote(target).rpartition("/")[2])
            return 429

    with google_mock.served() as endpoint, harness.proxy(throttle, to=endpoint) as throttled:
        cloud = Cloud("gs://box/lake", throttled)
        for value in range(11):
            cloud.open().save({"x": value})
        assert cloud.open()["x"][...] == 10
    assert sorted(hints) == ["_last_checkpoint", *["head"] * 11, "pages"] and not caplog.records


@pytest.fixture
def bucket(path):
    """A lake whose options reach a mock of Google's store, and a call that puts an object there."""
    with google_mock.served() as endpoint:

        def put(key, content):
            connection = http.client.HTTPConnection(endpoint.removeprefix("http://"))
            connection.request("PUT", f"/box/{key}", content)
            assert connection.getresponse().status == 200

        np.save("x.npy", np.ones(3))
        yield Cloud("gs://box/lake", endpoint).open(), put


def test_a_key_that_cannot_be_read_is_named(bucket):
    lake, put = bucket
    for key in ["arc/a.npy", "arc/2025//b.npy", "arc/2025//notes.txt"]:
        put(key, Path("x.npy").read_bytes())
    with pytest.warns(UserWarning, match="2025//b.npy") as warnings, lake.commit() as tx:
        tx.import_files("gs://box/arc/**/*.npy")
    assert lake.keys() == ["a"] and len(warnings) == 1
    with pytest.raises(ndlake.InvalidError, match="2025//b.npy"), lake.commit() as tx:
        tx.import_files("gs://box/arc/**/*.npy", strict=True)
    with pytest.raises(ndlake.InvalidError, match="2025//b.npy"):
        lake.sql("SELECT count(*) FROM files('gs://box/arc/**/*.npy')")


@pytest.mark.parametrize("pattern", ["m/*", "m/**"])
def test_the_markers_of_folders_are_no_files(pattern, bucket):
    lake, put = bucket
    put("m/", b"")
    put("m/empty/", b"")
    put("m/a.npy", Path("x.npy").read_bytes())
    with lake.commit() as tx:
        tx.import_files(f"gs://box/{pattern}", strict=True)
    assert lake.keys() == ["a"]


def test_a_web_address_is_refused_as_such(path):
    assert "download the file" in run("import", path, "http://127.0.0.1:9/a.npy", status=1).stderr


def npy(value, count):
    np.save("new.npy", np.full(count, value, "f4"))
    return Path("new.npy").read_bytes()


@pytest.mark.parametrize("count", [1 << 20, 1 << 10], ids=["as long", "shorter"])
def test_an_object_that_is_replaced_while_it_is_imported_is_refused(count, s3, path):
    harness.put(s3, "a.npy", npy(1, 1 << 20))
    successor, reads = npy(2, count), []

    def replace_at_the_last_read(method, target):
        reads.extend([target] * (method == "GET"))
        if len(reads) == last:
            harness.put(s3, "a.npy", successor)

    def bring_in(lake):
        with ndlake.open(lake, storage_options={"endpoint": endpoint}).commit() as tx:
            tx.import_files(f"{s3}/a.npy")

    with harness.proxy(replace_at_the_last_read) as endpoint:
        last = None
        bring_in("undisturbed")
        last = 2 * len(reads)
        with pytest.raises(ndlake.ConflictError, match="a.npy.* changed while it was read"):
            bring_in(path)
    assert not ndlake.open(path).exists()


def test_a_table_on_disk_that_is_replaced_before_it_is_read_is_refused(path):
    pd.DataFrame({"a": [1, 2]}).to_parquet("t.parquet")
    lake = ndlake.open(path)
    lake.save({"x": 1})
    query = lake._query("SELECT sum(a) FROM t", None, {"t": "t.parquet"})
    pd.DataFrame({"a": [3, 4]}).to_parquet("next.parquet")
    os.utime("next.parquet", (0, 0))
    os.replace("next.parquet", "t.parquet")
    with pytest.raises(ndlake.ConflictError, match="changed while it was read"):
        query.table()
