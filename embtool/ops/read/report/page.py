"""The page's sections on tables, layout and values."""

import itertools
from collections.abc import Iterator, Mapping
from xml.etree.ElementTree import Element

import numpy as np

from embtool.engine.source import Source
from embtool.layout.layout import SPARSECORE, Layout
from embtool.layout.stacking import pad_stack
from embtool.ops.plan import padded_bytes
from embtool.ops.read.report import figures
from embtool.ops.read.report.demand import fdo_section
from embtool.ops.read.report.histograms import Histogram
from embtool.ops.read.report.markup import document, figure, side_by_side, table, tag
from embtool.tables.table import PARAMETERS, Table
from embtool.units import counted, format_size

Histograms = Mapping[str, Mapping[str, Histogram]]


def render(source: Source, histograms: Histograms) -> str:
    specs, layout = source.specs, source.layout or Layout()
    version = "" if source.version is None else f", version {source.version}"
    size = format_size(sum(spec.nbytes for spec in specs.values()))
    summary = f"{source.format}{version}: {counted(len(specs), 'table')}, {size} in {layout}"
    body = itertools.chain(
        [tag("h1", source.name), tag("p", summary), _tables(specs)],
        _layout(specs, layout),
        _values(specs, histograms),
        fdo_section(source),
    )
    return document(f"{source.name}: embtool report", body)


def _tables(specs: Mapping[str, Table]) -> Element:
    rows = (
        (
            *(spec.name, spec.rows, spec.dim, format_size(spec.nbytes), spec.step),
            *(spec.dtype.name, spec.optimizer and spec.optimizer.name, ", ".join(spec.slots)),
        )
        for spec in specs.values()
    )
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
        lines = (
            (
                *(stack.name, padded.rows, padded.width),
                *(stack.limits and stack.limits.max_ids, stack.limits and stack.limits.max_uniques),
                ", ".join(stack.tables),
            )
            for stack, padded in stacks
        )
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
    for name in filter(histograms.__contains__, specs):
        yield tag("h3", name)
        yield tag("p", _settings(specs[name]))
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
