"""Search the 3.2 GB set, against verifying it."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import MIB, Result, embtool, in_turns
from benchmarks.workloads.reshard import DIM, ROWS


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
