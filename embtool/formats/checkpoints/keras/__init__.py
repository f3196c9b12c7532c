"""Keras models: `.h5`, `.weights.h5` and `.keras`, zipped or not. They are read, not written."""

import re

from embtool.containers import hdf5
from embtool.containers.detect import Container
from embtool.containers.kinds import Kind
from embtool.engine.source import Source
from embtool.formats.checkpoints.keras.files import WEIGHTS, open_model
from embtool.formats.checkpoints.keras.layers import tables_of
from embtool.formats.interface import Format, Hints

# Whichever comes first settles it: a layer's variable, or a table of a plain HDF5 file.
_TELLING_PATH = re.compile(r"(?:.*/)?(?:(vars/[0-9]+)|parameters)", re.DOTALL)
_LEGACY_ATTRIBUTES = ("layer_names", "layer_names0", "keras_version", "model_config")


def _claims(container: Container) -> bool:
    if container.kind is not Kind.HDF5:
        return WEIGHTS in (container.members if container.kind is Kind.ZIP else container.names)
    path = container.file()
    with hdf5.open_hdf5(path.open()) as file:
        if any(name in file.attrs for name in _LEGACY_ATTRIBUTES):
            return True
        for key, item in hdf5.members(file, path).items():
            if hasattr(item, "shape") and (match := _TELLING_PATH.fullmatch(key)):
                return match[1] is not None
    return False


def _read(container: Container, hints: Hints) -> Source:
    tables, layout = tables_of(open_model(container), hints)
    return Source(container.name, FORMAT.name, (container.location,), tables, layout)


FORMAT = Format(
    "keras",
    {Kind.ZIP, Kind.HDF5, Kind.FOLDER},
    _read,
    claims=_claims,
    suffixes=(".keras",),
)
