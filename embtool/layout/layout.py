"""Layouts: a strategy, shards and hosts, and for SparseCore the stacks."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from fractions import Fraction
from functools import cached_property
from typing import Any

from embtool.errors import BadInput, unknown
from embtool.layout.placement import Placement
from embtool.tables.bounds import MAX_SHARDS
from embtool.tables.table import Table
from embtool.units import counted

DIV, MOD, SPARSECORE = STRATEGIES = ("div", "mod", "sparsecore")


@dataclass(frozen=True)
class Limits:
    """A stack's FDO limits, with the shard count and batch size that they hold for."""

    max_ids: int
    max_uniques: int
    shards: int
    batch_size: int | None = None
    estimated: bool = False

    def are_for(self, shards: int, batch_size: int | None) -> bool:
        """Whether they were chosen for this many shards, and for this batch size if for any."""
        return self.shards == shards and self.batch_size in (None, batch_size)

    def scaled_to(self, shards: int, batch_size: int | None) -> "Limits":
        """Limits that are safe on another slice. They never shrink.

        A partition is one sender's ids for one shard. Fewer shards mean more samples for each
        sender and fewer places to send them; more shards need not thin out a hot partition.
        """
        factor = Fraction(self.shards, shards) ** (2 if shards < self.shards else 1)
        if self.batch_size and batch_size:
            factor *= Fraction(batch_size, self.batch_size)
        if factor <= 1:
            return self
        max_ids = math.ceil(self.max_ids * factor)
        max_uniques = math.ceil(self.max_uniques * factor)
        return Limits(max_ids, max_uniques, shards, batch_size or self.batch_size, estimated=True)


@dataclass(frozen=True)
class Stack:
    """Tables that a SparseCore trainer keeps in one array, in physical order.

    stride: the rotation from one member to the next, if the trainer sets its own.
    auto_budget: the bytes of activations that auto stacking allowed, if that made the stack.
    """

    name: str
    tables: tuple[str, ...]
    rotations: tuple[int, ...]
    limits: Limits | None = None
    stride: int | None = None
    auto_budget: int | None = None


@dataclass(frozen=True)
class Layout:
    """Where each row lives.

    A table in none of the `stacks` is a stack of its own, under its own name. A `div` or `mod`
    layout remembers its stacks, but they move no rows there.
    """

    strategy: str = DIV
    shards: int = 1
    hosts: int = 1
    topology: str | None = None
    sparsecores_per_device: int | None = None
    batch_size: int | None = None
    stacks: tuple[Stack, ...] = ()

    def __post_init__(self) -> None:
        if self.strategy not in STRATEGIES:
            raise unknown("strategy", self.strategy, STRATEGIES)
        if not 1 <= self.shards <= MAX_SHARDS:
            raise BadInput(f"a layout needs 1 to {MAX_SHARDS:,} shards, not {self.shards:,}.")
        if self.hosts < 1 or self.shards % self.hosts:
            raise BadInput(
                f"{self.hosts} hosts cannot hold {self.shards} shards in equal shares. "
                "Choose a host count that divides the shard count."
            )

    @property
    def shards_per_host(self) -> int:
        return self.shards // self.hosts

    @property
    def interleaved(self) -> bool:
        return self.strategy != DIV

    def host_shards(self, host: int) -> range:
        return range(host * self.shards_per_host, (host + 1) * self.shards_per_host)

    @cached_property
    def _stack_by_table(self) -> dict[str, Stack]:
        return {table: stack for stack in self.stacks for table in stack.tables}

    def stack_of(self, table: str) -> Stack:
        return self._stack_by_table.get(table) or Stack(table, (table,), (0,))

    def stacks_of(self, tables: Iterable[str]) -> list[Stack]:
        """The stacks that hold these tables, including those of one table."""
        return list({stack.tables: stack for stack in map(self.stack_of, tables)}.values())

    def placement(self, table: Table) -> Placement:
        rotation = 0
        if self.strategy == SPARSECORE:
            stack = self.stack_of(table.name)
            rotation = stack.rotations[stack.tables.index(table.name)] % self.shards
        return Placement(table.rows, self.shards, self.interleaved, rotation)

    def check_shard(self, shard: int) -> None:
        if not 0 <= shard < self.shards:
            raise BadInput(f"there is no shard {shard}: the shards are 0 to {self.shards - 1}.")

    def keeping(self, names: Mapping[str, str]) -> "Layout":
        """The layout of just these tables, each under its new name. No row moves."""
        stacks = []
        for stack in self.stacks:
            kept = [index for index, table in enumerate(stack.tables) if table in names]
            if kept:
                tables = tuple(names[stack.tables[index]] for index in kept)
                rotations = tuple(stack.rotations[index] for index in kept)
                name = tables[0] if stack.tables == (stack.name,) else stack.name
                budget = stack.auto_budget if tables == stack.tables else None
                stacks.append(Stack(name, tables, rotations, stack.limits, stack.stride, budget))
        return replace(self, stacks=tuple(stacks))

    def __str__(self) -> str:
        text = counted(self.shards, f"{self.strategy} shard")
        if self.topology or self.hosts > 1:  # `hosts` is also 1 where a source does not say.
            text += f" on {counted(self.hosts, 'host')}"
        return f"{text} ({self.topology})" if self.topology else text


def layout_to_json(layout: Layout) -> dict[str, Any]:
    return asdict(layout)


def layout_from_json(record: Mapping[str, Any]) -> Layout:
    stacks = tuple(
        Stack(
            stack["name"],
            tuple(stack["tables"]),
            tuple(stack["rotations"]),
            stack["limits"] and Limits(**stack["limits"]),
            stack.get("stride"),
            stack.get("auto_budget"),
        )
        for stack in record["stacks"]
    )
    return Layout(**{**record, "stacks": stacks})
