"""Orbax checkpoints, above all those of jax-tpu-embedding, read and written without Orbax."""

from embtool.containers.detect import Container
from embtool.containers.kinds import Kind
from embtool.engine.sink import Sink
from embtool.engine.source import Source
from embtool.formats.checkpoints.orbax.steps import claims
from embtool.formats.interface import Destination, Format, Hints


def _read(container: Container, hints: Hints) -> Source:
    from embtool.formats.checkpoints.orbax.reader import read

    return read(container, hints)


def _write(source: Source, destination: Destination) -> Sink:
    from embtool.formats.checkpoints.orbax.writer import CheckpointWriter

    return CheckpointWriter(source, destination)


FORMAT = Format(
    "orbax",
    {Kind.FOLDER, Kind.TAR},
    _read,
    _write,
    claims=claims,
    has_layout=True,
    has_limits=True,
    has_versions=True,
)
