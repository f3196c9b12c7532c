"""`fdo limits`: finding stored statistics, and the limits that follow from them."""

from collections.abc import Sequence
from dataclasses import replace

from embtool.engine.source import Source
from embtool.errors import BadInput, log, unknown
from embtool.fdo.limits.advice import ESTIMATED, FdoLimits, Margin
from embtool.fdo.statistics.scans import Scan, Setup
from embtool.fdo.statistics.stored import Stored, limits_on, stored_in, with_topology
from embtool.layout.layout import SPARSECORE, Layout
from embtool.layout.target import Target, resolve_layout
from embtool.ops.sources import ALL, open_source
from embtool.storage.inputs import PathLike
from embtool.tables.table import check_name


def matching(
    source: Source,
    stored: Stored,
    tables: Sequence[str] = (),
    program_key: str | None = None,
    topology: str | None = None,
    batch_size: int | None = None,
) -> Stored:
    """Keep those of the source's statistics that pass every filter. `tables` may name stacks."""
    own = source.layout or Layout()
    names = {tables} if isinstance(tables, str) else set(tables)
    known = {*source.tables, *(stack.name for stack in own.stacks)}
    known |= {name for scan in stored.scans for name in (scan.setup.stack, *scan.setup.tables)}
    if missing := sorted(names - known):
        raise unknown("table", missing[0], sorted(known), source.name)
    layout = None if topology is None else slice_layout(source, Target(topology=topology))

    def matches(scan: Scan) -> bool:
        setup = scan.setup
        return (
            (not names or not names.isdisjoint((setup.stack, *setup.tables)))
            and program_key in (None, scan.program_key)
            and batch_size in (None, setup.batch_size)
            and (layout is None or setup.slice.is_on(layout))
        )

    named = layout or own
    return Stored(
        [with_topology(scan, named) for scan in stored.counted if matches(scan)],
        {key: with_topology(scan, named) for key, scan in stored.recorded.items() if matches(scan)},
    )


def fdo_limits(
    source: PathLike,
    *,
    tables: Sequence[str] = (),
    program_key: str | None = None,
    topology: str | None = None,
    batch_size: int | None = None,
    quantile: float = 1.0,
    headroom: float = 1.0,
) -> list[FdoLimits]:
    """The limits to train with, for one slice or for each that has statistics.

    Where none were measured for the slice and batch size, the nearest are scaled, as `estimated`.
    """
    margin, target = Margin(quantile, headroom), Target(topology=topology, batch_size=batch_size)
    opened = open_source(source, ALL, everything=True)
    stored = stored_in(opened)
    # The other stacks count too, since any of them can make a batch split.
    found = matching(opened, stored, (), program_key).scans
    picked = matching(opened, stored, tables, program_key).scans
    if not picked:
        such = "such " if tables or program_key else ""
        raise BadInput(
            f"{opened.name} has no {such}FDO statistics. "
            "Store some with fdo scan --save, fdo import or fdo record."
        )
    if topology is None:
        groups: dict[Layout, list[Scan]] = {}
        for scan in found:
            groups.setdefault(_layout_of(scan.setup), []).append(scan)
    else:
        groups = {slice_layout(opened, target): found}
    stacks = {scan.setup.stack for scan in picked}
    limits = [
        item
        for layout, some in groups.items()
        for item in limits_on(replace(layout, batch_size=batch_size), some, margin)
        if item.stack in stacks
    ]
    if any(item.basis == ESTIMATED for item in limits):
        log.warning("estimated limits are scaled from another slice or batch size: run fdo scan")
    return limits


def _layout_of(setup: Setup) -> Layout:
    per_device = setup.sparsecores_per_device
    return Layout(SPARSECORE, setup.shards, setup.hosts, setup.topology, per_device)


def slice_layout(source: Source, target: Target) -> Layout:
    """The source's tables on a slice with SparseCores, stacked as `reshard` would stack them."""
    own = source.layout or Layout()
    if (topology := own.topology if target.topology is None else target.topology) is None:
        # A checkpoint records its SparseCores, though not the name of their slice.
        if own.strategy != SPARSECORE or not own.sparsecores_per_device:
            raise BadInput(f"{source.name} records no topology. Pass --topology, as in v5p-16.")
    elif not resolve_layout(Target(topology=topology), None, []).sparsecores_per_device:
        raise BadInput(
            f"{topology} has no SparseCores to use, so it has no FDO limits. "
            "Pass a --topology of v5p, v6e or tpu7x."
        )
    wanted = Target(topology=topology, stack=target.stack, batch_size=target.batch_size)
    return resolve_layout(wanted, own, list(source.specs.values()))


def check_program_key(program_key: str) -> None:
    check_name(program_key, "program")
