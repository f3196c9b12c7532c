"""The FDO limits that go with a layout when tables move to it. They never shrink silently."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from embtool.engine.source import Source
from embtool.errors import log
from embtool.fdo.limits.advice import FdoLimits, Margin
from embtool.fdo.limits.files import GivenLimits, limits_by_stack
from embtool.fdo.statistics.stored import measured_limits, nearest_first, same_stacking, stored_in
from embtool.layout.layout import Layout, Limits, Stack
from embtool.layout.slices import estimate

_MEASURE = "These are estimates: measure them with fdo scan"


def limits_for_checkpoint(source: Source, layout: Layout, file: GivenLimits | None) -> Layout:
    """The layout with limits for its own shard count and batch size.

    They come from `file`, else from the source's statistics for this slice, else by scaling up.
    """
    layout, given = _from_file(source, layout, file)
    known = measured_limits(stored_in(source).scans, layout, Margin())
    chosen = {
        stack.tables: given.get(stack.tables)
        or _measured(source, stack, layout, known)
        or _estimated(source, stack, layout, known)
        for stack in layout.stacks_of(source.tables)
    }
    return _with_limits(source, layout, chosen)


def limits_for_set(source: Source, layout: Layout, file: GivenLimits | None) -> Layout:
    """The layout with the limits of `file`. Other stacks keep theirs, for their own slice."""
    layout, given = _from_file(source, layout, file)
    for stack in layout.stacks_of(source.tables):
        if stack.limits and stack.tables not in given and _is_new(source, stack):
            _warn_of_new(stack, stack.limits)
    return _with_limits(source, layout, given)


def _from_file(
    source: Source, layout: Layout, file: GivenLimits | None
) -> tuple[Layout, Mapping[tuple[str, ...], Limits]]:
    """The file's limits, and the layout, which takes their batch size if it has none."""
    if file is None:
        return layout, {}
    stacks = layout.stacks_of(source.tables)
    given = limits_by_stack(*file, layout, stacks)
    for stack in stacks:
        if (new := given.get(stack.tables)) is None:
            log.warning(f"--limits has none for stack {stack.name!r}")
            continue
        _warn_if_lower(source, stack, new)
        _warn_if_estimated(stack, new)
    size = layout.batch_size or next(iter(given.values())).batch_size
    return replace(layout, batch_size=size), given


def _with_limits(
    source: Source, layout: Layout, chosen: Mapping[tuple[str, ...], Limits | None]
) -> Layout:
    stacks = {stack.tables: stack for stack in layout.stacks}
    for stack in layout.stacks_of(source.tables):
        if limits := chosen.get(stack.tables):
            stacks[stack.tables] = replace(stack, limits=limits)
    return replace(layout, stacks=tuple(stacks.values()))


def _measured(
    source: Source, stack: Stack, layout: Layout, known: Sequence[FdoLimits]
) -> Limits | None:
    found = [
        item.limits
        for item in known
        if item.slice.holds_for(layout)
        and same_stacking(item.tables, item.rotations, stack, layout.shards)
    ]
    if not found:
        return None
    old = stack.limits
    if old and not old.estimated and old.are_for(layout.shards, layout.batch_size):
        found.append(old)  # Limits that were chosen for this very slice may hold headroom.
    new = _largest(found, layout, estimated=False)
    _warn_if_lower(source, stack, new)
    return new


def _estimated(
    source: Source, stack: Stack, layout: Layout, known: Sequence[FdoLimits]
) -> Limits | None:
    bases = [item for item in (_from_statistics(stack, layout, known), stack.limits) if item]
    if not bases:
        return None
    new = _largest([estimate([item], layout) for item in bases], layout, estimated=True)
    if (old := stack.limits) is None:
        log.warning(
            f"stack {stack.name!r}: its limits {_pair(new)} are scaled from another slice, "
            f"batch size or stacking. {_MEASURE}"
        )
    elif _is_new(source, stack):
        _warn_of_new(stack, new)
    elif _pair(new) == _pair(old):
        _warn_if_estimated(stack, old)
        return old
    else:
        log.warning(
            f"stack {stack.name!r}: its limits {_pair(old)} were scaled up to {_pair(new)}. "
            f"{_MEASURE}"
        )
    return new


def _from_statistics(stack: Stack, layout: Layout, known: Sequence[FdoLimits]) -> Limits | None:
    """Estimate from the nearest stack of these tables, or else from stacks that cover them."""
    alike = [item for item in known if set(item.tables) == set(stack.tables)]
    wanted, parts = set(stack.tables), []
    for item in nearest_first(alike or known, layout):
        if not wanted.isdisjoint(item.tables):
            wanted.difference_update(item.tables)
            parts.append(item.limits)
    return None if wanted else estimate(parts, layout)


def _largest(some: Sequence[Limits], layout: Layout, *, estimated: bool) -> Limits:
    ids, uniques = max(item.max_ids for item in some), max(item.max_uniques for item in some)
    return Limits(ids, uniques, layout.shards, layout.batch_size, estimated)


def _is_new(source: Source, stack: Stack) -> bool:
    """Whether the source stacks these tables otherwise, so that the limits are only a sum."""
    old = (source.layout or Layout()).stack_of(stack.tables[0])
    return set(old.tables) != set(stack.tables)


def _warn_of_new(stack: Stack, limits: Limits) -> None:
    log.warning(
        f"stack {stack.name!r} is new, and gets the limits {_pair(limits)} from its tables' old "
        f"stacks. {_MEASURE}"
    )


def _warn_if_estimated(stack: Stack, limits: Limits) -> None:
    if limits.estimated:
        log.warning(f"stack {stack.name!r}: its limits are {_pair(limits)}. {_MEASURE}")


def _warn_if_lower(source: Source, stack: Stack, new: Limits) -> None:
    old = None if _is_new(source, stack) else stack.limits
    if old and (new.max_ids < old.max_ids or new.max_uniques < old.max_uniques):
        log.warning(f"stack {stack.name!r}: a limit goes down from {_pair(old)} to {_pair(new)}")


def _pair(limits: Limits) -> str:
    return f"{limits.max_ids}/{limits.max_uniques}"
