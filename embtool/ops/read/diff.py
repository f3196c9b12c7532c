"""`diff`: comparing two sources row by row, whatever their layouts and formats."""

import math
import threading
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from embtool.engine.move import move
from embtool.engine.plan import Reading, Transfer
from embtool.engine.run import DEFAULT_RUN, Run
from embtool.engine.source import CarriedArray, Source, SourceTable
from embtool.errors import BadInput, listed
from embtool.layout.placement import Block, Placement
from embtool.ops.carried import carried_arrays, readable_carried_arrays
from embtool.ops.move.dtypes import without_slots
from embtool.ops.read.matching import first_other_key, named_like
from embtool.ops.shorthands import PickLike, as_pick
from embtool.ops.sources import ALL, open_source
from embtool.reprs import brief_repr
from embtool.rows.readers import RowReader, pieces
from embtool.storage.inputs import PathLike
from embtool.tables.dtypes import bits, per_row
from embtool.tables.table import Table

_FIRST_IDS = 10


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
    """The result of `diff`, with an entry for each table of either source.

    carried: an entry for each carried array that was compared, or that only one source has.
    carried_left_out: how many carried arrays had their values left out.
    """

    tables: Sequence[TableDifference]
    carried: Sequence[TableDifference] = ()
    carried_left_out: int = 0

    __repr__ = brief_repr

    @property
    def rows_changed(self) -> int:
        return sum(table.rows_changed for table in self.tables)

    @property
    def equal(self) -> bool:
        return not any(
            item.rows_changed or item.mismatches for item in (*self.tables, *self.carried)
        )


def diff(
    a: PathLike,
    b: PathLike,
    *,
    pick: PickLike = ALL,
    atol: float = 0.0,
    rtol: float = 0.0,
    slots: bool = True,
    carried: bool = False,
    run: Run = DEFAULT_RUN,
) -> Difference:
    """Compare tables of the same name. If each source has one table, names do not matter.

    Without a tolerance, values must match bit for bit. With one, `|a - b| <= atol + rtol * |b|`,
    NaN equals NaN, and dtypes may differ. Steps and optimizer settings are not compared.
    With `carried`, the other arrays of checkpoints are compared too, by key.
    """
    pick = as_pick(pick)
    tolerance = Tolerance(atol, rtol)
    run.warn_of_guards("comparing")
    left, right = (open_source(name, pick, everything=True) for name in (a, b))
    run.group.agree("sources", [left.identity, right.identity])
    arrays = [
        (carried_arrays if carried else readable_carried_arrays)(side) for side in (left, right)
    ]
    if not slots:
        left, right = (
            side.with_tables(map(without_slots, side.tables.values())) for side in (left, right)
        )
    right = named_like(left, right)
    comparisons = [
        _of_tables(table, right.tables[name], tolerance)
        for name, table in left.tables.items()
        if name in right.tables
    ]
    tables = _results(comparisons, run)
    tables += _unpaired(left, left.tables, right.tables) + _unpaired(
        right, right.tables, left.tables
    )
    ours, theirs = arrays
    if not carried:
        return Difference(tables, carried_left_out=len(ours.keys() | theirs.keys()))
    both = [key for key in ours if key in theirs]
    others = _results([_of_carried(key, ours[key], theirs[key], tolerance) for key in both], run)
    others += _unpaired(left, ours, theirs) + _unpaired(right, theirs, ours)
    return Difference(tables, others, sum(not ours[key].values for key in both))


def _unpaired(source: Source, own: Iterable[str], others: Container[str]) -> list[TableDifference]:
    names = [name for name in own if name not in others]
    return [TableDifference(name, mismatches=[f"only in {source.name}"]) for name in names]


