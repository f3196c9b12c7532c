"""FDO: counting and whole scans against their peers, and memory against the log's length.

Batches are 65,536 samples of 20 Zipf(1.05) ids in 4,194,304 rows, on the 32 SparseCores of v5p-16.
A line of the Criteo log has 14 integers, with the label, and an id for each of MLPerf DLRM's 26
tables, in 8 hex digits. One cell in 20 is empty.
"""

import functools
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from benchmarks import harness
from benchmarks.harness import MIB, Result, Sample
from embtool.fdo.counting.batches import Subject, count_batches
from embtool.fdo.limits.advice import Margin, recommend
from embtool.fdo.logs.batches import Bags, Batch
from embtool.fdo.statistics.scans import Scan
from embtool.layout.target import Target, resolve_layout
from embtool.tables.table import parse_shape

ROWS, SAMPLES, IDS, TOPOLOGY = 1 << 22, 65_536, 20, "v5p-16"
BATCHES, PASSES, ROUNDS = 4, 16, 3
FLAGS = ("--topology", TOPOLOGY, "--batch-size", SAMPLES)
CRITEO_LINES, CRITEO_INTEGERS, CRITEO_EMPTY = 1 << 20, 14, 0.05
CRITEO_ROWS = (
    *(40_000_000, 39_060, 17_295, 7424, 20_265, 3, 7122, 1543, 63, 40_000_000, 3_067_956, 405_282),
    *(10, 2209, 11_938, 155, 4, 976, 14, 40_000_000, 40_000_000, 40_000_000, 590_152, 12_973),
    *(108, 36),
)
PEERS = harness.ROOT / "benchmarks" / "peers"


def run(scratch: Path) -> Iterator[Result]:
    ids = (np.random.default_rng(0).zipf(1.05, (BATCHES, SAMPLES, IDS)) - 1) % ROWS
    yield _counting(ids, scratch)
    harness.embtool("create", scratch / "fdo.emb", f"ads:{ROWS}:1", "--init", "zeros")
    yield from _whole_command(ids.reshape(-1, IDS), scratch)
    yield _ragged(ids.reshape(-1, IDS), scratch)
    yield _criteo(scratch)
    yield _tfrecord(ids.reshape(-1, IDS), scratch)


