"""Gradients that name rows by key. A file's keys are matched together, before its first step."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from embtool.errors import BadInput, log
from embtool.rows.readers import RowReader
from embtool.rows.sorting.key_lists import KeyList, has_padding, unpadded
from embtool.rows.sorting.reorder import NO_ROW


class Vocabularies:
    """The keys of the tables that gradients are for.

    read: gives a table's keys, and is called once for each table.
    adds: an unknown key gets the next id, and is not an error.
    """

    def __init__(self, read: Callable[[str], KeyList], *, adds: bool) -> None:
        self.adds = adds
        self._read = read
        self._known: dict[str, KeyList] = {}
        self._added: defaultdict[str, KeyList] = defaultdict(KeyList)

    def of(self, table: str) -> KeyList:
        """With those that were added."""
        if table not in self._known:
            self._known[table] = self._read(table)
        return self._known[table]

    def match(self, table: str, keys: KeyList) -> "MatchedKeys":
        known = self.of(table)
        ids, found = keys.origins_in(known)
        if found < len(keys) and self.adds:
            # The empty key stays unknown, since it is more likely a cell that was left blank.
            named = (list(filter(None, batch)) for batch in keys.without(known).batches())
            new = KeyList(named).without_repeats()
            if any(map(has_padding, new.batches())):
                padded = next(key for key in new if key != unpadded(key))
                log.warning(f"table {table!r}: the new key {padded[:60]!r} keeps its padding")
            known.extend(new)
            self._added[table].extend(new)
            ids, _ = keys.origins_in(known)
        return MatchedKeys(ids, len(known))

    def take_added(self) -> dict[str, KeyList]:
        """The keys that were added since the last call. Their rows must now be made."""
        added, self._added = self._added, defaultdict(KeyList)
        return {table: keys for table, keys in added.items() if len(keys)}


def each_once(keys: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(keys))


class MatchedKeys:
    """The ids for a list that holds `each_once` of some batches of keys, for a table of `rows`."""

    def __init__(self, ids: RowReader, rows: int) -> None:
        self.rows = rows
        self._ids = ids
        self._done = 0

    def next_ids(self, keys: Sequence[str], refuse: Callable[[int, str], BadInput]) -> np.ndarray:
        """The ids of the next batch. `refuse` makes the error for the key at an index."""
        distinct = each_once(keys)
        start, self._done = self._done, self._done + len(distinct)
        id_of = dict(zip(distinct, self._ids.slice(start, self._done).tolist(), strict=True))
        ids = np.fromiter(map(id_of.__getitem__, keys), np.int64, len(keys))
        if (is_unknown := ids == NO_ROW).any():
            key = keys[at := int(is_unknown.argmax())]
            advice = f"has no key {key[:60]!r}. To add such keys, pass --unknown-keys add"
            raise refuse(at, advice if key else "has no empty key")
        return ids
