"""Data inside a checkpoint that is compressed with zstd."""

import zstandard

from embtool.errors import BrokenSource
from embtool.storage.blobs import Blob
from embtool.storage.scratch import Scratch
from embtool.units import MIB

_DECODE_BYTES = MIB // 2  # Written out while it is still in the CPU's cache.


def unpacked(stored: Blob, most: int, scratch: Scratch, what: str) -> Blob:
    """Decode to scratch, as a stream. Data that comes to more than `most` bytes is refused."""
    offset, done = scratch.reserve(most, what), 0
    buffer = memoryview(bytearray(min(_DECODE_BYTES, most + 1)))
    reader = zstandard.ZstdDecompressor().stream_reader(
        stored.stream(), _DECODE_BYTES, read_across_frames=True
    )
    try:
        while got := reader.readinto(buffer):
            if done + got > most:
                raise BrokenSource(f"{what} is damaged: it unpacks to more than {most:,} bytes.")
            scratch.write(offset + done, buffer[:got])
            done += got
    except zstandard.ZstdError as error:
        raise BrokenSource(f"{what} is damaged: {error}.") from None
    return scratch.part(offset, done, stored.name)
