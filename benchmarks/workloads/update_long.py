"""1,000 steps in one `update`, against 100. One file of 100 steps is named ten times."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Result, in_turns
from benchmarks.workloads.update import MOST_BYTES, STEPS, table_and_steps, update_copy

_TIMES = 10


def run(scratch: Path) -> Iterator[Result]:
    (start, steps), copy = table_and_steps(scratch), scratch / "copy.emb"
    # A short run needs more rounds than a long one, and its first fills the cache of kernels.
    short = in_turns({"short": lambda: update_copy(start, copy, steps)}, 3)["short"]
    long = update_copy(start, copy, *[steps] * _TIMES)
    work = f"update, {_TIMES * STEPS:,} steps in one commit (the same {STEPS}, {_TIMES} times)"
    yield Result(work, long, f"{STEPS} steps", short, _TIMES, MOST_BYTES)
