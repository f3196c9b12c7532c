"""Finding, among stored statistics, those that hold for a slice."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from embtool.engine.source import Source
from embtool.fdo.limits.advice import FdoLimits, Margin, estimated_on, recommend
from embtool.fdo.statistics import scans
from embtool.fdo.statistics.records import Demands, Series
from embtool.fdo.statistics.scans import Scan
from embtool.layout.layout import Layout, Stack


@dataclass(frozen=True)
class Stored:
    """A source's statistics, oldest first. Each series of records is summed up as one scan."""

    counted: list[Scan]
    recorded: dict[Series, Scan]

    @property
    def scans(self) -> list[Scan]:
        return [*self.counted, *self.recorded.values()]

    def where(self, matches: Callable[[Scan], bool]) -> "Stored":
        recorded = {key: scan for key, scan in self.recorded.items() if matches(scan)}
        return Stored(list(filter(matches, self.counted)), recorded)

    def named_after(self, layout: Layout) -> "Stored":
        """Give the layout's topology to the scans that name none and have its SparseCores."""
        recorded = {key: _with_topology(scan, layout) for key, scan in self.recorded.items()}
        return Stored([_with_topology(scan, layout) for scan in self.counted], recorded)


def stored_in(source: Source) -> Stored:
    """Read the source's statistics, one sheet at a time."""
    layout, counted, demands = source.layout or Layout(), [], Demands()
    for sheet in source.sheets():
        counted += scans.from_sheets([sheet])
        demands.add(sheet)
    recorded = demands.scans(layout, source.specs)
    return Stored(counted, {key: _with_topology(scan, layout) for key, scan in recorded.items()})


def _with_topology(scan: Scan, layout: Layout) -> Scan:
    if scan.setup.topology or not layout.topology or not scan.setup.slice.is_on(layout):
        return scan
    return replace(scan, setup=replace(scan.setup, topology=layout.topology, hosts=layout.hosts))


def same_stacking(
    tables: Sequence[str], rotations: Sequence[int], stack: Stack, shards: int
) -> bool:
    """Counts depend on which tables share a stack, and on how far apart they are rotated."""
    if set(tables) != set(stack.tables):
        return False
    theirs = dict(zip(stack.tables, stack.rotations, strict=True))
    apart = {(turn - theirs[name]) % shards for name, turn in zip(tables, rotations, strict=False)}
    return len(apart) <= 1


def measured_limits(found: Sequence[Scan], layout: Layout, margin: Margin) -> list[FdoLimits]:
    """Recommend limits for every setup. Records that fit the layout count as scans of its slice."""
    return list(recommend([_with_topology(scan, layout) for scan in found], margin).values())


def limits_on(layout: Layout, found: Sequence[Scan], margin: Margin) -> list[FdoLimits]:
    """Return the limits measured on this slice and batch size, and estimates for other tables."""
    known = measured_limits(found, layout, margin)
    chosen = [item for item in known if item.slice.holds_for(layout)]
    covered = {table for item in chosen for table in item.tables}
    for item in nearest_first(known, layout):
        if covered.isdisjoint(item.tables):
            covered.update(item.tables)
            chosen.append(estimated_on(layout, item))
    return chosen


def nearest_first(known: Sequence[FdoLimits], layout: Layout) -> list[FdoLimits]:
    """Sort limits by how little they must be scaled for the layout, and then the newest first."""

    def distance(item: FdoLimits) -> tuple[bool, float, float]:
        sizes = item.batch_size, layout.batch_size
        batches = abs(math.log(sizes[0] / sizes[1])) if sizes[0] and sizes[1] else math.inf
        return not item.slice.is_on(layout), abs(math.log(item.shards / layout.shards)), batches

    newest_first = known[::-1]
    return sorted(newest_first, key=distance)
