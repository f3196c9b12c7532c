"""Steps on one table: read a range of rows, take all its steps on the device, write it back."""

import contextlib
import itertools
import threading
from collections.abc import Generator, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Protocol

import jax
import numpy as np

from embtool.engine.run import Run
from embtool.engine.source import Recipe, SourceTable
from embtool.errors import BadInput
from embtool.gradients.steps import Dense, checked_gradients, table_dtype
from embtool.kernels.optimizers import settings_for_step
from embtool.kernels.working_set import Kernel, PlacedGradients, WorkingSet
from embtool.layout.placement import Block
from embtool.rows.readers import MemoryRows, take_each
from embtool.stepping.runs import IdIndex, distinct_ids, steps_of_rows
from embtool.stepping.scheduler import FullStep, Profile, SparsePass
from embtool.storage.threads import map_ahead
from embtool.tables.table import Table
from embtool.units import MIB

THREADS = 2  # Each steps a range, while the calling thread writes the range before theirs.
_INDEX_BYTES = 128
_FULL_STEP_BYTES = 2 * MIB

_Change = tuple[np.ndarray, Mapping[str, np.ndarray]]  # Sorted ids, and their rows in each array.


class EditedTables(Protocol):
    """Tables that can be changed, and that are read with their changes. A set's draft is one."""

    def spec(self, name: str) -> Table: ...
    def table(self, name: str) -> SourceTable: ...
    def describe(self, spec: Table) -> None: ...
    def put_batches(self, name: str, rows: int, changes: Iterable[_Change]) -> None: ...
    def pool_deltas(self) -> None: ...
    def rewrite(self, tables: Sequence[tuple[Table, Sequence[Recipe]]]) -> None: ...


class Stepper:
    def __init__(
        self, tables: EditedTables, name: str, overrides: Mapping[str, object], device: jax.Device
    ) -> None:
        self._tables = tables
        self._name = name
        spec = self.spec
        rule, settings = settings_for_step(spec, overrides)
        self._kernel = Kernel(spec, rule, settings, table_dtype(spec), device)
        gradient_bytes = self._kernel.sums_width * self._kernel.dtype.itemsize
        self._state_bytes = self._kernel.state_width * self._kernel.dtype.itemsize
        # A thread holds a row as read and on the device, beside the sum of its gradients.
        held = spec.row_bytes + self._state_bytes + gradient_bytes + _INDEX_BYTES
        row_cost = THREADS * held + spec.row_bytes
        self.profile = Profile(spec.rows * spec.row_bytes, row_cost, bool(settings["lazy"]))

    @property
    def spec(self) -> Table:
        return self._tables.spec(self._name)

    def sparse_pass(self, work: SparsePass, run: Run, pool: ThreadPoolExecutor) -> None:
        """Read each row that the steps touch once, and write them all as one delta."""
        spec, readers = self.spec, self._tables.table(self._name).readers
        runs = list(itertools.chain.from_iterable(work.batches))
        count = sum(map(len, distinct_ids(runs, work.range_rows)))
        own, part_rows = threading.local(), self._kernel.staged_rows

        def stepped(ids: np.ndarray) -> _Change:
            if not hasattr(own, "rows"):
                own.rows = WorkingSet(self._kernel, min(count, work.range_rows))
            rows: WorkingSet = own.rows
            rows.load(arrays := take_each(readers, ids))
            index = IdIndex(ids)
            for batch in work.batches:
                for steps, places, gradients in steps_of_rows(batch, index, part_rows):
                    rows.step(spec.step + steps, places, gradients)
            self._store(rows, ids, arrays)
            return ids, arrays

        def changes() -> Generator[_Change, None, None]:
            ranges, done = distinct_ids(runs, work.range_rows), 0
            run.report("stepping", done, count * spec.row_bytes)
            with contextlib.closing(map_ahead(stepped, ranges, THREADS, pool=pool)) as results:
                for ids, arrays in results:
                    yield ids, arrays
                    done += len(ids) * spec.row_bytes
                    run.report("stepping", done, count * spec.row_bytes)
            # Scratch goes before the delta is synced and merged, and so need never reach the disk.
            runs.clear()
            work.batches.clear()

        with contextlib.closing(changes()) as batches:
            self._tables.put_batches(self._name, count, batches)
            for _ in batches:  # A dry run has asked for none, but it checks the results too.
                pass
        self._tables.describe(replace(self.spec, step=spec.step + work.steps))

    def full_steps(self, steps: Sequence[FullStep]) -> tuple[Table, list[Recipe]]:
        """What `EditedTables.rewrite` needs to take these steps on every row, in one pass."""
        spec, table, names = self.spec, self._tables.table(self._name), self._kernel.arrays
        most = max(self._kernel.staged_rows, _FULL_STEP_BYTES // self._state_bytes)

        def compute(block: Block, values: list[np.ndarray]) -> list[np.ndarray]:
            block_ids, rows = block.ids(), WorkingSet(self._kernel, min(most, spec.rows))
            for start in range(0, len(block_ids), most):
                some = slice(start, start + most)
                ids = block_ids[some]
                arrays = {name: array[some] for name, array in zip(names, values, strict=True)}
                rows.load(arrays)
                index = IdIndex(ids)
                for number, step in enumerate(steps, spec.step):
                    gradients = _gradients_for(step, index, spec)
                    rows.step(np.full(len(ids), number), np.arange(len(ids)), gradients)
                self._store(rows, ids, arrays)
            return values

        def check() -> None:
            for step in steps:
                if isinstance(step, Dense):
                    _check_dense(step, spec)

        stepped = Recipe(names, [table.readers[name] for name in names], compute, check)
        carried = [recipe for recipe in table.copies() if recipe.arrays[0] not in names]
        return replace(spec, step=spec.step + len(steps)), [stepped, *carried]

    def _store(self, rows: WorkingSet, ids: np.ndarray, arrays: Mapping[str, np.ndarray]) -> None:
        if found := rows.store(arrays):
            position, array = found
            raise BadInput(
                f"table {self._name!r}: the update would leave NaN or infinity in {array!r} "
                f"of id {ids[position]}. Check the gradients, lr and epsilon."
            )


def _gradients_for(step: FullStep, index: IdIndex, spec: Table) -> PlacedGradients:
    if isinstance(step, Dense):
        return [(np.arange(len(index.ids)), MemoryRows(_dense_rows(step, index.ids, spec)))]
    return (run.find(index)[1:] for run in step)


def _dense_rows(step: Dense, ids: np.ndarray, spec: Table) -> np.ndarray:
    return checked_gradients(step.reader.fetch(ids), ids, spec, step.where)


def _check_dense(step: Dense, spec: Table) -> None:
    for start in range(0, spec.rows, step.reader.chunk_rows):
        ids = np.arange(start, min(start + step.reader.chunk_rows, spec.rows))
        _dense_rows(step, ids, spec)
