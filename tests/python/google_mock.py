"""The part of Google Cloud Storage's XML API that a lake needs, in memory. Its listings have short pages."""

import http.server
import itertools
import re
import threading
import time
from email.utils import formatdate
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

from harness import serving

PAGE = 7


class Buckets:
    def __init__(self, token, has_offsets):
        self.token, self.has_offsets = token, has_offsets
        self.objects, self.uploads, self.generations, self.lock = {}, {}, itertools.count(1), threading.Lock()

    def _store(self, key, body):
        self.objects[key] = (body, next(self.generations), time.time())
        return 200, self._headers(key), b""

    def _headers(self, key):
        _, generation, made = self.objects[key]
        return {
            "ETag": f'"{generation}"',
            "x-goog-generation": generation,
            "Last-Modified": formatdate(made, usegmt=True),
        }

    def _list(self, bucket, query):
        after, prefix = query.get("continuation-token") or query.get("start-after", ""), query.get("prefix", "")
        names = sorted(name for own, name in self.objects if own == bucket and name.startswith(prefix) and name > after)
        if "start-after" in query and not self.has_offsets:
            names = []
        items = ""
        for name in names[:PAGE]:
            body, generation, made = self.objects[bucket, name]
            modified = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(made))
            items += f"<Contents><Key>{escape(name)}</Key><Size>{len(body)}</Size>"
            items += f"<LastModified>{modified}</LastModified></Contents>"
        more = f"<NextContinuationToken>{escape(names[PAGE - 1])}</NextContinuationToken>" if names[PAGE:] else ""
        return 200, {}, f"<ListBucketResult>{items}{more}</ListBucketResult>".encode()

    def _multipart(self, method, key, query, body):
        if "uploads" in query:
            self.uploads[upload := str(next(self.generations))] = {}
            return (
                200,
                {},
                f"<InitiateMultipartUploadResult><UploadId>{upload}</UploadId></InitiateMultipartUploadResult>".encode(),
            )
        if query["uploadId"] not in self.uploads:
            return 404, {}, b"<Error><Code>NoSuchUpload</Code></Error>"
        if method == "PUT":
            self.uploads[query["uploadId"]][query["partNumber"]] = body
            return 200, {"ETag": f'"{query["partNumber"]}"'}, b""
        parts = self.uploads.pop(query["uploadId"])
        if method == "DELETE":
            return 204, {}, b""
        _, headers, _ = self._store(
            key, b"".join(parts[number] for number in re.findall(r"<PartNumber>(\d+)", body.decode()))
        )
        return (
            200,
            headers,
            f"<CompleteMultipartUploadResult><ETag>{headers['ETag']}</ETag></CompleteMultipartUploadResult>".encode(),
        )

    def answer(self, method, target, headers, body):
        if self.token and headers.get("Authorization") != f"Bearer {self.token}":
            return 401, {}, b""
        url = urlsplit(target)
        bucket, _, name = unquote(url.path)[1:].partition("/")
        key, query = (bucket, name), dict(parse_qsl(url.query, keep_blank_values=True))
        if not name:
            return self._list(bucket, query)
        if query.keys() & {"uploads", "uploadId"}:
            return self._multipart(method, key, query, body)
        if method == "PUT":
            wanted = headers.get("x-goog-if-generation-match")
            if wanted is not None and int(wanted) != self.objects.get(key, (b"", 0))[1]:
                return 412, {}, b"<Error><Code>PreconditionFailed</Code></Error>"
            return self._store(key, body)
        if key not in self.objects:
            return 404, {}, b"<Error><Code>NoSuchKey</Code></Error>"
        if method == "DELETE":
            del self.objects[key]
            return 204, {}, b""
        content = self.objects[key][0]
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", headers.get("Range", "")):
            part = content[int(wanted[1]) : int(wanted[2]) + 1]
            span = f"bytes {wanted[1]}-{int(wanted[1]) + len(part) - 1}/{len(content)}"
            return 206, self._headers(key) | {"Content-Range": span}, part
        return 200, self._headers(key), content


def send(request, status, headers, content):
    request.send_response_only(status)
    for name, value in {"Content-Length": len(content), **headers}.items():
        request.send_header(name, value)
    request.end_headers()
    request.wfile.write(b"" if request.command == "HEAD" else content)


def served(token=None, has_offsets=True):
    """Without `has_offsets`, a listing from an offset is empty, as on OneLake."""
    buckets = Buckets(token, has_offsets)

    class Handler(http.server.BaseHTTPRequestHandler):
        def reply(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            with buckets.lock:
                answer = buckets.answer(self.command, self.path, self.headers, body)
            send(self, *answer)

        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = reply

    return serving(Handler)
