"""Buckets on loopback: MinIO behind `bucket_proxy`. Tests that use them are marked `oracle`.

The fixture `bucket` runs a test over s3:// and over gs://; `s3` and `gs` give one of them. Each
is a new, empty `Bucket`. The environment points at it, for this process and for its children.
"""

import contextlib
import datetime
import hashlib
import hmac
import http.client
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from embtool.storage import client
from embtool.storage.inputs import locate
from tests.support import ROOT, bucket_proxy

USER, PASSWORD = "dummy-key-id", "dummy-secret-key"
CLOUD_VARIABLES = ("AWS_", "GOOGLE_", "GCE_", "SERVICE_ACCOUNT", "STORAGE_EMULATOR", "CLOUDSDK_")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def request(port, method, path, body=b"", headers=None):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request(method, path, body, headers or {})
        reply = connection.getresponse()
        return reply.status, reply.read()


def wait_until_up(port, path, process):
    while True:
        assert process.poll() is None, "the server has stopped"
        with contextlib.suppress(ConnectionError):
            if request(port, "GET", path)[0] == 200:
                return
        time.sleep(0.1)


@contextlib.contextmanager
def running(command, **options):
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.kill()


class Service:
    """environment: what a client needs. Every address in it is the proxy's."""

    def __init__(self, minio_port, port, objects):
        self._minio_port, self.port, self._objects = minio_port, port, objects
        endpoint = f"http://127.0.0.1:{port}"
        self.environment = {
            "AWS_ACCESS_KEY_ID": USER,
            "AWS_SECRET_ACCESS_KEY": PASSWORD,
            "AWS_REGION": "us-east-1",
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_METADATA_ENDPOINT": endpoint,
            "AWS_EC2_METADATA_SERVICE_ENDPOINT": endpoint,
            "GOOGLE_BASE_URL": endpoint,
            "GOOGLE_BEARER_TOKEN": bucket_proxy.GCS_TOKEN,
            "GCE_METADATA_HOST": f"127.0.0.1:{port}",
            "GCE_METADATA_ROOT": f"127.0.0.1:{port}",
            "GCE_METADATA_IP": f"127.0.0.1:{port}",
            "NO_PROXY": "127.0.0.1",
        }

    def administer(self, path, query="", body=b""):
        """A PUT that obstore cannot make, with AWS's signature of version 4."""
        now, digest = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime()), hashlib.sha256(body)
        headers = {
            "host": f"127.0.0.1:{self._minio_port}",
            "x-amz-content-sha256": digest.hexdigest(),
            "x-amz-date": now,
        }
        names, scope = ";".join(headers), f"{now[:8]}/us-east-1/s3/aws4_request"
        lines = [f"{name}:{value}" for name, value in headers.items()]
        text = "\n".join(["PUT", path, query, *lines, "", names, digest.hexdigest()])
        signed = f"AWS4-HMAC-SHA256\n{now}\n{scope}\n{hashlib.sha256(text.encode()).hexdigest()}"
        key = f"AWS4{PASSWORD}".encode()
        for part in (*scope.split("/"), signed):
            key = hmac.digest(key, part.encode(), "sha256")
        headers["authorization"] = (
            f"AWS4-HMAC-SHA256 Credential={USER}/{scope},SignedHeaders={names},"
            f"Signature={key.hex()}"
        )
        status, reply = request(self._minio_port, "PUT", f"{path}?{query}", body, headers)
        assert status < 300, reply

    def empty_trash(self):
        """MinIO keeps what was deleted for some minutes."""
        for item in Path(self._objects, ".minio.sys/tmp/.trash").iterdir():
            shutil.rmtree(item, ignore_errors=True)

    def new_bucket(self, scheme):
        name = f"b{secrets.token_hex(6)}"
        self.administer(f"/{name}")
        if scheme == "gs":  # The proxy checks the token, and then asks MinIO anonymously.
            places = [f"arn:aws:s3:::{name}", f"arn:aws:s3:::{name}/*"]
            rule = {"Effect": "Allow", "Principal": "*", "Action": "s3:*", "Resource": places}
            policy = {"Version": "2012-10-17", "Statement": [rule]}
            self.administer(f"/{name}", "policy=", json.dumps(policy).encode())
        return Bucket(self, scheme, name)


