"""Ten times the rows, two processes, a slice of 2,048 hosts, and planning 10 TB."""

import shutil
import socket
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.harness import EMBTOOL, MIB, Result, Sample, embtool, in_turns, process
from benchmarks.workloads.reshard import DIM, ROWS
from embtool.containers import hdf5
from embtool.storage.inputs import locate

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


def _on_two_processes(source: Path) -> Sample:
    """Doubling the shards, so that half of all rows go from one process to the other."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        cluster = "--coordinator", f"127.0.0.1:{probe.getsockname()[1]}", "--num-processes", 2
    line = "reshard", source, source.with_name("copy.emb"), "--shards", 64, "--hosts", 4, *cluster
    with ThreadPoolExecutor() as pool:
        samples = list(pool.map(lambda rank: embtool(*line, "--process-id", rank), (0, 1)))
    shutil.rmtree(source.with_name("copy.emb"))
    return max(samples, key=lambda sample: sample.seconds)


def ten_terabytes(path: Path) -> Path:
    """A sparse HDF5 file with the shapes of 1,000 tables and their Adam slots."""

    def lay_out(file) -> None:
        for number in range(1000):
            for array in ("parameters", "momenta", "velocities"):
                hdf5.reserve(file, f"t{number}/{array}", (6_510_417, 128), np.dtype("f4"))

    skeleton = hdf5.build_skeleton(lay_out)
    locate(path).create(skeleton.size, skeleton.pieces)
    return path


def run(scratch: Path) -> Iterator[Result]:
    small, large = new_set(scratch / "small.emb", ROWS // 10), new_set(scratch / "large.emb", ROWS)
    times = in_turns(
        {"small": lambda: reshard_a_copy(small), "large": lambda: reshard_a_copy(large)}, 3
    )
    yield Result("Reshard ten times the rows", times["large"], "0.32 GB", times["small"], 11, LIMIT)

    yield Result("Reshard 3.2 GB on two processes", _on_two_processes(large), most_bytes=LIMIT)
    shapes = ten_terabytes(scratch / "shapes.h5")
    planned = embtool("reshard", shapes, scratch / "new", "--topology", "v5p-16384", "--dry-run")
    yield Result("`--dry-run` of 10 TB, 1,000 tables, onto 2,048 hosts", planned)

    def with_few_files(*arguments: object) -> Sample:
        return process("sh", "-c", 'ulimit -n 256 && exec "$@"', "sh", *EMBTOOL, *arguments)

    pod = scratch / "pod.emb"
    there = with_few_files("reshard", large, pod, "--topology", "v5p-16384")
    yield Result("3.2 GB to 32,768 shards on 2,048 hosts, 256 open files", there, most_bytes=LIMIT)
    back = with_few_files("reshard", pod, scratch / "back.emb", "--topology", "v6e-8")
    yield Result("The same, back to 16 shards", back, most_bytes=LIMIT)
