"""Some of a table's keys, read without the rest."""

import itertools

import numpy as np
import pytest

from embtool.rows.sorting.key_lists import KeyText
from embtool.rows.sorting.stored_keys import StoredKeys

KEYS = ["", "é", "x" * 5_000_000, *(f"key {number}" for number in range(5000)), ""]


@pytest.mark.parametrize("ids", [[], [0], [1, 3, 4, 2999, 3000, 5003], range(len(KEYS))])
def test_keys_are_taken_from_every_part(ids):
    parts = [KeyText([KEYS[:3000]]), KeyText([KEYS[3000:]])]
    keys = StoredKeys(lambda: [part.readers() for part in parts])
    taken = keys.take(np.array(ids, np.int64))
    assert list(itertools.chain.from_iterable(taken)) == [KEYS[id] for id in ids]
    assert list(itertools.chain.from_iterable(keys())) == KEYS
