"""The section on stored FDO statistics, and the limits that they exceed."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from xml.etree.ElementTree import Element

import numpy as np

from embtool.engine.source import Source
from embtool.fdo.statistics.scans import Scan, Trial, grid_step
from embtool.fdo.statistics.stored import stored_in
from embtool.layout.layout import Layout
from embtool.ops.read.report import figures
from embtool.ops.read.report.markup import Finding, Section, figure, side_by_side, table, tag
from embtool.units import counted

_MOST_PICTURED = 30
_UNEVEN = 1.5  # A grid is drawn if its largest cell is this many times the mean.
_DEMANDS = {"max_ids": "Most ids in a partition", "max_uniques": "Most unique ids in a partition"}
_GRIDS = {"loads": "Ids sent in all", "peak_ids": "Largest partition"}


@dataclass(frozen=True)
class _Demand:
    """A scan or a series of records, with the stack's own limits if they hold for its slice."""

    scan: Scan
    stored: Trial

    @property
    def title(self) -> str:
        return f"{self.scan.setup.stack} on {self.scan.setup.slice_name}"

    @property
    def unit(self) -> str:
        return "observation" if self.scan.origin == "record" else "batch"

    @property
    def length(self) -> str:
        return counted(self.scan.batches, self.unit)

    @property
    def needs(self) -> str:
        return f"{self.scan.max_ids.max()}/{self.scan.max_uniques.max()}"

    @property
    def limits(self) -> dict[str, Trial]:
        tried = {} if self.scan.trial == self.stored else {"tried": self.scan.trial}
        return {"stored": self.stored, **tried}

    def dropped_under(self, limits: Trial) -> int:
        """The ids dropped, as far as the scan counted them under these very limits."""
        if limits == self.scan.trial:
            return int(self.scan.dropped.sum())
        is_counted = limits == Trial.of(self.scan.recorded)
        return int(self.scan.dropped_by_recorded.sum()) if is_counted else 0

    def excesses(self) -> Iterator[str]:
        for kind, limits in self.limits.items():
            over, dropped = int(self.scan.over(limits).sum()), self.dropped_under(limits)
            drops = f" They drop {counted(dropped, 'id')} without minibatching." if dropped else ""
            if over:
                yield (
                    f"{self.title} needs {self.needs}, and exceeds the {kind} limits of "
                    f"{_pair(limits)} in {over:,} of {self.length}.{drops}"
                )
            elif dropped:
                yield f"{self.title} overflows the {kind} buffer by {counted(dropped, 'id')}."

    def severity(self) -> tuple[int, bool]:
        return max(map(self.dropped_under, self.limits.values())), any(self.excesses())


def _pair(limits: Trial) -> str:
    return f"{limits.max_ids or '–'}/{limits.max_uniques or '–'}" if limits else ""


def demand_section(source: Source) -> Section:
    layout = source.layout or Layout()
    names = {*source.tables, *(stack.name for stack in layout.stacks)}
    newest_first = [
        _Demand(scan, _stored_limits(layout, scan))
        for scan in reversed(stored_in(source).scans)
        if scan.batches and names.intersection((scan.setup.stack, *scan.setup.tables))
    ]
    demands = sorted(newest_first, key=_Demand.severity, reverse=True)
    body = [tag("h2", "SparseCore demand", id="demand")]
    if not demands:
        body.append(
            tag("p", "Nothing is stored. Add statistics with fdo scan --save or fdo record.")
        )
        return Section(
            [Finding("Limits were not checked: no FDO statistics are stored.", "demand")], body
        )
    note = (
        "A partition is the ids that one SparseCore sends to one shard in one batch. "
        "A pair such as 64/32 is the most ids in one, and the most unique ids."
    )
    if len(demands) > _MOST_PICTURED:
        note += f" Only the first {_MOST_PICTURED} are drawn; pick others with --table."
    body += [tag("p", note), _overview(demands)]
    findings = []
    for number, demand in enumerate(demands):
        target = f"demand-{number}" if number < _MOST_PICTURED else "demand"
        findings += [Finding(text, target, is_alert=True) for text in demand.excesses()]
        if number < _MOST_PICTURED:
            body.append(_details(demand, target))
    return Section(findings or [_without_excess(demands)], body)


