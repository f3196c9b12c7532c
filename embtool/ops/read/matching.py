"""Which tables, and which of their rows, are the same ones in two sources."""

import itertools
from dataclasses import dataclass

import xxhash

from embtool.engine.source import Keys, Source, SourceTable
from embtool.errors import BadInput, log
from embtool.ops.sources import only_table
from embtool.rows.readers import RowReader
from embtool.rows.sorting.key_lists import KeyList


def named_like(source: Source, other: Source) -> Source:
    """If each has one table, give that of `other` the name of that of `source`."""
    if len(source.tables) == len(other.tables) == 1:
        return other.with_tables([only_table(other).with_spec(name=only_table(source).spec.name)])
    return other


@dataclass(frozen=True)
class Counterparts:
    """Where a table's rows are in another table.

    count: how many of them are there.
    origins: each row's id there, or `NO_ROW`. None if the first `count` rows have the same ids.
    """

    count: int
    origins: RowReader | None = None


def counterparts(table: SourceTable, other: SourceTable, other_name: str) -> Counterparts:
    """Match rows by key if both tables have keys, and otherwise by id."""
    name = table.spec.name
    if table.spec.dim != other.spec.dim:
        raise BadInput(
            f"table {name!r} has {table.spec.dim} values a row, but {other.spec.dim} in "
            f"{other_name}. Is it the same table?"
        )
    if not (table.keys and other.keys):
        if table.keys or other.keys:
            log.warning(
                f"table {name!r} has keys {'here but not' if table.keys else 'only'} in "
                f"{other_name}, so rows are matched by id. That is wrong if a remap lies between"
            )
        return Counterparts(min(table.spec.rows, other.spec.rows))
    ours = distinct_keys(table.keys, f"table {name!r}")
    theirs = distinct_keys(other.keys, f"{other_name}: table {name!r}")
    if ours.digest == theirs.digest:
        return Counterparts(len(ours))
    origins, count = ours.origins_in(theirs)
    return Counterparts(count, origins)


def first_other_key(one: SourceTable, other: SourceTable) -> tuple[int, str, str] | None:
    """The lowest id that has a different key in each table, with those two keys."""
    if not (one.keys and other.keys):
        return None
    both = (itertools.chain.from_iterable(keys()) for keys in (one.keys, other.keys))
    for row, (key, other_key) in enumerate(zip(*both, strict=False)):
        if key != other_key:
            return row, key, other_key
    return None


def check_same_keys(theirs: SourceTable, ours: SourceTable, where: str, root: object) -> None:
    """For rows that pair by id, which would mix up two vocabularies."""
    if found := first_other_key(theirs, ours):
        row, other, own = found
        raise BadInput(
            f"{where}: id {row} has the key {other!r}, but {own!r} in {root}. "
            "Bring them into one order with remap first."
        )


def distinct_keys(keys: Keys, where: str) -> KeyList:
    """A table's keys, ready to be matched. A key that names two rows is refused."""
    found = KeyList(keys())
    if repeat := found.first_repeat():
        key, first, second = repeat
        raise BadInput(f"{where}: rows {first} and {second} both have the key {key!r}.")
    return found


def hash_of_keys(keys: Keys) -> str:
    """The `digest` that a `KeyList` of them would have, without taking its scratch space."""
    digest = xxhash.xxh3_128()
    for batch in keys():
        digest.update(b"".join(map(xxhash.xxh3_128_digest, map(str.encode, batch))))
    return digest.hexdigest()
