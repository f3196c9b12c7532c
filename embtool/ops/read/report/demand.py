"""The page's section on stored FDO statistics."""

from collections.abc import Iterator, Mapping
from xml.etree.ElementTree import Element

import numpy as np

from embtool.engine.source import Source
from embtool.fdo.statistics import records, scans
from embtool.fdo.statistics.stored import stored_in
from embtool.layout.layout import Layout, Limits
from embtool.ops.read.report import figures
from embtool.ops.read.report.markup import figure, side_by_side, tag
from embtool.units import counted

_MOST_PICTURED = 30
_DEMANDS = {"max_ids": "Most ids in a partition", "max_uniques": "Most unique ids in a partition"}
_GRIDS = {"loads": "Ids sent in all", "peak_ids": "Largest partition"}


def fdo_section(source: Source) -> Iterator[Element]:
    layout, stored = source.layout or Layout(), stored_in(source)
    names = {*source.tables, *(stack.name for stack in layout.stacks)}
    found = [
        scan
        for scan in stored.counted
        if scan.batches and names.intersection((scan.setup.stack, *scan.setup.tables))
    ]
    series = [item for item in stored.recorded if item.table_name in names]
    yield tag("h2", "SparseCore demand")
    if not (found or series):
        yield tag("p", "Nothing is stored. Add statistics with fdo scan --save or fdo record.")
        return
    note = "A partition is the ids that one SparseCore sends to one shard in one batch."
    if max(len(found), len(series)) > _MOST_PICTURED:
        note += f" Only the newest {_MOST_PICTURED} of each kind are shown; pick with --table."
    yield tag("p", note)
    for scan in found[-_MOST_PICTURED:]:
        yield from _scan(scan, layout)
    for item in series[-_MOST_PICTURED:]:
        yield from _observations(item, stored.recorded[item], layout)


def _scan(scan: scans.Scan, layout: Layout) -> Iterator[Element]:
    setup = scan.setup
    batch = f" of {setup.batch_size:,} samples" if setup.batch_size else ""
    count = "1 batch" if scan.batches == 1 else f"{scan.batches:,} batches"
    yield tag("h3", f"{setup.stack} on {setup.slice_name}")
    yield tag("p", f"fdo {scan.origin}, program {scan.program_key}: {count}{batch}.")
    if dropped := int(scan.dropped.sum()):
        text = f"The limits tried would drop {counted(dropped, 'id')} without minibatching."
        yield tag("p", text, class_="alert")
    stored = _stored_limits(layout, setup.stack, setup.shards, setup.batch_size)
    pictures = [
        _over_time(field, getattr(scan, field), {"tried": scan.trial, "stored": stored}, "batch")
        for field in _DEMANDS
    ]
    if grid := next((field for field in _GRIDS if getattr(scan, field).size), None):
        pictures.append(_heat_map(scan, grid))
    yield side_by_side(pictures)


def _heat_map(scan: scans.Scan, field: str) -> Element:
    grid, step = getattr(scan, field), scans.grid_step(scan.setup.shards)
    sender, shard = (int(index) * step for index in np.unravel_index(grid.argmax(), grid.shape))
    note = f"Up to {grid.max():,}, from sender {sender} to shard {shard}."
    if step > 1:
        note += f" A cell covers {step} senders and {step} shards."
    return figure(f"{_GRIDS[field]}, by sender and shard", figures.heat_map(grid, step), note)


def _observations(series: records.Series, scan: scans.Scan, layout: Layout) -> Iterator[Element]:
    samples = series.num_replica * series.sample_count
    yield tag("h3", f"{series.table_name} on {series.shards} SparseCores")
    count = counted(scan.batches, "observation")
    yield tag("p", f"fdo record, program {series.program_key}: {count} of {samples:,} samples.")
    limits = {"stored": _stored_limits(layout, series.table_name, series.shards, samples)}
    yield side_by_side(
        _over_time(field, getattr(scan, field), limits, "observation") for field in _DEMANDS
    )


def _stored_limits(layout: Layout, stack: str, shards: int, batch: int | None) -> Limits | None:
    """The stack's own limits, unless they hold for another slice or batch size."""
    limits = next((item.limits for item in layout.stacks if item.name == stack), None)
    if limits and limits.shards == shards and limits.batch_size in (None, batch):
        return limits
    return None


def _over_time(
    field: str, values: np.ndarray, limits: Mapping[str, scans.Trial | Limits | None], along: str
) -> Element:
    lines = {
        f"{kind} limit": limit
        for kind, held in limits.items()
        if (limit := getattr(held, field, None)) is not None
    }
    over = (
        f"{count:,} of {len(values):,} exceed the {label}, {limit:,}."
        for label, limit in lines.items()
        if (count := np.count_nonzero(values > limit))
    )
    note = f"Peak {values.max():,} at {along} {values.argmax() + 1:,}."
    if not lines:
        note += " No limit is stored."
    return figure(_DEMANDS[field], figures.demand(values, lines, along), note, " ".join(over))
