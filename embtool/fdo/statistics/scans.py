"""The stored form of a scan: what one stack demanded of one slice, batch by batch.

A partition is the ids that one SparseCore (the sender) has for one shard in one batch.
"""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from embtool.errors import BadInput, BrokenSource
from embtool.layout.layout import Layout, Limits, Stack
from embtool.layout.slices import Slice
from embtool.reprs import brief_repr
from embtool.tables.bounds import INT32_MAX
from embtool.tables.statistics import Sheet
from embtool.units import ceil_div

KIND = "scan"
GRID_SIDE = 256
# These are stored as the sheet's additions, so that earlier versions can read the rest.
_ADDED_VALUES = ("features", "largest_hot_error", "recorded")
_ADDED_COLUMNS = ("dropped_by_recorded", "hottest_errors", "hottest_shard_by_table")


def grid_step(shards: int) -> int:
    """How many senders, and how many shards, share a cell of a scan's grids."""
    return ceil_div(shards, GRID_SIDE)


@dataclass(frozen=True)
class Trial:
    """The limits that batches were tried under. None is no limit. The buffer is a device's."""

    max_ids: int | None = None
    max_uniques: int | None = None
    buffer_size: int | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None and not 1 <= value <= INT32_MAX:
                flag = "--" + name.replace("_", "-")
                raise BadInput(f"{flag} must be from 1 to {INT32_MAX}, not {value}.")

    @classmethod
    def of(cls, limits: Limits | None) -> "Trial":
        """A checkpoint has 0 for a limit that it does not record."""
        return cls(limits.max_ids or None, limits.max_uniques or None) if limits else cls()

    def __bool__(self) -> bool:
        return self != Trial()


@dataclass(frozen=True, kw_only=True)
class Setup:
    """The slice and stack that a scan counted, as it is stored. Records name no topology."""

    topology: str | None
    shards: int
    sparsecores_per_device: int
    hosts: int
    batch_size: int | None
    stack: str
    tables: tuple[str, ...]
    rotations: tuple[int, ...]

    @classmethod
    def of(cls, layout: Layout, stack: Stack) -> "Setup":
        assert layout.sparsecores_per_device
        return cls(
            topology=layout.topology,
            shards=layout.shards,
            sparsecores_per_device=layout.sparsecores_per_device,
            hosts=layout.hosts,
            batch_size=layout.batch_size,
            stack=stack.name,
            tables=stack.tables,
            rotations=tuple(rotation % layout.shards for rotation in stack.rotations),
        )

    def without_hosts(self) -> dict[str, Any]:
        """The fields that `FdoLimits` repeats."""
        return {name: value for name, value in vars(self).items() if name != "hosts"}

    @property
    def slice(self) -> Slice:
        return Slice(self.topology, self.shards, self.sparsecores_per_device, self.batch_size)

    @property
    def slice_name(self) -> str:
        return self.slice.name


def _unknown() -> np.ndarray:
    return np.zeros(0, np.int64)


