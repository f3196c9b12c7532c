"""Bringing tables into a set: names, layout, and what travels with them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypedDict, final

from embtool.engine.source import Source, SourceTable, by_name
from embtool.errors import BadInput, listed, log
from embtool.layout.layout import Layout
from embtool.layout.memory import warn_of_oversized
from embtool.layout.target import Target, adopt_stacks, resolve_layout, with_batch_size
from embtool.ops.carried import add_left_behind, note_moved_rows
from embtool.ops.settings import check_table_ids
from embtool.storage.journal import Journal
from embtool.tables.table import Table
from embtool.tableset import Draft


class LayoutSummary(TypedDict):
    strategy: str
    shards: int
    hosts: int
    topology: str | None
    sparsecores_per_device: int | None
    batch_size: int | None


@final
class MovedTables(TypedDict):
    tables: list[str]
    layout: LayoutSummary


def add_tables(
    draft: Draft, sources: Sequence[Source], target: Target, *, replacing: bool
) -> MovedTables:
    """Write the sources' tables into the draft. The set's own tables move if the layout does."""
    incoming = by_name(table for source in sources for table in source.tables.values())
    present = draft.specs
    for name in incoming:
        if name in present and not replacing:
            raise BadInput(
                f"{draft.root} already has a table {name!r}. "
                "Load with --replace to overwrite it, or choose another name."
            )
    specs = present | {name: table.spec for name, table in incoming.items()}
    check_table_ids(specs.values(), draft.root)
    for name in filter(incoming.__contains__, present):
        if lost := _lost(draft.table(name), incoming[name]):
            log.warning(f"table {name!r} is replaced whole, and loses its {' and '.join(lost)}")
    current = _combined_layout(draft, sources)
    layout = resolve_layout(target, current, list(specs.values()))
    warn_of_oversized(layout, specs)
    renewed = [
        extras.format
        for source in sources
        for extras in source.extras
        if not _needed_by(present, source, extras.format)
    ]
    note_moved_rows(draft, [present[name] for name in incoming if name in present], renewed)
    details = write_sources(draft, sources, layout)
    for spec in draft.specs.values():
        if (scaled := with_batch_size(spec, current.batch_size, layout.batch_size)) != spec:
            draft.describe(scaled)
    return details


def _lost(present: SourceTable, incoming: SourceTable) -> list[str]:
    old, new = present.spec, incoming.spec
    lost = ["keys"] if present.keys and not incoming.keys else []
    if old.optimizer and not new.optimizer:
        lost.append(f"optimizer {old.optimizer.name}")
    if slots := [slot for slot in old.slots if slot not in new.slots]:
        lost.append(f"slots {listed(slots)}")
    if old.table_id >= 0 and new.table_id < 0:
        lost.append(f"table_id {old.table_id}")
    if old.config and not new.config:
        lost.append("config")
    return lost


def write_sources(
    draft: Draft, sources: Sequence[Source], layout: Layout, journal: Journal | None = None
) -> MovedTables:
    """Write the sources' tables, keys, statistics and extras into the draft, in this layout."""
    incoming = by_name(table for source in sources for table in source.tables.values())
    for source in sources:
        draft.run.group.agree("source", source.identity)
        draft.depends_on(source.paths)
        _keep_attachments(draft, source)
    draft.write_tables(list(incoming.values()), layout, journal)
    return {"tables": list(incoming), "layout": layout_summary(layout)}


def layout_summary(layout: Layout) -> LayoutSummary:
    return {
        "strategy": layout.strategy,
        "shards": layout.shards,
        "hosts": layout.hosts,
        "topology": layout.topology,
        "sparsecores_per_device": layout.sparsecores_per_device,
        "batch_size": layout.batch_size,
    }


def _combined_layout(draft: Draft, sources: Sequence[Source]) -> Layout:
    """Take the set's layout, or for a new set its first source's, and add all sources' stacks."""
    first = next((source.layout for source in sources if source.layout), Layout())
    layout = replace(first, stacks=()) if draft.is_new else draft.layout
    for source in sources:
        if source.layout and source.layout.stacks:
            stacked = (name for stack in layout.stacks for name in stack.tables)
            staying = {name: name for name in stacked if name not in source.tables}
            layout = adopt_stacks(layout.keeping(staying), source.layout)
    return layout


def _keep_attachments(draft: Draft, source: Source) -> None:
    if sheets := list(source.sheets()):
        present = list(draft.sheets())
        for sheet in sheets:
            if not any(sheet.same_as(other) for other in present):
                draft.add_sheet(sheet)
    for extras in source.extras:
        if _needed_by(draft.specs, source, extras.format) and draft.has_extras(extras.format):
            log.warning(
                f"{draft.root} keeps the rest of its first {extras.format} checkpoint, "
                f"not that of {source.name}"
            )
            if extras.left_behind:  # The same keys may be among the arrays that it keeps.
                kept = next(item for item in draft.extras() if item.format == extras.format)
                add_left_behind(draft, kept, extras.left_behind)
        else:
            draft.set_extras(extras)


def _needed_by(tables: dict[str, Table], source: Source, format: str) -> bool:
    """Whether a table that stays came from an earlier checkpoint of this format."""
    return any(
        spec.origin.get("format") == format
        for name, spec in tables.items()
        if name not in source.tables
    )
