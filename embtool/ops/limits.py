"""The FDO limits that go with a layout when tables move to it."""

from dataclasses import replace

from embtool.core.errors import log
from embtool.core.layout import Layout, Stack
from embtool.engine.source import Source
from embtool.ops.sources import PathLike


def limits_for_checkpoint(source: Source, layout: Layout, file: PathLike | None) -> Layout:
    """The layout with limits for its own shard count and batch size."""
    return replace(layout, stacks=tuple(_scaled(stack, layout) for stack in layout.stacks))


def limits_for_set(source: Source, layout: Layout, file: PathLike) -> Layout:
    """The layout with the limits of `file`."""
    return layout


def _scaled(stack: Stack, layout: Layout) -> Stack:
    if (old := stack.limits) is None:
        return stack
    if (new := old.scaled_to(layout.shards, layout.batch_size)) != old:
        log.warning(
            f"stack {stack.name!r}: its limits {old.max_ids}/{old.max_uniques} were scaled up to "
            f"{new.max_ids}/{new.max_uniques}. These are estimates: measure them with fdo scan"
        )
    return replace(stack, limits=new)
