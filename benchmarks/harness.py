"""Timing rivals in turns, so that a noisy machine slows both alike."""

import functools
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parent.parent
EMBTOOL = [sys.executable, "-m", "embtool"]
MIB = 1 << 20
# A child's peak memory starts at its parent's, so each is started from a small one.
_LAUNCHER = """
import json, resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
seconds = time.perf_counter() - start
print(json.dumps([seconds, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024]))
"""


@dataclass(frozen=True)
class Sample:
    """`read` is what was read from a bucket, as a multiple of the source's size.

    `written` is what was added to a set, likewise.
    """

    seconds: float
    peak_bytes: int | None = None
    requests: int | None = None
    read: float | None = None
    written: float | None = None


@dataclass(frozen=True)
class Result:
    """embtool against a rival. The fields `most_...` are the goals, where there are any."""

    work: str
    ours: Sample
    rival: str = ""
    theirs: Sample | None = None
    most_ratio: float | None = None
    most_bytes: int | None = None
    most_requests: float | None = None
    most_read: float | None = None
    most_written: float | None = None

    @property
    def ratio(self) -> float | None:
        """Our time as a multiple of theirs."""
        return self.theirs and self.ours.seconds / self.theirs.seconds

    @property
    def met(self) -> bool | None:
        goals = (
            (self.ratio, self.most_ratio),
            (self.ours.peak_bytes, self.most_bytes),
            (self.ours.requests, self.most_requests),
            (self.ours.read, self.most_read),
            (self.ours.written, self.most_written),
        )
        checks = [value <= most for value, most in goals if value and most]
        return all(checks) if checks else None


def process(*command: object) -> Sample:
    """Run a command to its end."""
    done = subprocess.run(
        [sys.executable, "-S", "-c", _LAUNCHER, *map(str, command)], capture_output=True, text=True
    )
    if done.returncode:
        raise RuntimeError(f"{command} failed:\n{done.stderr}")
    return Sample(*json.loads(done.stdout))


def embtool(*arguments: object) -> Sample:
    return process(*EMBTOOL, *arguments)


def call(function: Callable[[], object]) -> Sample:
    start = time.perf_counter()
    function()
    return Sample(time.perf_counter() - start)


def in_turns(rivals: Mapping[str, Callable[[], Sample]], rounds: int) -> dict[str, Sample]:
    """Each rival's median time and highest other figures, over `rounds` turns each."""
    samples: dict[str, list[Sample]] = {name: [] for name in rivals}
    for _ in range(rounds):
        for name, measure in rivals.items():
            samples[name].append(measure())
    return {
        name: Sample(
            statistics.median(sample.seconds for sample in taken),
            max(sample.peak_bytes or 0 for sample in taken) or None,
            max(sample.requests or 0 for sample in taken) or None,
            max(sample.read or 0 for sample in taken) or None,
        )
        for name, taken in samples.items()
    }


@functools.cache
def peer_python(name: str) -> str:
    """The Python of a peer's own environment, which is installed on first use."""
    return subprocess.check_output([ROOT / ".ci" / "peer", name], text=True).strip()
