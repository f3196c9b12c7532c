"""TensorFlow checkpoints, read and written without TensorFlow."""

from collections.abc import Mapping

from embtool.containers.detect import Container
from embtool.containers.kinds import Kind
from embtool.engine.sink import Sink
from embtool.engine.source import CarriedArray, Extras, Source
from embtool.formats.checkpoints.tensorflow.names import FORMAT_NAME, VALUE
from embtool.formats.checkpoints.tensorflow.prefixes import claims
from embtool.formats.interface import Destination, Format, Hints
from embtool.layout.layout import Layout
from embtool.layout.target import Target
from embtool.tables.table import Table


def _read(container: Container, hints: Hints) -> Source:
    from embtool.formats.checkpoints.tensorflow.reader import read

    return read(container.location, hints)


def _write(source: Source, destination: Destination) -> Sink:
    from embtool.formats.checkpoints.tensorflow.writer import Writer

    return Writer(source, destination)


def _fit_layout(source: Source, layout: Layout, target: Target) -> Layout:
    from embtool.formats.checkpoints.tensorflow.flavours import fit_layout

    return fit_layout(source, layout, target)


def _carried(extras: Extras) -> Mapping[str, CarriedArray]:
    from embtool.formats.checkpoints.tensorflow.carried import carried

    return carried(extras)


def _with_carried(extras: Extras, arrays: Mapping[str, CarriedArray]) -> Extras:
    from embtool.formats.checkpoints.tensorflow.carried import with_carried

    return with_carried(extras, arrays)


def _keys_of(table: Table) -> list[str]:
    from embtool.formats.checkpoints.tensorflow.origin import Origin

    return [key.removesuffix(VALUE) for key in Origin.of(table).keys.values()]


def _carries_keys(table: Table) -> bool:
    from embtool.formats.checkpoints.tensorflow.origin import Origin

    return Origin.of(table).stems is not None


FORMAT = Format(
    FORMAT_NAME,
    set(Kind),
    _read,
    _write,
    (".ckpt",),
    claims=claims,
    fit_layout=_fit_layout,
    carried=_carried,
    with_carried=_with_carried,
    keys_of=_keys_of,
    carries_keys=_carries_keys,
    has_layout=True,
    has_versions=True,
)
