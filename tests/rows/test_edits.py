"""Edits of a list of rows give the list back, and name only the rows that moved."""

import numpy as np
import pytest

from embtool.rows.readers import MemoryRows
from embtool.rows.sorting import edits
from embtool.rows.sorting.reorder import NO_ROW

ROWS = 500


@pytest.mark.parametrize("moves", [0, 1, 2, 12, 2000])
@pytest.mark.parametrize("seed", range(4))
def test_an_edit_lists_no_more_rows_than_moved(monkeypatch, seed, moves):
    monkeypatch.setattr(edits, "_CHUNK", 64)
    random = np.random.default_rng(seed)
    order = np.delete(np.arange(ROWS), random.choice(ROWS, 9, replace=False)).tolist()
    for _ in range(moves):
        source, place = random.integers(len(order), size=2)
        order.insert(place, order.pop(source))
    for place in random.integers(len(order), size=7):
        order.insert(place, NO_ROW)
    edit = edits.RowEdit.of(MemoryRows(np.array(order)), ROWS)
    assert (edit.dropped_ids.rows, edit.added_ids.rows) == (9, 7)
    assert edit.moved_ids.rows <= moves
    assert edit.origins(ROWS, len(order)).slice(0, len(order)).tolist() == order
