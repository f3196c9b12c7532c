"""One optimizer step on a table in memory, summing of repeats included, beside the peers."""

import contextlib
import statistics
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from benchmarks.harness import ROOT, Result, Sample, call, in_turns, peer_python
from benchmarks.peers.step_peer import EPSILON, LR, MOMENTUM, RHO

ROWS, DIM, BATCH = 1 << 22, 64, 65_536
_BATCHES, _ROUNDS = 8, 7
SETTINGS = {
    "rmsprop": {"lr": LR, "epsilon": EPSILON, "rho": RHO, "momentum": MOMENTUM},
    "adagrad": {"lr": LR, "epsilon": EPSILON},
}
_RIVALS = {
    "rmsprop": [("tensorflow", "TensorFlow RMSProp", 1 / 3)],
    "adagrad": [("tensorflow", "TensorFlow AdagradV2", 1 / 2), ("fbgemm", "FBGEMM Adagrad", 1)],
}


def zipf_ids(shape: int | tuple[int, ...], rows: int, seed: int = 0) -> np.ndarray:
    """Zipf(1.05) ranks, hashed over the table as real ids are. Of 65,536, about 42,000 differ."""
    ranks = np.random.default_rng(seed).zipf(1.05, shape)
    return ranks % rows * 2_654_435_761 % rows


def random_gradients(rows: int) -> np.ndarray:
    return np.random.default_rng(1).standard_normal((rows, DIM), np.float32)


def run(scratch: Path) -> Iterator[Result]:
    ids, grads = zipf_ids((_BATCHES, BATCH), ROWS), random_gradients(BATCH)
    np.savez(batches := scratch / "batches.npz", ids=ids, grads=grads)
    for optimizer, rivals in _RIVALS.items():
        ours = _ours(optimizer, ids, grads)
        for library, name, goal in rivals:
            with _peer(library, optimizer, batches) as theirs:
                in_turns({"ours": ours, "theirs": theirs}, 1)  # Compiles, and touches the pages.
                taken = in_turns({"ours": ours, "theirs": theirs}, _ROUNDS)
            work = f"One {optimizer} step, {BATCH:,} ids on {ROWS:,} × {DIM} in memory"
            yield Result(work, taken["ours"], name, taken["theirs"], goal)
        del ours


def _ours(optimizer: str, ids: np.ndarray, grads: np.ndarray) -> Callable[[], Sample]:
    from embtool.gradients.steps import Sparse
    from embtool.kernels.devices import pick_device
    from embtool.kernels.optimizers import rule_named, settings_for_step
    from embtool.kernels.working_set import Kernel, WorkingSet
    from embtool.stepping.runs import IdIndex, SortedRun, steps_of_rows
    from embtool.tables.table import PARAMETERS, Optimizer, RowType, Table

    initial = {PARAMETERS: 0.5, **rule_named(optimizer).slots}
    arrays = dict.fromkeys(initial, RowType(grads.dtype, (DIM,)))
    table = Table("t", ROWS, arrays, Optimizer(optimizer, SETTINGS[optimizer]))
    kernel = Kernel(table, *settings_for_step(table, {}), grads.dtype, pick_device("cpu"))
    rows, all_ids = WorkingSet(kernel, ROWS), IdIndex(np.arange(ROWS))
    rows.load({name: np.broadcast_to(value, (ROWS, DIM)) for name, value in initial.items()})

    def step(batch: np.ndarray) -> None:
        run = SortedRun([(0, Sparse("t", batch, grads))])
        for part in steps_of_rows([run], all_ids, kernel.staged_rows):
            rows.step(*part)
        rows.finish()

    def seconds(batch: np.ndarray) -> float:
        return call(lambda: step(batch)).seconds

    return lambda: Sample(statistics.median(map(seconds, ids)))


@contextlib.contextmanager
def _peer(library: str, optimizer: str, batches: Path) -> Iterator[Callable[[], Sample]]:
    script = ROOT / "benchmarks" / "peers" / "step_peer.py"
    command = [peer_python(library), "-P", script, f"{library}-{optimizer}", batches, str(ROWS)]
    log = batches.with_name("peer.log")
    with (
        log.open("w") as errors,
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors, text=True
        ) as peer,
    ):

        def measure() -> Sample:
            print(file=peer.stdin, flush=True)
            if not (line := peer.stdout.readline()):
                raise RuntimeError(f"{library} failed:\n{log.read_text()}")
            return Sample(float(line))

        yield measure
