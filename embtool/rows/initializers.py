"""Random rows that depend on the seed, the table's name and the id, and on nothing else."""

import math

import numpy as np
import xxhash

from embtool.errors import BadInput, unknown
from embtool.rows.readers import ConstantRows, RowReader
from embtool.tables.table import PARAMETERS, Table

INITIALIZERS = ("normal", "uniform", "zeros")
_PAGE_VALUES = 1 << 14  # Each page has a generator of its own, so that any row can be reached.


def initial_rows(table: Table, init: str, seed: int) -> RowReader:
    """`normal` has a deviation of `1/sqrt(dim)`; `uniform` lies within that distance of 0."""
    if init not in INITIALIZERS:
        raise unknown("initializer", init, INITIALIZERS)
    if seed < 0:
        raise BadInput(f"--seed must be 0 or more, not {seed}.")
    if init == "zeros":
        return ConstantRows(table.rows, table.arrays[PARAMETERS], 0)
    return _RandomRows(table, init == "normal", seed)


class _RandomRows(RowReader):
    def __init__(self, table: Table, normal: bool, seed: int) -> None:
        super().__init__(table.rows, table.arrays[PARAMETERS])
        self._normal = normal
        self._key = [seed, xxhash.xxh3_64_intdigest(table.name.encode())]
        self._page_shape = (max(1, _PAGE_VALUES // table.dim), table.dim)

    @property
    def gap_bytes(self) -> int:
        return self._page_shape[0] * self.row_type.nbytes

    def read(self, start: int, out: np.ndarray) -> None:
        page_rows, done = self._page_shape[0], 0
        while done < len(out):
            page, row = divmod(start + done, page_rows)
            values = self._page(page)[row : row + len(out) - done]
            out[done : done + len(values)] = values
            done += len(values)

    def _page(self, number: int) -> np.ndarray:
        generator = np.random.Generator(np.random.PCG64([*self._key, number]))
        if self._normal:
            values = generator.standard_normal(self._page_shape, np.float32)
        else:
            values = generator.random(self._page_shape, np.float32) * 2 - 1
        return values * np.float32(1 / math.sqrt(self._page_shape[1]))
