"""How the ids in a log's column name rows of a table."""

import itertools
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, Self, TypeVar

import numpy as np

from embtool.engine.source import Source, SourceTable, ids_for_keys
from embtool.errors import BadInput, log, unknown
from embtool.fdo.logs.batches import Bags
from embtool.fdo.logs.fingerprints import fingerprints
from embtool.tables.ids import checked_ids
from embtool.tables.table import Table
from embtool.units import counted

ID_FORMATS = ("int", "hex", "hash", "key")
Where = Callable[[int], str]  # Names a sample's file, and its line or row.
_ENTRY_BYTES = 100  # What a dictionary takes beside a key: its id, and its slot while it grows.


class _Items(Protocol):
    """The items of a column's lists, back to back: a list, or a NumPy or Arrow array."""

    def __len__(self) -> int: ...

    def __getitem__(self, part: slice, /) -> Self: ...


Items = TypeVar("Items", bound=_Items)
T = TypeVar("T")


@dataclass(frozen=True)
class IdOptions:
    """How the logs write their ids.

    separator: between the ids of a cell, in place of the usual ones. Empty: there are no lists.
    padding: an id that stands for none.
    """

    id_format: str = "int"
    separator: str | None = None
    padding: str | None = None

    def __post_init__(self) -> None:
        if self.id_format not in ID_FORMATS:
            raise unknown("--id-format", self.id_format, ID_FORMATS)


class KeyFinder:
    """Finds rows by key. Keys are held while they fit in `memory`, and otherwise read each time."""

    def __init__(self, source: Source, memory: int) -> None:
        self._source, self._memory = source, memory
        self._held: dict[str, dict[str, int] | None] = {}

    def prepare(self, name: str) -> None:
        if name not in self._held:
            self._held[name] = self._read(self._source.tables[name])

    def _read(self, table: SourceTable) -> dict[str, int] | None:
        if table.keys is None:
            raise BadInput(
                f"{self._source.name}: table {table.spec.name!r} has no keys. "
                "Choose another --id-format."
            )
        ids: dict[str, int] = {}
        size = table.spec.rows * _ENTRY_BYTES
        batches, rows = table.keys(), itertools.count()
        for keys in batches:
            size += sum(map(sys.getsizeof, keys))
            if size > self._memory:
                return None
            ids.update(zip(keys, rows, strict=False))
        self._memory -= size
        return ids

    def ids(self, name: str, keys: list[str], where: str) -> list[int]:
        if (held := self._held[name]) is None:
            return ids_for_keys(self._source.tables[name], keys, where)
        try:
            return [held[key] for key in keys]
        except KeyError as error:
            raise BadInput(f"{where}: table {name!r} has no key {error}.") from None


class Column:
    """A log's column, and the table that it looks up."""

    def __init__(self, name: str, table: Table, options: IdOptions, keys: KeyFinder) -> None:
        self.name, self.table, self.id_format = name, table, options.id_format
        self.separator, self.padding = options.separator, options.padding
        self.is_numeric = self.id_format in ("int", "hex")
        self._keys = keys
        self.missing = 0, ""  # How many items of lists were left out, and where the first was.
        if self.id_format == "key":
            keys.prepare(table.name)

    def place(self, where: Where, sample: int) -> str:
        return f"{where(sample)}, column {self.name!r}"

    def bags_of_numbers(
        self, numbers: np.ndarray, lengths: np.ndarray, where: Where, *, in_lists: bool
    ) -> Bags:
        """Sample i has `lengths[i]` of the numbers. NaN is no id."""
        absent = np.isnan(numbers) if numbers.dtype.kind == "f" else np.zeros(len(numbers), bool)
        if in_lists:
            self.count_missing(absent, lengths, where)
        if self.padding is not None and re.fullmatch(r"-?[0-9]{1,20}", self.padding):
            absent |= numbers == int(self.padding)
        if absent.any():
            numbers, lengths = numbers[~absent], lengths_without(absent, lengths)
        return Bags.of(self.converted(numbers, lengths, where, self._ids_of_numbers), lengths)

    def converted(
        self, items: Items, lengths: np.ndarray, where: Where, convert: Callable[[Items, str], T]
    ) -> T:
        """Convert all the items at once. Only if that fails is the first bad one looked for."""
        try:
            return convert(items, "")
        except BadInput:
            bad = _first_bad(items, convert)
            convert(items[bad : bad + 1], self.place(where, _sample_of(bad, lengths)))
            raise

    def _ids_of_numbers(self, numbers: np.ndarray, where: str) -> np.ndarray:
        if self.id_format == "int" or not len(numbers):
            return checked_ids(numbers, self.table, where)
        if numbers.dtype.kind == "f":
            raise BadInput(
                f"{where}: {numbers[0]} is not an id: {self.id_format} ids cannot be read from "
                f"{numbers.dtype.name}. Save them as integers or as text."
            )
        if self.id_format == "hex":
            return (numbers.astype(f"{numbers.dtype.kind}8") % self.table.rows).astype(np.int64)
        return self.ids_of_words([b"%d" % number for number in numbers.tolist()], where)

    def ids_of_words(self, words: Sequence[bytes], where: str) -> np.ndarray:
        """The rows under `hash` or `key`. A word need not be UTF-8."""
        if self.id_format == "key":
            keys = [word.decode(errors="surrogateescape") for word in words]
            return np.array(self._keys.ids(self.table.name, keys, where), np.int64)
        return (fingerprints(words) % self.table.rows).astype(np.int64)

    def count_missing(self, missing: np.ndarray, lengths: np.ndarray, where: Where) -> None:
        """Take note of the items of lists that are null, NaN or empty."""
        if self.padding != "" and missing.any():
            count, first = self.missing
            first = first or where(_sample_of(int(missing.argmax()), lengths))
            self.missing = count + int(missing.sum()), first

    def warn_of_missing(self) -> None:
        count, first = self.missing
        if count:
            log.warning(
                f"column {self.name!r}: left out {counted(count, 'null, NaN or empty id')} "
                f"in its lists, the first at {first}. If they only fill short lists, "
                "pass --padding=''"
            )


def _sample_of(item: int, lengths: np.ndarray) -> int:
    return int(np.searchsorted(lengths.cumsum(), item, side="right"))


def lengths_without(absent: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """How long the lists are without the items that are marked."""
    return lengths - np.diff(np.searchsorted(np.flatnonzero(absent), lengths.cumsum()), prepend=0)


def _first_bad(items: Items, convert: Callable[[Items, str], object]) -> int:
    low, high = 0, len(items)
    while high - low > 1:
        middle = (low + high) // 2
        try:
            convert(items[low:middle], "")
            low = middle
        except BadInput:
            high = middle
    return low
