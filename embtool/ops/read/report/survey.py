"""What one pass over a table's rows learns for the page."""

import functools
import threading

import numpy as np

from embtool.engine.plan import Transfer
from embtool.engine.source import SourceTable
from embtool.layout.placement import Block
from embtool.ops.read.norms import row_norms
from embtool.ops.read.report.histograms import Histogram
from embtool.ops.read.verify.health import Health
from embtool.rows.readers import pieces
from embtool.tables.table import PARAMETERS

_MOST_IDS = 20


class Survey:
    """A table's health, the lowest ids of its unhealthy rows, and its histograms if wanted."""

    def __init__(self, table: SourceTable, *, with_histograms: bool) -> None:
        self.health = {array: Health(table.spec, array) for array in table.readers}
        self.histograms = {array: Histogram() for array in table.readers if with_histograms}
        self.unhealthy_ids: list[int] = []
        self.has_more_ids = False
        self.transfers = [
            Transfer.in_id_order([reader], functools.partial(self._add, array))
            for array, reader in table.readers.items()
        ]
        self._lock = threading.Lock()

    def _add(self, array: str, block: Block, values: list[np.ndarray]) -> None:
        with np.errstate(over="ignore", invalid="ignore"):
            for part in pieces(values[0]):
                self._add_rows(array, block.start + part.start, values[0][part])

    def _add_rows(self, array: str, first_id: int, rows: np.ndarray) -> None:
        if array in self.histograms:
            self.histograms[array].add(row_norms(rows) if array == PARAMETERS else rows.reshape(-1))
        ids = np.flatnonzero(self.health[array].faulty_rows(rows)) + first_id
        if len(ids):
            self.health[array].add(first_id, rows)
            with self._lock:
                lowest = sorted({*self.unhealthy_ids, *ids[: _MOST_IDS + 1].tolist()})
                self.unhealthy_ids = lowest[:_MOST_IDS]
                self.has_more_ids |= len(lowest) > _MOST_IDS
