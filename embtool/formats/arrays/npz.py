"""NumPy's `.npz`: a zip archive of `.npy` members."""

import contextlib
import zipfile
from collections.abc import Mapping
from typing import BinaryIO, cast

from embtool.containers.detect import Container
from embtool.containers.kinds import Kind
from embtool.containers.numpy_files import NPY_SUFFIX
from embtool.engine.group import Group
from embtool.engine.source import Source
from embtool.formats.arrays.npy import header_for
from embtool.formats.arrays.streams import StreamSink
from embtool.formats.arrays.tables import file_source, keyed_readers
from embtool.formats.interface import Format, Hints
from embtool.rows.readers import RowReader
from embtool.storage.publishing import Output


class NpzSink(StreamSink):
    def __init__(self, output: Output, readers: Mapping[str, RowReader]) -> None:
        super().__init__(output, readers)
        self._headers = {key: header_for(key, reader) for key, reader in self.readers.items()}
        self._archive_open = contextlib.ExitStack()
        self._member_open = contextlib.ExitStack()

    def begin(self, group: Group) -> None:
        super().begin(group)
        self._archive = self._archive_open.enter_context(zipfile.ZipFile(self.stream, "w"))
        self._archive_open.push(self._member_open)

    def start_array(self, key: str) -> BinaryIO:
        self._member_open.close()
        member = self._archive.open(zipfile.ZipInfo(key + NPY_SUFFIX), "w", force_zip64=True)
        self._member_open.enter_context(member).write(self._headers[key])
        return cast(BinaryIO, member)

    def finish(self, group: Group) -> None:
        super().finish(group)
        self._archive_open.close()

    def abandon(self) -> None:
        # With the stream closed first, a reader of stdout gets no archive that looks whole.
        with contextlib.suppress(OSError, ValueError, AttributeError), self._archive_open:
            self.stream.close()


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
