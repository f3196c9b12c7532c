"""`diff`: comparing two sources row by row, whatever their layouts and formats."""

import itertools
import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from embtool.engine.move import move
from embtool.engine.plan import Transfer
from embtool.engine.run import DEFAULT_RUN, Run
from embtool.engine.source import Source, SourceTable
from embtool.errors import BadInput, listed
from embtool.layout.placement import Block, Placement
from embtool.ops.move.dtypes import without_slots
from embtool.ops.sources import ALL, Pick, only_table, open_source
from embtool.storage.inputs import PathLike
from embtool.tables.dtypes import bits, per_row
from embtool.tables.table import Table

_FIRST_IDS = 10
_PIECE_BYTES = 1 << 20


@dataclass
class TableDifference:
    """How one table differs. `mismatches` are of shapes, dtypes, slots or keys.

    `largest_difference` is infinite where only one side is finite.
    """

    name: str
    rows_changed: int = 0
    largest_difference: float = 0.0
    first_ids: list[int] = field(default_factory=list)
    arrays: list[str] = field(default_factory=list)
    mismatches: list[str] = field(default_factory=list)

    def _merge(self, other: "TableDifference") -> None:
        self.rows_changed += other.rows_changed
        self.largest_difference = max(self.largest_difference, other.largest_difference)
        self.first_ids = sorted(self.first_ids + other.first_ids)[:_FIRST_IDS]
        self.arrays = sorted({*self.arrays, *other.arrays})


@dataclass(frozen=True)
class Difference:
    """The result of `diff`, with an entry for each table of either source."""

    tables: Sequence[TableDifference]

    @property
    def rows_changed(self) -> int:
        return sum(table.rows_changed for table in self.tables)

    @property
    def equal(self) -> bool:
        return not any(table.rows_changed or table.mismatches for table in self.tables)


def diff(
    a: PathLike,
    b: PathLike,
    *,
    pick: Pick = ALL,
    atol: float = 0.0,
    rtol: float = 0.0,
    slots: bool = True,
    run: Run = DEFAULT_RUN,
) -> Difference:
    """Compare tables of the same name. If each source has one table, names do not matter.

    Without a tolerance, values must match bit for bit. With one, `|a - b| <= atol + rtol * |b|`,
    NaN equals NaN, and dtypes may differ. Steps and optimizer settings are not compared.
    """
    if not (atol >= 0 and rtol >= 0):
        raise BadInput("--atol and --rtol must be 0 or more.")
    run.warn_of_guards("comparing")
    left, right = (open_source(name, pick, everything=True) for name in (a, b))
    run.group.agree("sources", [left.identity, right.identity])
    if not slots:
        left, right = (
            side.with_tables(map(without_slots, side.tables.values())) for side in (left, right)
        )
    if len(left.tables) == len(right.tables) == 1:
        right = right.with_tables([only_table(right).with_spec(name=only_table(left).spec.name)])
    both = [name for name in left.tables if name in right.tables]
    comparisons = [_Comparison(left.tables[name], right.tables[name], atol, rtol) for name in both]
    move([item.transfer for item in comparisons if item.transfer], run, "comparing")
    results = [TableDifference(item.found.name, mismatches=item.mismatches) for item in comparisons]
    for theirs in run.group.collect([vars(item.found) for item in comparisons]):
        for result, part in zip(results, theirs, strict=True):
            result._merge(TableDifference(**part))
    return Difference(results + _unpaired(left, right) + _unpaired(right, left))


def _unpaired(source: Source, other: Source) -> list[TableDifference]:
    names = [name for name in source.tables if name not in other.tables]
    return [TableDifference(name, mismatches=[f"only in {source.name}"]) for name in names]


class _Comparison:
    """Compares the rows that two tables both have. Blocks may arrive from several threads."""

    def __init__(self, left: SourceTable, right: SourceTable, atol: float, rtol: float) -> None:
        self.found = TableDifference(left.spec.name)
        self._atol, self._rtol = atol, rtol
        self._lock = threading.Lock()
        one, other = left.spec, right.spec
        self._arrays = [
            name
            for name, row in one.arrays.items()
            if name in other.arrays and other.arrays[name].shape == row.shape
        ]
        self.mismatches = _mismatches(one, other, exact=not (atol or rtol))
        self.mismatches += _key_mismatch(left, right)
        readers = [side.readers[name] for name in self._arrays for side in (left, right)]
        common = Placement(min(one.rows, other.rows))
        self.transfer = Transfer(readers, self._compare_block, common) if readers else None

    def _compare_block(self, block: Block, values: list[np.ndarray]) -> None:
        step = max(1, _PIECE_BYTES // values[0][:1].nbytes)
        for start in range(0, len(block), step):
            pieces = [item[start : start + step] for item in values]
            found = self._compare(block.start + start, pieces)
            with self._lock:
                self.found._merge(found)

    def _compare(self, first_id: int, values: list[np.ndarray]) -> TableDifference:
        found, changed = TableDifference(self.found.name), np.zeros(len(values[0]), bool)
        for name, left, right in zip(self._arrays, values[::2], values[1::2], strict=True):
            same_dtype = left.dtype == right.dtype
            if same_dtype and np.array_equal(bits(left), bits(right)):
                continue
            with np.errstate(invalid="ignore", over="ignore"):
                one, other = left.astype(np.float64), right.astype(np.float64)
                gaps = np.abs(one - other)
                differs = ~np.isclose(one, other, self._rtol, self._atol, equal_nan=True)
            gaps = np.where(np.isnan(gaps), np.where(differs, math.inf, 0), gaps)
            if same_dtype and not (self._atol or self._rtol):
                differs = bits(left) != bits(right)
            found.largest_difference = max(found.largest_difference, float(gaps.max()))
            if differs.any():
                found.arrays.append(name)
            changed |= per_row(differs)
        ids = np.flatnonzero(changed)
        found.rows_changed, found.first_ids = len(ids), (first_id + ids[:_FIRST_IDS]).tolist()
        return found


def _mismatches(one: Table, other: Table, *, exact: bool) -> list[str]:
    found = []
    if (one.rows, one.dim) != (other.rows, other.dim):
        found.append(f"shapes differ: {one.rows} x {one.dim} and {other.rows} x {other.dim}")
    if set(one.slots) != set(other.slots):
        found.append(
            f"slots differ: {listed(one.slots) or 'none'} and {listed(other.slots) or 'none'}"
        )
    for name, left in one.arrays.items():
        right = other.arrays.get(name, left)  # A slot that is missing has been reported above.
        if len(left.shape) != len(right.shape):
            found.append(f"{name} has one number a row on one side only")
        elif exact and left.dtype != right.dtype:
            found.append(f"dtypes of {name} differ: {left.dtype.name} and {right.dtype.name}")
    return found


def _key_mismatch(left: SourceTable, right: SourceTable) -> list[str]:
    if not (left.keys and right.keys):
        return []
    left_keys = itertools.chain.from_iterable(left.keys())
    right_keys = itertools.chain.from_iterable(right.keys())
    for row, (one, other) in enumerate(zip(left_keys, right_keys, strict=False)):
        if one != other:
            return [f"keys differ, first at id {row}: {one!r} and {other!r}"]
    return []
