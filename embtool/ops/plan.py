"""`plan`: what tables take of each device's memory, from shapes alone."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from embtool.engine.source import Source, SourceTable
from embtool.errors import BadInput, listed, log
from embtool.fdo.limits.advice import ESTIMATED, MEASURED
from embtool.fdo.limits.files import (
    GivenLimits,
    Sizes,
    limits_by_stack,
    read_limits,
    sizes_for,
    slices_in,
)
from embtool.layout.layout import SPARSECORE, Layout, Limits, Stack
from embtool.layout.memory import (
    DEFAULT_LIMIT,
    Estimates,
    StackDemand,
    estimate_step,
    gib_above,
    largest_buffer,
    oversized,
    padded_bytes,
)
from embtool.layout.stacking import pad_stack
from embtool.layout.target import (
    AUTO_STACKED,
    Target,
    adopt_stacks,
    resolve_layout,
    with_batch_size,
)
from embtool.layout.topology import GENERATIONS, Generation, Topology, parse_topology
from embtool.ops.compiling.compiler import Model, compile_models
from embtool.ops.settings import configured
from embtool.ops.shorthands import PickLike, as_pick
from embtool.ops.sources import ALL, Pick, as_list, open_whole, pick_tables, split_version
from embtool.reprs import brief_repr
from embtool.rows.initializers import initial_rows
from embtool.storage.inputs import PathLike
from embtool.tables.table import PARAMETERS, Table, parse_shape
from embtool.units import GIB, ceil_div, parse_size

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
    """The tables on one slice. The fields from `parameters` to `hbm` are bytes per device.

    usable: what the TPU compiler lets a program take of a device's `hbm`.
    estimates: what a step needs besides, on SparseCores, given each stack's `demands`.
    reasons: why it does not fit, if it does not.
    compiles, compiled_bytes: what the compiler said, and needs of a device, if it was asked.
    """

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
    usable: int = 0
    estimates: Estimates = field(default_factory=Estimates)
    demands: tuple[StackDemand, ...] = ()
    batch_size: int | None = None
    minibatching: bool = False
    reasons: tuple[str, ...] = ()
    compiles: bool | None = None
    compiled_bytes: int | None = None

    __repr__ = brief_repr

    @property
    def total(self) -> int:
        """What is known exactly, without the estimates."""
        return self.parameters + self.slots + self.padding + self.reserve

    @property
    def needed(self) -> int:
        """All that a device must hold: by the compiler's count if there is one."""
        if self.compiled_bytes is not None:
            return self.compiled_bytes + self.reserve
        return self.total + self.estimates.total

    @property
    def fits(self) -> bool:
        return not self.reasons


@dataclass(frozen=True)
class Planning:
    """The `slices` that were asked for, and each TPU generation's `smallest` that fits, if any."""

    tables: Mapping[str, Table]
    slices: Sequence[SlicePlan]
    smallest: Mapping[str, SlicePlan | None]

    __repr__ = brief_repr


def plan(
    sources: PathLike | Iterable[PathLike],
    *,
    topologies: str | Sequence[str] = (),
    pick: PickLike = ALL,
    optimizer: str | None = None,
    dtype: str = "float32",
    stack: str | None = None,
    batch_size: int | None = None,
    reserve: int | str = 0,
    limits: PathLike | None = None,
    compile: bool = False,
) -> Planning:
    """Work out memory per device for sources, or tables given as `NAME:ROWS:DIM` of `dtype`.

    Without `topologies`, the source's own is planned, if it records one. `optimizer` replaces
    every table's. `reserve` is what each device needs for everything else, in bytes or as `1GiB`.

    limits: the JSON of `fdo scan` or `fdo limits`, whose slices and batch size are the defaults.
    compile: ask the TPU compiler about each slice, or without any, about the smallest that fit.
    """
    pick = as_pick(pick)
    if isinstance(reserve, str):
        reserve = 0 if reserve == "0" else parse_size(reserve)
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
    wanted = as_list(topologies)
    given = None if limits is None else read_limits(limits)
    if given:
        wanted, batch_size = _as_measured(given, wanted, batch_size)
    stacking = Target(stack=stack, batch_size=batch_size)
    is_auto = stack == "auto" or any(AUTO_STACKED in table.origin for table in tables.values())
    if is_auto and stack != "none" and not (batch_size or current.batch_size):
        log.warning("without --batch-size, stacks are not limited by their activations' size")
    planner = _Planner(tables, current, stacking, reserve, given)
    found = planner.everywhere(wanted)
    if compile:
        return planner.compiled(found)
    for item in found.slices:
        _warn_if_untrainable(item)
    return found


