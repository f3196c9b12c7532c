"""A table and gradients in CSV, against pyarrow reading the same file. Both are whole processes."""

import shutil
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from benchmarks.harness import Result, Sample, embtool, in_turns, process
from benchmarks.workloads.step import BATCH, DIM, zipf_ids

ROWS, STEPS = 1 << 20, 16
_ROUNDS = 3
_RIVAL = "pyarrow.csv.read_csv"
_READ_CSV = "import sys, pyarrow.csv; pyarrow.csv.read_csv(sys.argv[1])"


def run(scratch: Path) -> Iterator[Result]:
    yield _table(scratch)
    yield from _gradients(scratch)


def write_table(path: Path) -> Path:
    weights = np.random.default_rng(0).standard_normal((ROWS, DIM), np.float32) / 8
    return _write_csv(path, {"id": np.arange(ROWS)}, "e", weights)


def write_gradients(text: Path, arrays: Path) -> None:
    ids = zipf_ids((STEPS, BATCH), ROWS)
    grads = np.random.default_rng(1).standard_normal((STEPS, BATCH, DIM), np.float32) / 100
    labels = {"step": np.arange(STEPS).repeat(BATCH), "id": ids.reshape(-1)}
    _write_csv(text, labels, "g", grads.reshape(-1, DIM))
    np.savez(arrays, ids=ids, grads=grads)


def _write_csv(
    path: Path, labels: Mapping[str, np.ndarray], prefix: str, values: np.ndarray
) -> Path:
    """Like pandas, write no quotes, and the fewest digits that give each float32 back."""
    columns = {f"{prefix}{number}": column for number, column in enumerate(values.T)}
    options = pyarrow.csv.WriteOptions(quoting_header="none")
    pyarrow.csv.write_csv(pa.table({**labels, **columns}), path, options)
    return path


def _read_csv(path: Path) -> Sample:
    return process(sys.executable, "-c", _READ_CSV, path)


def _table(scratch: Path) -> Result:
    text, loaded = write_table(scratch / "table.csv"), scratch / "loaded.emb"

    def load() -> Sample:
        shutil.rmtree(loaded, ignore_errors=True)
        return embtool("load", loaded, text, "--topology", "v5p-16")

    taken = in_turns({"ours": load, "theirs": lambda: _read_csv(text)}, _ROUNDS)
    work = f"load {ROWS:,} × {DIM} from {text.stat().st_size / 1e6:.0f} MB of CSV"
    return Result(work, taken["ours"], _RIVAL, taken["theirs"], 2)


def _gradients(scratch: Path) -> Iterator[Result]:
    text, arrays, table = (scratch / name for name in ("grads.csv", "grads.npz", "t.emb"))
    write_gradients(text, arrays)

    def update(gradients: Path) -> Sample:
        shutil.rmtree(table, ignore_errors=True)
        spec = f"t:{ROWS}:{DIM}"
        embtool("create", table, spec, "--optimizer", "rmsprop", "--topology", "v5p-16")
        return embtool("update", table, gradients)

    update(arrays)  # Fills the cache of compiled kernels.
    rivals = {
        "text": lambda: update(text),
        "arrays": lambda: update(arrays),
        "theirs": lambda: _read_csv(text),
    }
    taken = in_turns(rivals, _ROUNDS)
    work = f"update, {STEPS} RMSProp steps from {text.stat().st_size / 1e6:.0f} MB of CSV"
    yield Result(work, taken["text"], _RIVAL, taken["theirs"], 2)
    yield Result(work, taken["text"], "from .npz", taken["arrays"])
