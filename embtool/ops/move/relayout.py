"""Working out the layout that tables move to, for every kind of `reshard` and `store`."""

from dataclasses import replace

from embtool.engine.source import Source
from embtool.errors import BadInput
from embtool.fdo.limits.choosing import limits_for_checkpoint, limits_for_set
from embtool.fdo.limits.files import GivenLimits
from embtool.formats.interface import Format
from embtool.layout.layout import Layout
from embtool.layout.memory import warn_of_oversized
from embtool.layout.target import Target, resolve_layout, with_batch_size


def relayout(
    source: Source, target: Target, limits: GivenLimits | None, format: Format | None
) -> tuple[Source, Layout]:
    """Return the source with its features at the new batch size, and the layout with its limits.

    `format` is the one to be written, or none for a table set. No file is touched.
    """
    layout = resolve_layout(target, source.layout, list(source.specs.values()))
    if format is not None and format.fit_layout:
        layout = format.fit_layout(source, layout, target)
    if format is None:
        layout = limits_for_set(source, layout, limits)
    elif format.has_limits:
        layout = limits_for_checkpoint(source, layout, limits)
    elif limits is not None:
        raise BadInput(f"{format.name} has no place for FDO limits, so leave out --limits.")
    if format is None or format.has_layout:
        warn_of_oversized(layout, source.specs)
    return at_batch_size(source, layout.batch_size), layout


def at_batch_size(source: Source, batch_size: int | None) -> Source:
    """Scale the shapes of the tables' features from the source's batch size to this one."""
    old = source.layout.batch_size if source.layout else None
    return source.with_tables(
        replace(table, spec=with_batch_size(table.spec, old, batch_size))
        for table in source.tables.values()
    )
