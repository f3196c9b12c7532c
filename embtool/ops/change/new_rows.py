"""Untrained rows, and adding them at a table's end."""

import math
from dataclasses import dataclass, replace

import numpy as np

from embtool.engine.source import SourceTable
from embtool.errors import BadInput, listed, log
from embtool.ops.carried import note_moved_rows
from embtool.ops.read.norms import row_norms
from embtool.ops.settings import initial_slots
from embtool.rows.chained import ExtendedRows
from embtool.rows.initializers import check_initializer, initial_rows
from embtool.rows.readers import ConstantRows, RowReader
from embtool.rows.sorting.key_lists import KeyText
from embtool.tables.table import PARAMETERS, Table
from embtool.tableset import Draft

OWN_SCALE = "table"
_SAMPLE_ROWS = 1024
_SAMPLE_VALUES = 1 << 20
_OUTLIER = 100  # Times the median norm.


@dataclass(frozen=True)
class Initializer:
    """What `--init`, `--seed` and `--init-scale` say of new rows."""

    init: str
    seed: int
    scale: float | str | None

    def __post_init__(self) -> None:
        check_initializer(self.init, self.seed, self._scale_given(1.0))

    def _scale_given(self, own: float) -> float | None:
        if self.scale == OWN_SCALE:
            return own
        try:
            return None if self.scale is None else float(self.scale)
        except ValueError:
            raise BadInput(
                f"--init-scale must be a number or {OWN_SCALE!r}, not {self.scale!r}."
            ) from None

    def rows(
        self, table: SourceTable, rows: int, *, needed: bool = True, salt: str | None = None
    ) -> dict[str, RowReader]:
        """Readers of `rows` untrained rows like the table's. `needed` is whether any is used.

        salt: seeds them in place of the table's name. A table with keys gives the digest of its new
            list, since by id alone a new row could equal one that has moved away.
        """
        spec = replace(table.spec, rows=rows)
        own = _deviation(table) if needed and self.scale == OWN_SCALE else 1.0
        # Uniform values within X of 0 have a deviation of X / sqrt(3).
        scale = self._scale_given(own * math.sqrt(3) if self.init == "uniform" else own)
        parameters = initial_rows(spec, self.init, self.seed, scale, salt)
        return fresh_rows(spec, parameters, needed=needed)


def _deviation(table: SourceTable) -> float:
    """The root mean square of a sample of rows, without those that are zero or have blown up."""
    spec = table.spec
    count = min(spec.rows, _SAMPLE_ROWS, max(1, _SAMPLE_VALUES // spec.dim))
    ids = np.sort(np.random.default_rng(0).choice(spec.rows, count, replace=False))
    norms = row_norms(table.readers[PARAMETERS].take(ids))
    norms = norms[np.isfinite(norms) & (norms > 0)]
    if not len(norms):
        raise BadInput(
            f"table {spec.name!r} has no spread: the rows sampled are all zero or not finite. "
            "Give --init-scale a number."
        )
    norms = norms[norms <= _OUTLIER * np.median(norms)]
    return math.sqrt(np.mean(norms**2) / spec.dim)


def fresh_rows(table: Table, parameters: RowReader, *, needed: bool) -> dict[str, RowReader]:
    """Make readers of every array's untrained values. `needed` is whether any row is new."""
    values = initial_slots(table)
    if needed and (others := [slot for slot in table.slots if slot not in values]):
        log.warning(
            f"table {table.name!r}: no known optimizer says how {listed(others)} starts, "
            "so new rows get 0 there"
        )
    slots = {
        slot: ConstantRows(table.rows, table.arrays[slot], values.get(slot, 0))
        for slot in table.slots
    }
    return {PARAMETERS: parameters, **slots}


def extended(table: SourceTable, fresh: dict[str, RowReader]) -> SourceTable:
    """The table with as many rows as `fresh` has, which gives those beyond its own."""
    readers = {key: ExtendedRows(item, fresh[key]) for key, item in table.readers.items()}
    return table.with_readers(readers)


def append_rows(
    draft: Draft, name: str, fresh: dict[str, RowReader], keys: KeyText | None = None
) -> None:
    """Add the rows of `fresh` that lie beyond the table's end, with their keys."""
    table = draft.table(name)
    note_moved_rows(draft, [table.spec])
    draft.grow(extended(table, fresh), keys)
