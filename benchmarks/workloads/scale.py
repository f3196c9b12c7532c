"""Ten times the rows, and a slice of 2,048 hosts."""

import shutil
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import EMBTOOL, MIB, Result, Sample, embtool, in_turns, process
from benchmarks.workloads.reshard import DIM, ROWS

LIMIT = 768 * MIB


def new_set(path: Path, rows: int) -> Path:
    layout = ("--shards", 32, "--hosts", 2, "--strategy", "mod")
    embtool(
        "create", path, f"t:{rows}:{DIM}", "--optimizer", "rmsprop", "--init", "uniform", *layout
    )
    return path


def reshard_a_copy(source: Path) -> Sample:
    copy = source.with_name("copy.emb")
    sample = embtool("reshard", source, copy, "--shards", 16)
    shutil.rmtree(copy)
    process("sync")
    return sample


def run(scratch: Path) -> Iterator[Result]:
    small, large = new_set(scratch / "small.emb", ROWS // 10), new_set(scratch / "large.emb", ROWS)
    times = in_turns(
        {"small": lambda: reshard_a_copy(small), "large": lambda: reshard_a_copy(large)}, 3
    )
    yield Result("Reshard ten times the rows", times["large"], "0.32 GB", times["small"], 11, LIMIT)

    def with_few_files(*arguments: object) -> Sample:
        return process("sh", "-c", 'ulimit -n 256 && exec "$@"', "sh", *EMBTOOL, *arguments)

    pod = scratch / "pod.emb"
    there = with_few_files("reshard", large, pod, "--topology", "v5p-16384")
    yield Result("3.2 GB to 32,768 shards on 2,048 hosts, 256 open files", there, most_bytes=LIMIT)
    back = with_few_files("reshard", pod, scratch / "back.emb", "--topology", "v6e-8")
    yield Result("The same, back to 16 shards", back, most_bytes=LIMIT)
