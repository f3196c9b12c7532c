"""`plan`: what tables take of each device's memory, from shapes alone."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from embtool.engine.source import Source, SourceTable
from embtool.errors import BadInput, log
from embtool.layout.layout import SPARSECORE, Layout, Stack
from embtool.layout.stacking import PaddedStack, pad_stack
from embtool.layout.target import Target, adopt_stacks, resolve_layout
from embtool.layout.topology import GENERATIONS, Generation, Topology, parse_topology
from embtool.ops.settings import configured
from embtool.ops.sources import ALL, Pick, as_list, open_whole, pick_tables, split_version
from embtool.rows.initializers import initial_rows
from embtool.storage.inputs import PathLike
from embtool.tables.table import PARAMETERS, Table, parse_shape
from embtool.units import ceil_div

_SHAPE = re.compile(r".*:[^/]*")


@dataclass(frozen=True)
class StackPlan:
    """One array of the trainer, `[rows, width]` with its padding, and its slots."""

    name: str
    tables: tuple[str, ...]
    rows: int
    width: int
    bytes_per_device: int


@dataclass(frozen=True)
class SlicePlan:
    """The tables on one slice. The fields from `parameters` to `hbm` are bytes per device."""

    topology: str
    chips: int
    hosts: int
    devices: int
    shards: int
    parameters: int
    slots: int
    padding: int
    reserve: int
    hbm: int
    stacks: tuple[StackPlan, ...]

    @property
    def total(self) -> int:
        return self.parameters + self.slots + self.padding + self.reserve

    @property
    def fits(self) -> bool:
        return self.total <= self.hbm


@dataclass(frozen=True)
class Planning:
    """The `slices` that were asked for, and each TPU generation's `smallest` that fits, if any."""

    tables: Mapping[str, Table]
    slices: Sequence[SlicePlan]
    smallest: Mapping[str, SlicePlan | None]


def plan(
    sources: PathLike | Iterable[PathLike],
    *,
    topologies: str | Sequence[str] = (),
    pick: Pick = ALL,
    optimizer: str | None = None,
    dtype: str = "float32",
    stack: str | None = None,
    batch_size: int | None = None,
    reserve: int = 0,
) -> Planning:
    """Work out memory per device for sources, or tables given as `NAME:ROWS:DIM` of `dtype`.

    Without `topologies`, the source's own is planned, if it records one. `optimizer` replaces
    every table's. `reserve` is the bytes that each device needs for everything else.
    """
    if reserve < 0:
        raise BadInput(f"--reserve must be 0 or more bytes, not {reserve}.")
    opened = pick_tables([_open(name, pick, dtype) for name in as_list(sources)], pick)
    tables = {
        name: _with_optimizer(table, optimizer)
        for source in opened
        for name, table in source.tables.items()
    }
    if not tables:
        raise BadInput("plan needs a table: a source, or NAME:ROWS:DIM.")
    if bare := [name for name, spec in tables.items() if not (spec.optimizer or spec.slots)]:
        which = "the tables have" if len(bare) == len(tables) else f"table {bare[0]!r} has"
        log.warning(f"{which} no optimizer, so no slots are counted; pass --optimizer")
    layouts = [source.layout for source in opened if source.layout]
    current = layouts[0] if layouts else Layout()
    for other in layouts[1:]:
        current = adopt_stacks(current, other)
    planner = _Planner(tables, current, _stacking(stack, batch_size, current), reserve)
    wanted = [topologies] if isinstance(topologies, str) else list(topologies)
    own = [current.topology] if current.topology else []
    asked = map(parse_topology, wanted or own)
    return Planning(
        tables,
        [planner.on(topology) for topology in dict.fromkeys(asked)],
        {name: planner.smallest(generation) for name, generation in GENERATIONS.items()},
    )


def _open(name: PathLike, pick: Pick, dtype: str) -> Source:
    if not _is_shape(name):
        return open_whole([name], pick, needs_rows=False)[0]
    spec = parse_shape(str(name), dtype)
    table = SourceTable(spec, {PARAMETERS: initial_rows(spec, "zeros", 0)})
    return Source(str(name), "shape", (), {spec.name: table})


def _is_shape(name: PathLike) -> bool:
    if not isinstance(name, str) or not _SHAPE.fullmatch(name) or "{shard}" in name:
        return False
    return not split_version(name)[0].exists()


def _with_optimizer(table: SourceTable, optimizer: str | None) -> Table:
    if optimizer is None:
        return table.spec
    bare = table.with_readers({PARAMETERS: table.readers[PARAMETERS]})
    return configured(bare, optimizer, {}).spec


def _stacking(stack: str | None, batch_size: int | None, current: Layout) -> Target:
    if stack == "auto" and batch_size is None and current.batch_size is None:
        log.warning("without --batch-size, stacks are not limited by their activations' size")
        batch_size = 1  # The same stacks, without this warning for every slice.
    return Target(stack=stack, batch_size=batch_size)


@dataclass(frozen=True)
class _Planner:
    tables: Mapping[str, Table]
    current: Layout
    stacking: Target
    reserve: int

    def smallest(self, generation: Generation) -> SlicePlan | None:
        unpadded = sum(table.nbytes for table in self.tables.values())
        plans = (
            self.on(topology)
            for topology in generation.usual_slices()
            if unpadded <= topology.devices * (generation.hbm_per_device - self.reserve)
        )
        return next((item for item in plans if item.fits), None)

    def on(self, topology: Topology) -> SlicePlan:
        tables, devices = list(self.tables.values()), topology.devices
        stacking = self.stacking if topology.sparsecores else Target()
        layout = resolve_layout(replace(stacking, topology=topology.name), self.current, tables)
        if layout.strategy == SPARSECORE:
            stacks = [self._stack(item, layout, devices) for item in layout.stacks_of(self.tables)]
            taken = sum(item.bytes_per_device for item in stacks)
        else:
            stacks, taken = [], sum(ceil_div(t.rows, devices) * t.row_bytes for t in tables)
        parameters = sum(table.rows * table.arrays[PARAMETERS].nbytes for table in tables)
        slots = sum(table.nbytes for table in tables) - parameters
        return SlicePlan(
            topology.name,
            topology.chips,
            topology.hosts,
            devices,
            layout.shards,
            parameters // devices,
            slots // devices,
            taken - parameters // devices - slots // devices,
            self.reserve,
            topology.generation.hbm_per_device,
            tuple(stacks),
        )

    def _stack(self, stack: Stack, layout: Layout, devices: int) -> StackPlan:
        padded = pad_stack(stack, self.tables, layout.shards)
        taken = padded_bytes(padded, self.tables) // devices
        return StackPlan(stack.name, stack.tables, padded.rows, padded.width, taken)


def padded_bytes(stack: PaddedStack, tables: Mapping[str, Table]) -> int:
    """Return what a stack and its slots take on all devices together."""
    return sum(
        rows * row.dtype.itemsize * (stack.width if row.shape else 1)
        for name, rows in stack.padded_rows.items()
        for row in tables[name].arrays.values()
    )
