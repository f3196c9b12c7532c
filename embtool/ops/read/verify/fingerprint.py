"""A hash of tables' values that is the same in any layout, format or order of reading."""

import threading
from collections.abc import Mapping

import numpy as np
import xxhash

from embtool.engine.group import Group
from embtool.tables.dtypes import raw_bytes
from embtool.tables.table import Table
from embtool.units import KIB

_SEGMENT_BYTES = 64 * KIB
_MODULUS = 1 << 128


class Fingerprint:
    """A table's hash. It sums the hashes of fixed segments of rows, which may come in any order."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._sums = dict.fromkeys(table.arrays, 0)
        self._lock = threading.Lock()

    def segment_rows(self, array: str) -> int:
        return max(1, _SEGMENT_BYTES // self._table.arrays[array].nbytes)

    def add(self, array: str, first_id: int, values: np.ndarray) -> None:
        """Hash these rows. They must be whole segments, and each segment must come exactly once."""
        step = self.segment_rows(array)
        total = sum(
            xxhash.xxh3_128_intdigest(raw_bytes(values[start : start + step]), first_id + start)
            for start in range(0, len(values), step)
        )
        with self._lock:
            self._sums[array] += total

    def result(self, group: Group) -> str:
        """Return the fingerprint of the rows that all processes have added."""
        parts = group.collect(self._sums)
        sums = {name: sum(part[name] for part in parts) % _MODULUS for name in self._sums}
        arrays = [
            f"{name}/{row.dtype.name}/{list(row.shape)}/{sums[name]}"
            for name, row in sorted(self._table.arrays.items())
        ]
        return _digest([str(self._table.rows), *arrays])


def combined(fingerprints: Mapping[str, str]) -> str:
    """Combine tables' fingerprints. Their names count only if there are several tables."""
    if len(fingerprints) == 1:
        return next(iter(fingerprints.values()))
    return _digest([f"{name}/{value}" for name, value in sorted(fingerprints.items())])


def _digest(lines: list[str]) -> str:
    return xxhash.xxh3_128_hexdigest("\n".join(lines).encode())
