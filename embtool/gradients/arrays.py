"""Gradients as named arrays: `ids` and `grads`, bare or under a table's name."""

from collections.abc import Iterator, Mapping

from embtool.core.dtypes import is_number
from embtool.core.errors import BadInput, listed, unknown
from embtool.core.ids import checked_ids
from embtool.core.tables import Table
from embtool.formats.interface import StoredArray
from embtool.gradients.steps import (
    Addressees,
    Dense,
    Sparse,
    Step,
    check_width,
    checked_gradients,
)

_KEYS = ("ids", "grads")


def array_steps(arrays: Mapping[str, StoredArray], where: str, to: Addressees) -> Iterator[Step]:
    """Step k holds the k-th gradients of every table that has so many."""
    groups: dict[str | None, dict[str, StoredArray]] = {}
    for key, array in arrays.items():
        table_name, slash, last = key.rpartition("/")
        if last not in _KEYS:
            raise unknown("gradient array", last, _KEYS, where)
        groups.setdefault(table_name if slash else None, {})[last] = array
    if not groups:
        raise BadInput(f"{where} holds no gradients: it needs the arrays {listed(_KEYS)}.")
    series: dict[str, _Series] = {}
    for name, group in groups.items():
        if table := to.resolve(name, where):
            if table.name in series:
                raise BadInput(f"{where} has two sets of gradients for table {table.name!r}.")
            series[table.name] = _Series(table, group, where, to.piece_rows(table))
    if not series:
        raise BadInput(f"{where} has no gradients for {listed(map(repr, to.picked))}.")
    for step in range(max(item.steps for item in series.values())):
        yield (piece for item in series.values() for piece in item.pieces(step))


class _Series:
    """One table's gradients in a file, step by step."""

    def __init__(
        self, table: Table, group: Mapping[str, StoredArray], where: str, piece_rows: int
    ) -> None:
        self._table = table
        self._where = where
        self._piece_rows = piece_rows
        ids, grads = group.get("ids"), group.get("grads")
        prefix = f"{where}: table {table.name!r}:"
        if grads is None:
            raise BadInput(f"{prefix} there are ids, but no grads.")
        if len(grads.shape) not in (2, 3) or not is_number(grads.dtype):
            raise BadInput(f"{prefix} grads is {grads}, not numbers [n, dim] or [steps, n, dim].")
        check_width(grads.shape[-1], table, where)
        lead = grads.shape[:-1]
        self.steps, self._count = lead if len(lead) == 2 else (1, *lead)
        if ids is None and self._count != table.rows:
            raise BadInput(
                f"{prefix} without ids, grads is dense and needs {table.rows} rows, "
                f"not {self._count}."
            )
        if ids is not None and (ids.shape != lead or not is_number(ids.dtype)):
            raise BadInput(f"{prefix} ids is {ids}, but grads {grads} needs integers {list(lead)}.")
        self._ids = ids.rows(len(lead)) if ids else None
        self._grads = grads.rows(len(lead))

    def pieces(self, step: int) -> Iterator[Sparse | Dense]:
        if step >= self.steps:
            return
        table, first = self._table, step * self._count
        where = f"{self._where}, step {step + 1}" if self.steps > 1 else self._where
        if self._ids is None:
            yield Dense(table.name, self._grads, first, where)
            return
        for start in range(first, first + max(1, self._count), self._piece_rows):
            stop = min(start + self._piece_rows, first + self._count)
            ids = checked_ids(self._ids.slice(start, stop), table, where)
            values = checked_gradients(self._grads.slice(start, stop), ids, table, where)
            yield Sparse(table.name, ids, values)
