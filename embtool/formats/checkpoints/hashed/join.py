"""Tables whose rows belong to integer keys, and joining arrays by those keys in bounded memory."""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from embtool.engine.source import Keys, SourceTable
from embtool.errors import BrokenSource, log
from embtool.kernels.optimizers import all_rules, initial_value
from embtool.rows.chained import ChainedRows
from embtool.rows.readers import ConstantRows, LazyRows, RowReader
from embtool.rows.sorting.key_lists import KEY_BATCH, KeyList
from embtool.rows.sorting.reorder import NO_ROW, MovedRows, Moves
from embtool.tables.table import PARAMETERS, Optimizer
from embtool.units import counted


@dataclass(frozen=True)
class KeyedPart:
    """One partition of a hash table. Its j-th key owns its j-th row of values."""

    keys: RowReader
    values: RowReader


def key_list(keys: RowReader, what: str) -> KeyList:
    """Integer keys as decimal text, checked for repeats."""
    found = KeyList(list(map(str, chunk.tolist())) for chunk in keys.chunks(KEY_BATCH))
    if repeat := found.first_repeat():
        raise BrokenSource(f"{what} has the key {repeat[0]} twice. Is it from two saves?")
    return found


def keyed_table(
    name: str, arrays: Mapping[str, Sequence[KeyedPart]], optimizer: Optimizer | None
) -> SourceTable:
    """A table with the rows of `parameters` in the order saved. It reads nothing until used."""
    chained = {
        array: _chained(parts, f"table {name!r}: {array}") for array, parts in arrays.items()
    }
    own = chained.pop(PARAMETERS)
    keys = functools.cache(lambda: key_list(own.keys, f"table {name!r}"))

    def joined(slot: str) -> RowReader:
        saved, what = chained[slot], f"table {name!r}: its slot {slot!r}"
        if _are_equal(saved.keys, own.keys):
            return saved.values
        origins, found = keys().origins_in(key_list(saved.keys, what))
        value = _initial_value(optimizer, slot)
        if lacking := own.keys.rows - found:
            log.warning(f"{what} has no row for {counted(lacking, 'key')}, which get {value:g}")
        if spare := saved.keys.rows - found:
            log.warning(
                f"{what} has {counted(spare, 'key')} without parameters, which are left out"
            )
        fresh = ConstantRows(own.keys.rows, saved.values.row_type, value)
        return MovedRows(saved.values, origins, fresh)

    slots = {}
    for slot, saved in chained.items():
        make = functools.partial(joined, slot)
        slots[slot] = LazyRows(own.keys.rows, saved.values.row_type, make, saved.values.costs)
    table = SourceTable.of(name, {PARAMETERS: own.values, **slots}, optimizer=optimizer)
    return replace(table, keys=lambda: keys().batches())


def _chained(parts: Sequence[KeyedPart], what: str) -> KeyedPart:
    filled = [part for part in parts if part.keys.rows] or parts[:1]
    if len({(part.keys.row_type, part.values.row_type) for part in filled}) > 1:
        raise BrokenSource(f"{what} has partitions that differ in width or dtype.")
    keys, values = [part.keys for part in filled], [part.values for part in filled]
    return KeyedPart(ChainedRows(keys), ChainedRows(values))


def _are_equal(one: RowReader, other: RowReader) -> bool:
    chunks = (reader.chunks(KEY_BATCH) for reader in (one, other))
    return one.rows == other.rows and all(map(np.array_equal, *chunks))


def _initial_value(optimizer: Optimizer | None, slot: str) -> float:
    rule = all_rules().get(optimizer.name) if optimizer else None
    return initial_value(rule, optimizer, slot) if optimizer and rule and slot in rule.slots else 0


def row_keys(keys: RowReader, rows: RowReader, count: int, *, unused: int, what: str) -> Keys:
    """The keys of `count` rows that stay in place, where key j owns row `rows[j]`.

    A row whose key is `unused`, or that no key owns, gets the key `unused#<row>`.
    """

    @functools.cache
    def checked() -> KeyList:
        found = KeyList(_keys_by_row(keys, _owners(rows, count, what), unused))
        if repeat := found.first_repeat():
            raise BrokenSource(f"{what}: the key {repeat[0]} owns two rows.")
        return found

    return lambda: checked().batches()


def _owners(rows: RowReader, count: int, what: str) -> RowReader:
    """For each of `count` rows, the place in `rows` that names it."""
    moves = Moves(count)
    for start, chunk in zip(itertools.count(0, KEY_BATCH), rows.chunks(KEY_BATCH)):
        if chunk.min() < 0 or chunk.max() >= count:
            raise BrokenSource(f"{what}: a key is mapped outside its {count:,} rows.")
        moves.add(chunk, np.arange(start, start + len(chunk)))
    owners = moves.origins()
    if sum(np.count_nonzero(chunk != NO_ROW) for chunk in owners.chunks()) < rows.rows:
        raise BrokenSource(f"{what}: two keys are mapped to one row.")
    return owners


def _keys_by_row(keys: RowReader, owners: RowReader, unused: int) -> Iterator[list[str]]:
    in_order = MovedRows(keys, owners, ConstantRows(owners.rows, keys.row_type, unused))
    for start, chunk in zip(itertools.count(0, KEY_BATCH), in_order.chunks(KEY_BATCH)):
        numbered = enumerate(chunk.tolist(), start)
        yield [f"unused#{row}" if key == unused else str(key) for row, key in numbered]
