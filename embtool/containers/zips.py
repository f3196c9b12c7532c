"""Members of a zip archive as plain ranges of a file, with their CRCs checked."""

import bz2
import contextlib
import copy
import lzma
import struct
import threading
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO, cast

from embtool.errors import BrokenSource
from embtool.storage import unpacking
from embtool.storage.blobs import Blob, Costs
from embtool.storage.location import Location
from embtool.storage.scratch import Scratch

_LOCAL_HEADER = struct.Struct("<26xHH")  # Ends with the lengths of the name and the extra field.
_LZMA_HEADER = struct.Struct("<4xBI")  # Ends with lc, lp and pb in one byte, and the dictionary.
_ZIP_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    struct.error,
    EOFError,
    RuntimeError,  # Encryption, or an unknown method.
    ValueError,
    OSError,  # bz2 raises one, without an errno, for damage.
)


@contextlib.contextmanager
def open_zip(path: Location) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path.open().stream()) as archive:
            if any(member.header_offset < 0 for member in archive.infolist()):
                raise zipfile.BadZipFile("its directory points outside it")
            yield archive
    except _ZIP_ERRORS as error:
        if isinstance(error, OSError) and error.errno:
            raise
        raise BrokenSource(f"{path} is cut short or damaged: {error}.") from None


def _checked(decoder: bz2.BZ2File | lzma.LZMAFile, member: zipfile.ZipInfo) -> IO[bytes]:
    """Have zipfile end the decoded bytes at the member's size, and check their CRC."""
    decoded = copy.copy(member)
    decoded.compress_type, decoded.compress_size = zipfile.ZIP_STORED, member.file_size
    return cast(IO[bytes], zipfile.ZipExtFile(decoder, "r", decoded))


class ZipMembers:
    def __init__(self, path: Location) -> None:
        self._path = path
        self._file = path.open()
        self._extents: dict[str, Blob] = {}
        self._lock = threading.Lock()

    def open(self, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> IO[bytes]:
        """Like `archive.open`, which would decode any amount of bzip2 or LZMA in one read."""
        stream = archive.open(member)
        if member.compress_type not in (zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA):
            return stream
        stream.close()
        stored = self._stored(member).stream()
        if member.compress_type == zipfile.ZIP_BZIP2:
            return _checked(bz2.BZ2File(stored), member)
        bits, dictionary = _LZMA_HEADER.unpack(stored.read(_LZMA_HEADER.size))
        options = {"lc": bits % 9, "lp": bits // 9 % 5, "pb": bits // 45, "dict_size": dictionary}
        filters = [{"id": lzma.FILTER_LZMA1, **options}]
        return _checked(lzma.LZMAFile(stored, format=lzma.FORMAT_RAW, filters=filters), member)

    def locate(self, member: zipfile.ZipInfo) -> Blob:
        """A member's bytes, checked. A compressed one is unpacked to scratch."""
        with self._lock:
            if member.filename not in self._extents:
                stored = member.compress_type == zipfile.ZIP_STORED
                self._extents[member.filename] = (
                    self._check(member) if stored else self._unpack(member)
                )
            return self._extents[member.filename]

    def peek(self, member: zipfile.ZipInfo) -> Blob:
        """Like `locate`, but without reading a stored member through to check it."""
        stored = member.compress_type == zipfile.ZIP_STORED
        return self._stored(member) if stored else self.locate(member)

    def costs_of(self, member: zipfile.ZipInfo) -> Costs:
        """What it costs to read the bytes that `locate` returns."""
        return self._file.costs if member.compress_type == zipfile.ZIP_STORED else Scratch.costs

    def _stored(self, member: zipfile.ZipInfo) -> Blob:
        lengths = _LOCAL_HEADER.unpack(self._file.read(member.header_offset, _LOCAL_HEADER.size))
        offset = member.header_offset + _LOCAL_HEADER.size + sum(lengths)
        return self._file.part(offset, member.compress_size)

    def _check(self, member: zipfile.ZipInfo) -> Blob:
        extent, crc = self._stored(member), 0
        for chunk in extent.chunks(0, extent.size):
            crc = zlib.crc32(chunk, crc)
        if (crc, extent.size) != (member.CRC, member.file_size):
            raise BrokenSource(f"{self._path} is damaged: {member.filename} fails its CRC check.")
        return extent

    def _unpack(self, member: zipfile.ZipInfo) -> Blob:
        what = f"{self._path}: {member.filename}"
        with open_zip(self._path) as archive, self.open(archive, member) as stream:
            if member.compress_type == zipfile.ZIP_LZMA:
                header = self._stored(member).part(0, _LZMA_HEADER.size).whole()
                unpacking.check_memory(
                    min(_LZMA_HEADER.unpack(header)[1], member.file_size),
                    f"{what} has a large LZMA dictionary",
                    "Unzip it first",
                )
            extent = unpacking.scratch_for(member.file_size).spool(stream, what, member.file_size)
        if extent.size != member.file_size:
            raise BrokenSource(f"{self._path} is damaged: {member.filename} is cut short.")
        return extent
