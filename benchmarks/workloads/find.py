"""Search the 3.2 GB set, against verifying it. Then add keys to it."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.harness import MIB, Result, embtool, in_turns
from benchmarks.workloads.reshard import DIM, ROWS
from benchmarks.workloads.vocabulary import write_keys

ADDED_KEYS = 1000


def _sizes(folder: Path) -> dict[Path, int]:
    return {path: path.stat().st_size for path in folder.rglob("*") if path.is_file()}


def run(scratch: Path, rows: int = ROWS) -> Iterator[Result]:
    source = scratch / "source.emb"
    layout = ("--shards", 32, "--hosts", 2, "--strategy", "mod")
    embtool("create", source, f"t:{rows}:{DIM}", "--optimizer", "rmsprop", *layout)
    times = in_turns(
        {
            "verify": lambda: embtool("verify", source),
            "near": lambda: embtool("find", source, "--near", 7),
            "unhealthy": lambda: embtool("find", source, "--unhealthy"),
        },
        rounds=5,
    )
    yield Result("`find --near`", times["near"], "`verify`", times["verify"], 1.5, 768 * MIB)
    yield Result("`find --unhealthy`", times["unhealthy"], "`verify`", times["verify"])

    write_keys(keys := scratch / "keys.txt", np.arange(rows))
    embtool("remap", source, "--old-keys", keys)
    write_keys(keys, rows + np.arange(ADDED_KEYS))
    before = _sizes(source)
    sample = embtool("remap", source, "--add-keys", keys)
    written = sum(size for path, size in _sizes(source).items() if path not in before)
    sample = replace(sample, written=written / sum(before.values()))
    yield Result(f"`remap --add-keys`, {ADDED_KEYS:,} keys", sample, most_written=0.01)
