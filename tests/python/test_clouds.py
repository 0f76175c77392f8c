"""The same work on MinIO, Azurite and a mock of Google's API; on stores that are slow or strict; in odd folders."""

import base64
import http.client
import http.server
import json
import os
import shutil
import subprocess
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qsl

import google_mock
import harness
import numpy as np
import pytest
from conftest import files, need, run
from test_stores import environment

import ndlake

AZURE_KEY = base64.b64encode(b"ndlake-test-secret").decode()
GOOGLE_KEY = json.dumps({"client_email": "", "private_key": "", "private_key_id": "", "disable_oauth": True})


class Cloud(NamedTuple):
    url: str
    endpoint: str

    def open(self, endpoint=None):
        endpoint = endpoint or self.endpoint
        options = {
            "s3": {"endpoint": endpoint},
            "gs": {"GOOGLE_BASE_URL": endpoint, "SERVICE_ACCOUNT_KEY": GOOGLE_KEY, "allow_http": "true"},
            "abfss": {"AZURE_STORAGE_ACCOUNT_KEY": AZURE_KEY, "endpoint": f"{endpoint}/acct", "allow_http": "true"},
        }
        return ndlake.open(self.url, storage_options=options[self.url.partition(":")[0]])


@pytest.fixture(scope="module")
def azurite():
    need(shutil.which("azurite-blob"), "azurite-blob, from npm")
    from azure.storage.blob import BlobServiceClient

    flags = "--blobHost 127.0.0.1 --inMemoryPersistence --disableTelemetry --skipApiVersionCheck --silent".split()
    variables = environment(AZURITE_ACCOUNTS=f"acct:{AZURE_KEY}")
    with (
        harness.reserved_port() as port,
        harness.started("azurite-blob", *flags, "--blobPort", port, env=variables) as server,
    ):
        assert any("listens" in line for line in server.stdout)
        client = BlobServiceClient(f"http://127.0.0.1:{port}/acct", {"account_name": "acct", "account_key": AZURE_KEY})
        client.create_container("box")
        yield f"http://127.0.0.1:{port}"


@pytest.fixture(params=["s3", "azure", "google"])
def cloud(request):
    if request.param == "s3":
        yield Cloud(request.getfixturevalue("s3"), os.environ["NDLAKE_TEST_S3"])
    elif request.param == "azure":
        yield Cloud(f"abfss://box@acct.dfs.core.windows.net/{uuid.uuid4().hex}", request.getfixturevalue("azurite"))
    else:
        with google_mock.served() as endpoint:
            yield Cloud("gs://box/some/lake", endpoint)


def noise(mebibytes):
    return np.frombuffer(np.random.default_rng(0).bytes(mebibytes << 20), "u1")


def test_racing_writers_and_then_maintenance(cloud):
    def write(row):
        lake = cloud.open()
        for step in range(6):
            with lake.commit() as tx:
                tx["x"][row, step] = step + 1

    with cloud.open().commit() as tx:
        tx.create("x", (4, 6), "i4", chunks=(1, 6))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(4)))
    lake = cloud.open()
    assert [np.count_nonzero(lake.at(number)["x"]) for number in range(1, 26)] == list(range(25))
    lake.compact()
    lake.expire(keep_last=2)
    assert lake.vacuum(grace=0)["files_deleted"] > 48 and lake.vacuum(grace=0)["files_deleted"] < 3
    assert (cloud.open()["x"][...] == np.arange(1, 7)).all() and cloud.open().verify()["damage"] == []


def test_every_first_reply_is_lost(cloud):
    seen, cells = set(), noise(18)

    def lose_once(method, path):
        is_new = (method, path) not in seen
        seen.add((method, path))
        return 500 if is_new and method in ("PUT", "POST") else None

    with harness.proxy(lambda *_: None, lose_once, cloud.endpoint) as endpoint:
        assert [cloud.open(endpoint).save({name: cells}).number for name in "ab"] == [1, 2]
    assert len(cloud.open().log()) == 2 and np.array_equal(cloud.open()["b"], cells)


