"""Members of a zip archive as plain ranges of a file, with their CRCs checked."""

import contextlib
import lzma
import struct
import threading
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

from embtool.core.errors import BrokenSource
from embtool.storage import fs
from embtool.storage.files import CHUNK_BYTES, File, Scratch

MAGICS = (b"PK\x03\x04", b"PK\x05\x06")
_LOCAL_HEADER = struct.Struct("<26xHH")  # Ends with the lengths of the name and the extra field.
# zipfile raises RuntimeError for encryption, and a subclass of it for an unknown method.
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, RuntimeError, ValueError)


@contextlib.contextmanager
def open_zip(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            if any(member.header_offset < 0 for member in archive.infolist()):
                raise zipfile.BadZipFile("its directory points outside it")
            yield archive
    except _ZIP_ERRORS as error:
        raise BrokenSource(f"{path} is cut short or damaged: {error}.") from None


class ZipMembers:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._file = File(path)
        self._scratch = Scratch()
        self._places: dict[str, tuple[File, int]] = {}
        self._lock = threading.Lock()

    def locate(self, member: zipfile.ZipInfo) -> tuple[File, int]:
        """The file and offset of a member's bytes. A compressed one is unpacked to scratch."""
        with self._lock:
            if member.filename not in self._places:
                stored = member.compress_type == zipfile.ZIP_STORED
                self._places[member.filename] = (
                    self._check(member) if stored else self._unpack(member)
                )
            return self._places[member.filename]

    def peek(self, member: zipfile.ZipInfo) -> tuple[File, int]:
        """Like `locate`, but without reading a stored member through to check it."""
        if member.compress_type != zipfile.ZIP_STORED:
            return self.locate(member)
        lengths = _LOCAL_HEADER.unpack(self._file.read(member.header_offset, _LOCAL_HEADER.size))
        return self._file, member.header_offset + _LOCAL_HEADER.size + sum(lengths)

    def _check(self, member: zipfile.ZipInfo) -> tuple[File, int]:
        offset, crc = self.peek(member)[1], 0
        for chunk in self._file.chunks(offset, member.file_size):
            crc = zlib.crc32(chunk, crc)
        if crc != member.CRC:
            raise BrokenSource(f"{self._path} is damaged: {member.filename} fails its CRC check.")
        return self._file, offset

    def _unpack(self, member: zipfile.ZipInfo) -> tuple[File, int]:
        fs.check_space(self._scratch.path, member.file_size)
        offset = position = self._scratch.allocate(member.file_size)
        with open_zip(self._path) as archive, archive.open(member) as stream:
            while chunk := stream.read(CHUNK_BYTES):
                self._scratch.write(position, chunk)
                position += len(chunk)
        if position - offset != member.file_size:
            raise BrokenSource(f"{self._path} is damaged: {member.filename} is cut short.")
        return self._scratch, offset
