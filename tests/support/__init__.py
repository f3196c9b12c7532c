"""Helpers that several test files use."""

import functools
import os
import queue
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import embtool
from embtool.cluster.processes import Processes
from embtool.errors import SystemFailure

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "fixtures"
EMBTOOL = [sys.executable, "-m", "embtool"]


def not_json(constant):
    raise AssertionError(f"{constant} is not JSON")


def public_file(name):
    """A file that other people made, which the project may not hold. Skips without it."""
    path = ROOT.parent / "shared" / "data" / "public" / name
    if not path.exists():
        pytest.skip(f"the public sample {name} is not on this machine")
    return path


def random_rows(rows, dim, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal((rows, dim)).astype(dtype)


def arrays_of(source, table=None, **pick):
    """A small table's parameters and slots, whole and in id order."""
    picked = embtool.Pick(tables=[table] if table else [], **pick)
    (spec,) = embtool.inspect(source, pick=picked).tables.values()
    return dict(embtool.lookup(source, np.arange(spec.rows), pick=picked, slots=True).arrays)


def assert_same_bits(actual, expected):
    """For two arrays, or two mappings of them."""
    if isinstance(expected, dict):
        assert sorted(actual) == sorted(expected)
        for name in expected:
            assert_same_bits(actual[name], expected[name])
    else:
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        unsigned = f"u{expected.dtype.itemsize}"
        np.testing.assert_array_equal(actual.view(unsigned), expected.view(unsigned))


def files_under(folder):
    """Every file's bytes, to show that nothing changed."""
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def child_environment(**extra):
    paths = [str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(paths), **extra}


def run_process(*arguments, code=0, **options):
    """Run embtool as a process of its own. Its output comes back as bytes."""
    options.setdefault("env", child_environment())
    done = subprocess.run([*EMBTOOL, *map(str, arguments)], capture_output=True, **options)
    assert done.returncode == code, done.stderr.decode()
    return done


def peak_memory(*arguments, open_files=1024, **options):
    """Run embtool and return its largest resident size in bytes."""
    # From a small parent, since a child's figure starts at its parent's.
    script = (
        "import resource, subprocess, sys;"
        f"resource.setrlimit(resource.RLIMIT_NOFILE, ({open_files}, {open_files}));"
        "subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    command = [sys.executable, "-c", script, *EMBTOOL, *map(str, arguments)]
    return int(subprocess.check_output(command, env=child_environment(), **options)) * 1024


@functools.cache
@functools.cache
def _install_peer(name):
    return subprocess.run([ROOT / ".ci" / "peer", name], stdout=subprocess.PIPE, text=True)


def peer_python(name):
    """The Python of an oracle's own environment, which is installed on first use."""
    done = _install_peer(name)
    if name == "tpu" and done.returncode == 3:
        pytest.skip("pip is offered no libtpu here, so the TPU compiler was not asked")
    done.check_returncode()
    return done.stdout.strip()


def without_network():
    """What to put before a command so that it has no network, where that is allowed."""
    prefix = ["unshare", "-n"]
    allowed = (
        shutil.which("unshare")
        and not subprocess.run([*prefix, "true"], capture_output=True).returncode
    )
    return prefix if allowed else []


class _Lost(SystemFailure):
    pass


class _ThreadTransport:
    """Carries parcels between threads, so that the real `Processes` runs on top of it."""

    def __init__(self, rank, boxes):
        self.rank, self.size, self._boxes = rank, len(boxes), boxes

    def exchange(self, parcels, signal):
        for rank, parcel in enumerate(parcels):
            self._boxes[rank][self.rank].put((parcel.copy(), signal))
        received = [box.get(timeout=60) for box in self._boxes[self.rank]]
        if any(message is None for message in received):
            raise _Lost("another thread has ended")
        return [parcel for parcel, _ in received], [signal for _, signal in received]


def in_group(size, work, servers=0):
    """Run `work(group)` on threads that stand in for processes. Returns each one's result.

    If any fails, the others are told as in a cluster, and the first error is raised here.
    """
    boxes = [[queue.SimpleQueue() for _ in range(size)] for _ in range(size)]
    errors = []

    def member(rank):
        group = Processes(_ThreadTransport(rank, boxes), servers)
        try:
            return work(group)
        except BaseException as error:
            errors.append(error)
            group.fail(error)
        finally:
            for theirs in boxes:
                theirs[rank].put(None)

    with ThreadPoolExecutor(size) as pool:
        results = list(pool.map(member, range(size)))
    if errors:
        # What a thread only heard of says less than the cause.
        raise min(errors, key=lambda e: isinstance(e, _Lost) or str(e).startswith("process "))
    return results
