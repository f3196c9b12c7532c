"""Helpers that several test files use."""

import functools
import os
import queue
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import embtool
from embtool.engine.group import Group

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
def peer_python(name):
    """The Python of an oracle's own environment, which is installed on first use."""
    return subprocess.check_output([ROOT / ".ci" / "peer", name], text=True).strip()


class _Threads(Group):
    def __init__(self, rank, size, boxes):
        self.rank, self.size, self._boxes = rank, size, boxes

    def exchange(self, parcels):
        for rank, parcel in enumerate(parcels):
            self._boxes[rank][self.rank].put(parcel.copy())
        received = [box.get(timeout=60) for box in self._boxes[self.rank]]
        if any(parcel is None for parcel in received):
            raise BrokenPipeError("another thread failed")
        return received


def in_group(size, work):
    """Run `work(group)` on threads that stand in for processes. Returns each one's result."""
    boxes = [[queue.SimpleQueue() for _ in range(size)] for _ in range(size)]

    def member(rank):
        try:
            return work(_Threads(rank, size, boxes))
        finally:
            for theirs in boxes:
                theirs[rank].put(None)

    with ThreadPoolExecutor(size) as pool:
        futures = [pool.submit(member, rank) for rank in range(size)]
    futures_by_blame = sorted(
        futures, key=lambda item: isinstance(item.exception(), BrokenPipeError)
    )
    for future in futures_by_blame:
        future.result()
    return [future.result() for future in futures]