def _warn_if_untrainable(item: SlicePlan) -> None:
    """The tables may fit a slice for which the library cannot prepare a batch."""
    if not item.stacks:
        return
    cores = f"the {item.shards} SparseCores of {item.topology}"
    if item.shards & (item.shards - 1):
        log.warning(f"jax-tpu-embedding prepares input only for a power of two, not for {cores}")
    if item.batch_size and item.batch_size % item.shards:
        log.warning(f"{cores} cannot share a batch of {item.batch_size} equally")


def plan_source(source: Source, topologies: Sequence[str] = ()) -> Planning:
    """Plan a source that is open already, as it is and without warnings."""
    return _Planner(source.specs, source.layout or Layout(), Target()).everywhere(topologies)


def _as_measured(
    given: GivenLimits, topologies: list[str], batch_size: int | None
) -> tuple[list[str], int | None]:
    """The slices and the batch size: those asked for, or else those of the limits."""
    measured = [on for on in slices_in(given) if batch_size in (None, on.batch_size)]
    measured = measured or slices_in(given)  # The mismatch is reported for the first slice.
    sizes = sorted({on.batch_size for on in measured if on.batch_size})
    if batch_size is None and len(sizes) > 1:
        raise BadInput(
            f"{given.name} has the batch sizes {listed(sizes)}. Choose with --batch-size."
        )
    if not (names := topologies or [on.topology for on in measured if on.topology]):
        raise BadInput(f"{given.name} names no slice. Pass --topology, as in v5p-16.")
    return names, next(iter(sizes), None) if batch_size is None else batch_size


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


