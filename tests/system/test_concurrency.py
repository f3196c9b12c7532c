"""Real processes on one set or one output: writers, readers, Ctrl-C and kills."""

import contextlib
import fcntl
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support import arrays_of, child_environment, files_under

WITHOUT_LOCKS = """
import errno, fcntl
def refuse(*_): raise OSError(errno.ENOLCK, "No locks available")
fcntl.flock = refuse
"""
WITHOUT_LINKS = """
import errno, os
def refuse(*_): raise OSError(errno.EPERM, "Operation not permitted")
os.link = refuse
"""
WITHOUT_A_LEASE = """
import contextlib
from embtool.storage.lease import Lease
Lease.held = lambda *_: contextlib.nullcontext()
"""
# Twelve processes, forked once the slow imports are done. Each retries as a pipeline would.
WRITERS = """
import os, sys, jax
from embtool.cli.main import run
children = []
for row in range(12):
    if not (child := os.fork()):
        for turn in range(int(sys.argv[2])):
            line = f"update {sys.argv[1]} {row}.npz --lr 1 --once {row}/{turn}"
            while (code := run(line.split())) == 3:
                pass
            if code:
                os._exit(code)
        os._exit(0)
    children.append(child)
sys.exit(any([os.waitpid(child, 0)[1] for child in children]))
"""
READER = """
import os, sys, numpy as np, embtool
from embtool.ops.history import log
print(flush=True)
seen = set()
while not os.path.exists("done"):
    try:
        rows = embtool.lookup("t.emb", np.arange(400)).arrays["parameters"]
        assert embtool.verify("t.emb").problems == []
        assert embtool.inspect("t.emb").disk.total_bytes
        assert not any(entry.damage for entry in log("t.emb"))
    except embtool.Conflict:
        continue
    assert len(np.unique(rows)) == 1, np.unique(rows)
    seen.add(float(rows[0, 0]))
print(len(seen))
"""
# Stops the command at its first sync of a file with rows, and says so.
PAUSED = """
import signal, sys, time
from embtool.cli.main import main
from embtool.storage import fs
signal.signal(signal.SIGINT, signal.default_int_handler)
sync = fs.sync
def pause(path):
    if path.suffix == ".h5":
        print(flush=True)
        time.sleep(600)
    sync(path)
fs.sync = pause
main()
"""


@contextlib.contextmanager
def python(script, *arguments):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, "-c", script, *map(str, arguments)]
    environment = child_environment(JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0")
    with subprocess.Popen(command, env=environment, text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def run_twelve_writers(cli, name, prelude, turns):
    """Returns whether any of them lost a race."""
    cli(f"create {name} ads:13:2 --init zeros --optimizer sgd --shards 2 --hosts 2")
    for row in range(12):
        np.savez(f"{row}.npz", ids=[row, 12], grads=-np.ones((2, 2), np.float32))
    with python(prelude + WRITERS, name, turns) as writers:
        errors = writers.communicate()[1]
    assert writers.returncode == 0, errors
    assert arrays_of(name)["parameters"][:, 0].tolist() == [turns] * 12 + [12 * turns]
    assert cli.json(f"verify {name}")["version"] == 1 + 12 * turns
    return "another writer committed" in errors


@pytest.mark.slow
@pytest.mark.parametrize(
    "prelude",
    ["", WITHOUT_LOCKS, WITHOUT_LOCKS + WITHOUT_LINKS],
    ids=["locks", "no locks", "no locks or links"],
)
def test_twelve_writers_at_once_lose_no_update(cli, prelude):
    assert run_twelve_writers(cli, "t.emb", prelude, turns=3) == bool(prelude)


@pytest.mark.oracle
@pytest.mark.parametrize(
    ("bucket", "prelude"),
    [("s3", WITHOUT_A_LEASE), ("gs", "")],
    ids=["s3 without a lease", "gs"],
    indirect=["bucket"],
)
def test_twelve_writers_in_a_bucket_lose_no_update(cli, bucket, prelude):
    assert run_twelve_writers(cli, f"{bucket}/t.emb", prelude, turns=1) == bool(prelude)


@pytest.mark.slow
def test_readers_see_one_version_during_updates_compaction_and_pruning(cli):
    cli("create t.emb ads:400:8 --init zeros --optimizer sgd --shards 8 --hosts 8 --strategy mod")
    np.savez("g.npz", ids=np.arange(400), grads=np.ones((400, 8), np.float32))
    with python(READER) as one, python(READER) as other:
        one.stdout.readline(), other.stdout.readline()
        for turn in range(24):
            cli("update t.emb g.npz --lr 1")
            if turn % 2:
                cli("compact t.emb")
            cli("prune t.emb --keep 1")
        Path("done").touch()
        for reader in (one, other):
            out, err = reader.communicate()
            assert reader.returncode == 0, err
            assert int(out) > 1


def test_a_busy_set_and_a_wrong_version_are_conflicts(cli):
    cli("create t.emb ads:10:2")
    cli.fails("reshard t.emb --shards 2 --if-version 7", "version 1, not 7", code=3)
    descriptor = os.open("t.emb", os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    cli.fails("reshard t.emb --shards 2 --wait 0.05", "busy", code=3)
    cli("verify t.emb")
    os.close(descriptor)
    cli("reshard t.emb --shards 2 --if-version 1")


@pytest.mark.parametrize(
    ("line", "number"),
    [
        ("reshard t.emb --shards 4 --hosts 4", signal.SIGINT),
        ("create new.emb ads:10:2", signal.SIGINT),
        ("shard t.emb shards --shards 3 --force", signal.SIGTERM),
    ],
)
@pytest.mark.slow
def test_an_interrupt_cleans_up(cli, line, number):
    cli("create t.emb ads:10:2")
    cli("shard t.emb shards")
    before, names = files_under("."), set(os.listdir())
    with python(PAUSED, *line.split()) as process:
        process.stdout.readline()
        assert files_under(".") != before
        process.send_signal(number)
        assert process.communicate()[1] == "embtool: error: interrupted.\n"
        assert process.returncode == 130
    assert (files_under("."), set(os.listdir())) == (before, names)


def test_staged_files_are_spared_while_their_writer_lives_and_cleared_once_it_is_killed(cli):
    cli("create t.emb ads:10:2")
    with python(PAUSED, "shard", "t.emb", "out") as process:
        process.stdout.readline()
        cli("shard t.emb out")
        assert len(list(Path().glob(".out.*.partial"))) == 1
    cli("shard t.emb out --force")
    assert sorted(os.listdir()) == ["out", "t.emb"]


@pytest.mark.slow
def test_a_killed_writer_frees_the_lock_and_the_next_clears_its_files(cli):
    cli("create t.emb ads:10:2")
    with python(PAUSED, "reshard", "t.emb", "--shards", 4, "--hosts", 4) as process:
        process.stdout.readline()
    assert cli.json("reshard t.emb --shards 2 --wait 0")["version"] == 2
    assert len(os.listdir("t.emb/data")) == 2
