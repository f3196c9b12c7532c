"""Steps on one table: gather the rows they touch, step them on the device, write them back."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import jax
import numpy as np

from embtool.engine.source import Recipe
from embtool.errors import BadInput
from embtool.gradients.steps import Dense, Sparse, checked_gradients, table_dtype
from embtool.kernels.optimizers import settings_for_step
from embtool.kernels.working_set import Kernel, Pieces, WorkingSet
from embtool.layout.placement import Block
from embtool.stepping.spill import Spill
from embtool.tables.ids import distinct
from embtool.tables.table import Table
from embtool.tableset import Draft
from embtool.units import MIB

# The gradients of a step on all rows: for some sorted ids, pieces with places among them.
FullStep = Callable[[np.ndarray], Pieces]
_PADDING = 1.5  # The most that `padded_size` adds.
_INDEX_BYTES = 64
_FULL_STEP_BYTES = 2 * MIB


class Stepper:
    """`row_cost` is the memory that each distinct row of a window takes."""

    def __init__(
        self, draft: Draft, name: str, overrides: dict[str, object], device: jax.Device
    ) -> None:
        self._draft = draft
        self._name = name
        self._room = (0, 0)
        spec = self.spec
        rule, settings = settings_for_step(spec, overrides)
        self._kernel = Kernel(spec, rule, settings, table_dtype(spec), device)
        self.is_lazy = bool(settings["lazy"])
        gradient_bytes = self._kernel.sums_width * self._kernel.dtype.itemsize
        self._state_bytes = self._kernel.state_width * self._kernel.dtype.itemsize
        # As gathered, then padded on the device, beside the sum of its gradients.
        held = (1 + _PADDING) * self._state_bytes + gradient_bytes
        self.row_cost = int(max(held, 2 * spec.row_bytes)) + _INDEX_BYTES

    @property
    def spec(self) -> Table:
        return self._draft.spec(self._name)

    def window(self, steps: list[list[Sparse]]) -> None:
        """Several steps that fit in memory together, as one delta. Empties `steps`."""
        step_ids = [np.concatenate([piece.ids for piece in pieces]) for pieces in steps]
        touched = [distinct(ids) for ids in step_ids]
        if len(ids := distinct(np.concatenate(touched))):
            rows = self._gather(ids, max(map(len, touched)))
            for index, some in enumerate(step_ids):
                gradients, steps[index] = [piece.gradients for piece in steps[index]], []
                if len(some):
                    rows.step(some, gradients, self.spec.step + index)
            self._write(ids, rows)
        self._count(len(steps))

    def large_step(self, spill: Spill, memory: int) -> None:
        """One step that does not fit in memory, an id range at a time."""
        for ids in spill.distinct_ids(max(1, memory // self.row_cost)):
            rows = self._gather(ids, len(ids))
            rows.step_all(spill.pieces_for(ids), self.spec.step)
            self._write(ids, rows)
            del rows  # Before the next are gathered.
        self._count(1)

    def dense(self, gradient: Dense) -> FullStep:
        spec, reader = self.spec, gradient.reader

        def pieces(ids: np.ndarray) -> Pieces:
            first, stop = int(ids[0]), int(ids[-1]) + 1
            values = reader.slice(first, stop) if stop - first == len(ids) else reader.take(ids)
            return [(np.arange(len(ids)), checked_gradients(values, ids, spec, gradient.where))]

        if self._draft.run.dry_run:  # Which checks its input, but will compute no block.
            for start in range(0, spec.rows, reader.chunk_rows):
                pieces(np.arange(start, min(start + reader.chunk_rows, spec.rows)))
        return pieces

    def full_steps(self, steps: Sequence[FullStep]) -> tuple[Table, list[Recipe]]:
        """What `Draft.rewrite` needs to take these steps on every row, in one pass."""
        spec, table, names = self.spec, self._draft.table(self._name), self._kernel.arrays
        most = min(spec.rows, max(self._kernel.chunk, _FULL_STEP_BYTES // self._state_bytes))

        def compute(block: Block, values: list[np.ndarray]) -> list[np.ndarray]:
            block_ids = block.ids()
            for start in range(0, len(block_ids), most):
                some = slice(start, start + most)
                arrays = {name: array[some] for name, array in zip(names, values, strict=True)}
                rows = WorkingSet(self._kernel, block_ids[some], arrays.__getitem__, (most, most))
                for number, pieces_for in enumerate(steps, spec.step):
                    rows.step_all(pieces_for(block_ids[some]), number)
                for name, stepped in self._results(rows).items():
                    arrays[name][...] = stepped
            return values

        stepped = Recipe(names, [table.readers[name] for name in names], compute)
        carried = [recipe for recipe in table.copies() if recipe.arrays[0] not in names]
        return replace(spec, step=spec.step + len(steps)), [stepped, *carried]

    def _gather(self, ids: np.ndarray, most_in_a_step: int) -> WorkingSet:
        # Room never shrinks, so a stream soon stops asking for new shapes.
        self._room = max(self._room[0], len(ids)), max(self._room[1], most_in_a_step)
        readers = self._draft.table(self._name).readers
        return WorkingSet(self._kernel, ids, lambda name: readers[name].take(ids), self._room)

    def _write(self, ids: np.ndarray, rows: WorkingSet) -> None:
        arrays = self._results(rows)
        if carried := [name for name in self.spec.arrays if name not in arrays]:
            readers = self._draft.table(self._name).readers
            arrays |= {name: readers[name].take(ids) for name in carried}
        self._draft.put_rows(self._name, ids, arrays)

    def _results(self, rows: WorkingSet) -> dict[str, np.ndarray]:
        if spoiled := rows.spoiled():
            raise BadInput(
                f"table {self._name!r}: the update would leave NaN or infinity in {spoiled[1]!r} "
                f"of id {spoiled[0]}. Check the gradients, lr and epsilon."
            )
        return rows.arrays()

    def _count(self, steps: int) -> None:
        self._draft.describe(replace(self.spec, step=self.spec.step + steps))
