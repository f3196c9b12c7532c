"""Observations with the fields of TensorFlow's `StoreMinibatchStatisticsInFdo` op."""

import array
import contextlib
import operator
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np

from embtool.containers.spelling import parse_integer
from embtool.errors import BadInput, BrokenSource, listed, unknown
from embtool.fdo.counting.tally import most_places
from embtool.fdo.counting.trials import aligned
from embtool.fdo.statistics.scans import Scan, Setup
from embtool.layout.layout import Layout
from embtool.layout.stacking import rotated_stack
from embtool.tables.bounds import EXACT_FLOATS, INT32_MAX, INT64_MAX, MAX_SHARDS
from embtool.tables.statistics import Sheet
from embtool.tables.table import Table

KIND = "records"
_ROWS_AT_ONCE = 1 << 12
_DEMANDS = ("max_ids", "max_uniques")
_SIZES = ("sample_count", "num_replica", "feature_width", "num_sc_per_chip")
_TEXTS = ("program_key", "table_name", "mini_batch_splits")
_NOT_STORABLE = re.compile("[\0\ud800-\udfff]")  # HDF5 holds UTF-8 without NULs.


@dataclass(frozen=True, kw_only=True)
class FdoRecord:
    """One minibatch's demand on a table or stack. `sample_count` is that of one chip."""

    program_key: str
    table_name: str
    max_ids: int
    max_uniques: int
    sample_count: int
    num_replica: int
    feature_width: int
    num_sc_per_chip: int
    mini_batch_splits: str = ""

    def __post_init__(self) -> None:
        where = f"table {self.table_name!r}"
        for name in _TEXTS:
            text = getattr(self, name)
            if not isinstance(text, str) or _NOT_STORABLE.search(text):
                raise BadInput(f"{where}: {name} must be text, not {text!r}.")
        for name in _DEMANDS + _SIZES:
            low, high = (0, INT32_MAX) if name in _DEMANDS else (1, INT64_MAX)
            value = getattr(self, name)
            is_integer = isinstance(value, int | np.integer) and not isinstance(value, bool)
            if not is_integer or not low <= value <= high:
                raise BadInput(
                    f"{where}: {name} must be an integer from {low} to {high}, not {value!r}."
                )
        if not self.program_key:
            raise BadInput(f"{where}: program_key must not be empty.")
        if int(self.num_replica) * int(self.num_sc_per_chip) > MAX_SHARDS:
            raise BadInput(f"{where}: no slice has more than {MAX_SHARDS:,} SparseCores.")
        if self.sample_count % self.num_sc_per_chip:
            raise BadInput(
                f"{where}: sample_count {self.sample_count} is not divisible by "
                f"num_sc_per_chip {self.num_sc_per_chip}."
            )


FIELDS = tuple(item.name for item in fields(FdoRecord))
REQUIRED = tuple(name for name in FIELDS if name != "mini_batch_splits")
Row = tuple[Any, ...]  # The values of a record, in the order of `FIELDS`.


def record_from_json(given: Mapping[str, object]) -> FdoRecord:
    """Check the fields of a record, as JSON or the command line gives them."""
    if extra := [name for name in given if name not in FIELDS]:
        raise unknown("field", extra[0], FIELDS)
    if missing := [name for name in REQUIRED if name not in given]:
        raise BadInput(f"a record needs {listed(missing)}.")
    values: dict[str, Any] = dict(given)  # `FdoRecord` checks their types.
    if isinstance(key := values["program_key"], list) and key:
        values["program_key"] = key[0]  # The op takes a vector, and reads its first element.
    values |= {name: _as_integer(values[name]) for name in _DEMANDS + _SIZES}
    splits = values.get("mini_batch_splits")
    if splits is None:  # How pandas writes an empty cell.
        values["mini_batch_splits"] = ""
    elif not isinstance(splits, str) and type(mask := _as_integer(splits)) is int:
        values["mini_batch_splits"] = str(mask)
    return FdoRecord(**values)


