"""Values that training cannot go on from."""

import functools
import threading
from collections.abc import Iterator

import numpy as np

from embtool.engine.group import Group
from embtool.errors import Problem
from embtool.kernels.optimizers import all_rules
from embtool.ops.settings import rule_of
from embtool.rows.readers import pieces
from embtool.tables.dtypes import bits, is_float, per_row
from embtool.tables.table import Table
from embtool.units import counted

_NEAR_THE_LIMIT = 0.9  # Of the largest exponent: about 5e34 in float32, and 21,600 in float16.


class Health:
    """Counts the rows of one array that have each fault."""

    def __init__(self, table: Table, array: str) -> None:
        self._table = table.name
        self._nonnegative = array in _nonnegative_slots(table)
        self._array = array
        self._found: dict[str, tuple[int, int, int]] = {}  # By fault: rows, first id, last id.
        self._lock = threading.Lock()

    def add(self, first_id: int, values: np.ndarray) -> None:
        if not is_float(values.dtype):
            return
        for piece in pieces(values):
            for fault, mask in self._faults(values[piece]):
                if len(ids := np.flatnonzero(per_row(mask)) + first_id + piece.start):
                    self._count(fault, len(ids), int(ids[0]), int(ids[-1]))

    def faulty_rows(self, values: np.ndarray) -> np.ndarray:
        """Which of these rows `add` would count."""
        faulty = np.zeros(len(values), bool)
        if is_float(values.dtype):
            for _, mask in self._faults(values):
                faulty |= per_row(mask)
        return faulty

    def _count(self, fault: str, rows: int, first: int, last: int) -> None:
        with self._lock:
            before, lowest, highest = self._found.get(fault, (0, first, last))
            self._found[fault] = before + rows, min(lowest, first), max(highest, last)

    def _faults(self, values: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
        # As integers, magnitudes sort below infinity and NaN, and quickly in any float dtype.
        sign, (large, infinite) = 1 << (8 * values.itemsize - 1), _thresholds(values.dtype)
        most_positive = int(values.view(f"i{values.itemsize}").max())
        most_negative = int(bits(values).max()) - sign
        if max(most_positive, most_negative) >= large:
            sizes = bits(values) & (sign - 1)
            yield "NaN", sizes > infinite
            yield "infinity", sizes == infinite
            is_large = (sizes >= large) & (sizes < infinite)
            yield f"values near the {values.dtype.name} limit", is_large
        if self._nonnegative and most_negative > 0:
            yield "negative values", (bits(values) > sign) & (bits(values) <= sign + infinite)

    def problems(self, group: Group, file: str) -> Iterator[Problem]:
        """Yield a problem for each fault that any process has found."""
        parts, self._found = group.collect(self._found), {}
        for part in parts:
            for fault, counts in part.items():
                self._count(fault, *counts)
        for fault, (rows, first, last) in sorted(self._found.items()):
            ids = f"id {first}" if rows == 1 else f"from id {first} to id {last}"
            where = f"table {self._table!r}, array {self._array!r}"
            message = f"{where}: {fault} in {counted(rows, 'row')}, {ids}."
            yield Problem("unhealthy", message, file, self._table, self._array, (first, last))


@functools.cache
def _thresholds(dtype: np.dtype) -> tuple[int, int]:
    """Return the bits of the least value that is near the limit, and of infinity."""
    infinite = bits(np.array([np.inf], dtype))
    largest = float((infinite - 1).view(dtype)[0])
    return int(bits(np.array([largest**_NEAR_THE_LIMIT]).astype(dtype))[0]), int(infinite[0])


def _nonnegative_slots(table: Table) -> set[str]:
    """Ask the table's optimizer. Without one, every rule with a slot of that name must agree."""
    if own := rule_of(table):
        return set(own.nonnegative)
    rules = all_rules().values()
    return {
        slot
        for slot in table.slots
        if {slot in rule.nonnegative for rule in rules if slot in rule.slots} == {True}
    }
