"""SparseCore stacks: which tables share an array, and how that array is padded."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from embtool.layout.layout import Layout, Stack
from embtool.tables.table import SCHEDULE, Table
from embtool.units import MIB, round_up

ALIGNMENT = 8  # Of a stack's width, and of each member's rows in a shard.
ACTIVATION_BYTES_LIMIT = 2 * MIB
_LONGEST_NAME = 50


@dataclass(frozen=True)
class PaddedStack:
    """A stack as its trainer holds it: an array `[shards * shard_rows, width]`."""

    shards: int
    shard_rows: int
    width: int
    row_offsets: Mapping[str, int]  # Where each member starts within a shard.
    padded_rows: Mapping[str, int]

    @property
    def rows(self) -> int:
        return self.shards * self.shard_rows


def pad_stack(stack: Stack, tables: Mapping[str, Table], shards: int) -> PaddedStack:
    """Pad each member's rows to whole aligned shards, and the width to that of the widest."""
    offsets, padded, shard_rows = {}, {}, 0
    for name in stack.tables:
        offsets[name] = shard_rows
        padded[name] = round_up(tables[name].rows, ALIGNMENT * shards)
        shard_rows += padded[name] // shards
    width = max(round_up(tables[name].dim, ALIGNMENT) for name in stack.tables)
    return PaddedStack(shards, shard_rows, width, offsets, padded)


def rotated_stack(name: str, tables: Sequence[str], shards: int, stride: int) -> Stack:
    """Each member starts `stride` shards after the last, so that their hot first ids spread."""
    rotations = tuple(index * stride % shards for index in range(len(tables)))
    return Stack(name, tuple(tables), rotations)


def stack_name(tables: Sequence[str]) -> str:
    """The name that jax-tpu-embedding gives a stack of these tables."""
    name = "_".join(tables)
    if len(name) <= _LONGEST_NAME:
        return name
    return f"{name[:_LONGEST_NAME]}...{hashlib.sha256(name.encode()).hexdigest()[:12]}"


def auto_groups(
    tables: Iterable[Table],
    shards: int,
    batch_size: int | None,
    budget: int = ACTIVATION_BYTES_LIMIT,
) -> list[list[str]]:
    """Group tables, visited in the order given, as jax-tpu-embedding's auto stacking does.

    A table without recorded features is taken to have one, of `batch_size` samples.
    """
    groups: list[list[str]] = []
    used: list[int] = []
    groups_by_kind: dict[object, list[int]] = {}
    for table in tables:
        width = round_up(table.dim, ALIGNMENT)
        samples = [feature.samples for feature in table.features] or [batch_size or 0]
        cost = 4 * width * sum(count // shards for count in samples)
        candidates = groups_by_kind.setdefault((width, *_kind(table)), [])
        fitting = (index for index in candidates if used[index] + cost <= budget)
        index = next(fitting, len(groups))
        if index == len(groups):
            candidates.append(index)
            groups.append([])
            used.append(0)
        groups[index].append(table.name)
        used[index] += cost
    return groups


def auto_stacks_alike(
    stacks: Sequence[Stack], tables: Iterable[Table], layout: Layout, budget: int
) -> bool:
    """Whether auto stacking would give the tables of `stacks` these very stacks and names."""
    members = {name for stack in stacks for name in stack.tables}
    visited = [table for table in tables if table.name in members]
    groups = auto_groups(visited, layout.shards, layout.batch_size, budget)
    made = {(stack_name(group), tuple(group)) for group in groups}
    return made == {(stack.name, stack.tables) for stack in stacks}


def _kind(table: Table) -> tuple[object, ...]:
    """What tables must have in common to be stacked, apart from their width."""
    optimizer = table.optimizer
    settings = dict(optimizer.settings if optimizer else {})
    if "lr" in settings:  # It was given later, in place of the schedule.
        settings.pop(SCHEDULE, None)
    rule = (optimizer.name, *sorted(settings.items())) if optimizer else None
    return rule, table.combiner, table.dtype, frozenset(table.slots)
