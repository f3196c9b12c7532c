"""Orbax checkpoints, above all those of jax-tpu-embedding, read and written without Orbax."""

from collections.abc import Mapping

from embtool.containers.detect import Container
from embtool.containers.kinds import Kind
from embtool.engine.sink import Sink
from embtool.engine.source import CarriedArray, Extras, Source
from embtool.formats.checkpoints.orbax.steps import claims
from embtool.formats.interface import Destination, Format, Hints
from embtool.layout.layout import Layout
from embtool.layout.target import Target
from embtool.tables.table import Table


def _read(container: Container, hints: Hints) -> Source:
    from embtool.formats.checkpoints.orbax.reader import read

    return read(container, hints)


def _write(source: Source, destination: Destination) -> Sink:
    from embtool.formats.checkpoints.orbax.carried import at_step, with_keras_sizes
    from embtool.formats.checkpoints.orbax.writer import CheckpointWriter

    if destination.step is not None:
        source = at_step(source, destination.step)
    return CheckpointWriter(with_keras_sizes(source), destination)


def _fit_layout(source: Source, layout: Layout, target: Target) -> Layout:
    from embtool.formats.checkpoints.orbax.writer import fit_layout

    return fit_layout(source, layout, target)


def _carried(extras: Extras) -> Mapping[str, CarriedArray]:
    from embtool.formats.checkpoints.orbax.carried import carried

    return carried(extras)


def _with_carried(extras: Extras, arrays: Mapping[str, CarriedArray]) -> Extras:
    from embtool.formats.checkpoints.orbax.carried import with_carried

    return with_carried(extras, arrays)


def _keys_of(table: Table) -> list[str]:
    from embtool.formats.checkpoints.orbax.carried import keys_of

    return keys_of(table)


FORMAT = Format(
    "orbax",
    {Kind.FOLDER, Kind.TAR},
    _read,
    _write,
    claims=claims,
    fit_layout=_fit_layout,
    carried=_carried,
    with_carried=_with_carried,
    keys_of=_keys_of,
    has_layout=True,
    has_limits=True,
    has_versions=True,
)
