"""Keras models: `.keras`, zipped or not, `.weights.h5`, sharded weights, and Keras 2's `.h5`."""

import re

from embtool.containers import hdf5
from embtool.containers.detect import Container
from embtool.containers.kinds import Kind
from embtool.engine.source import Source
from embtool.formats.checkpoints.keras import origin, saving, writer
from embtool.formats.checkpoints.keras.files import (
    LEGACY_ATTRIBUTES,
    WEIGHTS,
    index_names,
    open_model,
)
from embtool.formats.checkpoints.keras.layers import read
from embtool.formats.interface import Format, Hints

# Whichever comes first settles it: a layer's variable, or a table of a plain HDF5 file.
_TELLING_PATH = re.compile(r"(?:.*/)?(?:(vars/[0-9]+)|parameters)", re.DOTALL)


def _claims(container: Container) -> bool:
    if container.kind is Kind.KERAS_SHARDED:
        return True
    if container.kind is Kind.ZIP:
        return WEIGHTS in container.members
    if container.kind is Kind.FOLDER:
        return WEIGHTS in container.names or bool(index_names(container.names))
    path = container.file()
    with hdf5.open_hdf5(path.open()) as file:
        if any(name in file.attrs for name in LEGACY_ATTRIBUTES):
            return True
        for key, item in hdf5.members(file, path).items():
            if hasattr(item, "shape") and (match := _TELLING_PATH.fullmatch(key)):
                return match[1] is not None
    return False


def _read(container: Container, hints: Hints) -> Source:
    return read(open_model(container), container.name, hints)


FORMAT = Format(
    origin.FORMAT_NAME,
    {Kind.ZIP, Kind.HDF5, Kind.FOLDER, Kind.KERAS_SHARDED},
    _read,
    writer.write,
    (saving.ARCHIVE_SUFFIX,),
    claims=_claims,
    fit_layout=writer.fit_layout,
    keeps=saving.is_keras_output,
    carried=origin.carried,
    with_carried=origin.with_carried,
    keys_of=origin.keys_of,
    has_layout=True,
)
