"""Random rows that depend on the seed, the table's name and the id, and on nothing else."""

import math

import numpy as np
import xxhash

from embtool.errors import BadInput, unknown
from embtool.rows.readers import ConstantRows, RowReader
from embtool.tables.table import PARAMETERS, Table

INITIALIZERS = ("normal", "uniform", "zeros")
_PAGE_VALUES = 1 << 14  # Each page has a generator of its own, so that any row can be reached.
_MOST_DEVIATIONS = 10


def check_initializer(init: str, seed: int, scale: float | None) -> None:
    if init not in INITIALIZERS:
        raise unknown("initializer", init, INITIALIZERS)
    if seed < 0:
        raise BadInput(f"--seed must be 0 or more, not {seed}.")
    if scale is not None and init == "zeros":
        raise BadInput("--init zeros has no spread, so --init-scale cannot apply.")
    if scale is not None and not 0 <= scale < math.inf:
        raise BadInput(f"--init-scale must be finite and 0 or more, not {scale}.")


def initial_rows(
    table: Table, init: str, seed: int, scale: float | None = None, salt: str | None = None
) -> RowReader:
    """`normal` has a deviation of `scale`; `uniform` lies within that distance of 0.

    `scale` is `1/sqrt(dim)` by default. `salt` seeds the rows in place of the table's name.
    """
    check_initializer(init, seed, scale)
    if init == "zeros":
        return ConstantRows(table.rows, table.arrays[PARAMETERS], 0)
    scale = 1 / math.sqrt(table.dim) if scale is None else scale
    # NumPy's `finfo` does not know bfloat16, and importing ml_dtypes for it can take a second.
    edges = (np.array([np.inf, 0], dtype) for dtype in (table.dtype, np.float32))
    largest = min(float(np.nextafter(infinity, zero)) for infinity, zero in edges)
    if scale * _MOST_DEVIATIONS > largest:
        raise BadInput(
            f"table {table.name!r}: --init-scale {scale:g} is too large for {table.dtype.name}."
        )
    key = [seed, xxhash.xxh3_64_intdigest((salt or table.name).encode())]
    return _RandomRows(table, init == "normal", key, scale)


class _RandomRows(RowReader):
    def __init__(self, table: Table, normal: bool, key: list[int], scale: float) -> None:
        super().__init__(table.rows, table.arrays[PARAMETERS])
        self._normal = normal
        self._key = key
        self._scale = np.float32(scale)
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
        return values * self._scale
