"""The page: its findings first, and then the sections that they link to."""

from collections.abc import Iterator, Mapping, Sequence
from xml.etree.ElementTree import Element

import numpy as np

from embtool.engine.source import Source
from embtool.layout.layout import SPARSECORE, Layout
from embtool.layout.memory import padded_bytes
from embtool.layout.stacking import pad_stack
from embtool.ops.plan import SlicePlan, plan_source
from embtool.ops.read.report import figures
from embtool.ops.read.report.demand import demand_section
from embtool.ops.read.report.markup import (
    Finding,
    Section,
    document,
    figure,
    side_by_side,
    table,
    tag,
)
from embtool.ops.read.report.survey import Survey
from embtool.ops.read.report.values import health_section, values_section
from embtool.tables.table import PARAMETERS, Table, settings_text
from embtool.units import counted, format_size

_MOST_FINDINGS = 5  # Of each section.
_UNEVEN = 1.05  # Shards are drawn if the largest, padding included, is this many times the least.


def render(source: Source, surveys: Mapping[str, Survey]) -> str:
    specs, layout = source.specs, source.layout or Layout()
    version = "" if source.version is None else f", version {source.version}"
    size = format_size(sum(spec.nbytes for spec in specs.values()))
    summary = f"{source.format}{version}: {counted(len(specs), 'table')}, {size} in {layout}"
    health, fit, demand = health_section(surveys), _fit(source), demand_section(source)
    body = [
        tag("h1", source.name),
        tag("p", summary),
        tag("h2", "Findings"),
        _findings([demand, health, fit]),
        *health.body,
        *fit.body,
        *demand.body,
        tag("h2", "Tables"),
        _tables(specs),
        *_layout(specs, layout),
        *values_section(surveys),
    ]
    return document(f"{source.name}: embtool report", body)


def _findings(sections: Sequence[Section]) -> Element:
    shown: list[Finding] = []
    for section in sections:
        shown += section.findings[:_MOST_FINDINGS]
        if rest := section.findings[_MOST_FINDINGS:]:
            shown.append(rest[0]._replace(text=f"And {len(rest):,} more of this kind."))
    items = (
        tag("li", [tag("a", text, href=f"#{target}")], class_="alert" if is_alert else "")
        for text, target, is_alert in sorted(shown, key=lambda item: not item.is_alert)
    )
    return tag("ul", items)


def _fit(source: Source) -> Section:
    if not source.tables:
        return Section([], [])
    planning = plan_source(source)
    smallest = [item for item in planning.smallest.values() if item]
    findings = []
    for item in planning.slices:
        verb = "fit" if item.fits else "do not fit"
        text = f"The tables {verb} on their own slice, {item.topology}."
        findings.append(Finding(text, "fit", is_alert=not item.fits))
    if names := ", ".join(item.topology for item in smallest):
        findings.append(Finding(f"The smallest slices that they fit on are {names}.", "fit"))
    else:
        findings.append(Finding("The tables fit on no usual slice.", "fit", is_alert=True))
    roles: dict[SlicePlan, list[str]] = {item: ["the source's own"] for item in planning.slices}
    for item in smallest:
        roles.setdefault(item, []).append("smallest of its generation")
    rows = []
    for item, role in roles.items():
        sizes = format_size(item.needed), format_size(item.usable)
        rows.append((item.topology, ", ".join(role), *sizes, "yes" if item.fits else "no"))
    body = [
        tag("h2", "Fit by slice", id="fit"),
        tag(
            "p",
            "This is estimated from shapes, without the dense model. See also plan --compile.",
        ),
        *(tag("p", reason, class_="alert") for item in planning.slices for reason in item.reasons),
        table(("slice", "which", "per device", "usable HBM", "fits"), range(2, 4), rows),
    ]
    return Section(findings, body)


def _tables(specs: Mapping[str, Table]) -> Element:
    rows = []
    for spec in specs.values():
        numbers = spec.rows, spec.dim, format_size(spec.nbytes), spec.step
        rows.append((spec.name, *numbers, spec.dtype.name, _optimizer(spec), ", ".join(spec.slots)))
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
    sizes = dict.fromkeys(map(format_size, (held.min(), held.max())))
    note = f"A shard holds {' to '.join(sizes)} of rows and slots."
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
    if (held + padding).max() <= _UNEVEN * held.min():
        yield tag("p", note)
    else:
        svg = figures.shard_sizes({"parameters": parameters, "slots": slots, "padding": padding})
        yield side_by_side([figure("Bytes per shard", svg, note)])


def _optimizer(spec: Table) -> str:
    if spec.optimizer is None:
        return ""
    return f"{spec.optimizer.name} {settings_text(spec.optimizer.settings)}".rstrip()
