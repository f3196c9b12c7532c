"""TensorFlow checkpoints, read and written without TensorFlow."""

from embtool.containers.detect import Container
from embtool.containers.kinds import Kind
from embtool.engine.sink import Sink
from embtool.engine.source import Source
from embtool.formats.checkpoints.tensorflow.names import FORMAT_NAME
from embtool.formats.checkpoints.tensorflow.prefixes import claims
from embtool.formats.interface import Destination, Format, Hints
from embtool.layout.layout import Layout
from embtool.layout.target import Target


def _read(container: Container, hints: Hints) -> Source:
    from embtool.formats.checkpoints.tensorflow.reader import read

    return read(container.location, hints)


def _write(source: Source, destination: Destination) -> Sink:
    from embtool.formats.checkpoints.tensorflow.writer import Writer

    return Writer(source, destination)


def _fit_layout(source: Source, layout: Layout, target: Target) -> Layout:
    from embtool.formats.checkpoints.tensorflow.flavours import fit_layout

    return fit_layout(source, layout, target)


FORMAT = Format(
    FORMAT_NAME,
    set(Kind),
    _read,
    _write,
    (".ckpt",),
    claims=claims,
    fit_layout=_fit_layout,
    has_layout=True,
    has_versions=True,
)