@contextlib.contextmanager
def serving(parent=None):
    """Run MinIO, with its data in a new directory under `parent`, and the proxy."""
    program = subprocess.check_output([ROOT / ".ci/peer", "minio"], text=True).strip()
    port = free_port()
    settings = {"ROOT_USER": USER, "ROOT_PASSWORD": PASSWORD}
    settings |= dict.fromkeys(("UPDATE", "BROWSER", "CALLHOME_ENABLE"), "off")
    with contextlib.ExitStack() as stack:
        data = stack.enter_context(tempfile.TemporaryDirectory(dir=parent))
        minio = running(
            [program, "server", "--quiet", "--address", f"127.0.0.1:{port}", f"{data}/objects"],
            env={"HOME": data} | {f"MINIO_{name}": value for name, value in settings.items()},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        wait_until_up(port, "/minio/health/cluster", stack.enter_context(minio))
        command = [sys.executable, "-P", bucket_proxy.__file__, str(port)]
        proxy = stack.enter_context(running(command, stdout=subprocess.PIPE))
        yield Service(port, int(proxy.stdout.readline()), f"{data}/objects")


class Bucket:
    """It prints as its URL, so `f"{bucket}/t.emb"` is a name to pass. `root` is its `Location`."""

    def __init__(self, service, scheme, name):
        self.service, self.scheme, self.name = service, scheme, name
        self.root = locate(str(self))

    def __str__(self):
        return f"{self.scheme}://{self.name}"

    def _control(self, **order):
        path = bucket_proxy.CONTROL + self.name
        return json.loads(request(self.service.port, "POST", path, json.dumps(order))[1])

    def requests(self, clear=True):
        """The requests since the last call, each with its `kind`, `name`, `up`, `down`, `fault`.

        A kind is GET, HEAD, LIST, PUT, DELETE, or for parts BEGIN, PART, COMPLETE and ABORT.
        """
        return self._control(clear=clear)

    def delay(self, seconds):
        self._control(rules={"delay": seconds})

    def fail(self, how, *, kind=None, name="", after=0, times=1):
        """Break `times` requests of this kind with `name` in theirs, once `after` have passed.

        how: "503" or "403" refuses. "lost" carries it out and hangs up, "lost500" answers 500
        instead, and "cut" sends half of the body. "hang" never answers, so that a test can kill
        the client there. None ends the faults.
        """
        fault = {"how": how, "kind": kind, "name": name, "after": after, "times": times}
        self._control(rules={"fault": fault})

    def objects(self, folder=""):
        """The bytes of each object under a folder, by its name there."""
        top = self.root / folder
        return {str(file.key.relative_to(top.key)): file.get() for file, _ in top.walk()}

    def upload(self, path, name):
        """Copy a local file or directory to this name in the bucket, and return its URL."""
        for file, _ in locate(path).walk():
            (self.root / name / str(file.key.relative_to(path))).put(file.get())
        return f"{self}/{name}"

    def download(self, name, path):
        for inside, data in self.objects(name).items():
            Path(path, inside).parent.mkdir(parents=True, exist_ok=True)
            Path(path, inside).write_bytes(data)


@pytest.fixture(scope="session")
def bucket_service():
    with serving("/dev/shm" if os.path.isdir("/dev/shm") else None) as service:  # No fsync.
        yield service


def _new_bucket(service, scheme, monkeypatch):
    for name in list(os.environ):
        if name.startswith(CLOUD_VARIABLES):
            monkeypatch.delenv(name)
    for name, value in service.environment.items():
        monkeypatch.setenv(name, value)
    return service.new_bucket(scheme)


@pytest.fixture
def impatient(monkeypatch):
    """A request is tried again only once, and at once."""
    pause = datetime.timedelta(milliseconds=1)
    retry = {"max_retries": 1, "backoff": {"init_backoff": pause, "max_backoff": pause}}
    monkeypatch.setattr(client, "RETRY", client.RETRY | retry)


@pytest.fixture(params=["s3", "gs"])
def bucket(request, bucket_service, monkeypatch):
    return _new_bucket(bucket_service, request.param, monkeypatch)


@pytest.fixture
def s3(bucket_service, monkeypatch):
    return _new_bucket(bucket_service, "s3", monkeypatch)


@pytest.fixture
def gs(bucket_service, monkeypatch):
    return _new_bucket(bucket_service, "gs", monkeypatch)
