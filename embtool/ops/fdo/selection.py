"""What the FDO operations share: choosing a slice, and the stored statistics that match."""

from collections.abc import Sequence

from embtool.engine.source import Source
from embtool.errors import BadInput, unknown
from embtool.fdo.statistics.scans import Scan
from embtool.fdo.statistics.stored import Stored, stored_in, with_topology
from embtool.layout.layout import SPARSECORE, Layout
from embtool.layout.target import Target, resolve_layout
from embtool.ops.sources import ALL, open_source
from embtool.storage.inputs import PathLike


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


def open_statistics(
    path: PathLike,
    tables: Sequence[str] = (),
    program_key: str | None = None,
    topology: str | None = None,
    batch_size: int | None = None,
) -> tuple[Source, Stored]:
    """A source, and those of its statistics that pass every filter. `tables` may name stacks."""
    source = open_source(path, ALL, everything=True)
    stored = stored_in(source)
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
    return source, Stored(
        [with_topology(scan, named) for scan in stored.counted if matches(scan)],
        {key: with_topology(scan, named) for key, scan in stored.recorded.items() if matches(scan)},
    )