def _as_integer(value: object) -> object:
    """Read 8 from `8.0` or `"8"`, as spreadsheets and pandas write it. Other values stay."""
    if type(value) is float and value.is_integer() and abs(value) < EXACT_FLOATS:
        return int(value)
    if isinstance(value, str):
        with contextlib.suppress(BadInput):
            return parse_integer(value, "")
    return value


def to_sheet(records: Sequence[FdoRecord]) -> Sheet:
    columns = {
        name: np.array(
            [getattr(item, name) for item in records], object if name in _TEXTS else "<i8"
        )
        for name in FIELDS
    }
    return Sheet(KIND, {}, columns)


def from_sheets(sheets: Iterable[Sheet]) -> list[FdoRecord]:
    """Make an object of every record. `rows_of` and `Demands` need far less memory."""
    return [from_row(row) for sheet in sheets for row in rows_of(sheet)]


def from_row(row: Row) -> FdoRecord:
    return FdoRecord(**dict(zip(FIELDS, row, strict=True)))


def rows_of(sheet: Sheet) -> Iterator[Row]:
    """Yield the sheet's records, if it is one of records."""
    if sheet.kind != KIND:
        return
    count = np.size(sheet.columns.get("max_ids", ()))
    for name in FIELDS:
        column, kinds = sheet.columns.get(name), "OU" if name in _TEXTS else "iu"
        if column is None or column.dtype.kind not in kinds or column.shape != (count,):
            raise BrokenSource(f"stored FDO records have no valid {name} for each record.")
    for start in range(0, count, _ROWS_AT_ONCE):
        parts = (sheet.columns[name][start : start + _ROWS_AT_ONCE].tolist() for name in FIELDS)
        yield from zip(*parts, strict=True)


class Series(NamedTuple):
    """What records must have in common to count as the batches of one scan."""

    program_key: str
    table_name: str
    sample_count: int
    num_replica: int
    num_sc_per_chip: int

    @property
    def shards(self) -> int:
        return self.num_replica * self.num_sc_per_chip


# Gives a row's values in the order of `Series`, as a plain tuple that equals the `Series`.
series_of = operator.itemgetter(*map(FIELDS.index, Series._fields))
_demands_of = operator.itemgetter(*map(FIELDS.index, _DEMANDS))


class Demands:
    """The `max_ids` and `max_uniques` of records, by series. A record takes 8 bytes."""

    def __init__(self) -> None:
        self._pairs: dict[Series, array.array[int]] = {}

    def add(self, sheet: Sheet) -> None:
        for row in rows_of(sheet):
            series, (ids, uniques) = series_of(row), _demands_of(row)
            in_range = 0 <= ids <= INT32_MAX and 0 <= uniques <= INT32_MAX
            if series not in self._pairs or not in_range:
                from_row(row)  # It refuses bad values, which a file from elsewhere may hold.
                self._pairs[Series(*series)] = array.array("i")
            self._pairs[series].extend((ids, uniques))

    def scans(self, layout: Layout, tables: Mapping[str, Table]) -> dict[Series, Scan]:
        """Make a scan of each series, with a batch for each record."""
        stacks = {stack.name: stack for stack in layout.stacks}
        scans = {}
        for series, pairs in self._pairs.items():
            name, shards, per_chip = series.table_name, series.shards, series.num_sc_per_chip
            members = stacks[name].tables if name in stacks else (name,)
            # A stack's samples are those of all its features.
            features = sum(len(tables[t].features) or 1 for t in members if t in tables) or 1
            setup = Setup(
                topology=None,
                shards=shards,
                sparsecores_per_device=per_chip,
                hosts=1,
                batch_size=max(1, series.sample_count * series.num_replica // features),
                stack=name,
                tables=members,
                rotations=rotated_stack(name, members, shards, per_chip).rotations,
            )
            ids, uniques = np.array(pairs, np.int64).reshape(-1, 2).T
            # A record has no buffer size, so every partition is taken to be as full as the fullest.
            scans[series] = Scan(
                setup=setup,
                program_key=series.program_key,
                origin="record",
                flavor="tf",
                max_ids=ids,
                max_uniques=uniques,
                buffer_size=aligned(ids) * shards,
                split_buffer_size=most_places(ids, np.maximum(uniques, 1)) * shards,
            )
        return scans
