"""`fdo limits`: the limits that follow from stored statistics."""

from collections.abc import Sequence
from dataclasses import replace

from embtool.errors import BadInput, log
from embtool.fdo.limits.advice import ESTIMATED, FdoLimits, Margin
from embtool.fdo.statistics.scans import Scan, Setup
from embtool.fdo.statistics.stored import limits_on
from embtool.layout.layout import SPARSECORE, Layout
from embtool.layout.target import Target
from embtool.ops.fdo.selection import of_tables, open_statistics, slice_layout
from embtool.storage.inputs import PathLike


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
    # The other stacks count too, since any of them can make a batch split.
    opened, found = open_statistics(source, program_key=program_key)
    stacks = {scan.setup.stack for scan in of_tables(opened, found, tables).scans}
    if not stacks:
        such = "such " if tables or program_key else ""
        raise BadInput(
            f"{opened.name} has no {such}FDO statistics. "
            "Store some with fdo scan --save, fdo import or fdo record."
        )
    if topology is None:
        groups: dict[Layout, list[Scan]] = {}
        for scan in found.scans:
            groups.setdefault(_layout_of(scan.setup), []).append(scan)
    else:
        groups = {slice_layout(opened, target): found.scans}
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