def test_a_minute_of_throttling_and_a_slow_link_fail_no_write(s3):
    def throttled():
        until = time.monotonic() + 61
        with harness.proxy(lambda method, _: 503 if method == "PUT" and time.monotonic() < until else None) as endpoint:
            return Cloud(f"{s3}/throttled", endpoint).open().save({"x": np.ones(3)})

    def slow(link=threading.Lock()):  # noqa: B008
        def trickle(request, size):
            parts = []
            for start in range(0, size, 125_000):
                parts.append(request.rfile.read(min(125_000, size - start)))
                with link:
                    time.sleep(len(parts[-1]) * 8 / 1e7)
                time.sleep(0.001)
            return b"".join(parts)

        with harness.proxy(lambda *_: None, receive=trickle) as endpoint:
            lake = Cloud(f"{s3}/slow", endpoint).open()
            return lake.save({"x": noise(64)})

    with ThreadPoolExecutor(2) as pool:
        assert [version.number for version in pool.map(lambda write: write(), (throttled, slow))] == [1, 1]


@pytest.mark.parametrize(
    "status, code", [(400, "RequestTimeout"), (409, "ConditionalRequestConflict"), (429, "TooMany")]
)
def test_a_refusal_that_asks_for_patience_is_repeated(s3, status, code):
    refusals = [(status, f"<Error><Code>{code}</Code></Error>".encode())] * 5
    with harness.proxy(
        lambda method, path: refusals.pop() if refusals and method == "PUT" and path.endswith(".json") else None
    ) as endpoint:
        assert Cloud(s3, endpoint).open().save({"x": 1}).number == 1 and not refusals


def test_vacuum_needs_no_right_to_list_uploads(s3, caplog):
    for value in range(3):
        ndlake.open(s3).save({"x": value + 1})
    ndlake.open(s3).compact()
    with harness.proxy(
        lambda _, path: (403, b"<Error><Code>AccessDenied</Code></Error>") if "uploads" in path else None
    ) as endpoint:
        assert Cloud(s3, endpoint).open().vacuum(grace=0)["files_deleted"] > 0
    assert "unfinished uploads are left" in caplog.text


def test_keys_in_options_take_no_token_from_the_environment(s3, monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "of-other-keys")
    options = {"access_key_id": "ndlake-test", "secret_access_key": "ndlake-test-secret"}
    assert ndlake.open(s3, storage_options=options).save({"x": 1}).number == 1


@pytest.mark.parametrize("profile", ["endpoint_url = {}", "services = own\n[services own]\ns3 =\n  endpoint_url = {}"])
def test_a_profile_gives_the_endpoint_and_region_beside_keys_in_the_environment(s3, path, profile):
    signatures = []

    def receive(request, size):
        signatures.append(request.headers["Authorization"])
        return request.rfile.read(size)

    with harness.proxy(lambda *_: None, receive=receive) as endpoint:
        Path("config").write_text(f"[default]\nregion = eu-north-1\n{profile.format(endpoint)}\n")
        # If the profile were ignored, the request would still go nowhere but to a closed port here.
        changes = {
            "AWS_ENDPOINT_URL": None,
            "AWS_REGION": None,
            "HTTPS_PROXY": "http://127.0.0.1:9",
            "https_proxy": None,
        }
        run("ls", s3, status=1, env=environment(**changes))
    assert signatures and all("/eu-north-1/s3/" in signature for signature in signatures)


def test_azure_lists_in_pages(azurite):
    from azure.storage.blob import ContainerClient

    cloud, pages = Cloud(f"abfss://box@acct.dfs.core.windows.net/{(name := uuid.uuid4().hex)}", azurite), []
    for value in range(3):
        cloud.open().save({"x": value + 1})
    cloud.open().compact()
    box = ContainerClient(f"{azurite}/acct", "box", {"account_name": "acct", "account_key": AZURE_KEY})
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda key: box.upload_blob(f"{name}/a/{key}", b""), [*range(5000), "odd//key"]))
    with harness.proxy(lambda _, path: pages.append(path), to=azurite) as endpoint:
        assert cloud.open(endpoint).vacuum(grace=0)["files_deleted"] >= 3
    assert any("marker=" in page for page in pages) and cloud.open().at(1)["x"][...] == 1


@pytest.mark.parametrize("has_offsets", [True, False])
def test_odd_keys_and_empty_listings_from_an_offset_do_no_harm(has_offsets):
    with google_mock.served(has_offsets=has_offsets) as endpoint:
        cloud, connection = Cloud("gs://box/lake", endpoint), http.client.HTTPConnection(endpoint[7:])
        for value in range(13):
            cloud.open().save({"x": value})
        connection.request("PUT", "/box/lake/notes//a.txt", b"mine")
        assert connection.getresponse().status == 200
        cloud.open().compact()
        assert cloud.open().vacuum(grace=0)["files_deleted"] > 12 and cloud.open()["x"][...] == 12


