"""A checkpoint's `.index` file: a LevelDB table, which maps sorted keys to values."""

import os
from collections.abc import Iterator, Mapping

from embtool.errors import BrokenSource
from embtool.formats.checkpoints.tensorflow import crc
from embtool.formats.metadata import Malformed, parsing
from embtool.storage.blobs import Blob
from embtool.tables.bounds import MAX_HEADER_BYTES
from embtool.units import KIB

_MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")
_FOOTER_BYTES = 48
_TRAILER_BYTES = 5  # After each block: its compression and its checksum.
_SNAPPY = 1
_BLOCK_BYTES = 256 * KIB
_RESTART_INTERVAL = 16
# Keys share their beginnings, so a few bytes could stand for gigabytes. Restarts rule that out.
_MOST_EXPANSION = 4 * _RESTART_INTERVAL


def varint(number: int) -> bytes:
    data = bytearray()
    while number > 0x7F:
        data.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*data, number])


def take_varints(data: bytes, position: int, count: int) -> tuple[list[int], int]:
    """`count` numbers from `position` on, and the position after them."""
    numbers = []
    for _ in range(count):
        number = 0
        for shift in range(0, 70, 7):
            if position >= len(data):
                raise Malformed("a number is cut short")
            number |= (data[position] & 0x7F) << shift
            position += 1
            if data[position - 1] < 0x80:
                break
        else:
            raise Malformed("a number is too long")
        numbers.append(number)
    return numbers, position


def read_index(file: Blob) -> dict[bytes, bytes]:
    with parsing(file.name):
        return dict(_entries(file, file.size - _FOOTER_BYTES))


def _entries(file: Blob, end: int) -> Iterator[tuple[bytes, bytes]]:
    footer = bytes(file.read(end, _FOOTER_BYTES)) if end >= 0 else b""
    if not footer.endswith(_MAGIC):
        raise BrokenSource(f"{file.name} is cut short, or is not the index of a checkpoint.")
    (_, _, offset, size), _ = take_varints(footer, 0, 4)
    position, last = 0, None
    for _, handle in _block_entries(_block(file, offset, size, end)):
        (start, size), _ = take_varints(handle, 0, 2)
        if start != position:
            raise Malformed("its blocks overlap or leave gaps")
        for key, value in _block_entries(_block(file, start, size, end)):
            if last is not None and key <= last:
                raise Malformed("its keys are out of order")
            last = key
            yield key, value
        position += size + _TRAILER_BYTES


def _block(file: Blob, offset: int, size: int, end: int) -> bytes:
    if offset + size + _TRAILER_BYTES > end or size > MAX_HEADER_BYTES:
        raise Malformed(f"it has no room for a block of {size:,} bytes at {offset:,}")
    data = bytes(file.read(offset, size + _TRAILER_BYTES))
    if crc.checksum(data[:-4]) != int.from_bytes(data[-4:], "little"):
        raise Malformed(f"the block at byte {offset:,} fails its CRC check")
    if data[size] not in (0, _SNAPPY):
        raise Malformed(f"the block at byte {offset:,} has the unknown compression {data[size]}")
    return _without_snappy(data[:size]) if data[size] else data[:size]


def _without_snappy(block: bytes) -> bytes:
    import pyarrow

    (size,), _ = take_varints(block, 0, 1)
    if size > MAX_HEADER_BYTES:
        raise Malformed(f"a compressed block claims to hold {size:,} bytes")
    try:
        return pyarrow.decompress(block, size, "snappy", asbytes=True)
    except OSError:
        raise Malformed("a block's Snappy compression cannot be undone") from None


def _block_entries(block: bytes) -> Iterator[tuple[bytes, bytes]]:
    end = len(block) - 4 * (int.from_bytes(block[-4:], "little") + 1)
    if end < 0:
        raise Malformed("a block is too short for its restart points")
    key, position, allowance = b"", 0, _MOST_EXPANSION * len(block)
    while position < end:
        (shared, unshared, length), start = take_varints(block, position, 3)
        position = start + unshared + length
        allowance -= shared
        if shared > len(key) or position > end or allowance < 0:
            raise Malformed("an entry does not fit its block")
        key = key[:shared] + block[start : start + unshared]
        yield key, block[start + unshared : position]


def index_bytes(entries: Mapping[bytes, bytes]) -> bytes:
    out = bytearray()

    def add_block(items: list[tuple[bytes, bytes]], restart_interval: int) -> bytes:
        block = _block_bytes(items, restart_interval)
        handle = varint(len(out)) + varint(len(block))
        out.extend(block + b"\0" + crc.checksum(block + b"\0").to_bytes(4, "little"))
        return handle

    handles = [(items[-1][0], add_block(items, _RESTART_INTERVAL)) for items in _batches(entries)]
    footer = add_block([], 1) + add_block(handles, 1)
    return bytes(out) + footer.ljust(_FOOTER_BYTES - len(_MAGIC), b"\0") + _MAGIC


def _batches(entries: Mapping[bytes, bytes]) -> Iterator[list[tuple[bytes, bytes]]]:
    batch, size = [], 0
    for key in sorted(entries):
        batch.append((key, entries[key]))
        size += len(key) + len(entries[key])
        if size >= _BLOCK_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _block_bytes(items: list[tuple[bytes, bytes]], restart_interval: int) -> bytes:
    block, restarts, last = bytearray(), [0], b""
    for number, (key, value) in enumerate(items):
        if number and number % restart_interval == 0:
            restarts.append(len(block))
            last = b""
        shared = len(os.path.commonprefix([last, key]))  # noqa: RUF071
        block += varint(shared) + varint(len(key) - shared) + varint(len(value))
        block += key[shared:] + value
        last = key
    return bytes(block) + b"".join(n.to_bytes(4, "little") for n in (*restarts, len(restarts)))
