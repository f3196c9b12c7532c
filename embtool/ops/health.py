"""Values that training cannot go on from."""

import threading
from collections.abc import Iterator

import numpy as np

from embtool.core.dtypes import is_float, per_row
from embtool.core.errors import Problem
from embtool.core.sizes import counted
from embtool.engine.group import Group

_PIECE_BYTES = 1 << 19


class Health:
    """Counts the rows of one array that have each fault."""

    def __init__(self, table: str, array: str) -> None:
        self._table = table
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
        if not np.isfinite(values).all():
            yield "NaN", np.isnan(values)
            yield "infinity", np.isinf(values)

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


def _merged(found: list[tuple[str, int, int, int]]) -> list[tuple[str, int, int, int]]:
    merged = []
    for fault in sorted({item[0] for item in found}):
        _, rows, firsts, lasts = zip(*(item for item in found if item[0] == fault), strict=True)
        merged.append((fault, sum(rows), min(firsts), max(lasts)))
    return merged
