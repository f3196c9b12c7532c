"""The layout that a user asks for, and how it combines with the one that tables have."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace

from embtool.errors import BadInput, log, unknown
from embtool.layout.layout import DIV, MOD, SPARSECORE, Layout, Limits, Stack
from embtool.layout.slices import estimate
from embtool.layout.stacking import ACTIVATION_BYTES_LIMIT, auto_groups, rotated_stack, stack_name
from embtool.layout.topology import parse_topology
from embtool.tables.bounds import MAX_BATCH_SIZE
from embtool.tables.table import Table
from embtool.units import whole_number

STACK_MODES = ("keep", "auto", "none")
# In the `origin` of a table that no trainer has stacked yet, and that each slice stacks anew.
AUTO_STACKED = "auto_stacked"
_USUAL_SPARSECORES_PER_DEVICE = 4


@dataclass(frozen=True, kw_only=True)
class Target:
    """A wanted layout: a `topology`, or `shards` and `hosts`. What is left out is kept."""

    topology: str | None = None
    shards: int | None = None
    hosts: int | None = None
    strategy: str | None = None
    stack: str | None = None
    batch_size: int | None = None

    def __post_init__(self) -> None:
        for name in ("shards", "hosts", "batch_size"):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, whole_number(value, f"--{name.replace('_', '-')}"))
        if self.topology is not None and (self.shards is not None or self.hosts is not None):
            raise BadInput("give --topology, or --shards and --hosts, but not both.")
        if self.stack not in (None, *STACK_MODES):
            raise unknown("--stack mode", str(self.stack), STACK_MODES)
        if self.batch_size is not None and self.batch_size < 1:
            raise BadInput(f"--batch-size must be at least 1, not {self.batch_size}.")
        if self.batch_size is not None and self.batch_size > MAX_BATCH_SIZE:
            raise BadInput(f"--batch-size can be at most {MAX_BATCH_SIZE}, not {self.batch_size}.")

    def __bool__(self) -> bool:
        return self != Target()


KEEP_LAYOUT = Target()


@dataclass(frozen=True)
class SourceLayout:
    """What the user says about a source that does not record its layout."""

    strategy: str
    shards: int | None = None
    topology: str | None = None

    def layout(self, shards: int, where: object) -> Layout:
        """The layout, given the number of shards that the source turned out to have."""
        if self.shards not in (None, shards):
            raise BadInput(
                f"{where} has {shards} shards, but --source-layout says {self.shards}. "
                "Is a file missing?"
            )
        if self.topology:
            return resolve_layout(Target(topology=self.topology), None, [])
        return Layout(self.strategy, shards)


def parse_source_layout(text: str) -> SourceLayout:
    """Read `div`, `mod`, either with `:N`, or a topology."""
    strategy, colon, count = text.partition(":")
    if strategy in (DIV, MOD):
        if colon and not (count.isascii() and count.isdigit() and len(count) < 10):
            raise BadInput(f"--source-layout {text!r}: {count!r} is not a shard count.")
        return SourceLayout(strategy, Layout(strategy, int(count)).shards if colon else None)
    try:
        layout = resolve_layout(Target(topology=text), None, [])
    except BadInput as error:
        raise BadInput(f"--source-layout takes div[:N], mod[:N] or a topology: {error}") from None
    return SourceLayout(layout.strategy, layout.shards, layout.topology)


def resolve_layout(target: Target, current: Layout | None, tables: Sequence[Table]) -> Layout:
    """The layout for `tables`, which now lie in `current` if they have a layout at all."""
    current = current or Layout()
    if not target:
        return current
    layout = _resolve_shards(target, current)
    layout = replace(layout, batch_size=target.batch_size or current.batch_size)
    return replace(layout, stacks=_resolve_stacks(target.stack, layout, current, tables))


def with_batch_size(table: Table, old: int | None, new: int | None) -> Table:
    """The table with its features' shapes scaled from one global batch size to another."""
    if not old or not new or old == new:
        return table

    def scaled(shape: tuple[int, ...]) -> tuple[int, ...]:
        return (max(1, shape[0] * new // old), *shape[1:]) if shape else shape

    features = tuple(
        replace(item, input_shape=scaled(item.input_shape), output_shape=scaled(item.output_shape))
        for item in table.features
    )
    return replace(table, features=features)


def _resolve_shards(target: Target, current: Layout) -> Layout:
    plain_strategy = target.strategy or (MOD if current.strategy == MOD else DIV)
    if target.topology is not None:
        topology = parse_topology(target.topology)
        if per_device := topology.generation.sparsecores_per_device:
            strategy = target.strategy or SPARSECORE
            return Layout(strategy, topology.sparsecores, topology.hosts, topology.name, per_device)
        if plain_strategy == SPARSECORE:
            raise BadInput(f"{topology.name} has no SparseCores to use. Choose div or mod.")
        return Layout(plain_strategy, topology.hosts, topology.hosts, topology.name)
    if target.shards is not None:
        hosts = 1 if target.hosts is None else target.hosts
        return Layout(plain_strategy, target.shards, hosts, None, current.sparsecores_per_device)
    layout = replace(current, strategy=target.strategy or current.strategy)
    if target.hosts not in (None, layout.hosts):
        return replace(layout, hosts=target.hosts or 0, topology=None)
    return layout


def _resolve_stacks(
    mode: str | None, layout: Layout, current: Layout, tables: Sequence[Table]
) -> tuple[Stack, ...]:
    if mode in (None, "keep"):
        stacks = current.stacks
        waiting = {table.name: table for table in tables if AUTO_STACKED in table.origin}
        if waiting and layout.strategy == SPARSECORE:
            stacks = tuple(stack for stack in stacks if stack.tables[0] not in waiting)
            stacks += tuple(_auto_stacks(layout, current, list(waiting.values())))
        if mode:  # Chosen by the user, so no longer what auto stacking would do.
            stacks = tuple(replace(stack, auto_budget=None) for stack in stacks)
        if _same_cores(layout, current):
            return stacks
        return tuple(_rotated(stack, layout) for stack in stacks)
    if mode == "auto":
        made = _auto_stacks(layout, current, tables)
    else:
        made = [Stack(table.name, (table.name,), ()) for table in tables]
    made = [replace(stack, limits=_inherited_limits(stack, layout, current)) for stack in made]
    return tuple(
        _rotated(stack, layout) for stack in made if stack.tables != (stack.name,) or stack.limits
    )


def _auto_stacks(layout: Layout, current: Layout, tables: Sequence[Table]) -> list[Stack]:
    if layout.strategy != SPARSECORE:
        raise BadInput(f"--stack auto needs a sparsecore layout, not {layout.strategy}.")
    if layout.batch_size is None:
        log.warning("without --batch-size, stacks are not limited by their activations' size")
    automatic = [stack for stack in current.stacks if stack.auto_budget]
    budget = next((stack.auto_budget for stack in automatic), None) or ACTIVATION_BYTES_LIMIT
    stride = next((stack.stride for stack in automatic if stack.stride is not None), None)
    scaled = [with_batch_size(item, current.batch_size, layout.batch_size) for item in tables]
    groups = auto_groups(scaled, layout.shards, layout.batch_size, budget)
    return [Stack(stack_name(group), tuple(group), (), None, stride, budget) for group in groups]


def _inherited_limits(stack: Stack, layout: Layout, current: Layout) -> Limits | None:
    """A partition of a new stack holds at most what those of its tables' old stacks held."""
    old = current.stacks_of(stack.tables)
    if len(old) == 1 and set(old[0].tables) == set(stack.tables):
        return old[0].limits
    known = [item.limits for item in old if item.limits]
    return estimate(known, layout) if known else None


def _same_cores(one: Layout, other: Layout) -> bool:
    cores = operator.attrgetter("strategy", "shards", "sparsecores_per_device")
    return cores(one) == cores(other)


def _rotated(stack: Stack, layout: Layout) -> Stack:
    usual = layout.sparsecores_per_device or _USUAL_SPARSECORES_PER_DEVICE
    stride = usual if stack.stride is None else stack.stride
    rotated = rotated_stack(stack.name, stack.tables, layout.shards, stride)
    return replace(stack, rotations=rotated.rotations)


def adopt_stacks(layout: Layout, newcomers: Layout | None) -> Layout:
    """Add the stacks that tables bring along when they join others in `layout`."""
    if newcomers is None:
        return layout
    stacks = newcomers.stacks
    if not _same_cores(layout, newcomers):
        stacks = tuple(_rotated(stack, layout) for stack in stacks)
    batch_size = layout.batch_size or newcomers.batch_size
    return replace(layout, stacks=layout.stacks + stacks, batch_size=batch_size)
