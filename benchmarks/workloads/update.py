"""Whole commands: read gradients, gather rows, step, commit. And the same after many updates."""

import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import h5py
import numpy as np

from benchmarks.harness import MIB, ROOT, Result, Sample, embtool, in_turns, peer_python, process
from benchmarks.workloads.step import BATCH, DIM, ROWS, SETTINGS, random_gradients, zipf_ids

STEPS, MOST_BYTES = 100, 768 * MIB
_ROUNDS = 5
_LONG_ROUNDS = 2
_SMALL_UPDATES, _SMALL_BATCH, _SMALL_ROWS = 1000, 256, 1 << 20


def run(scratch: Path) -> Iterator[Result]:
    yield from _one_step(scratch)
    for name in ("large.emb", "small.emb"):
        shutil.rmtree(scratch / name)
    yield from _after_many_updates(scratch)
    yield _many_steps(scratch)


def _create(path: Path, rows: int) -> Path:
    settings = (f"--set={name}={value}" for name, value in SETTINGS["rmsprop"].items())
    shape = f"t:{rows}:{DIM}"
    embtool("create", path, shape, "--optimizer", "rmsprop", "--topology", "v5p-16", *settings)
    return path


def _gradients(path: Path, ids: np.ndarray) -> Path:
    grads = np.broadcast_to(random_gradients(ids.shape[-1]), (*ids.shape, DIM))
    np.savez(path, ids=ids, grads=grads)
    return path


def _one_step(scratch: Path) -> Iterator[Result]:
    """Each turn has new ids, or it would find all of its rows in the last turn's delta."""
    sizes = {"large": ROWS, "small": ROWS // 10}
    seeds = iter(range(1000))

    def update(name: str):
        ids = zipf_ids(BATCH, sizes[name], next(seeds))
        return embtool("update", scratch / f"{name}.emb", _gradients(scratch / "one.npz", ids))

    rivals = {name: lambda name=name: update(name) for name in sizes}
    rivals["import"] = lambda: process(sys.executable, "-c", "import jax, h5py")
    for name, rows in sizes.items():
        _create(scratch / f"{name}.emb", rows)
    in_turns(rivals, 1)  # Fills the cache of compiled kernels.
    taken = in_turns(rivals, _ROUNDS)
    work = f"update, 1 RMSProp step of {BATCH:,} ids on {ROWS:,} × {DIM}"
    yield Result(work, taken["large"], 'python -c "import jax, h5py"', taken["import"], 2.5)
    yield Result(work, taken["large"], "on a tenth of the rows", taken["small"], 1.3)


def table_and_steps(scratch: Path) -> tuple[Path, Path]:
    """A new set, and a file of 100 steps for it."""
    steps = _gradients(scratch / "many.npz", zipf_ids((STEPS, BATCH), ROWS, 1000))
    return _create(scratch / "start.emb", ROWS), steps


def update_copy(start: Path, copy: Path, *gradients: Path) -> Sample:
    """Update a new copy of a set. Its files never change, so links will do."""
    shutil.rmtree(copy, ignore_errors=True)
    shutil.copytree(start, copy, copy_function=os.link)
    os.sync()
    return embtool("update", copy, *gradients)


def _many_steps(scratch: Path) -> Result:
    start, steps = table_and_steps(scratch)
    plain, ours, theirs = (scratch / name for name in ("start.h5", "ours.emb", "theirs.h5"))
    embtool("store", start, plain)
    script = ROOT / "benchmarks" / "peers" / "update_peer.py"

    def tensorflow() -> Sample:
        theirs.unlink(missing_ok=True)
        os.sync()
        return process(peer_python("tensorflow"), script, plain, steps, theirs)

    rivals = {"ours": lambda: update_copy(start, ours, steps), "theirs": tensorflow}
    taken = in_turns(rivals, _LONG_ROUNDS)
    _check_same_rows(ours, theirs)
    work, rival = f"update, {STEPS} such steps in one commit", "an in-memory TensorFlow script"
    return Result(work, taken["ours"], rival, taken["theirs"], 0.5, MOST_BYTES)


def _check_same_rows(ours: Path, theirs: Path) -> None:
    """Compare a sixteenth of the rows, from all over the table."""
    from embtool import lookup

    with h5py.File(theirs) as file:
        for start in range(0, ROWS, ROWS // 16):
            stop = start + ROWS // 256
            for name, rows in lookup(ours, np.arange(start, stop), slots=True).arrays.items():
                np.testing.assert_allclose(rows, file["t"][name][start:stop], 1e-4, 1e-5)


def _after_many_updates(scratch: Path) -> Iterator[Result]:
    from embtool import update

    counts = {"one": 1, "many": _SMALL_UPDATES}
    grads = random_gradients(_SMALL_BATCH)
    for name, count in counts.items():
        path = _create(scratch / f"{name}.emb", _SMALL_ROWS)
        for ids in zipf_ids((count, _SMALL_BATCH), _SMALL_ROWS):
            update(path, {"ids": ids, "grads": grads})
    np.save(wanted := scratch / "ids.npy", zipf_ids(10_000, _SMALL_ROWS, 1))
    small = _gradients(scratch / "small.npz", zipf_ids(_SMALL_BATCH, _SMALL_ROWS, 2))
    commands = {
        "lookup of 10,000 ids": ("lookup", "--ids", wanted, "--output", "-"),
        f"update of {_SMALL_BATCH} ids": ("update", small),
    }
    for work, (word, *rest) in commands.items():
        lines = {name: (word, scratch / f"{name}.emb", *rest) for name in counts}
        rivals = {name: lambda line=line: embtool(*line) for name, line in lines.items()}
        in_turns(rivals, 1)
        taken = in_turns(rivals, _ROUNDS)
        after = f"{work} after {_SMALL_UPDATES:,} small updates"
        yield Result(after, taken["many"], "after one", taken["one"], 2)
