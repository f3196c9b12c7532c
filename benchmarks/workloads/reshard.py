"""Reshard a 3.2 GB set, against copying it; then look at it, and look rows up in it."""

import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import h5py
import numpy as np

import embtool as library
from benchmarks.harness import MIB, Result, Sample, call, embtool, in_turns, process

ROWS, DIM = 4_194_304, 64


def run(scratch: Path) -> Iterator[Result]:
    source, copy = scratch / "source.emb", scratch / "copy.emb"
    layout = ("--shards", 32, "--hosts", 2, "--strategy", "mod")
    embtool("create", source, f"t:{ROWS}:{DIM}", "--optimizer", "rmsprop", *layout)

    def then_remove(sample: Sample) -> Sample:
        shutil.rmtree(copy)
        process("sync")
        return sample

    times = in_turns(
        {
            "ours": lambda: then_remove(embtool("reshard", source, copy, "--shards", 16)),
            "cp": lambda: then_remove(process("sh", "-c", 'cp -r "$0" "$1" && sync', source, copy)),
        },
        rounds=5,
    )
    rival = Sample(times["cp"].seconds)
    yield Result("Reshard 3.2 GB", times["ours"], "`cp -r` and `sync`", rival, 1.5, 768 * MIB)
    yield _inspect(source)
    yield _lookup(source, scratch / "plain.h5")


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
