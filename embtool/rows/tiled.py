"""An array that was saved in boxes, each some rows of some columns."""

from collections.abc import Sequence

import numpy as np

from embtool.rows.readers import RowReader, slowest
from embtool.tables.table import RowType

Tile = tuple[Sequence[int], RowReader]  # Where a box starts along each axis, and its own rows.


class TiledRows(RowReader):
    """The caller has checked that the tiles hold each value exactly once. None may be empty."""

    def __init__(self, rows: int, row_type: RowType, tiles: Sequence[Tile]) -> None:
        super().__init__(rows, row_type)
        self.costs = slowest(reader for _, reader in tiles)
        self._tiles = tiles
        self._starts = np.array([corner[0] for corner, _ in tiles])
        self._stops = np.array([corner[0] + reader.rows for corner, reader in tiles])

    def read(self, start: int, out: np.ndarray) -> None:
        stop = start + len(out)
        for number in np.flatnonzero((self._starts < stop) & (self._stops > start)).tolist():
            (first, *_), reader = tile = self._tiles[number]
            low, high = max(start, first), min(stop, first + reader.rows)
            band = out[low - start : high - start]
            if reader.row_type == self.row_type:
                reader.read(low - first, band)
                continue
            for done in range(0, len(band), reader.chunk_rows):
                some, row = band[done : done + reader.chunk_rows], low - first + done
                some[:, *_columns(tile)] = reader.slice(row, row + len(some))

    def gather(self, ids: np.ndarray, out: np.ndarray) -> None:
        lows, highs = np.searchsorted(ids, self._starts), np.searchsorted(ids, self._stops)
        for number in np.flatnonzero(lows < highs).tolist():
            (first, *_), reader = tile = self._tiles[number]
            some = slice(lows[number], highs[number])
            rows = ids[some] - first
            if reader.row_type == self.row_type and rows[-1] - rows[0] == len(rows) - 1:
                reader.read(int(rows[0]), out[some])  # A run of ids, as in a mod shard.
            else:
                out[some, *_columns(tile)] = reader.take(rows)


def _columns(tile: Tile) -> list[slice]:
    corner, reader = tile
    axes = zip(corner[1:], reader.row_type.shape, strict=True)
    return [slice(first, first + size) for first, size in axes]
