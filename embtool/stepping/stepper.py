"""Steps on one table: gather the rows they touch, step them on the device, write them back."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from embtool.core.dtypes import per_row
from embtool.core.errors import BadInput
from embtool.core.ids import distinct
from embtool.core.placement import Block
from embtool.core.tables import Table
from embtool.engine.rows import OffsetRows
from embtool.engine.source import Recipe
from embtool.gradients.steps import Dense, Sparse, checked_gradients
from embtool.kernels.step import Kernel, WorkingSet
from embtool.stepping.spill import Spill
from embtool.tableset.draft import Draft

# A touched row is held as gathered, padded on the device, and as a step's sums and results.
_COPIES_OF_A_ROW = 4
_INDEX_BYTES = 64


def row_cost(table: Table) -> int:
    """The memory that each distinct row of a window takes."""
    return _COPIES_OF_A_ROW * table.row_bytes + _INDEX_BYTES


class Stepper:
    def __init__(self, draft: Draft, name: str, kernel: Kernel) -> None:
        self._draft = draft
        self._name = name
        self._kernel = kernel

    @property
    def _spec(self) -> Table:
        return self._draft.manifest.tables[self._name].spec

    def window(self, steps: Sequence[Sequence[Sparse]]) -> None:
        """Several steps that fit in memory together, as one delta."""
        ids = distinct(np.concatenate([piece.ids for pieces in steps for piece in pieces]))
        before = self._gather(ids)
        rows = WorkingSet(self._kernel, before)
        for number, pieces in enumerate(steps, self._spec.step):
            touched, segments = np.unique(
                np.concatenate([piece.ids for piece in pieces]), return_inverse=True
            )
            parts = np.split(segments, np.cumsum([len(piece.ids) for piece in pieces])[:-1])
            gradients = (piece.gradients for piece in pieces)
            if len(touched):
                rows.step(np.searchsorted(ids, touched), zip(parts, gradients, strict=True), number)
        self._write(ids, before, rows.arrays())
        self._count(len(steps))

    def large_step(self, spill: Spill, memory: int) -> None:
        """One step that does not fit in memory, an id range at a time."""
        for ids in spill.distinct_ids(max(1, memory // row_cost(self._spec))):
            before = self._gather(ids)
            rows = WorkingSet(self._kernel, before)
            rows.step(np.arange(len(ids)), spill.pieces_for(ids), self._spec.step)
            self._write(ids, before, rows.arrays())
        self._count(1)

    def dense(self, gradient: Dense) -> tuple[Table, list[Recipe]]:
        """What `Draft.rewrite` needs to step every row."""
        spec, table, names = self._spec, self._draft.table(self._name), self._kernel.arrays

        def compute(block: Block, values: list[np.ndarray]) -> list[np.ndarray]:
            ids, before = block.ids(), dict(zip(names, values, strict=False))
            checked = checked_gradients(values[-1], ids, spec, gradient.where)
            after = self._kernel.step_all(before, checked, spec.step)
            self._check_finite(ids, before, after)
            return [after[name] for name in names]

        readers = [table.readers[name] for name in names]
        readers.append(OffsetRows(gradient.reader, gradient.first, spec.rows))
        carried = [recipe for recipe in table.copies() if recipe.arrays[0] not in names]
        return replace(spec, step=spec.step + 1), [Recipe(names, readers, compute), *carried]

    def _gather(self, ids: np.ndarray) -> dict[str, np.ndarray]:
        readers = self._draft.table(self._name).readers
        return {array: reader.take(ids) for array, reader in readers.items()}

    def _write(
        self, ids: np.ndarray, before: Mapping[str, np.ndarray], after: Mapping[str, np.ndarray]
    ) -> None:
        self._check_finite(ids, before, after)
        self._draft.put_rows(self._name, ids, {**before, **after})

    def _count(self, steps: int) -> None:
        self._draft.describe(replace(self._spec, step=self._spec.step + steps))

    def _check_finite(
        self, ids: np.ndarray, before: Mapping[str, np.ndarray], after: Mapping[str, np.ndarray]
    ) -> None:
        """A step may not spoil a healthy row, as an overflow or 0/0 would."""
        for name, values in after.items():
            if not np.isfinite(values).all():
                spoiled = _not_finite([values]) & ~_not_finite(before[key] for key in after)
                if spoiled.any():
                    raise BadInput(
                        f"table {self._name!r}: the update would leave NaN or infinity in {name!r} "
                        f"of id {ids[spoiled.argmax()]}. Check the gradients, lr and epsilon."
                    )


def _not_finite(arrays: Iterable[np.ndarray]) -> np.ndarray:
    return np.logical_or.reduce([per_row(~np.isfinite(values)) for values in arrays])
