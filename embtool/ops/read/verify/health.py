"""Values that training cannot go on from."""

import functools
import threading
from collections.abc import Iterator

import numpy as np

from embtool.engine.group import Group
from embtool.errors import Problem
from embtool.kernels.optimizers import all_rules
from embtool.tables.dtypes import bits, is_float, per_row
from embtool.tables.table import Table
from embtool.units import counted

_PIECE_BYTES = 1 << 19
_NEAR_THE_LIMIT = 0.9  # Of the largest exponent: about 5e34 in float32, and 21,600 in float16.


class Health:
    """Counts the rows of one array that have each fault."""

    def __init__(self, table: Table, array: str) -> None:
        self._table = table.name
        self._nonnegative = array in _nonnegative_slots(table)
        self._array = array
        self._found: list[tuple[str, int, int, int]] = []  # Fault, rows, first id, last id.
        self._lock = threading.Lock()

    def add(self, first_id: int, values: np.ndarray) -> None:
        if not is_float(values.dtype):
            return
        step = max(1, _PIECE_BYTES // values[:1].nbytes)
        for start in range(0, len(values), step):
            for fault, mask in self._faults(values[start : start + step]):
                if len(ids := np.flatnonzero(per_row(mask)) + first_id + start):
                    with self._lock:
                        self._found = _merged(
                            [*self._found, (fault, len(ids), int(ids[0]), int(ids[-1]))]
                        )

    def _faults(self, values: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
        # As integers, magnitudes sort below infinity and NaN, and quickly in any float dtype.
        sign, (large, infinite) = 1 << 8 * values.itemsize - 1, _thresholds(values.dtype)
        most_positive = int(values.view(f"i{values.itemsize}").max())
        most_negative = int(bits(values).max()) - sign
        if max(most_positive, most_negative) >= large:
            sizes = bits(values) & (sign - 1)
            yield "NaN", sizes > infinite
            yield "infinity", sizes == infinite
            yield (
                f"values near the {values.dtype.name} limit",
                (sizes >= large) & (sizes < infinite),
            )
        if self._nonnegative and most_negative > 0:
            yield "negative values", (bits(values) > sign) & (bits(values) <= sign + infinite)

    def problems(self, group: Group, file: str) -> list[Problem]:
        found = _merged([tuple(item) for theirs in group.collect(self._found) for item in theirs])
        return [
            Problem(
                "unhealthy",
                f"table {self._table!r}, array {self._array!r}: {fault} in {counted(rows, 'row')}, "
                + (f"id {first}." if rows == 1 else f"from id {first} to id {last}."),
                file,
                self._table,
                self._array,
                (first, last),
            )
            for fault, rows, first, last in found
        ]


@functools.cache
def _thresholds(dtype: np.dtype) -> tuple[int, int]:
    """The bits of the least value that is near the limit, and of infinity."""
    infinite = bits(np.array([np.inf], dtype))
    largest = float((infinite - 1).view(dtype)[0])
    return int(bits(np.array([largest**_NEAR_THE_LIMIT]).astype(dtype))[0]), int(infinite[0])


def _nonnegative_slots(table: Table) -> set[str]:
    """Without a known optimizer, those on which every rule with a slot of that name agrees."""
    rules = all_rules()
    if table.optimizer and table.optimizer.name in rules:
        return set(rules[table.optimizer.name].nonnegative)
    return {
        slot
        for slot in table.slots
        if {slot in rule.nonnegative for rule in rules.values() if slot in rule.slots} == {True}
    }


def _merged(found: list[tuple[str, int, int, int]]) -> list[tuple[str, int, int, int]]:
    merged = []
    for fault in sorted({item[0] for item in found}):
        _, rows, firsts, lasts = zip(*(item for item in found if item[0] == fault), strict=True)
        merged.append((fault, sum(rows), min(firsts), max(lasts)))
    return merged
