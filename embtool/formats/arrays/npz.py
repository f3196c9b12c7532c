"""NumPy's `.npz`: a zip archive of `.npy` members."""

import contextlib
import zipfile
from collections.abc import Mapping
from typing import IO, BinaryIO, cast

from embtool.containers import zips
from embtool.engine.group import Group
from embtool.engine.source import Source
from embtool.errors import BadInput
from embtool.formats.arrays.npy import header_for, read_header
from embtool.formats.arrays.streams import StreamSink
from embtool.formats.arrays.tables import (
    array_in_file,
    check_fits,
    keyed_readers,
    lazy_array,
    pickled_array,
    source_from_arrays,
)
from embtool.formats.interface import Format, Hints, StoredArray
from embtool.rows.readers import RowReader
from embtool.storage.interface import Location
from embtool.storage.publishing import Output

_SUFFIX = ".npy"


def _arrays(path: Location) -> dict[str, StoredArray]:
    members, arrays = zips.ZipMembers(path), {}
    with zips.open_zip(path) as archive:
        for member in archive.infolist():
            key = member.filename.removesuffix(_SUFFIX)
            if key in arrays:
                raise BadInput(f"{path} holds {key!r} twice.")
            if key != member.filename:
                with members.open(archive, member) as stream:
                    arrays[key] = _array(members, member, stream, f"{path}: {key!r}")
    return arrays


def _array(
    members: zips.ZipMembers, member: zipfile.ZipInfo, stream: IO[bytes], where: str
) -> StoredArray:
    shape, fortran, dtype, header_bytes = read_header(stream, where)
    if dtype.hasobject:
        return pickled_array(shape, where)
    check_fits(shape, dtype, member.file_size - header_bytes, where)

    def locate() -> StoredArray:
        return array_in_file(members.locate(member), header_bytes, shape, dtype, fortran)

    return lazy_array(shape, dtype, locate)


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
        member = self._archive.open(zipfile.ZipInfo(key + _SUFFIX), "w", force_zip64=True)
        self._member_open.enter_context(member).write(self._headers[key])
        return cast(BinaryIO, member)

    def finish(self, group: Group) -> None:
        super().finish(group)
        self._archive_open.close()

    def abandon(self) -> None:
        # With the stream closed first, a reader of stdout gets no archive that looks whole.
        with contextlib.suppress(OSError, ValueError, AttributeError), self._archive_open:
            self.stream.close()


def _read(path: Location, hints: Hints) -> Source:
    return source_from_arrays(path, FORMAT.name, _arrays(path))


FORMAT = Format(
    "npz",
    lambda _, head: head.startswith(zips.MAGICS),
    _read,
    lambda source, destination: NpzSink(destination.file(), keyed_readers(source)),
    (".npz",),
    arrays=_arrays,
    has_scales=True,
)