def test_an_external_account_exchanges_its_token(path):
    class Exchange(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            form = dict(parse_qsl(self.rfile.read(int(self.headers["Content-Length"])).decode()))
            is_known = form.get("subject_token") == "a+b" or self.headers["Authorization"] == "Bearer federated"
            self.send_response_only(200 if is_known else 400)
            self.end_headers()
            self.wfile.write(b'{"access_token": "federated", "accessToken": "impersonated"}')

    with harness.serving(Exchange) as url, google_mock.served("impersonated") as endpoint:
        account = {"type": "external_account", "audience": "pool", "subject_token_type": "jwt", "token_url": url}
        account |= {"service_account_impersonation_url": url, "credential_source": {"file": "token"}}
        Path("account").write_text(json.dumps(account))
        options = {"base_url": endpoint, "allow_http": "true", "google_application_credentials": "account"}
        Path("token").write_text("a+b\n")
        assert ndlake.open("gs://box/lake", storage_options=options).save({"x": 1}).number == 1
        Path("token").write_text("another")
        with pytest.raises(ndlake.StorageError, match="answers 400"):
            ndlake.open("gs://box/lake", storage_options=options)


@pytest.mark.parametrize(
    "options, target",
    [
        ({"endpoint": "{}/gateway"}, "/gateway/ndlake-test/?uploads="),
        ({"endpoint": "{}", "virtual_hosted_style_request": "true"}, "/?uploads="),
        ({"endpoint": "http://127.0.0.1:9", "proxy_url": "{}"}, "http://127.0.0.1:9/ndlake-test/?uploads="),
        ({"endpoint": "{}", "skip_signature": "true"}, None),
    ],
)
def test_uploads_are_listed_the_way_that_all_requests_go(options, target):
    buckets, seen = google_mock.Buckets(None, True), []

    class Gateway(http.server.BaseHTTPRequestHandler):
        def reply(self):
            body, rest = (
                self.rfile.read(int(self.headers.get("Content-Length", 0))),
                self.path.rpartition("ndlake-test")[2],
            )
            if "uploads" in self.path:
                seen.append((self.path, self.headers["x-amz-request-payer"]))
                return google_mock.send(self, 200, {}, b"<ListMultipartUploadsResult/>")
            conditions = (
                {"x-goog-if-generation-match": "0"} if self.headers["If-None-Match"] else dict(self.headers.items())
            )
            conditions["Range"] = self.headers.get("Range", "")
            with buckets.lock:
                google_mock.send(self, *buckets.answer(self.command, f"/box{rest}", conditions, body))

        do_GET = do_PUT = reply

    with harness.serving(Gateway) as url:
        options = {key: value.format(url) for key, value in options.items()} | {"request_payer": "true"}
        lake = ndlake.open("s3://ndlake-test/lake", storage_options=options)
        lake.save({"x": 1})
        lake.vacuum()
    assert seen == ([(target, "requester")] if target else [])


LACKING = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/syscall.h>
int linkat() { errno = ENOSYS; return -1; }
int fsync(int file) {
    struct stat about;
    if (fstat(file, &about) || !S_ISDIR(about.st_mode)) return 0;
    errno = EINVAL;
    return -1;
}
long syscall(long number, long a, long b, long c, long d, long e, long f) {
    if (number == SYS_renameat2 && getenv("NO_RENAME")) { errno = EINVAL; return -1; }
    return ((long (*)(long, ...))dlsym(RTLD_NEXT, "syscall"))(number, a, b, c, d, e, f);
}
"""


def test_a_folder_without_hard_links_commits_by_renaming_or_is_refused_at_once(path):
    need(shutil.which("cc") and os.uname().sysname == "Linux", "a C compiler on Linux")
    subprocess.run("cc -shared -fPIC -x c - -o lacking.so".split(), input=LACKING, text=True, check=True)
    np.save("x.npy", np.arange(3))
    lacking = environment(LD_PRELOAD=os.path.abspath("lacking.so"))
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda name: run("write", path, name, "x.npy", env=lacking), "abcdef"))
    assert ndlake.open(path).keys() == list("abcdef") and len(ndlake.open(path).log()) == 6
    before, lacking = files("."), lacking | {"NO_RENAME": "1"}
    for lake in (path, "new"):
        assert "neither hard links" in run("write", lake, "g", "x.npy", env=lacking, status=1).stderr
    assert files(".") == before and "0 1 2" in run("slice", path, "a", env=lacking).stdout
