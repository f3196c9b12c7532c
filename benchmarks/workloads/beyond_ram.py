"""A model larger than this machine's memory. It needs free disk for two copies of it."""

import os
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Result
from benchmarks.workloads.reshard import DIM, ROWS
from benchmarks.workloads.scale import LIMIT, new_set, reshard_a_copy

ROW_BYTES = 3 * 4 * DIM


def run(scratch: Path) -> Iterator[Result]:
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    rows = int(1.05 * memory) // ROW_BYTES
    usual = reshard_a_copy(new_set(scratch / "usual.emb", ROWS))
    huge = reshard_a_copy(new_set(scratch / "huge.emb", rows))
    work = f"Reshard {rows * ROW_BYTES / 1e9:.1f} GB, with {memory / 1e9:.1f} GB of RAM"
    rival = f"3.2 GB, cached: {rows / ROWS:.1f} times fewer rows"
    yield Result(work, huge, rival, usual, most_bytes=LIMIT)
