"""TensorFlow checkpoints, read and written without TensorFlow."""

from embtool.engine.sink import Sink
from embtool.engine.source import Source
from embtool.formats.checkpoints.tensorflow.names import FORMAT_NAME
from embtool.formats.checkpoints.tensorflow.prefixes import recognises
from embtool.formats.interface import Destination, Format, Hints
from embtool.layout.layout import Layout
from embtool.layout.target import Target
from embtool.storage.interface import Location


def _read(path: Location, hints: Hints) -> Source:
    from embtool.formats.checkpoints.tensorflow.reader import read

    return read(path, hints)


def _write(source: Source, destination: Destination) -> Sink:
    from embtool.formats.checkpoints.tensorflow.writer import Writer

    return Writer(source, destination)


def _fit_layout(source: Source, layout: Layout, target: Target) -> Layout:
    from embtool.formats.checkpoints.tensorflow.flavours import fit_layout

    return fit_layout(source, layout, target)


FORMAT = Format(
    FORMAT_NAME,
    recognises,
    _read,
    _write,
    (".ckpt",),
    specificity=20,  # A data file is raw numbers, which may look like anything.
    fit_layout=_fit_layout,
    has_layout=True,
    has_versions=True,
)
