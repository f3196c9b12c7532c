"""Orbax checkpoints, above all those of jax-tpu-embedding, read and written without Orbax."""

from embtool.engine.sink import Sink
from embtool.engine.source import Source
from embtool.formats.checkpoints.orbax.steps import recognises
from embtool.formats.interface import Destination, Format, Hints
from embtool.storage.interface import Location


def _read(path: Location, hints: Hints) -> Source:
    from embtool.formats.checkpoints.orbax.reader import read

    return read(path, hints)


def _write(source: Source, destination: Destination) -> Sink:
    from embtool.formats.checkpoints.orbax.writer import CheckpointWriter

    return CheckpointWriter(source, destination)


FORMAT = Format(
    "orbax",
    recognises,
    _read,
    _write,
    specificity=3,
    has_layout=True,
    has_limits=True,
    has_versions=True,
)
