"""Steps on one table: gather the rows they touch, step them on the device, write them back."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Protocol

import jax
import numpy as np

from embtool.engine.source import Recipe, SourceTable
from embtool.errors import BadInput
from embtool.gradients.steps import Dense, Sparse, checked_gradients, table_dtype
from embtool.kernels.optimizers import settings_for_step
from embtool.kernels.working_set import Kernel, PlacedGradients, WorkingSet
from embtool.layout.placement import Block
from embtool.stepping.spill import Spill
from embtool.stepping.windows import Profile
from embtool.tables.ids import distinct
from embtool.tables.table import Table
from embtool.units import MIB

_PADDING = 1.5  # The most that `padded_size` adds.
_INDEX_BYTES = 64
_FULL_STEP_BYTES = 2 * MIB


class EditedTables(Protocol):
    """Tables that can be changed, and that are read with their changes. A set's draft is one."""

    def spec(self, name: str) -> Table: ...
    def table(self, name: str) -> SourceTable: ...
    def describe(self, spec: Table) -> None: ...
    def put_rows(self, name: str, ids: np.ndarray, arrays: Mapping[str, np.ndarray]) -> None: ...
    def pool_deltas(self) -> None: ...
    def rewrite(self, tables: Sequence[tuple[Table, Sequence[Recipe]]]) -> None: ...


class Stepper:
    def __init__(
        self, tables: EditedTables, name: str, overrides: Mapping[str, object], device: jax.Device
    ) -> None:
        self._tables = tables
        self._name = name
        self._room = (0, 0)
        spec = self.spec
        rule, settings = settings_for_step(spec, overrides)
        self._kernel = Kernel(spec, rule, settings, table_dtype(spec), device)
        gradient_bytes = self._kernel.sums_width * self._kernel.dtype.itemsize
        self._state_bytes = self._kernel.state_width * self._kernel.dtype.itemsize
        # A row is held as gathered, then padded on the device, beside the sum of its gradients.
        held = (1 + _PADDING) * self._state_bytes + gradient_bytes
        row_cost = int(max(held, 2 * spec.row_bytes)) + _INDEX_BYTES
        self.profile = Profile(spec.rows, row_cost, is_lazy=bool(settings["lazy"]))

    @property
    def spec(self) -> Table:
        return self._tables.spec(self._name)

    def window(self, steps: list[list[Sparse]]) -> None:
        """Take several steps and write their rows once. Empties `steps` to free their memory."""
        step_ids = [np.concatenate([item.ids for item in step]) for step in steps]
        touched = [distinct(ids) for ids in step_ids]
        if len(ids := distinct(np.concatenate(touched))):
            rows = self._gather(ids, max(map(len, touched)))
            for index, some in enumerate(step_ids):
                gradients, steps[index] = [item.gradients for item in steps[index]], []
                if len(some):
                    rows.step(some, gradients, self.spec.step + index)
            self._write(ids, rows)
        self._count(len(steps))

    def large_step(self, spill: Spill, most_rows: int) -> None:
        """Take one step that does not fit in memory, a range of ids at a time."""
        for ids in spill.distinct_ids(most_rows):
            rows = self._gather(ids, len(ids))
            rows.step_all(spill.gradients_for(ids), self.spec.step)
            self._write(ids, rows)
            del rows  # Before the next are gathered.
        self._count(1)

    def full_steps(self, steps: Sequence[Dense | Spill]) -> tuple[Table, list[Recipe]]:
        """What `EditedTables.rewrite` needs to take these steps on every row, in one pass."""
        spec, table, names = self.spec, self._tables.table(self._name), self._kernel.arrays
        most = min(spec.rows, max(self._kernel.chunk, _FULL_STEP_BYTES // self._state_bytes))

        def compute(block: Block, values: list[np.ndarray]) -> list[np.ndarray]:
            block_ids = block.ids()
            for start in range(0, len(block_ids), most):
                some = slice(start, start + most)
                arrays = {name: array[some] for name, array in zip(names, values, strict=True)}
                rows = WorkingSet(self._kernel, block_ids[some], arrays.__getitem__, (most, most))
                for number, step in enumerate(steps, spec.step):
                    rows.step_all(_gradients_for(step, block_ids[some], spec), number)
                for name, stepped in self._results(rows).items():
                    arrays[name][...] = stepped
            return values

        def check() -> None:
            for step in steps:
                if isinstance(step, Dense):
                    _check_dense(step, spec)

        stepped = Recipe(names, [table.readers[name] for name in names], compute, check)
        carried = [recipe for recipe in table.copies() if recipe.arrays[0] not in names]
        return replace(spec, step=spec.step + len(steps)), [stepped, *carried]

    def _gather(self, ids: np.ndarray, most_in_a_step: int) -> WorkingSet:
        # Room never shrinks, so a stream soon stops asking for new shapes.
        self._room = max(self._room[0], len(ids)), max(self._room[1], most_in_a_step)
        readers = self._tables.table(self._name).readers
        return WorkingSet(self._kernel, ids, lambda name: readers[name].take(ids), self._room)

    def _write(self, ids: np.ndarray, rows: WorkingSet) -> None:
        arrays = self._results(rows)
        if carried := [name for name in self.spec.arrays if name not in arrays]:
            readers = self._tables.table(self._name).readers
            arrays |= {name: readers[name].take(ids) for name in carried}
        self._tables.put_rows(self._name, ids, arrays)

    def _results(self, rows: WorkingSet) -> dict[str, np.ndarray]:
        if found := rows.first_non_finite():
            row_id, array = found
            raise BadInput(
                f"table {self._name!r}: the update would leave NaN or infinity in {array!r} "
                f"of id {row_id}. Check the gradients, lr and epsilon."
            )
        return rows.arrays()

    def _count(self, steps: int) -> None:
        self._tables.describe(replace(self.spec, step=self.spec.step + steps))


def _gradients_for(step: Dense | Spill, ids: np.ndarray, spec: Table) -> PlacedGradients:
    if isinstance(step, Spill):
        return step.gradients_for(ids)
    values = checked_gradients(step.reader.fetch(ids), ids, spec, step.where)
    return [(np.arange(len(ids)), values)]


def _check_dense(step: Dense, spec: Table) -> None:
    for start in range(0, spec.rows, step.reader.chunk_rows):
        ids = np.arange(start, min(start + step.reader.chunk_rows, spec.rows))
        _gradients_for(step, ids, spec)
