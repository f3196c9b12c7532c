"""What `join_cluster` makes of errors, over a scripted transport that opens no socket."""

import json
import socket

import numpy as np
import pytest

import embtool
from embtool.cluster import processes, transport

DATA, FAILED = processes._DATA, processes._FAILED
INTERRUPTED = {"kind": "SystemFailure", "message": "it was interrupted."}


class Worker:
    """Process 1 of 2. Its chief echoes it, then plays the script, and after that is lost."""

    rank, size = 1, 2
    script = None

    def exchange(self, parcels, signal):
        if self.script is None:
            return list(parcels), [signal, signal]
        if not self.script:
            raise transport.LostProcess
        theirs, record = self.script.pop(0)
        return [np.frombuffer(json.dumps(record).encode(), np.uint8), parcels[1]], [theirs, signal]


@pytest.fixture
def worker(monkeypatch):
    worker = Worker()
    monkeypatch.setattr(transport, "connect", lambda cluster: None)
    monkeypatch.setattr(transport, "disconnect", lambda: None)
    monkeypatch.setattr(transport, "Transport", lambda: worker)
    return worker


def joined(host="127.0.0.1"):
    return embtool.join_cluster(embtool.Cluster(coordinator=f"{host}:1", size=2, rank=1))


def fail_with(error, worker, script):
    with joined():
        worker.script = list(script)
        raise error


@pytest.mark.parametrize("error", [FileNotFoundError(2, "gone"), embtool.BadInput("gone")])
@pytest.mark.parametrize(
    ("script", "words"),
    [
        ([], "was lost"),
        ([(DATA, None)], "was lost"),
        ([(FAILED, INTERRUPTED), (FAILED, None)], "process 0: it was interrupted"),
    ],
    ids=["chief gone", "chief left an exchange running", "chief reports in the same exchange"],
)
def test_a_worker_reports_the_chiefs_failure_and_not_its_symptom(worker, error, script, words):
    with pytest.raises(embtool.SystemFailure, match=words):
        fail_with(error, worker, script)


@pytest.mark.parametrize(
    ("error", "script"),
    [
        (embtool.BadInput("id 9"), [(DATA, None), (FAILED, None)]),
        (KeyboardInterrupt(), []),
        (ZeroDivisionError(), []),
    ],
)
def test_a_worker_keeps_an_error_that_is_its_own(worker, error, script):
    with pytest.raises(type(error)) as caught:
        fail_with(error, worker, script)
    assert caught.value is error


@pytest.mark.parametrize(
    ("host", "address", "warns"),
    [
        ("host0", "127.0.1.1", True),
        ("host0", "::1", True),
        ("host0", "192.0.2.1", False),
        ("host0", None, False),
        ("localhost", "127.0.0.1", False),
        ("127.0.0.1", "127.0.0.1", False),
        ("[::1]", "::1", False),
    ],
)
def test_a_name_that_resolves_to_loopback_says_so(
    worker, monkeypatch, caplog, host, address, warns
):
    def resolve(name, port):
        if address is None:
            raise socket.gaierror
        return [(None, None, None, "", (address, port))]

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    with joined(host):
        pass
    assert len(caplog.messages) == warns
    assert (f"host0 resolves here to the loopback address {address}" in caplog.text) == warns
