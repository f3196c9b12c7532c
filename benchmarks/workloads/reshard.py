"""Reshard a 3.2 GB set, against copying it. Then read it in several ways."""

import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import h5py
import numpy as np

import embtool as library
from benchmarks.harness import EMBTOOL, MIB, Result, Sample, call, embtool, in_turns, process

ROWS, DIM = 4_194_304, 64


def level(output: Path, *inputs: Path) -> None:
    """Start every side alike: no output, nothing left to write, and the inputs in the cache."""
    process("rm", "-rf", output)
    os.sync()
    process("cat", *(path for folder in inputs for path in folder.rglob("*") if path.is_file()))


def run(scratch: Path) -> Iterator[Result]:
    source, copy = scratch / "source.emb", scratch / "copy.emb"
    layout = ("--shards", 32, "--hosts", 2, "--strategy", "mod")
    embtool("create", source, f"t:{ROWS}:{DIM}", "--optimizer", "rmsprop", *layout)
    yield _reshard(source, copy)
    yield from _whole_reads(source, copy, scratch / "int8.safetensors")
    yield _inspect(source)
    yield _lookup(source, scratch / "plain.h5")


def _reshard(source: Path, copy: Path, rounds: int = 5) -> Result:
    """Leaves the resharded set at `copy`."""

    def timed(*command: object) -> Sample:
        level(copy, source)
        return process(*command)

    times = in_turns(
        {
            "cp": lambda: timed("sh", "-c", 'cp -r "$0" "$1" && sync', source, copy),
            "ours": lambda: timed(*EMBTOOL, "reshard", source, copy, "--shards", 16),
        },
        rounds,
    )
    rival = Sample(times["cp"].seconds)
    return Result("Reshard 3.2 GB", times["ours"], "`cp -r` and `sync`", rival, 1.2, 768 * MIB)


def _whole_reads(source: Path, copy: Path, export: Path, rounds: int = 5) -> Iterator[Result]:
    def timed(*arguments: object) -> Callable[[], Sample]:
        def measure() -> Sample:
            level(export, source, *([copy] if copy in arguments else []))
            return embtool(*arguments)

        return measure

    int8 = ("store", source, export, "--dtype", "int8")
    times = in_turns(
        {
            "verify": timed("verify", source),
            "`diff` of the set and its resharded copy": timed("diff", source, copy),
            "`inspect --stats`": timed("inspect", source, "--stats"),
            "int8 export, without slots": timed(*int8, "--no-slots"),
            "int8 export, with 2.1 GB of slots": timed(*int8),
        },
        rounds,
    )
    export.unlink()
    verify = times.pop("verify")
    for work, sample in times.items():
        yield Result(work, sample, "`verify`", verify, 1.5, 768 * MIB)


def _inspect(source: Path) -> Result:
    times = in_turns(
        {
            "ours": lambda: embtool("inspect", source),
            "imports": lambda: process(sys.executable, "-c", "import numpy, h5py, typer, rich"),
        },
        rounds=15,
    )
    rival = "importing numpy, h5py, typer, rich"
    return Result("`inspect` a set", times["ours"], rival, times["imports"], 1.5)


def _lookup(source: Path, plain: Path) -> Result:
    embtool("store", source, plain, "--no-slots")
    shuffled = np.random.default_rng(0).permutation(ROWS)[:1_000_000]
    ascending = np.sort(shuffled)

    def index() -> None:
        with h5py.File(plain) as file:
            file["t/parameters"][ascending]

    times = in_turns(
        {
            "ours": lambda: call(lambda: library.lookup(source, shuffled)),
            "h5py": lambda: call(index),
        },
        rounds=5,
    )
    work = "Look up a million shuffled ids, verified"
    return Result(work, times["ours"], "h5py, on the sorted ids", times["h5py"], 1)
