"""Finding, among stored statistics, those that hold for a slice."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from embtool.core.layout import Layout, Stack
from embtool.core.stacking import rotated_stack
from embtool.engine.source import Source
from embtool.fdo import records, scans
from embtool.fdo.advice import FdoLimits, Margin, recommend, scaled
from embtool.fdo.records import FdoRecord
from embtool.fdo.scans import Scan, Setup


@dataclass(frozen=True)
class FdoStatistics:
    """What is stored, oldest first. `scans` ends with the records, one scan for each setup."""

    records: list[FdoRecord]
    scans: list[Scan]


def stored_in(source: Source) -> FdoStatistics:
    sheets, layout = list(source.sheets()), source.layout or Layout()
    found = records.from_sheets(sheets)
    recorded = named_after(layout, records.as_scans(found, layout, source.specs))
    return FdoStatistics(found, scans.from_sheets(sheets) + recorded)


def is_on(setup: Setup | FdoLimits, layout: Layout) -> bool:
    """Slices are told apart by name, or where one has none by their SparseCores."""
    if setup.topology and layout.topology:
        return (setup.topology, setup.shards) == (layout.topology, layout.shards)
    same_devices = layout.sparsecores_per_device in (None, setup.sparsecores_per_device)
    return setup.shards == layout.shards and same_devices


def named_after(layout: Layout, found: Sequence[Scan]) -> list[Scan]:
    """The scans, of which those that name no slice take the layout's if they fit it."""
    return [
        replace(scan, setup=replace(scan.setup, topology=layout.topology, hosts=layout.hosts))
        if layout.topology and not scan.setup.topology and is_on(scan.setup, layout)
        else scan
        for scan in found
    ]


def same_stacking(
    tables: Sequence[str], rotations: Sequence[int], stack: Stack, shards: int
) -> bool:
    """Counts depend on which tables share a stack, and on how far apart they are rotated."""
    if set(tables) != set(stack.tables):
        return False
    theirs = dict(zip(stack.tables, stack.rotations, strict=True))
    apart = {(turn - theirs[name]) % shards for name, turn in zip(tables, rotations, strict=False)}
    return len(apart) <= 1


def limits_on(layout: Layout, found: Sequence[Scan], margin: Margin) -> list[FdoLimits]:
    """Limits measured on this slice and batch size, and estimates for the other tables."""
    known = recommend(named_after(layout, found), margin)
    chosen = [
        item
        for item in known
        if is_on(item, layout) and layout.batch_size in (None, item.batch_size)
    ]
    covered = {table for item in chosen for table in item.tables}
    for item in nearest_first(known, layout):
        if covered.isdisjoint(item.tables):
            covered.update(item.tables)
            stride = layout.sparsecores_per_device or 0
            stack = rotated_stack(item.stack, item.tables, layout.shards, stride)
            wanted = replace(layout, batch_size=layout.batch_size or item.batch_size)
            chosen.append(scaled(item, Setup.of(wanted, stack)))
    return chosen


def nearest_first(known: Sequence[FdoLimits], layout: Layout) -> list[FdoLimits]:
    """By how little they must be scaled, and then the newest first."""

    def distance(item: FdoLimits) -> tuple[bool, float, float]:
        sizes = item.batch_size, layout.batch_size
        batches = abs(math.log(sizes[0] / sizes[1])) if sizes[0] and sizes[1] else math.inf
        return not is_on(item, layout), abs(math.log(item.shards / layout.shards)), batches

    newest_first = known[::-1]
    return sorted(newest_first, key=distance)
