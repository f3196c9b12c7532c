"""Writing an object to a bucket, which takes its bytes only front to back."""

import threading
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING

from embtool.errors import Conflict
from embtool.storage import client
from embtool.storage.blobs import CHUNK_BYTES, Blob, Bytes, Upload
from embtool.storage.interface import Key
from embtool.storage.scratch import Scratch
from embtool.storage.traffic import TRAFFIC
from embtool.units import MIB, ceil_div

if TYPE_CHECKING:
    from obstore import PutMode

PART_BYTES = 8 * MIB
MOST_PARTS = 10_000
EARLY_BYTES = 64 * MIB
_APPEARED = "something else wrote {} while this command ran, and it was not replaced."


class _Waiting:
    """Bytes that came before their turn, of all uploads. Past `EARLY_BYTES` they go to scratch."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._in_memory = 0
        self._scratch: weakref.ref[Scratch] | None = None  # It goes with its last part.

    def hold(self, data: Bytes) -> bytes | Blob:
        with self._lock:
            if self._in_memory + len(data) <= EARLY_BYTES:
                self._in_memory += len(data)
                return bytes(data)
            scratch = (self._scratch and self._scratch()) or Scratch()
            self._scratch = weakref.ref(scratch)
        return scratch.part(scratch.append(data), len(data))

    def release(self, held: bytes | Blob | int) -> None:
        if isinstance(held, bytes):
            with self._lock:
                self._in_memory -= len(held)


_WAITING = _Waiting()


def _chunks(held: Bytes | Blob | int) -> Iterator[Bytes]:
    """A number stands for so many zeros."""
    if isinstance(held, int):
        for start in range(0, held, CHUNK_BYTES):
            yield bytes(min(CHUNK_BYTES, held - start))
    elif isinstance(held, Blob):
        yield from held.chunks(0, held.size)
    else:
        for start in range(0, len(held), CHUNK_BYTES):
            yield memoryview(held)[start : start + CHUNK_BYTES]


class BucketUpload(Upload):
    """Parts are sent as they fill. Nobody sees the object until `complete`.

    size: if it is not 0, the object has this size, and its last byte starts completing it.
    estimate: for a size that is not known, since an object's parts are limited in number.
    is_held: it is completed only by whoever publishes it.
    if_absent: it must not replace anything.
    """

    def __init__(self, key: Key, size: int, estimate: int = 0) -> None:
        self.key, self.tag = key, ""
        self.is_held = self.if_absent = False
        self._size = size
        self._part_bytes = max(PART_BYTES, ceil_div(size or 4 * estimate, MOST_PARTS))
        self._early: dict[int, bytes | Blob | int] = {}
        self._front = 0  # All bytes before it have been passed on.
        self._unsent: list[bytes] = []
        self._parts: client.Parts | None = None
        self._failure: BaseException | None = None
        self._lock = threading.Lock()

    def write(self, offset: int, data: Bytes) -> None:
        view = memoryview(data).cast("B") if len(data) else b""
        TRAFFIC.count(written=len(view))
        self._add(offset, len(view), view)

    def skip(self, offset: int, size: int) -> None:
        self._add(offset, size, size)

    def _add(self, offset: int, size: int, data: Bytes | int) -> None:
        if not size:
            return
        with self._lock:
            if self._failure:
                raise self._failure
            if offset < self._front or offset in self._early or 0 < self._size < offset + size:
                raise self._misplaced(offset)
            if offset > self._front:
                self._early[offset] = data if isinstance(data, int) else _WAITING.hold(data)
                return
            self._send(data)
            while self._front in self._early:
                self._send_early(self._front)
        if self._front == self._size and not self.is_held:
            client.in_background(self.complete)

    def _misplaced(self, offset: int) -> Exception:
        return ValueError(f"{client.url_of(self.key)} has no room for a write at {offset}")

    def _send_early(self, offset: int) -> None:
        held = self._early.pop(offset)
        _WAITING.release(held)
        self._send(held)

    def _send(self, data: Bytes | Blob | int) -> None:
        try:
            for chunk in _chunks(data):
                self._front += len(chunk)
                # The library keeps what it is given, and the caller will use its buffer again.
                self._unsent.append(bytes(chunk))
                if self._front > self._part_bytes:
                    self._parts = self._parts or client.Parts(self.key, self._part_bytes)
                    for piece in self._unsent:
                        self._parts.append(piece)
                    self._unsent.clear()
        except BaseException as error:
            self._failure = error  # A part may be missing, so the object must never appear.
            raise

    def complete(self) -> None:
        """Make the object appear. As on a disk, bytes that were never written are zeros."""
        with self._lock:
            if self.tag:
                return
            if self._failure:
                raise self._failure
            for offset in sorted(self._early):
                if offset < self._front:
                    raise self._misplaced(offset)
                self._send(offset - self._front)
                self._send_early(offset)
            self._send(max(0, self._size - self._front))
            try:
                self.tag = self._finish()
            except BaseException as error:
                self._failure = error
                raise
            self._parts, self._unsent = None, []
            self._failure = ValueError(f"{client.url_of(self.key)} is already complete")

    def _finish(self) -> str:
        name = client.url_of(self.key)
        if self._parts is None:
            mode: PutMode = "create" if self.if_absent else "overwrite"
            try:
                return client.tag_of(client.put(self.key, b"".join(self._unsent), mode))
            except FileExistsError:
                raise Conflict(_APPEARED.format(name)) from None
        if self.if_absent and client.head(self.key):  # GCS has no condition on completing parts.
            raise Conflict(_APPEARED.format(name))
        return client.tag_of(self._parts.complete())

    def abandon(self) -> None:
        """Drop an unfinished object. The parts that were sent stay, unlisted."""
        with self._lock:
            self._failure = FileNotFoundError(f"{client.url_of(self.key)} was abandoned")
            while self._early:
                _WAITING.release(self._early.popitem()[1])
            self._parts, self._unsent = None, []
