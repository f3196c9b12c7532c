"""The page's sections: tables, layout, values and stored FDO statistics."""

import base64
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from xml.etree.ElementTree import Element, tostring

import numpy as np

from embtool.engine.source import Source
from embtool.fdo.statistics import records, scans
from embtool.fdo.statistics.stored import stored_in
from embtool.layout.layout import SPARSECORE, Layout, Limits
from embtool.layout.stacking import pad_stack
from embtool.ops.plan import padded_bytes
from embtool.ops.read.report import figures
from embtool.ops.read.report.histograms import Histogram
from embtool.tables.table import PARAMETERS, Table
from embtool.units import counted, format_size

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2430; background: #fff;
       max-width: 74rem; margin: 2rem auto; padding: 0 1.5rem; overflow-wrap: anywhere }
h1, h3 { margin-bottom: 0 }
h2 { margin-top: 2.5rem; border-bottom: 1px solid #d5d9df }
p { margin: .3rem 0 .8rem; color: #4a5565 }
table { border-collapse: collapse; margin: 1rem 0; display: block; overflow-x: auto }
th, td { padding: .2rem 1.4rem .2rem 0; text-align: left; border-bottom: 1px solid #e6e8ec;
         overflow-wrap: break-word; max-width: 24rem }
.number { text-align: right; font-variant-numeric: tabular-nums; white-space: nowrap }
.figures { display: grid; gap: 1rem; align-items: start;
           grid-template-columns: repeat(auto-fill, minmax(20rem, 1fr)) }
figure { margin: 0; padding: .7rem; border: 1px solid #e6e8ec; border-radius: 6px }
figure img { width: 100% }
figure p { margin: 0; font-size: 13px }
figcaption { font-weight: 600 }
.alert { color: #b02a1e; font-weight: 600 }
"""
Histograms = Mapping[str, Mapping[str, Histogram]]
_MOST_PICTURED = 30
_DEMANDS = {"max_ids": "Most ids in a partition", "max_uniques": "Most unique ids in a partition"}
_GRIDS = {"loads": "Ids sent in all", "peak_ids": "Largest partition"}


def tag(name: str, content: str | Iterable[Element] = "", /, **attributes: str) -> Element:
    element = Element(name, {key.rstrip("_"): value for key, value in attributes.items()})
    if isinstance(content, str):
        element.text = content
    else:
        element.extend(list(content))
    return element


def document(title: str, body: Iterable[Element]) -> str:
    head = [
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("meta", content=_POLICY, **{"http-equiv": "Content-Security-Policy"}),
        tag("title", title),
        tag("style", _STYLE),
    ]
    page = tag("html", [tag("head", head), tag("body", body)], lang="en")
    return f"<!DOCTYPE html>\n{tostring(page, 'unicode', method='html')}\n"


def table(header: Sequence[str], numbers: range, rows: Iterable[Sequence[object]]) -> Element:
    """Make a table in which the columns listed in `numbers` are flush right."""

    def line(kind: str, values: Sequence[object]) -> Element:
        texts = (f"{value:,}" if isinstance(value, int) else str(value or "–") for value in values)
        cells = (
            tag(kind, text, class_="number") if column in numbers else tag(kind, text)
            for column, text in enumerate(texts)
        )
        return tag("tr", cells)

    return tag("table", [line("th", header), *(line("td", row) for row in rows)])


def figure(title: str, svg: bytes | None, note: str, alert: str = "") -> Element:
    parts = [tag("figcaption", title), tag("p", note)]
    if alert:
        parts.append(tag("p", alert, class_="alert"))
    if svg:
        data = base64.b64encode(svg).decode()
        parts.append(tag("img", src=f"data:image/svg+xml;base64,{data}", alt=title))
    return tag("figure", parts)


def side_by_side(figures: Iterable[Element]) -> Element:
    return tag("div", figures, class_="figures")


def render(source: Source, histograms: Histograms) -> str:
    specs, layout = source.specs, source.layout or Layout()
    version = "" if source.version is None else f", version {source.version}"
    size = format_size(sum(spec.nbytes for spec in specs.values()))
    summary = f"{source.format}{version}: {counted(len(specs), 'table')}, {size} in {layout}"
    body = itertools.chain(
        [tag("h1", source.name), tag("p", summary), _tables(specs)],
        _layout(specs, layout),
        _values(specs, histograms),
        _demand(source),
    )
    return document(f"{source.name}: embtool report", body)


def _tables(specs: Mapping[str, Table]) -> Element:
    rows = []
    for spec in specs.values():
        numbers = spec.rows, spec.dim, format_size(spec.nbytes), spec.step
        optimizer = spec.optimizer and spec.optimizer.name
        rows.append((spec.name, *numbers, spec.dtype.name, optimizer, ", ".join(spec.slots)))
    header = ("table", "rows", "dim", "size", "step", "dtype", "optimizer", "slots")
    return table(header, range(1, 5), rows)


def _layout(specs: Mapping[str, Table], layout: Layout) -> Iterator[Element]:
    yield tag("h2", "Layout")
    parameters, slots, padding = np.zeros((3, layout.shards))
    for spec in specs.values():
        rows = layout.placement(spec).shard_rows(np.arange(layout.shards))
        parameters += rows * spec.arrays[PARAMETERS].nbytes
        slots += rows * (spec.row_bytes - spec.arrays[PARAMETERS].nbytes)
    held = parameters + slots
    note = f"{format_size(held.min())} to {format_size(held.max())} of rows and slots."
    if layout.strategy == SPARSECORE:
        stacks = [(item, pad_stack(item, specs, layout.shards)) for item in layout.stacks_of(specs)]
        whole = sum(padded_bytes(padded, specs) for _, padded in stacks)
        padding = whole / layout.shards - held
        note += f" Padding on the devices adds {format_size(padding.sum())} in all."
        lines = []
        for stack, padded in stacks:
            limits = (stack.limits.max_ids, stack.limits.max_uniques) if stack.limits else ("", "")
            lines.append((stack.name, padded.rows, padded.width, *limits, ", ".join(stack.tables)))
        header = ("stack", "padded rows", "width", "max ids", "max unique ids", "tables")
        yield table(header, range(1, 5), lines)
    if specs:
        svg = figures.shard_sizes({"parameters": parameters, "slots": slots, "padding": padding})
        yield side_by_side([figure("Bytes per shard", svg, note)])


def _values(specs: Mapping[str, Table], histograms: Histograms) -> Iterator[Element]:
    yield tag("h2", "Values")
    note = "Zeros, NaN and infinity are counted apart from the bars, range and median."
    if len(histograms) < len(specs):
        note += f" These are the {len(histograms)} largest tables; pick others with --table."
    yield tag("p", note)
    for name, spec in specs.items():
        if name in histograms:
            yield tag("h3", name)
            yield tag("p", _settings(spec))
            yield side_by_side(_histogram(*item) for item in histograms[name].items())


def _settings(spec: Table) -> str:
    if spec.optimizer is None:
        return "No optimizer."
    pairs = (f"{key}={str(value).lower()}" for key, value in spec.optimizer.settings.items())
    return f"{spec.optimizer.name}: {', '.join(pairs)}"


def _histogram(array: str, counts: Histogram) -> Element:
    title, of, unit = (
        ("Row norms", "L2 norm", "row") if array == PARAMETERS else (array, "value", "value")
    )
    notes = [f"{counted(counts.zeros, unit)} at 0."] if counts.zeros else []
    if counts.varies:
        notes.insert(0, f"{counts.low:.4g} to {counts.high:.4g}, median about {counts.median:.3g}.")
    elif alike := counts.count - counts.zeros - counts.not_finite:
        notes.insert(0, f"{counted(alike, unit)} at {counts.low:.6g}.")
    alert = f"NaN or infinity in {counted(counts.not_finite, unit)}." if counts.not_finite else ""
    svg = figures.histogram(counts, of, f"{unit}s") if counts.varies else None
    return figure(title, svg, " ".join(notes), alert)


def _demand(source: Source) -> Iterator[Element]:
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
    """Return the stack's own limits, unless they hold for another slice or batch size."""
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
