"""`inspect`: what a source holds. It reads no rows unless asked for statistics."""

import math
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypedDict

import numpy as np

from embtool.engine.group import ALONE
from embtool.engine.move import move
from embtool.engine.plan import Transfer
from embtool.engine.run import DEFAULT_RUN, Run
from embtool.engine.source import ANY_SHARD, Source
from embtool.layout.layout import Layout
from embtool.layout.placement import Block
from embtool.ops.carried import readable_carried_arrays
from embtool.ops.read.norms import row_norms
from embtool.ops.shorthands import PickLike, as_pick
from embtool.ops.sources import ALL, open_whole, pick_tables
from embtool.reprs import brief_repr
from embtool.rows.readers import RowReader, pieces
from embtool.rows.sharded import OneShard
from embtool.storage.inputs import PathLike
from embtool.tables.table import Table
from embtool.tableset import DiskUse, SetSource


@dataclass
class Statistics:
    """Figures of one array. All but `not_finite` describe its finite values, if it has any.

    zero_rows: how many rows hold nothing but zeros.
    min_norm, max_norm, mean_norm: of the `finite_rows`, whose values are all finite.
    """

    count: int = 0
    not_finite: int = 0
    zeros: int = 0
    min: float = math.nan
    max: float = math.nan
    mean: float = math.nan
    std: float = math.nan
    zero_rows: int = 0
    min_norm: float = math.nan
    max_norm: float = math.nan
    mean_norm: float = math.nan
    finite_rows: int = 0

    def _add(self, other: "Statistics") -> None:
        """Pool another part's figures, since a running sum of squares loses small differences."""
        self.not_finite += other.not_finite
        self.zeros += other.zeros
        self.zero_rows += other.zero_rows
        if other.count and not self.count:
            self.min, self.max, self.mean, self.std = other.min, other.max, other.mean, other.std
        elif other.count:
            total, shift = self.count + other.count, other.mean - self.mean
            old, new = self.count / total, other.count / total
            spread = old * self.std * self.std + new * other.std * other.std
            self.mean += new * shift
            self.std = math.sqrt(spread + old * new * shift * shift)
            self.min, self.max = min(self.min, other.min), max(self.max, other.max)
        self.count += other.count
        if other.finite_rows and not self.finite_rows:
            self.min_norm, self.max_norm = other.min_norm, other.max_norm
            self.mean_norm = other.mean_norm
        elif other.finite_rows:
            new = other.finite_rows / (self.finite_rows + other.finite_rows)
            self.mean_norm += new * (other.mean_norm - self.mean_norm)
            self.min_norm = min(self.min_norm, other.min_norm)
            self.max_norm = max(self.max_norm, other.max_norm)
        self.finite_rows += other.finite_rows


def _statistics_of(rows: np.ndarray) -> Statistics:
    found = Statistics()
    with np.errstate(invalid="ignore", over="ignore"):
        wide = rows.astype(np.float64)
        norms = row_norms(rows, wide)
        # NumPy compares float32 faster than float64, and 16-bit floats far more slowly.
        values = rows if rows.dtype == np.float32 else wide
        if not np.isfinite(norms.max()):
            norms = norms[np.isfinite(norms)]
            values = wide = wide[np.isfinite(wide)]
        found.count, found.not_finite = values.size, rows.size - values.size
        if len(norms):
            found.finite_rows = len(norms)
            found.min_norm, found.max_norm = float(norms.min()), float(norms.max())
            found.mean_norm = float((norms / len(norms)).sum())
            found.zero_rows = 0 if found.min_norm else int(np.count_nonzero(norms == 0))
        if values.size:
            found.min, found.max = float(values.min()), float(values.max())
            found.zeros = int(np.count_nonzero(values == 0))
            found.mean = float(wide.sum()) / wide.size
            wide -= found.mean
            found.std = math.sqrt(np.square(wide, out=wide).sum() / wide.size)
    return found


class _Tally:
    """An array's statistics. Blocks come from several threads, and are pooled in order of id."""

    def __init__(self) -> None:
        self.total = Statistics()
        self._next_id = 0
        self._waiting: dict[int, tuple[int, Statistics]] = {}  # By first id: rows and figures.
        self._lock = threading.Lock()

    def add(self, block: Block, values: list[np.ndarray]) -> None:
        found = Statistics()
        for piece in pieces(values[0]):
            found._add(_statistics_of(values[0][piece]))
        with self._lock:
            self._waiting[block.start] = len(block), found
            while self._next_id in self._waiting:
                rows, found = self._waiting.pop(self._next_id)
                self.total._add(found)
                self._next_id += rows


class CarriedSummary(TypedDict):
    key: str
    shape: tuple[int, ...]
    dtype: str


@dataclass(frozen=True)
class Inspection:
    """A source's tables and layout. `statistics` is by table and array, if it was asked for.

    carried: the other arrays of the checkpoint that it is, or that it was loaded from.
    shard: for one shard's file, which shard it holds. `statistics` are then of its rows alone.
    """

    name: str
    format: str
    version: int | None
    layout: Layout
    tables: Mapping[str, Table]
    keyed: frozenset[str]
    statistics: Mapping[str, Mapping[str, Statistics]] = field(default_factory=dict)
    disk: DiskUse | None = None
    carried: Sequence[CarriedSummary] = ()
    shard: int | None = None

    __repr__ = brief_repr

    def shard_rows(self, table: str) -> list[int]:
        """Count a table's rows in each shard."""
        placement = self.layout.placement(self.tables[table])
        return placement.shard_rows(np.arange(self.layout.shards)).tolist()


def inspect(
    source: PathLike, *, pick: PickLike = ALL, stats: bool = False, run: Run = DEFAULT_RUN
) -> Inspection:
    """Describe a source. With `stats`, stream all of its values too."""
    pick = as_pick(pick)
    run.warn_of_guards("inspecting")
    (opened,) = pick_tables(open_whole([source], pick, ANY_SHARD), pick, everything=True)
    return Inspection(
        opened.name,
        opened.format,
        opened.version,
        opened.layout or Layout(),
        opened.specs,
        frozenset(name for name, table in opened.tables.items() if table.keys),
        _statistics(opened, run) if stats else {},
        opened.snapshot.disk_use() if isinstance(opened, SetSource) else None,
        [
            CarriedSummary(key=key, shape=array.shape, dtype=array.dtype)
            for key, array in readable_carried_arrays(opened).items()
        ],
        opened.only_shard,
    )


def _statistics(source: Source, run: Run) -> dict[str, dict[str, Statistics]]:
    def held(reader: RowReader, table: Table) -> RowReader:
        if source.layout is None or source.only_shard is None:
            return reader
        return OneShard(reader, source.layout.placement(table), source.only_shard)

    tallies = {
        name: {array: _Tally() for array in spec.arrays} for name, spec in source.specs.items()
    }
    transfers = [
        Transfer.in_id_order([held(reader, table.spec)], tallies[name][array].add)
        for name, table in source.tables.items()
        for array, reader in table.readers.items()
    ]
    move(transfers, replace(run, group=ALONE), "reading")
    return {
        name: {array: tally.total for array, tally in own.items()} for name, own in tallies.items()
    }
