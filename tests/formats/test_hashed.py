"""Hash-keyed tables: the join, and the files of TensorFlow Recommenders Addons and DeepRec."""

import numpy as np
import pytest

from embtool.errors import BrokenSource
from embtool.formats.checkpoints.hashed.join import row_keys
from embtool.rows.readers import MemoryRows


def keys_by_row(keys, rows, count):
    readers = (MemoryRows(np.array(values)) for values in (keys, rows))
    batches = row_keys(*readers, count, unused=2**63 - 1, what="t")
    return [key for batch in batches() for key in batch]


def test_keys_go_to_the_rows_that_they_own():
    assert keys_by_row([-5, 2**62 + 1, 2**63 - 1], [3, 0, 1], 4) == [
        str(2**62 + 1),
        "unused#1",
        "unused#2",
        "-5",
    ]
    rows = np.random.default_rng(0).permutation(70_000)  # More than one batch.
    assert keys_by_row(rows * 3, rows, len(rows)) == [str(3 * row) for row in range(len(rows))]


@pytest.mark.parametrize(
    ("keys", "rows", "cause"),
    [([1, 2], [0, 0], "one row"), ([1, 1], [0, 1], "two rows"), ([1, 2], [0, 2], "outside")],
)
def test_a_mapping_that_is_not_one_to_one_is_refused(keys, rows, cause):
    with pytest.raises(BrokenSource, match=cause):
        keys_by_row(keys, rows, 2)