def _counting(ids: np.ndarray, scratch: Path) -> Result:
    """Both sides start from arrays in memory. The library packs its buffers too."""
    table = parse_shape(f"ads:{ROWS}:64")
    layout = resolve_layout(Target(topology=TOPOLOGY, batch_size=SAMPLES), None, [table])
    subject = Subject(layout, layout.stack_of("ads"), {"ads": table}, ["ads"])
    bags = [Bags.of(batch.reshape(-1), np.full(SAMPLES, IDS)) for batch in ids] * PASSES
    batches = [Batch(number, SAMPLES, [ads]) for number, ads in enumerate(bags)]

    def ours() -> Scan:
        return count_batches(batches, [subject])[subject]

    scan = ours()
    (limits,) = recommend([scan], Margin()).values()
    np.save(scratch / "ids.npy", ids)
    arguments = (
        *(PEERS / "fdo_preprocess.py", scratch / "ids.npy", ROWS),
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
    np.savez(arrays, ads=ids)
    np.savetxt(text, ids, "%d", header="ads", comments="")
    for log, copies in ((arrays, 4), (text, 1)):
        most = None
        for times in (copies, 8 * copies):
            sample = harness.embtool("fdo", "scan", tables, *[log] * times, *FLAGS)
            work = f"fdo scan of {ids.size * times:,} ids as {log.suffix[1:]}"
            yield Result(work, sample, most_bytes=most)
            most = (sample.peak_bytes or 0) * 11 // 10 // MIB * MIB


def _ragged(ids: np.ndarray, scratch: Path) -> Result:
    """The same ids, cut into as many samples at random places."""
    cuts = np.sort(np.random.default_rng(1).integers(0, ids.size, len(ids) - 1))
    offsets = {"ragged": np.r_[0, cuts, ids.size], "even": np.arange(0, ids.size + 1, IDS)}
    scans = {}
    for name, edges in offsets.items():
        log = scratch / f"{name}.npz"
        np.savez(log, **{"ads/values": ids.reshape(-1), "ads/offsets": edges})
        command = ("fdo", "scan", scratch / "fdo.emb", *[log] * PASSES, *FLAGS)
        scans[name] = functools.partial(harness.embtool, *command)
    taken = harness.in_turns(scans, ROUNDS)
    work = f"fdo scan of {ids.size * PASSES:,} ids in ragged samples"
    return Result(work, taken["ragged"], f"samples of {IDS}", taken["even"])


def _criteo(scratch: Path) -> Result:
    """Both sides are whole processes. pyarrow only reads the 26 columns, on all cores."""
    log, model = scratch / "criteo.tsv", scratch / "criteo.json"
    _write_criteo(log)
    tables = [
        {"name": f"t{number}", "vocabulary_size": rows, "embedding_dim": 128}
        for number, rows in enumerate(CRITEO_ROWS)
    ]
    model.write_text(json.dumps({"tables": tables}))
    features = [f"--feature={CRITEO_INTEGERS + n}=t{n}:hex" for n in range(len(tables))]
    rival = (sys.executable, PEERS / "criteo_read.py", log, CRITEO_INTEGERS, len(tables))
    rivals = {
        "ours": lambda: harness.embtool("fdo", "scan", model, log, *features, *FLAGS),
        "theirs": lambda: harness.process(*rival),
    }
    taken = harness.in_turns(rivals, ROUNDS)
    work = f"fdo scan of {CRITEO_LINES:,} lines of Criteo"
    return Result(work, taken["ours"], "pyarrow.csv", taken["theirs"], most_ratio=3)


def _write_criteo(path: Path) -> None:
    random = np.random.default_rng(0)

    def with_gaps(values: np.ndarray, kind: pa.DataType) -> pa.Array:
        return pa.array(values, kind, mask=random.random(CRITEO_LINES) < CRITEO_EMPTY)

    columns = [pa.array(random.integers(0, 2, CRITEO_LINES))]
    for _ in range(CRITEO_INTEGERS - 1):
        columns.append(with_gaps(random.zipf(1.5, CRITEO_LINES) % 100_000, pa.int64()))
    for rows in CRITEO_ROWS:  # Criteo's ids are hashes, so the product scatters them over 32 bits.
        hashes = (random.zipf(1.05, CRITEO_LINES) % rows * 2_654_435_761 + rows).astype(">u4")
        columns.append(with_gaps(np.frombuffer(hashes.tobytes().hex().encode(), "S8"), pa.string()))
    options = pyarrow.csv.WriteOptions(include_header=False, delimiter="\t", quoting_style="none")
    pyarrow.csv.write_csv(pa.table(columns, list(map(str, range(len(columns))))), path, options)


def _tfrecord(ids: np.ndarray, scratch: Path) -> Result:
    """Each example has the 20 ids, and 3 features of one. tf.data only parses, once imported."""
    log, script = scratch / "log.tfrecord", PEERS / "tfrecord_parse.py"
    np.save(scratch / "examples.npy", ids)
    peer = [harness.peer_python("tensorflow"), script]
    names = json.loads(_output_of(*peer, "write", log, scratch / "examples.npy"))
    features = [f"--feature={name}=ads" for name in names]
    command = ("fdo", "scan", scratch / "fdo.emb", log, *features, *FLAGS)
    rivals = {
        "ours": lambda: harness.embtool(*command),
        "theirs": lambda: Sample(float(_output_of(*peer, "parse", log, SAMPLES))),
    }
    taken = harness.in_turns(rivals, 1)
    work = f"fdo scan of {len(ids):,} tf.Examples"
    return Result(work, taken["ours"], "tf.data parsing them", taken["theirs"])


def _output_of(*command: object) -> str:
    return subprocess.run([*map(str, command)], capture_output=True, check=True, text=True).stdout
