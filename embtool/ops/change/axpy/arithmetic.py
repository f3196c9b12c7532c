"""The sums of `axpy`. Each value sees the same operations in the same order under any budget."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from embtool.errors import BadInput
from embtool.gradients.steps import Sparse
from embtool.rows.readers import FileRows, RowReader
from embtool.rows.sorting.sorted_ids import FENCE_ROWS, SortedIds
from embtool.stepping.runs import IdIndex, SortedRun, distinct_ids
from embtool.storage.scratch import Scratch
from embtool.tables.dtypes import arithmetic_dtype, per_row, raw_bytes
from embtool.tables.table import ID, RowType, Table
from embtool.units import KIB

_PIECE_BYTES = 256 * KIB  # Temporaries of this size stay in the CPU's cache.


@dataclass(frozen=True)
class Term:
    """`alpha * x` for one table. `values` has a row for each of `ids`, or else for every id."""

    alpha: float
    where: str
    values: RowReader
    ids: SortedIds | None = None


class RowSums:
    """Sparse rows for an array, sorted in scratch. A repeated id's are added up as they came."""

    def __init__(self, stored: RowType, runs: Scratch, piece_bytes: int) -> None:
        self._row = RowType(arithmetic_dtype(stored.dtype), stored.shape)
        self._scratch = runs
        self._runs: list[SortedRun] = []
        self._total = 0
        self.piece_rows = max(1, piece_bytes // (self._row.nbytes + ID.nbytes))

    def add(self, ids: np.ndarray, values: np.ndarray) -> None:
        with np.errstate(over="ignore", invalid="ignore"):
            run = SortedRun([(0, Sparse("", ids, values.astype(self._row.dtype, copy=False)))])
        run.move_to(self._scratch)
        self._runs.append(run)
        self._total += len(ids)

    def term(self, alpha: float, where: str, scratch: Scratch) -> Term:
        """The sums go to `scratch`, after which the runs are not needed."""
        row, count, fences = self._row, 0, [ID.empty(0)]
        ids_at, sums_at = (scratch.allocate(self._total * item.nbytes) for item in (ID, row))
        for ids in distinct_ids(self._runs, self.piece_rows):
            sums = np.zeros((len(ids), *row.shape), row.dtype)
            index = IdIndex(ids)
            for run in self._runs:
                _, places, values = run.find(index)
                _add_at(sums, places, values.slice(0, values.rows))
            scratch.write(ids_at + count * ID.nbytes, raw_bytes(ids))
            scratch.write(sums_at + count * row.nbytes, raw_bytes(sums))
            fences.append(ids[-count % FENCE_ROWS :: FENCE_ROWS].copy())
            count += len(ids)
        sorted_ids = SortedIds(FileRows(scratch, ids_at, count, ID), np.concatenate(fences))
        return Term(alpha, where, FileRows(scratch, sums_at, count, row), sorted_ids)


def _add_at(sums: np.ndarray, places: np.ndarray, values: np.ndarray) -> None:
    """`np.add.at` adds strictly in order. It is quick only on flat arrays of one dtype object."""
    values = values.view(sums.dtype)
    columns = np.arange(sums[0].size)
    step = max(1, _PIECE_BYTES // columns.nbytes)
    with np.errstate(over="ignore", invalid="ignore"):
        for start in range(0, len(places), step):
            flat = places[start : start + step, None] * len(columns) + columns
            np.add.at(sums.reshape(-1), flat.reshape(-1), values[start : start + step].reshape(-1))


@dataclass(frozen=True)
class Combination:
    """All that happens to one array of one table."""

    table: Table
    array: str
    scale: float
    terms: Sequence[Term]

    @property
    def dense(self) -> list[RowReader]:
        return [term.values for term in self.terms if term.ids is None]

    @property
    def sparse_ids(self) -> list[SortedIds]:
        return [term.ids for term in self.terms if term.ids is not None]

    @property
    def touches_every_row(self) -> bool:
        return self.scale != 1 or bool(self.dense)

    def apply(self, ids: np.ndarray, y: np.ndarray, dense: Sequence[np.ndarray]) -> None:
        """Change `y`, the rows of the sorted `ids`, in place. `dense` has those of each dense x."""
        step = max(1, _PIECE_BYTES // y[0].nbytes)
        with np.errstate(over="ignore", invalid="ignore"):
            for start in range(0, len(ids), step):
                part = slice(start, start + step)
                y[part] = self._combined(ids[part], y[part], [x[part] for x in dense])

    def _combined(self, ids: np.ndarray, y: np.ndarray, dense: list[np.ndarray]) -> np.ndarray:
        wide = arithmetic_dtype(y.dtype)
        if self.scale == 0:  # As in BLAS, y then counts for nothing, even if it is NaN.
            y = np.zeros_like(y)
        total = y.astype(wide)
        if self.scale != 1:
            total *= wide.type(self.scale)
        whole = iter(dense)
        for term in self.terms:
            if term.ids is None:
                total += wide.type(term.alpha) * next(whole).astype(wide, copy=False)
            else:
                found, positions = term.ids.find(ids)
                total[found] += wide.type(term.alpha) * term.values.take(positions)
        result = total.astype(y.dtype, copy=False)
        if not (finite := np.isfinite(result)).all():
            newly_bad = per_row(~finite & np.isfinite(y))
            if newly_bad.any():
                raise self._not_finite_error(ids[[newly_bad.argmax()]])
        return result

    def _not_finite_error(self, one_id: np.ndarray) -> BadInput:
        what = f"table {self.table.name!r}: {self.array!r} of id {one_id[0]}"
        for term in self.terms:
            rows = one_id if term.ids is None else term.ids.find(one_id)[1]
            if not np.isfinite(term.values.take(rows)).all():
                return BadInput(f"{term.where}: {what} is NaN or infinite. Nothing was changed.")
        dtype = self.table.arrays[self.array].dtype.name
        return BadInput(f"{what} would overflow {dtype}. Check the alphas and the scale.")