@dataclass(frozen=True)
class Tolerance:
    """How far a value may lie from another and still count as the same."""

    absolute: float
    relative: float

    def __post_init__(self) -> None:
        if not (self.absolute >= 0 and self.relative >= 0):
            raise BadInput("--atol and --rtol must be 0 or more.")

    @property
    def is_exact(self) -> bool:
        return not (self.absolute or self.relative)

    def differences(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """Which values differ. Without a tolerance, those of one dtype are compared by bits."""
        if left.dtype == right.dtype and self.is_exact:
            return np.not_equal(bits(left), bits(right))
        with np.errstate(invalid="ignore", over="ignore"):
            one, other = left.astype(np.float64), right.astype(np.float64)
            return ~np.isclose(one, other, self.relative, self.absolute, equal_nan=True)


def _of_tables(left: SourceTable, right: SourceTable, tolerance: Tolerance) -> "_Comparison":
    one, other = left.spec, right.spec
    pairs = {
        name: (left.readers[name], right.readers[name])
        for name, row in one.arrays.items()
        if name in other.arrays and other.arrays[name].shape == row.shape
    }
    mismatches = _mismatches(one, other, exact=tolerance.is_exact) + _key_mismatch(left, right)
    return _Comparison(one.name, pairs, mismatches, tolerance)


def _of_carried(
    key: str, left: CarriedArray, right: CarriedArray, tolerance: Tolerance
) -> "_Comparison":
    pairs, mismatches = {}, []
    is_alike = left.values and right.values and _is_complex(left) == _is_complex(right)
    if left.shape != right.shape:
        mismatches.append(f"shapes differ: {list(left.shape)} and {list(right.shape)}")
    elif left.dtype != right.dtype and (tolerance.is_exact or not is_alike):
        mismatches.append(f"dtypes differ: {left.dtype} and {right.dtype}")
    elif left.values and right.values and all(left.shape):
        pairs["values"] = left.values(), right.values()
    return _Comparison(key, pairs, mismatches, tolerance)


def _is_complex(array: CarriedArray) -> bool:
    return array.dtype.startswith("complex")


def _results(comparisons: Sequence["_Comparison"], run: Run) -> list[TableDifference]:
    move([item.transfer for item in comparisons if item.transfer], run, "comparing")
    results = [TableDifference(item.found.name, mismatches=item.mismatches) for item in comparisons]
    for theirs in run.group.collect([vars(item.found) for item in comparisons]):
        for result, part in zip(results, theirs, strict=True):
            result._merge(TableDifference(**part))
    return results


class _Comparison:
    """Compares the rows that pairs of arrays have. Blocks may arrive from several threads."""

    def __init__(
        self,
        name: str,
        pairs: Mapping[str, tuple[RowReader, RowReader]],
        mismatches: list[str],
        tolerance: Tolerance,
    ) -> None:
        self.found, self.mismatches = TableDifference(name), mismatches
        self._arrays, self._tolerance = list(pairs), tolerance
        self._lock = threading.Lock()
        readers = [reader for pair in pairs.values() for reader in pair]
        self.transfer = self._transfer(readers) if readers else None

    def _transfer(self, readers: Sequence[RowReader]) -> Transfer:
        """Rows can be compared in any order, so they follow the shards that all sides share."""
        rows = min(reader.rows for reader in readers)
        shared = Placement(rows, math.gcd(*map(Reading.shards_of, readers)), interleaved=True)
        by_shard = Transfer(readers, self._compare_block, shared)
        return by_shard if by_shard.is_by_shard else replace(by_shard, placement=Placement(rows))

    def _compare_block(self, block: Block, values: list[np.ndarray]) -> None:
        # A carried array may have more axes, or complex numbers, whose two parts are compared.
        matrices = [item.reshape(len(item), -1).view(item.real.dtype) for item in values]
        found, changed = TableDifference(self.found.name), np.zeros(len(block), bool)
        for name, left, right in zip(self._arrays, matrices[::2], matrices[1::2], strict=True):
            for piece in pieces(left):
                rows, largest = self._compare(left[piece], right[piece])
                found.largest_difference = max(found.largest_difference, largest)
                if len(rows):
                    changed[piece][rows] = True
                    found.arrays.append(name)
        if found.arrays:
            ids = block.ids()[changed]
            found.rows_changed, found.first_ids = len(ids), ids[:_FIRST_IDS].tolist()
        with self._lock:
            self.found._merge(found)

    def _compare(self, left: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, float]:
        """Which of these rows differ, and the largest gap between two values."""
        rows = np.arange(len(left))
        if left.dtype == right.dtype:
            unequal = bits(left) != bits(right)
            if not unequal.any():
                return rows[:0], 0.0
            rows = np.flatnonzero(per_row(unequal))
            left, right = left[rows], right[rows]
            if self._tolerance.is_exact:
                return rows, _largest_gap(left, right)
        return rows[per_row(self._tolerance.differences(left, right))], _largest_gap(left, right)


def _largest_gap(left: np.ndarray, right: np.ndarray) -> float:
    with np.errstate(invalid="ignore", over="ignore"):
        gaps = left.astype(np.float64)
        gaps -= right.astype(np.float64, copy=False)
        largest = float(np.abs(gaps, out=gaps).max())
        if not math.isnan(largest):
            return largest
        # A gap is NaN between equal infinities, and where either side is NaN.
        if (np.isnan(left) != np.isnan(right)).any():
            return math.inf
    return float(gaps.max(initial=0, where=~np.isnan(gaps)))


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
    if not (found := first_other_key(left, right)):
        return []
    row, one, other = found
    return [f"keys differ, first at id {row}: {one!r} and {other!r}"]