def _stored_limits(layout: Layout, scan: Scan) -> Trial:
    """Return the stack's own limits, if the scan tried them or they hold for its setup."""
    setup = scan.setup
    limits = next((item.limits for item in layout.stacks if item.name == setup.stack), None)
    if limits and (limits == scan.recorded or limits.are_for(setup.shards, setup.batch_size)):
        return Trial.of(limits)
    return Trial()


def _without_excess(demands: list[_Demand]) -> Finding:
    unchecked = sum(not any(demand.limits.values()) for demand in demands)
    if unchecked == len(demands):
        return Finding(
            "Limits were not checked: none are stored for the measured slices.", "demand"
        )
    rest = f" {unchecked} of {len(demands)} measurements have none to compare with."
    return Finding(f"No limit is exceeded.{rest if unchecked else ''}", "demand")


def _overview(demands: list[_Demand]) -> Element:
    rows = []
    for demand in demands:
        scan = demand.scan
        over = int(scan.over(demand.stored).sum()) if demand.stored else None
        numbers = scan.setup.batch_size, scan.batches, demand.needs, _pair(demand.stored), over
        rows.append((scan.setup.stack, scan.setup.slice_name, scan.program_key, *numbers))
    header = (
        "stack",
        "slice",
        "program",
        "batch size",
        "batches",
        "needs",
        "stored limits",
        "batches over",
    )
    return table(header, range(3, 8), rows)


def _details(demand: _Demand, target: str) -> Element:
    """The pictures of one demand. They are folded away unless it exceeds a limit."""
    scan = demand.scan
    pictures = [
        _over_time(field, getattr(scan, field), demand.limits, demand.unit) for field in _DEMANDS
    ]
    if grid := next((field for field in _GRIDS if getattr(scan, field).size), None):
        pictures.append(_heat_map(scan, grid))
    alerts = [tag("p", text, class_="alert") for text in demand.excesses()]
    origin = tag("p", f"fdo {scan.origin}, program {scan.program_key}: {demand.length}.")
    parts = [tag("summary", demand.title), *alerts, origin, side_by_side(pictures)]
    return tag("details", parts, id=target, **({"open": ""} if alerts else {}))


def _heat_map(scan: Scan, field: str) -> Element:
    grid, step = getattr(scan, field), grid_step(scan.setup.shards)
    sender, shard = (int(index) * step for index in np.unravel_index(grid.argmax(), grid.shape))
    note = f"Up to {grid.max():,}, from sender {sender} to shard {shard}."
    if step > 1:
        note += f" A cell covers {step} senders and {step} shards."
    svg = figures.heat_map(grid, step) if grid.max() > _UNEVEN * grid.mean() else None
    if svg is None:
        note += f" No cell has more than {_UNEVEN} times the mean."
    return figure(f"{_GRIDS[field]}, by sender and shard", svg, note)


def _over_time(field: str, values: np.ndarray, limits: Mapping[str, Trial], along: str) -> Element:
    lines = {
        f"{kind} limit": limit
        for kind, held in limits.items()
        if (limit := getattr(held, field)) is not None
    }
    over = (
        f"{count:,} of {len(values):,} exceed the {label}, {limit:,}."
        for label, limit in lines.items()
        if (count := np.count_nonzero(values > limit))
    )
    note = f"Peak {values.max():,} at {along} {values.argmax() + 1:,}."
    if not lines:
        note += " No limit is stored."
    svg = figures.demand(values, lines, along) if values.min() < values.max() else None
    return figure(_DEMANDS[field], svg, note, " ".join(over))
