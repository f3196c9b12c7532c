"""A loopback proxy in front of MinIO. It speaks GCS's XML API too, and counts, delays and breaks.

It runs in a process of its own, so that it shares no lock or clock with the code under test:
`python bucket_proxy.py MINIO_PORT` prints its port. `buckets.Bucket` sends it the rules.
It shows our reading of GCS's protocol, and nothing about GCS itself.
"""

import http.client
import json
import select
import sys
import threading
import time
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

CONTROL = "/_control/"
GCS_TOKEN = "dummy-gcs-token"
_NOT_PASSED_ON = {"connection", "content-length", "expect", "transfer-encoding"}
_LOCK = threading.Lock()
_RULES = defaultdict(dict)  # By bucket.
_LOGS = defaultdict(list)


def kind_of(method, query):
    if "uploadId" in query:
        return {"PUT": "PART", "POST": "COMPLETE", "DELETE": "ABORT"}[method]
    if "uploads" in query:
        return "BEGIN"
    if "delete" in query:
        return "DELETE"
    return "LIST" if "list-type" in query else method


def take_fault(rules, entry):
    fault = rules.get("fault")
    if (
        not fault
        or fault["kind"] not in (None, entry["kind"])
        or fault["name"] not in entry["name"]
    ):
        return None
    fault["after"] -= 1
    return fault["how"] if -fault["times"] <= fault["after"] < 0 else None


def from_gcs(kind, headers):
    """A generation is made from the ETag, which is a number in hex with an optional part count."""
    del headers["authorization"]
    generation = headers.pop("x-goog-if-generation-match", None)
    if kind == "PUT" and generation == "0":
        headers["if-none-match"] = "*"
    elif kind == "PUT" and generation:
        headers["if-match"] = f'"{int(generation):032x}"'
    return {name.replace("x-goog-", "x-amz-"): value for name, value in headers.items()}


def to_gcs(headers):
    if "etag" in headers:
        headers["x-goog-generation"] = str(int(headers["etag"].strip('"').partition("-")[0], 16))
    return {name.replace("x-amz-", "x-goog-"): value for name, value in headers.items()}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    upstream = None

    def log_message(self, *_):
        pass

    def answer(self, status, body=b"", headers=None, size=None):
        self.send_response_only(status)
        for name, value in (headers or {}).items():
            if name not in _NOT_PASSED_ON:
                self.send_header(name, value)
        self.send_header("content-length", len(body) if size is None else size)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def refuse(self, status, code):
        """Like the real services, it quotes what it was sent."""
        said = self.headers.get("authorization")
        self.answer(status, f"<Error><Code>{code}</Code><Message>{said}</Message></Error>".encode())

    def control(self, bucket, order):
        with _LOCK:
            _RULES[bucket].update(order.get("rules", {}))
            reply = json.dumps(_LOGS[bucket])
            if order.get("clear"):
                _LOGS[bucket] = []
        self.answer(200, reply.encode())

    def forward(self, headers, body):
        # MinIO hangs up on idle connections, which then read as ended.
        socket = self.upstream and self.upstream.sock
        if not socket or select.select([socket], [], [], 0)[0]:
            self.upstream = http.client.HTTPConnection("127.0.0.1", self.server.minio_port)
        self.upstream.request(self.command, self.path, body or None, headers)
        reply = self.upstream.getresponse()
        return reply.status, {k.lower(): v for k, v in reply.getheaders()}, reply.read()

    def serve(self):
        size, url = int(self.headers.get("content-length", 0)), urlsplit(self.path)
        body = self.rfile.read(size)
        if url.path.startswith(CONTROL):
            return self.control(url.path.removeprefix(CONTROL), json.loads(body))
        query = parse_qs(url.query, keep_blank_values=True)
        bucket, _, name = unquote(url.path)[1:].partition("/")
        kind = kind_of(self.command, query)
        entry = {"kind": kind, "name": name or query.get("prefix", [""])[0], "up": size, "down": 0}
        scope = self.headers.get("authorization", "").split("/")
        entry["region"] = scope[2] if len(scope) > 2 else None
        with _LOCK:
            how = entry["fault"] = take_fault(_RULES[bucket], entry)
            _LOGS[bucket].append(entry)
        time.sleep(_RULES[bucket].get("delay", 0))
        if how in ("503", "403"):
            return self.refuse(int(how), "SlowDown" if how == "503" else "AccessDenied")
        if how == "hang":
            self.close_connection = True
            return self.rfile.read(1)
        headers = {name.lower(): value for name, value in self.headers.items()}
        is_gcs = headers.get("authorization", "").startswith("Bearer")
        if is_gcs and headers["authorization"] != f"Bearer {GCS_TOKEN}":
            return self.refuse(401, "AuthenticationRequired")
        status, reply, data = self.forward(from_gcs(kind, headers) if is_gcs else headers, body)
        entry["down"] = len(data)
        if is_gcs and status == 403:  # Every bucket that exists lets anyone in.
            return self.refuse(404, "NoSuchBucket")
        if how == "lost500":
            return self.refuse(500, "InternalError")
        self.close_connection = how in ("lost", "cut")
        if how == "lost" or (how == "cut" and not data):
            return None
        size = reply.get("content-length", 0) if self.command == "HEAD" else len(data)
        sent = data[: len(data) // 2] if how == "cut" else data
        return self.answer(status, sent, to_gcs(reply) if is_gcs else reply, size)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve


class Server(ThreadingHTTPServer):
    request_queue_size = 512

    def handle_error(self, *arguments):
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(*arguments)


if __name__ == "__main__":
    server = Server(("127.0.0.1", 0), Handler)
    server.minio_port = int(sys.argv[1])
    print(server.server_port, flush=True)
    server.serve_forever()
