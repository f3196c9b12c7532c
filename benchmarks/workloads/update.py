"""Whole commands: read gradients, gather rows, step, commit. And the same after many updates."""

import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.harness import Result, embtool, in_turns, process
from benchmarks.workloads.step import BATCH, DIM, ROWS, random_gradients, zipf_ids

_ROUNDS = 5
_STEPS = 100
_SMALL_UPDATES, _SMALL_BATCH, _SMALL_ROWS = 1000, 256, 1 << 20


def run(scratch: Path) -> Iterator[Result]:
    yield from _one_step(scratch)
    yield _many_steps(scratch)
    for name in ("large.emb", "small.emb"):
        shutil.rmtree(scratch / name)
    yield from _after_many_updates(scratch)


def _create(path: Path, rows: int) -> Path:
    embtool("create", path, f"t:{rows}:{DIM}", "--optimizer", "rmsprop", "--topology", "v5p-16")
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


def _many_steps(scratch: Path) -> Result:
    steps = _gradients(scratch / "many.npz", zipf_ids((_STEPS, BATCH), ROWS, 1000))
    taken = embtool("update", scratch / "large.emb", steps)
    steps.unlink()
    return Result(f"update, {_STEPS} such steps in one commit", taken)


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
