"""FDO: counting against jax-tpu-embedding's preprocessing, and memory against the log's length.

Batches are 65,536 samples of 20 Zipf(1.05) ids in 4,194,304 rows, on the 32 SparseCores of v5p-16.
"""

import json
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks import harness
from benchmarks.harness import MIB, Result, Sample
from embtool.fdo.counting.batches import Subject, count_batches
from embtool.fdo.limits.advice import Margin, recommend
from embtool.fdo.logs.batches import Bags
from embtool.fdo.statistics.scans import Scan
from embtool.layout.target import Target, resolve_layout
from embtool.tables.table import parse_shape

ROWS, SAMPLES, IDS, TOPOLOGY = 1 << 22, 65_536, 20, "v5p-16"
BATCHES, PASSES, ROUNDS = 4, 16, 3


def run(scratch: Path) -> Iterator[Result]:
    ids = (np.random.default_rng(0).zipf(1.05, (BATCHES, SAMPLES, IDS)) - 1) % ROWS
    yield _counting(ids, scratch)
    yield from _whole_command(ids.reshape(-1, IDS), scratch)


def _counting(ids: np.ndarray, scratch: Path) -> Result:
    """Both sides start from arrays in memory. The library packs its buffers too."""
    table = parse_shape(f"ads:{ROWS}:64")
    layout = resolve_layout(Target(topology=TOPOLOGY, batch_size=SAMPLES), None, [table])
    subject = Subject(layout, layout.stack_of("ads"), {"ads": table}, ["ads"])
    batches = [(SAMPLES, [Bags.of(batch.reshape(-1), np.full(SAMPLES, IDS))]) for batch in ids]

    def ours() -> Scan:
        return count_batches(batches * PASSES, [subject])[subject]

    scan = ours()
    (limits,) = recommend([scan], Margin()).values()
    np.save(scratch / "ids.npy", ids)
    arguments = (
        *(harness.ROOT / "benchmarks" / "peers" / "fdo_preprocess.py", scratch / "ids.npy", ROWS),
        *(limits.shards // limits.sparsecores_per_device, limits.sparsecores_per_device),
        *(limits.max_ids_per_partition, limits.max_unique_ids_per_partition),
        *(limits.coo_buffer_size_without_minibatching, PASSES),
    )

    def theirs() -> Sample:
        command = [harness.peer_python("sparsecore"), *map(str, arguments)]
        environment = {**os.environ, "JAX_PLATFORMS": "cpu"}
        found = json.loads(subprocess.check_output(command, env=environment))
        if found["max_ids"] != scan.max_ids.tolist():
            raise RuntimeError("embtool and the library count differently")
        return Sample(found["seconds"])

    taken = harness.in_turns({"ours": lambda: harness.call(ours), "theirs": theirs}, ROUNDS)
    work = f"FDO counts of {ids.size * PASSES:,} ids"
    return Result(work, taken["ours"], "jax-tpu-embedding", taken["theirs"], most_ratio=1 / 1.5)


def _whole_command(ids: np.ndarray, scratch: Path) -> Iterator[Result]:
    """A log eight times as long may take a tenth more memory at most."""
    tables, arrays, text = scratch / "fdo.emb", scratch / "log.npz", scratch / "log.csv"
    harness.embtool("create", tables, f"ads:{ROWS}:1", "--init", "zeros")
    np.savez(arrays, ads=ids)
    np.savetxt(text, ids, "%d", header="ads", comments="")
    flags = ("--topology", TOPOLOGY, "--batch-size", SAMPLES)
    for log, copies in ((arrays, 4), (text, 1)):
        most = None
        for times in (copies, 8 * copies):
            sample = harness.embtool("fdo", "scan", tables, *[log] * times, *flags)
            work = f"fdo scan of {ids.size * times:,} ids as {log.suffix[1:]}"
            yield Result(work, sample, most_bytes=most)
            most = (sample.peak_bytes or 0) * 11 // 10 // MIB * MIB
