"""NumPy's `.npz`: a zip archive of `.npy` members."""

from collections.abc import Mapping
from typing import BinaryIO

from embtool.containers.detect import Container
from embtool.containers.kinds import Kind
from embtool.containers.numpy_files import NPY_SUFFIX
from embtool.engine.source import Source
from embtool.formats.arrays.npy import header_for
from embtool.formats.arrays.streams import ZipSink
from embtool.formats.arrays.tables import file_source, keyed_readers
from embtool.formats.interface import Format, Hints
from embtool.rows.readers import RowReader
from embtool.storage.publishing import Output


class NpzSink(ZipSink):
    def __init__(self, output: Output, readers: Mapping[str, RowReader]) -> None:
        super().__init__(output, readers)
        self._headers = {key: header_for(key, reader) for key, reader in self.readers.items()}

    def start_array(self, key: str) -> BinaryIO:
        self.start_member(key + NPY_SUFFIX).write(self._headers[key])
        return self.member


def _read(container: Container, hints: Hints) -> Source:
    return file_source(container, FORMAT.name, container.arrays())


FORMAT = Format(
    "npz",
    {Kind.ZIP},
    _read,
    lambda source, destination: NpzSink(destination.file(), keyed_readers(source)),
    (".npz",),
    claims=lambda container: container.has_arrays,
    has_scales=True,
)