@dataclass(frozen=True)
class _Planner:
    tables: Mapping[str, Table]
    current: Layout
    stacking: Target
    reserve: int = 0
    given: GivenLimits | None = None

    @property
    def batch_size(self) -> int | None:
        return self.stacking.batch_size or self.current.batch_size

    def everywhere(self, topologies: Sequence[str]) -> Planning:
        own = [self.current.topology] if self.current.topology else []
        asked = {item: self._on(item) for item in map(parse_topology, topologies or own)}
        unmeasured = replace(self, given=None)  # Limits hold only for their own slice.
        smallest = {name: unmeasured._smallest(item, asked) for name, item in GENERATIONS.items()}
        return Planning(self.tables, list(asked.values()), smallest)

    def compiled(self, found: Planning) -> Planning:
        """The plans with the compiler's verdicts in place of those from shapes."""
        candidates = found.slices or [item for item in found.smallest.values() if item]
        plans = [item for item in candidates if item.stacks]
        if not plans:
            log.warning("nothing was compiled: --compile needs a slice of v5p, v6e or tpu7x")
        if odd := [item.topology for item in plans if item.shards & (item.shards - 1)]:
            raise BadInput(
                f"{listed(odd)} cannot be compiled for: jax-tpu-embedding needs a power of two "
                "of SparseCores."
            )
        judged = {}
        verdicts = compile_models([self._model(item) for item in plans])
        for item, verdict in zip(plans, verdicts, strict=True):
            known = replace(item, compiles=verdict.size is not None, compiled_bytes=verdict.size)
            if verdict.reason is None:
                reasons = _beyond_memory(known)
            else:
                reasons = (verdict.reason, *item.reasons)
            judged[item.topology] = replace(known, reasons=reasons)
        return Planning(
            self.tables,
            [judged.get(item.topology, item) for item in found.slices],
            {name: it and judged.get(it.topology, it) for name, it in found.smallest.items()},
        )

    def _model(self, item: SlicePlan) -> Model:
        stacks = [
            ([self._scaled(name) for name in stack.tables], demand)
            for stack, demand in zip(item.stacks, item.demands, strict=True)
        ]
        return Model(parse_topology(item.topology), stacks, item.batch_size, item.minibatching)

    def _scaled(self, name: str) -> Table:
        return with_batch_size(self.tables[name], self.current.batch_size, self.batch_size)

    def _smallest(
        self, generation: Generation, asked: Mapping[Topology, SlicePlan]
    ) -> SlicePlan | None:
        unpadded = sum(table.nbytes for table in self.tables.values())
        plans = (
            asked.get(topology) or self._on(topology)
            for topology in generation.usual_slices()
            if unpadded <= topology.devices * (generation.usable_per_device - self.reserve)
        )
        return next((item for item in plans if item.fits), None)

    def _on(self, topology: Topology) -> SlicePlan:
        tables, devices = list(self.tables.values()), topology.devices
        stacking = self.stacking if topology.sparsecores else Target()
        # A batch of one gives the stacks of an unknown batch, without a warning for every slice.
        target = replace(stacking, topology=topology.name, batch_size=self.batch_size or 1)
        layout = replace(resolve_layout(target, self.current, tables), batch_size=self.batch_size)
        stacks = layout.stacks_of(self.tables) if layout.strategy == SPARSECORE else []
        arrays = tuple(self._stack(item, layout, devices) for item in stacks)
        if stacks:
            taken = sum(item.bytes_per_device for item in arrays)
        else:
            taken = sum(ceil_div(table.rows, devices) * table.row_bytes for table in tables)
        parameters = sum(table.rows * table.arrays[PARAMETERS].nbytes for table in tables)
        slots = sum(table.nbytes for table in tables) - parameters
        found = SlicePlan(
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
            arrays,
            usable=topology.generation.usable_per_device,
            batch_size=self.batch_size,
        )
        if stacks:
            found = self._with_step(found, stacks, layout)
        too_large = filter(None, (oversized(item, self.tables, layout) for item in stacks))
        return replace(found, reasons=(*too_large, *_beyond_memory(found)))

    def _stack(self, stack: Stack, layout: Layout, devices: int) -> StackPlan:
        padded = pad_stack(stack, self.tables, layout.shards)
        taken = padded_bytes(padded, self.tables) // devices
        return StackPlan(stack.name, stack.tables, padded.rows, padded.width, taken)

    def _with_step(self, found: SlicePlan, stacks: Sequence[Stack], layout: Layout) -> SlicePlan:
        """Add what a training step asks of each stack, and the memory that this takes."""
        given = self.given
        measured = limits_by_stack(*given, layout, stacks) if given else {}
        sizes = sizes_for(given, layout, stacks) if given else [Sizes()] * len(stacks)
        if given and (lacking := [item.name for item in stacks if item.tables not in measured]):
            log.warning(f"--limits has none for {listed(lacking)} on {found.topology}")
        minibatching = any(item.minibatching for item in sizes)
        demands, estimates = [], Estimates()
        for stack, size in zip(stacks, sizes, strict=True):
            max_ids, max_uniques, basis = _limits(stack, measured.get(stack.tables), layout)
            most = largest_buffer(max_ids, layout, minibatching=minibatching)
            demand = StackDemand(
                stack=stack.name,
                max_ids_per_partition=max_ids,
                max_unique_ids_per_partition=max_uniques,
                basis=basis,
                samples=max(size.samples or 0, sum(map(self._samples, stack.tables))),
                buffer_size=min(size.buffer_size or most, most),
            )
            demands.append(demand)
            estimates += estimate_step(demand, stack, self.tables, layout)
        return replace(
            found, estimates=estimates, demands=tuple(demands), minibatching=minibatching
        )

    def _samples(self, name: str) -> int:
        return sum(item.samples for item in self._scaled(name).features) or self.batch_size or 0


def _limits(stack: Stack, given: Limits | None, layout: Layout) -> tuple[int, int, str]:
    """A stack's most ids and unique ids, and where they come from."""
    if given:
        return given.max_ids, given.max_uniques, ESTIMATED if given.estimated else MEASURED
    if stack.limits and stack.limits.max_ids and stack.limits.max_uniques:
        own = stack.limits.scaled_to(layout.shards, layout.batch_size)
        return own.max_ids, own.max_uniques, ESTIMATED if own.estimated else "recorded"
    return DEFAULT_LIMIT, DEFAULT_LIMIT, "default"


def _beyond_memory(item: SlicePlan) -> tuple[str, ...]:
    if item.needed <= item.usable:
        return ()
    usable = f"but a program can use {item.usable / GIB:.2f} GiB of its HBM"
    if item.total > item.usable or item.compiles:
        size = item.needed if item.compiles else item.total
        return (f"a device needs {gib_above(size)}, {usable}. Take a larger slice.",)
    way_out = "Take a larger slice" if item.total > item.estimates.total else "Stack more tables"
    return (
        f"a device needs {gib_above(item.total)} and an estimated "
        f"{gib_above(item.estimates.total)} for a step, {usable}. {way_out}, or lower the limits "
        "or the batch size.",
    )
