"""What the FDO operations share: choosing a slice, and the stored statistics that match."""

from collections.abc import Sequence

from embtool.engine.source import Source
from embtool.errors import BadInput, unknown
from embtool.fdo.statistics.scans import Scan
from embtool.fdo.statistics.stored import Stored, stored_in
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
    stored = of_tables(source, stored_in(source), tables)
    layout = None if topology is None else slice_layout(source, Target(topology=topology))

    def matches(scan: Scan) -> bool:
        return (
            program_key in (None, scan.program_key)
            and batch_size in (None, scan.setup.batch_size)
            and (layout is None or scan.setup.slice.is_on(layout))
        )

    return source, stored.where(matches).named_after(layout or source.layout or Layout())


def of_tables(source: Source, stored: Stored, tables: Sequence[str]) -> Stored:
    """Keep the statistics of these tables or stacks. Without any, keep all."""
    names = {tables} if isinstance(tables, str) else set(tables)
    known = {*source.tables, *(stack.name for stack in (source.layout or Layout()).stacks)}
    known |= {name for scan in stored.scans for name in (scan.setup.stack, *scan.setup.tables)}
    if missing := sorted(names - known):
        raise unknown("table", missing[0], sorted(known), source.name)
    if not names:
        return stored
    return stored.where(lambda scan: not names.isdisjoint((scan.setup.stack, *scan.setup.tables)))
