"""`inspect`: what a source holds. It reads no rows unless asked for statistics."""

import functools
import math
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
from embtool.rows.readers import RowReader
from embtool.rows.sharded import OneShard
from embtool.storage.inputs import PathLike
from embtool.tables.table import Table
from embtool.tableset import DiskUse, SetSource

_PIECE_VALUES = 1 << 16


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

    def _add_norms(self, norms: np.ndarray) -> None:
        if not len(norms := norms[np.isfinite(norms)]):
            return
        before = self.mean_norm if self.finite_rows else 0.0
        self.finite_rows += len(norms)
        self.mean_norm = before + float(((norms - before) / self.finite_rows).sum())
        self.zero_rows += len(norms) - int(np.count_nonzero(norms))
        self.min_norm = float(np.fmin(self.min_norm, norms.min()))
        self.max_norm = float(np.fmax(self.max_norm, norms.max()))

    def _add(self, values: np.ndarray) -> None:
        with np.errstate(invalid="ignore", over="ignore"):
            finite = (wide := values.astype(np.float64))[np.isfinite(wide)]
            self.not_finite += values.size - finite.size
            if not finite.size:
                return
            total, mean, variance = self.count + finite.size, finite.mean(), finite.var()
            if self.count:  # Pooled, since a running sum of squares loses the small differences.
                old, new, shift = self.count / total, finite.size / total, mean - self.mean
                variance = old * np.square(self.std) + new * variance + old * new * shift * shift
                mean = self.mean + new * shift
        self.count, self.mean, self.std = total, float(mean), float(np.sqrt(variance))
        self.zeros += finite.size - int(np.count_nonzero(finite))
        self.min = float(np.fmin(self.min, finite.min()))
        self.max = float(np.fmax(self.max, finite.max()))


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
    def add(statistics: Statistics, block: Block, values: list[np.ndarray]) -> None:
        step = max(1, _PIECE_VALUES // values[0][:1].size)
        for start in range(0, len(block), step):
            rows = values[0][start : start + step]
            statistics._add(rows)
            statistics._add_norms(row_norms(rows))

    def held(reader: RowReader, table: Table) -> RowReader:
        if source.layout is None or source.only_shard is None:
            return reader
        return OneShard(reader, source.layout.placement(table), source.only_shard)

    found = {
        name: {array: Statistics() for array in spec.arrays} for name, spec in source.specs.items()
    }
    transfers = [
        Transfer.in_id_order([held(reader, table.spec)], functools.partial(add, found[name][array]))
        for name, table in source.tables.items()
        for array, reader in table.readers.items()
    ]
    move(transfers, replace(run, group=ALONE), "reading", ordered=True)
    return found
