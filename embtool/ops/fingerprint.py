"""A hash of tables' values that is the same in any layout, format or order of reading."""

import threading
from collections.abc import Mapping

import numpy as np
import xxhash

from embtool.core.dtypes import raw_bytes
from embtool.core.sizes import KIB
from embtool.core.tables import Table
from embtool.engine.group import Group

_SEGMENT_BYTES = 64 * KIB
_MODULUS = 1 << 128


class Fingerprint:
    """Of one table: for each array, the sum of the hashes of its segments of rows."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._sums = dict.fromkeys(table.arrays, 0)
        self._lock = threading.Lock()

    def segment_rows(self, array: str) -> int:
        return max(1, _SEGMENT_BYTES // self._table.arrays[array].nbytes)

    def add(self, array: str, first_id: int, values: np.ndarray) -> None:
        """Take in whole segments, each exactly once."""
        step = self.segment_rows(array)
        total = sum(
            xxhash.xxh3_128_intdigest(raw_bytes(values[start : start + step]), first_id + start)
            for start in range(0, len(values), step)
        )
        with self._lock:
            self._sums[array] += total

    def result(self, group: Group) -> str:
        parts = group.collect(self._sums)
        sums = {name: sum(part[name] for part in parts) % _MODULUS for name in self._sums}
        arrays = [
            f"{name}/{row.dtype.name}/{list(row.shape)}/{sums[name]}"
            for name, row in sorted(self._table.arrays.items())
        ]
        return _digest([str(self._table.rows), *arrays])


def combined(fingerprints: Mapping[str, str]) -> str:
    """Names count only where they tell tables apart."""
    if len(fingerprints) == 1:
        return next(iter(fingerprints.values()))
    return _digest([f"{name}/{value}" for name, value in sorted(fingerprints.items())])


def _digest(lines: list[str]) -> str:
    return xxhash.xxh3_128_hexdigest("\n".join(lines).encode())
