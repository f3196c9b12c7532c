"""The framing of a TFRecord file: each record's length and data, each with its masked CRC32C."""

import functools
import itertools
import struct
from collections.abc import Iterator

import google_crc32c

from embtool.errors import BadInput, BrokenSource
from embtool.storage.inputs import Input
from embtool.units import MIB, format_size

_HEADER = struct.Struct("<QI")  # The length, and the checksum of its 8 bytes.
_CHECKSUM_BYTES = 4
_MOST_RECORD_BYTES = 256 * MIB


def mask(crc: int) -> int:
    """A CRC32C as TensorFlow stores it, in records and in checkpoints."""
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def is_tfrecord(head: bytes) -> bool:
    """Whether a file starts with a length and its checksum."""
    return len(head) >= _HEADER.size and _length(head[: _HEADER.size]) is not None


@functools.lru_cache(maxsize=1 << 12)  # A log's records have few different lengths.
def _length(header: bytes) -> int | None:
    length, checksum = _HEADER.unpack(header)
    return length if mask(google_crc32c.value(header[:8])) == checksum else None


def numbered_records(stream: Input) -> Iterator[tuple[int, bytes]]:
    """Each record's number, from 1, and its data. Both of its checksums are checked."""
    file = stream.buffered()

    def broken(number: int, cause: str) -> BrokenSource:
        return BrokenSource(
            f"{stream.name}, record {number}: {cause}. Was the file copied or saved completely?"
        )

    for number in itertools.count(1):
        if not (header := file.read(_HEADER.size)):
            return
        if len(header) < _HEADER.size:
            raise broken(number, "it is cut short")
        if (length := _length(header)) is None:
            raise broken(number, "its length is damaged, and fails its checksum")
        if length > _MOST_RECORD_BYTES:
            raise BadInput(
                f"{stream.name}, record {number}: it takes {format_size(length)}, "
                f"but a record may take {format_size(_MOST_RECORD_BYTES)} at most."
            )
        data, checksum = file.read(length), file.read(_CHECKSUM_BYTES)
        if len(checksum) < _CHECKSUM_BYTES:
            raise broken(number, "it is cut short")
        if mask(google_crc32c.value(data)) != int.from_bytes(checksum, "little"):
            raise broken(number, "its data is damaged, and fails its checksum")
        yield number, data
