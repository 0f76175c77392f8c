"""What the tests of faults share: processes that may hang or crash, a proxy to S3, and a lake's raw files."""

import contextlib
import functools
import http.client
import http.server
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

NDLAKE = os.environ.get("NDLAKE_BIN", "ndlake")
# Seconds. Only a hang takes this long, however busy the machine is.
PATIENCE = 90


@contextlib.contextmanager
def started(*command, **options):
    """A process that does not outlive the block, and neither do its children."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **options}
    with subprocess.Popen(list(map(str, command)), start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)


@contextlib.contextmanager
def reserved_port():
    """A port for a server that is slow to start. One that was merely free could go to another process meanwhile.

    Linux hands out no port that is bound, but lets a server that names it listen there.
    """
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        port = holder.getsockname()[1]
        if sys.platform != "linux":
            holder.close()
        yield port


def attempt(*arguments, input=None, **options):
    """Runs the command line, whatever its status will be."""
    with started(NDLAKE, *arguments, stdin=subprocess.PIPE, **options) as process:
        output = process.communicate(input, PATIENCE)
    return subprocess.CompletedProcess(arguments, process.returncode, *output)


def calling(function, *arguments):
    """The command that calls a function of a test module in a new interpreter."""
    module, folders = function.__module__, [str(Path(__file__).parent), str(Path(__file__).parents[2] / "format-spec")]
    call = f"{module}.{function.__name__}(*{arguments!r})"
    return sys.executable, "-c", f"import sys; sys.path[:0] = {folders!r}; import {module}; {call}"


def isolated(function, *arguments):
    """Calls a function where a fork, a hang or a crash cannot reach pytest."""
    with started(*calling(function, *arguments)) as process:
        errors = process.communicate(timeout=PATIENCE)[1]
    assert process.returncode == 0, errors[-3000:]


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.002)


@contextlib.contextmanager
def proxy(intercept, garble=lambda method, path: None, to=None, receive=lambda request, size: request.rfile.read(size)):
    """The URL of a proxy to a server, by default S3. `intercept(method, path)` may answer a status in its place.

    A status may come with a body. `garble` may give one after the server has done the work.
    """

    class Handler(http.server.BaseHTTPRequestHandler):
        def relay(self):
            body = receive(self, int(self.headers.get("Content-Length", 0)))
            status, headers, content = intercept(self.command, self.path), {}, b""
            if isinstance(status, tuple):
                status, content = status
            elif status is None:
                address = (to or os.environ["NDLAKE_TEST_S3"]).removeprefix("http://")
                with contextlib.closing(http.client.HTTPConnection(address)) as upstream:
                    upstream.request(self.command, self.path, body, dict(self.headers))
                    reply = upstream.getresponse()
                    status, headers, content = reply.status, dict(reply.getheaders()), reply.read()
                status = garble(self.command, self.path) or status
            headers = {name: value for name, value in headers.items() if name.lower() != "transfer-encoding"}
            with contextlib.suppress(ConnectionError):
                self.send_response_only(status)
                for name, value in {
                    "Content-Length": len(content),
                    **{name.title(): value for name, value in headers.items()},
                    "Connection": "close",
                }.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(content)

        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    with serving(Handler) as url:
        yield url


@contextlib.contextmanager
def serving(handler):
    class Server(http.server.ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@functools.cache
def _client():
    import boto3

    return boto3.client("s3")


def _key(location, name):
    bucket, prefix = location.removeprefix("s3://").split("/", 1)
    return {"Bucket": bucket, "Key": f"{prefix}/{name}"}


def names(location):
    """The paths of all files below a folder or an S3 prefix, relative to it."""
    if not location.startswith("s3://"):
        return {str(file.relative_to(location)) for file in Path(location).rglob("*") if file.is_file()}
    bucket, prefix = _key(location, "").values()
    found = _client().list_objects_v2(Bucket=bucket, Prefix=prefix).get("Contents", [])
    return {item["Key"].removeprefix(prefix) for item in found}


def get(location, name):
    if location.startswith("s3://"):
        return _client().get_object(**_key(location, name))["Body"].read()
    return Path(location, name).read_bytes()


def put(location, name, content):
    if location.startswith("s3://"):
        _client().put_object(**_key(location, name), Body=content)
    else:
        Path(location, name).parent.mkdir(parents=True, exist_ok=True)
        Path(location, name).write_bytes(content)


def remove(location, name):
    if location.startswith("s3://"):
        _client().delete_object(**_key(location, name))
    else:
        Path(location, name).unlink()


def entries(location):
    """The paths of the Delta log's entries, oldest first."""
    return sorted(name for name in names(location) if name.startswith("_delta_log/0") and name.endswith(".json"))


def actions(location, kind, among=None):
    """The actions of one kind, such as "add", in some entries of the log or in all."""
    texts = [get(location, entry) for entry in (entries(location) if among is None else among)]
    return [action[kind] for text in texts for action in map(json.loads, text.splitlines()) if kind in action]


def append_entry(location, *lines):
    """Commits to the Delta log as another engine would."""
    version = int(Path(entries(location)[-1]).stem) + 1
    put(location, f"_delta_log/{version:020}.json", "".join(json.dumps(line) + "\n" for line in lines).encode())
