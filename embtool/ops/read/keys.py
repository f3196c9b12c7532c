"""`keys`: a table's keys in id order, and the keys of some of its rows."""

from collections.abc import Iterator

import numpy as np

from embtool.engine.source import Keys, SourceTable
from embtool.errors import BadInput
from embtool.kernels.indices import distinct_with_places
from embtool.ops.shorthands import PickLike, as_pick
from embtool.ops.sources import ALL, only_table, open_source
from embtool.rows.readers import MemoryRows, RowReader
from embtool.rows.sorting.key_lists import KeyText
from embtool.rows.sorting.stored_keys import StoredKeys
from embtool.storage.inputs import PathLike


def keys(source: PathLike, *, pick: PickLike = ALL) -> Iterator[str]:
    """Stream the keys of one table in id order. It reads no rows."""
    pick = as_pick(pick)
    opened = open_source(source, pick)
    batches = required_keys(only_table(opened), opened.name)()
    return (key for batch in batches for key in batch)


def required_keys(table: SourceTable, where: object) -> Keys:
    if table.keys is None:
        raise BadInput(
            f"{where}: table {table.spec.name!r} has no keys, so its rows are known by id alone. "
            "To give keys to a set's table: remap --old-keys FILE."
        )
    return table.keys


def keys_of_rows(table_keys: Keys, ids: RowReader) -> Iterator[list[str]]:
    """The keys of `ids`, which are sorted and distinct. It reads no further than the last."""
    start, done, batches = 0, 0, table_keys()
    while done < ids.rows:
        batch = next(batches)
        places = ids.slice(done, min(done + len(batch), ids.rows)) - start
        found = [batch[place] for place in places[places < len(batch)].tolist()]
        start, done = start + len(batch), done + len(found)
        yield found


class KeyFinder:
    """Finds the keys of ids in any order, repeats included.

    Where keys can only be streamed, the first call reads as far as it must. A second one copies
    them all to scratch, so that no later call needs another pass.
    """

    def __init__(self, table_keys: Keys) -> None:
        self._keys = table_keys
        self._was_used = False

    def take(self, ids: np.ndarray) -> list[str]:
        wanted, places = distinct_with_places(ids)
        if self._was_used and not isinstance(self._keys, StoredKeys):
            copy = KeyText(self._keys())
            self._keys = StoredKeys(lambda: [copy.readers()])
        if isinstance(self._keys, StoredKeys):
            batches = self._keys.take(wanted)
        else:
            batches, self._was_used = keys_of_rows(self._keys, MemoryRows(wanted)), True
        found = [key for batch in batches for key in batch]
        return [found[place] for place in places.tolist()]