@dataclass(frozen=True, kw_only=True, eq=False)
class Scan:
    """One stack's demand. An array is empty if its `origin` (scan, import, record) lacks it.

    By batch:
      max_ids, max_uniques: the most ids, and distinct ids, in a partition.
      buffer_size: the most places that a sender fills without minibatching.
      split_buffer_size: the most that it can fill, however the batch is split.
      ids: the ids in the batch, repeats included.
      dropped, dropped_with_minibatching, minibatches: the outcome under `trial`.
      dropped_by_recorded: the ids dropped under `recorded`, the limits that the source had.
      splits: the cuts that this stack asks for, as TensorFlow's bit mask.
    By SparseCore:
      shard_ids, shard_uniques, shard_senders: a shard's largest partition, and who sent it.
      shard_totals: the ids that a shard received in all.
      sender_buffers: a sender's largest `buffer_size`.
    Grids `[sender, shard]`, with `grid_step(shards)` of each to a cell:
      loads: the ids sent in all. peak_ids, peak_uniques: the largest partition.
    Histograms:
      partitions_by_ids, partitions_by_uniques: how many partitions had each size.
    hottest: rows of shard, index into `setup.tables`, id and count; each shard's hottest first.
    hottest_errors: how far each of those counts may fall short. None is too high.
    largest_hot_error: how far the count of any id, listed or not, may have fallen short.
    hottest_shard_by_table: each table's part of the largest of `shard_totals`.
    """

    setup: Setup
    program_key: str
    origin: str = "scan"
    flavor: str = "jax"
    trial: Trial = field(default_factory=Trial)
    samples: int | None = None
    features: int | None = None  # The log's columns that looked the stack up.
    hottest_is_exact: bool = True
    largest_hot_error: int | None = None
    recorded: Limits | None = None

    max_ids: np.ndarray
    max_uniques: np.ndarray
    buffer_size: np.ndarray
    split_buffer_size: np.ndarray
    ids: np.ndarray = field(default_factory=_unknown)
    dropped: np.ndarray = field(default_factory=_unknown)
    dropped_with_minibatching: np.ndarray = field(default_factory=_unknown)
    dropped_by_recorded: np.ndarray = field(default_factory=_unknown)
    minibatches: np.ndarray = field(default_factory=_unknown)
    splits: np.ndarray = field(default_factory=_unknown)

    shard_ids: np.ndarray = field(default_factory=_unknown)
    shard_uniques: np.ndarray = field(default_factory=_unknown)
    shard_senders: np.ndarray = field(default_factory=_unknown)
    shard_totals: np.ndarray = field(default_factory=_unknown)
    sender_buffers: np.ndarray = field(default_factory=_unknown)

    loads: np.ndarray = field(default_factory=_unknown)
    peak_ids: np.ndarray = field(default_factory=_unknown)
    peak_uniques: np.ndarray = field(default_factory=_unknown)

    partitions_by_ids: np.ndarray = field(default_factory=_unknown)
    partitions_by_uniques: np.ndarray = field(default_factory=_unknown)
    hottest: np.ndarray = field(default_factory=_unknown)
    hottest_errors: np.ndarray = field(default_factory=_unknown)
    hottest_shard_by_table: np.ndarray = field(default_factory=_unknown)

    __repr__ = brief_repr

    @property
    def batches(self) -> int:
        return len(self.max_ids)

    def over(self, limits: Trial) -> np.ndarray:
        """Mark the batches in which a partition exceeds a limit."""
        too_many = self.max_ids > (limits.max_ids or INT32_MAX)
        return too_many | (self.max_uniques > (limits.max_uniques or INT32_MAX))


def to_sheet(scan: Scan) -> Sheet:
    columns = {name: value for name, value in vars(scan).items() if isinstance(value, np.ndarray)}
    about = {name: value for name, value in vars(scan).items() if name not in columns}
    setup = scan.setup
    about["setup"] = asdict(setup) | {"tables": [*setup.tables], "rotations": [*setup.rotations]}
    about["trial"] = asdict(scan.trial)
    about["recorded"] = scan.recorded and asdict(scan.recorded)
    additions = {name: about.pop(name) for name in _ADDED_VALUES}
    additions |= {name: columns.pop(name).tolist() for name in _ADDED_COLUMNS}
    known = {name: value for name, value in columns.items() if value.size}
    return Sheet(KIND, about, known, additions)


def from_sheets(sheets: Iterable[Sheet]) -> list[Scan]:
    """Return the scans among these sheets, oldest first."""
    return [_from_sheet(sheet) for sheet in sheets if sheet.kind == KIND]


def _from_sheet(sheet: Sheet) -> Scan:
    try:
        about = dict(sheet.about)
        setup = about["setup"] | {
            key: tuple(about["setup"][key]) for key in ("tables", "rotations")
        }
        about |= {"setup": Setup(**setup), "trial": Trial(**about["trial"])}
        added = sheet.additions
        about |= {name: added[name] for name in _ADDED_VALUES if name in added}
        about |= {name: np.array(added[name], np.int64) for name in _ADDED_COLUMNS if name in added}
        if recorded := about.get("recorded"):
            about["recorded"] = Limits(**recorded)
        return Scan(**{**about, **sheet.columns})
    except (KeyError, TypeError, ValueError) as error:
        raise BrokenSource(f"a stored FDO scan is incomplete or too new: {error}.") from None
