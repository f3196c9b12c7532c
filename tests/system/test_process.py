"""The command as a process: signals at awkward moments, and streams that are closed or full."""

import errno
import json
import os
import subprocess
import sys
import tempfile

import numpy as np
import pytest

import embtool
from embtool.cli.commands import lookup
from embtool.errors import log
from embtool.storage import fs
from tests.support import EMBTOOL, child_environment, files_under

# Each prelude arranges for `send()` to be called at one moment of the command.
SIGNALLED = """
import gc, os, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
def send():
    signal.raise_signal(signal.{signal})
def before_sync(action):
    from embtool.storage import fs
    sync = fs.sync
    def once(path):
        fs.sync = sync
        action()
        sync(path)
    fs.sync = once
def on_import(name, action):
    class Finder:
        def find_spec(self, wanted, *_):
            if wanted == name:
                sys.meta_path.remove(self)
                action()
    sys.meta_path.insert(0, Finder())
class Dying:
    def __del__(self):
        send()
def collect():
    gc.callbacks.append(lambda phase, _: phase == "start" and (gc.callbacks.pop(), send()))
    gc.collect()
{prelude}
from embtool.cli.main import main
try:
    main()
finally:
    assert {check}
"""


@pytest.fixture(autouse=True)
def table_set():
    embtool.create("t.emb", "t:10:2", optimizer="sgd")
    np.savez("g.npz", ids=[1], grads=np.ones((1, 2)))


def run_signalled(line, prelude, signal="SIGTERM", check="True"):
    script = SIGNALLED.format(signal=signal, prelude=prelude, check=check)
    command = [sys.executable, "-c", script, *line.split()]
    return subprocess.run(command, env=child_environment(), capture_output=True, text=True)


@pytest.mark.parametrize(
    ("line", "prelude", "signal", "imported"),
    [
        ("axpy t.emb --scale 2", "on_import('typer', send)", "SIGINT", "typer"),
        ("axpy t.emb --scale 2", "on_import('numpy.linalg', Dying)", "SIGTERM", "numpy"),
        ("axpy t.emb --scale 2", "before_sync(Dying)", "SIGINT", "numpy"),
        ("axpy t.emb --scale 2", "before_sync(collect)", "SIGTERM", "numpy"),
        pytest.param(
            "update t.emb g.npz",
            "on_import('jax._src.core', collect)",
            "SIGTERM",
            "jax",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_signal_is_never_lost_and_never_cuts_an_import(line, prelude, signal, imported):
    before = files_under("t.emb")
    done = run_signalled(f"{line} --json", prelude, signal, f"{imported!r} in sys.modules")
    assert (done.returncode, done.stderr) == (130, "embtool: error: interrupted.\n")
    assert json.loads(done.stdout)["error"]["code"] == 130
    assert files_under("t.emb") == before


@pytest.mark.parametrize(
    ("prelude", "signal"),
    [
        ("import atexit; atexit.register(send)", "SIGTERM"),
        ("signal.signal(signal.SIGINT, signal.SIG_IGN); before_sync(send)", "SIGINT"),
    ],
    ids=["after the command", "in a background job"],
)
def test_a_signal_that_is_not_for_the_command_changes_nothing(prelude, signal):
    done = run_signalled("axpy t.emb --scale 2", prelude, signal)
    assert (done.returncode, done.stderr, embtool.inspect("t.emb").version) == (0, "", 2)


def in_shell(line):
    command = ["bash", "-c", f'exec "$@" {line}', "bash", *EMBTOOL]
    return subprocess.run(command, env=child_environment(), capture_output=True, text=True)


def test_a_closed_stdout_is_refused_before_any_change():
    done = in_shell("axpy t.emb --scale 2 --json >&-")
    assert (done.returncode, embtool.inspect("t.emb").version) == (2, 1)
    assert done.stderr.startswith("embtool: error: stdout is closed.")
    assert len(done.stderr.splitlines()) == 1


def test_a_closed_stderr_only_loses_the_messages():
    done = in_shell("axpy t.emb --scale 2 --json 2>&- <&-")
    assert (done.returncode, json.loads(done.stdout)["version"]) == (0, 2)
    done = in_shell("inspect nothing 2>&-")
    assert (done.returncode, done.stdout) == (2, "")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs Linux's /dev/full")
def test_a_full_stdout_is_one_error():
    done = in_shell("inspect t.emb >/dev/full")
    assert (done.returncode, done.stderr) == (4, "embtool: error: No space left on device.\n")


def test_lookup_json_has_the_warnings_of_its_first_and_last_rows(cli, monkeypatch):
    def batches(*arguments, **options):
        log.warning("first")
        yield from embtool.lookup_batches(*arguments, **options)
        log.warning("last")

    assert "warnings" not in cli.json("lookup t.emb 1")
    monkeypatch.setattr(lookup, "lookup_batches", batches)
    found = cli.json("lookup t.emb 1 --slots")
    assert (found["ids"], found["warnings"]) == ([1], ["first", "last"])


def test_lookup_json_names_a_full_tmpdir(cli, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(fs, "pwrite", full)
    cli.fails("lookup t.emb 1", tempfile.gettempdir(), "No space", "TMPDIR", code=4)
