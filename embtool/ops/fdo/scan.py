"""`fdo scan`: what slices would see of a log of ids, from one pass over it."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypedDict

from embtool.engine.run import DEFAULT_RUN, Run
from embtool.engine.source import Source
from embtool.errors import BadInput, listed, log, unknown
from embtool.fdo.counting.batches import Subject, count_batches
from embtool.fdo.counting.replay import Replay
from embtool.fdo.counting.splits import FLAVORS
from embtool.fdo.limits.advice import FdoLimits, Margin, recommend
from embtool.fdo.logs.batches import Batch
from embtool.fdo.logs.columns import Column, IdOptions
from embtool.fdo.logs.dealing import Batching, open_batches
from embtool.fdo.logs.features import as_feature, read_features
from embtool.fdo.logs.opening import LogInput, Logs
from embtool.fdo.logs.position import Position
from embtool.fdo.statistics import scans
from embtool.fdo.statistics.scans import Scan, Trial
from embtool.layout.layout import Layout, Stack
from embtool.layout.target import Target
from embtool.ops.fdo.selection import slice_layout
from embtool.ops.shorthands import PickLike, as_pick
from embtool.ops.sources import ALL, as_list, open_shapes, set_to_change
from embtool.reprs import brief_repr
from embtool.storage.inputs import PathLike
from embtool.tables.bounds import INT32_MAX
from embtool.tables.table import check_name
from embtool.tableset import Commit, Draft, SetSource, TableSet
from embtool.units import round_up

_MOST_SAMPLES = 1 << 26  # In a batch.


class Saved(TypedDict):
    scans: int


@dataclass(frozen=True)
class FdoScan:
    """A scan and its limits for each topology and stack, and the commit if they were saved.

    tables_not_counted: those that no column of the logs looks up.
    """

    scans: list[Scan]
    limits: list[FdoLimits]
    commit: Commit[Saved] | None
    tables_not_counted: tuple[str, ...] = ()

    __repr__ = brief_repr

    @property
    def dropped_ids(self) -> int:
        return sum(int(scan.dropped.sum()) for scan in self.scans)


@dataclass(frozen=True)
class _Options:
    """How to count and what to recommend. `fdo_scan` describes the fields."""

    margin: Margin
    trial: Trial
    check: bool
    flavor: str
    program_key: str
    max_batches: int | None

    def __post_init__(self) -> None:
        if self.flavor not in FLAVORS:
            raise unknown("--flavor", self.flavor, FLAVORS)
        check_name(self.program_key, "program")
        if self.max_batches is not None and not 1 <= self.max_batches <= INT32_MAX:
            raise BadInput(f"--max-batches must be from 1 to {INT32_MAX}, not {self.max_batches}.")

    def trial_for(self, stack: Stack) -> Trial:
        return _recorded(stack) if self.check and not self.trial else self.trial


def fdo_scan(
    source: PathLike,
    logs: LogInput,
    *,
    features: Mapping[str, str] | Sequence[tuple[str, str] | str] | PathLike = (),
    topologies: Sequence[str] = (),
    batch_size: int | None = None,
    max_batches: int | None = None,
    stack: str | None = None,
    id_format: str = "int",
    list_separator: str | None = None,
    padding: str | int | None = None,
    flavor: str = "jax",
    max_ids: int | None = None,
    max_uniques: int | None = None,
    buffer_size: int | None = None,
    check: bool = False,
    quantile: float = 1.0,
    headroom: float = 1.0,
    save: bool = False,
    program_key: str = "scan",
    pick: PickLike = ALL,
    run: Run = DEFAULT_RUN,
) -> FdoScan:
    """Count the logs' ids as each topology would: by default, the source's own.

    logs: paths, or batches that each map a feature to its ids, with an entry for each sample.
    features: columns with their tables, or a file with one COLUMN=TABLE a line. By default, the
        columns named like features or tables.
    max_batches: stop reading after this many batches.
    max_ids, max_uniques, buffer_size: limits under which to count drops and minibatches.
    check: without such limits, use the ones that the source records.

    Whatever is tried, each scan also has the ids that the source's limits drop.
    """
    pick = as_pick(pick)
    margin, trial = Margin(quantile, headroom), Trial(max_ids, max_uniques, buffer_size)
    options = _Options(margin, trial, check, flavor, program_key, max_batches)
    if isinstance(features, str | os.PathLike):
        features = read_features(features)
    given = features.items() if isinstance(features, Mapping) else features
    pairs = [as_feature(item) for item in given]
    ids = IdOptions(id_format, list_separator, None if padding is None else str(padding))
    position = Position() if run.progress and max_batches is None else None
    inputs = Logs(logs, pairs, ids, pick.records, position)
    if not save:
        run.warn_of_guards("a scan that is not saved")
    opened = open_shapes(source, pick)
    if save and not isinstance(opened, SetSource):
        raise BadInput(f"--save needs a table set, but {opened.name} is {opened.format}.")
    table_set = set_to_change(source) if save else None
    layouts = _layouts(opened, topologies, Target(batch_size=batch_size, stack=stack))
    result = _scan(opened, inputs, layouts, options, run)
    return replace(result, commit=_save(table_set, result.scans, run)) if table_set else result


def _scan(
    source: Source, logs: Logs, layouts: Sequence[Layout], options: _Options, run: Run
) -> FdoScan:
    replay = Replay(run.group)
    batching = Batching(layouts[0].batch_size or 0, options.max_batches)
    with open_batches(logs, source, batching, run) as (columns, start):
        subjects = [
            item for layout in layouts for item in _subjects(source, layout, columns, options)
        ]
        batches = _reported(start(), logs.position, run)
        found = count_batches(
            batches if options.margin.covers_all else replay.keeping(batches),
            subjects,
            flavor=options.flavor,
            program_key=options.program_key,
            group=run.group,
        )
    _warn_if_thin(list(found.values()))
    advice = recommend(found.values(), options.margin)
    limits = [
        replay.with_exact_drops(advice[scan.setup], subject, scan)
        for subject, scan in found.items()
    ]
    looked_up = {column.table.name for column in columns}
    not_counted = tuple(name for name in source.specs if name not in looked_up)
    return FdoScan(list(found.values()), limits, None, not_counted)


def _layouts(source: Source, topologies: Sequence[str], target: Target) -> list[Layout]:
    targets = [replace(target, topology=name) for name in as_list(topologies)] or [target]
    layouts = list(dict.fromkeys(slice_layout(source, item) for item in targets))
    for layout in layouts:
        size, shards, name = layout.batch_size, layout.shards, layout.topology or source.name
        if size is None:
            raise BadInput(f"{source.name} records no batch size. Pass the global --batch-size.")
        if size > _MOST_SAMPLES:
            raise BadInput(f"--batch-size must be at most {_MOST_SAMPLES}, not {size}.")
        if size % shards:
            raise BadInput(
                f"the {shards} SparseCores of {name} cannot share a batch of {size} "
                f"equally. Pass a --batch-size such as {round_up(size, shards)}."
            )
        if shards & (shards - 1):
            log.warning(
                f"{name} has {shards} SparseCores, but jax-tpu-embedding prepares "
                "input only for a power of two"
            )
    return layouts


def _subjects(
    source: Source, layout: Layout, columns: Sequence[Column], options: _Options
) -> Iterator[Subject]:
    features, specs = [column.table.name for column in columns], source.specs
    own_size = source.layout and source.layout.batch_size
    stacks = layout.stacks_of(specs)
    if skipped := [stack.name for stack in stacks if set(stack.tables).isdisjoint(features)]:
        log.warning(
            f"no limits are found or checked for {listed(skipped)}, which no column looks up. "
            "Name a column with --feature, or pick the other tables with --table"
        )
    for stack in stacks:
        unseen = [name for name in stack.tables if name not in features]
        if len(unseen) == len(stack.tables):
            continue
        if unseen:
            log.warning(
                f"stack {stack.name!r}: no column looks up {listed(unseen)}, "
                "so its limits will be too low if the model does"
            )
        for feature in (item for name in stack.tables for item in specs[name].features):
            if own_size and feature.samples > own_size:
                log.warning(
                    f"feature {feature.name!r} has {feature.samples} samples in a batch of "
                    f"{own_size}, but a row of the log counts as one: give it a column for each"
                )
        yield Subject(layout, stack, specs, features, options.trial_for(stack))


def _recorded(stack: Stack) -> Trial:
    if (limits := stack.limits) is None:
        raise BadInput(
            f"--check needs limits, and stack {stack.name!r} records none. "
            "Pass --max-ids and --max-uniques."
        )
    if limits.estimated:
        log.warning(
            f"stack {stack.name!r}: the limits that are checked, "
            f"{limits.max_ids}/{limits.max_uniques}, are estimates"
        )
    return Trial.of(limits)


def _reported(batches: Iterable[Batch], position: Position | None, run: Run) -> Iterator[Batch]:
    done = 0
    for batch in batches:
        done += sum(bags.ids.nbytes for bags in batch.samples)
        if position and position.total:
            run.report("counting ids", position.done, position.total)
        else:
            run.report("counting ids", done, 0)
        yield batch


def _warn_if_thin(found: Sequence[Scan]) -> None:
    samples, size = found[0].samples or 0, found[0].setup.batch_size or 0
    if idle := {scan.setup.stack: None for scan in found if not scan.ids.any()}:
        log.warning(f"every cell for {listed(idle)} is empty, so its limits say nothing")
    if samples < size:
        log.warning(
            f"{samples:,} samples do not fill one batch of {size:,}, so the limits may be too low"
        )


def _save(table_set: TableSet, found: Sequence[Scan], run: Run) -> Commit[Saved]:
    def edit(draft: Draft) -> Saved:
        for scan in found:
            draft.add_sheet(scans.to_sheet(scan))
        return {"scans": len(found)}

    return table_set.commit(run, "fdo scan", edit)
