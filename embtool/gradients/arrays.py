"""Gradients as named arrays, bare or under a table's name."""

from collections.abc import Iterator, Mapping

from embtool.containers.arrays import StoredArray
from embtool.errors import BadInput, unknown
from embtool.gradients.bags import StoredBags
from embtool.gradients.steps import (
    Dense,
    GradientTargets,
    Sparse,
    Step,
    check_width,
    checked_gradients,
)
from embtool.rows.readers import OffsetRows
from embtool.tables.dtypes import is_number
from embtool.tables.ids import checked_ids
from embtool.tables.table import Table

_KEYS = ("ids", "grads", "offsets", "weights")
_MOST_EMPTY_STEPS = 100_000  # They take no bytes, so a file's size does not bound their number.


def array_steps(
    arrays: Mapping[str, StoredArray], where: str, targets: GradientTargets, closes: bool = False
) -> Iterator[Step]:
    """Step k holds the k-th gradients of every table that has so many.

    closes: the arrays cannot be read after their last step.
    """
    groups: dict[str | None, dict[str, StoredArray]] = {}
    for key, array in arrays.items():
        table_name, slash, last = key.rpartition("/")
        if last not in _KEYS:
            raise unknown("gradient array", last, _KEYS, where)
        groups.setdefault(table_name if slash else None, {})[last] = array
    series: dict[str, _Series] = {}
    for name, group in groups.items():
        if table := targets.resolve(name, where):
            if table.name in series:
                raise BadInput(f"{where} has two sets of gradients for table {table.name!r}.")
            series[table.name] = _Series(table, group, where, targets)
    if not (steps := max((item.steps for item in series.values()), default=0)):
        raise targets.no_gradients_error(where)
    for step in range(steps):
        yield (piece for item in series.values() for piece in item.pieces(step, closes))


class _Series:
    """One table's gradients in a file, step by step."""

    def __init__(
        self, table: Table, group: Mapping[str, StoredArray], where: str, targets: GradientTargets
    ) -> None:
        self._table = table
        self._where = where
        self._targets = targets
        _check_shapes(table, group, where)
        ids, lead = group.get("ids"), group["grads"].shape[:-1]
        self.steps, self._count = lead if len(lead) == 2 else (1, *lead)
        if not self._count and self.steps > _MOST_EMPTY_STEPS:
            raise BadInput(
                f"{where}: table {table.name!r}: grads is {group['grads']}, which claims "
                f"{self.steps:,} steps without one gradient. Its shape must be [steps, n, dim]."
            )
        self._grads = group["grads"].rows(len(lead))
        self._bags = StoredBags(group, self._count, table, where) if "offsets" in group else None
        self._ids = ids.rows(len(lead)) if ids and not self._bags else None

    def pieces(self, step: int, closes: bool) -> Iterator[Sparse | Dense]:
        if step >= self.steps:
            return
        table, first, most = self._table, step * self._count, self._targets.piece_rows(self._table)
        where = f"{self._where}, step {step + 1}" if self.steps > 1 else self._where
        share = self._targets.share(self._count)
        if self._bags:
            for number, bags in self._bags.batches(step, most, where):
                if number in share or not self._count:
                    values = self._grads.slice(first + number, first + number + len(bags))
                    yield from bags.spread(values, table, self._targets.combiner, most, where)
        elif self._ids:
            for start in range(first + share.start, first + max(share.start + 1, share.stop), most):
                stop = min(start + most, first + share.stop)
                ids = checked_ids(self._ids.slice(start, stop), table, where)
                values = checked_gradients(self._grads.slice(start, stop), ids, table, where)
                yield Sparse(table.name, ids, values)
        else:
            reader = OffsetRows(self._grads, first, table.rows)
            yield Dense(table.name, reader, where, closes and step == self.steps - 1)


def _check_shapes(table: Table, group: Mapping[str, StoredArray], where: str) -> None:
    prefix = f"{where}: table {table.name!r}:"
    for key, needed in (("ids", "grads"), ("offsets", "ids"), ("weights", "offsets")):
        if key in group and needed not in group:
            raise BadInput(f"{prefix} there are {key}, but no {needed}.")
    ids, grads = group.get("ids"), group["grads"]
    if len(grads.shape) not in (2, 3) or not is_number(grads.dtype):
        raise BadInput(f"{prefix} grads is {grads}, not numbers [n, dim] or [steps, n, dim].")
    check_width(grads.shape[-1], table, where)
    lead = grads.shape[:-1]
    if ids is None:
        if lead[-1] != table.rows:
            raise BadInput(
                f"{prefix} without ids, grads is dense and needs {table.rows} rows, not {lead[-1]}."
            )
        return
    wanted = (*lead[:-1], *(ids.shape[-1:] or lead[-1:])) if "offsets" in group else lead
    if ids.shape != wanted or not is_number(ids.dtype):
        raise BadInput(f"{prefix} ids is {ids}, but grads {grads} needs integers {list(wanted)}.")
