"""Taking turns in a bucket: an object that its holder keeps rewriting, and that lapses without."""

import contextlib
import random
import secrets
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from embtool.errors import EmbtoolError
from embtool.storage import client
from embtool.storage.interface import Info, Key
from embtool.storage.turns import waiting

if TYPE_CHECKING:
    from obstore import PutMode

SUFFIX = ".embtool-lease"
LAPSE_SECONDS = 40.0
_RENEWALS = 5  # In each such period.
_POLL_SECONDS = 0.5


class Lease:
    """The lease at `key`. A holder that stalls can lose it, so it only spares wasted work."""

    def __init__(self, key: Key) -> None:
        self._key = key
        self._first_seen: dict[str, float] = {}
        self._mode: PutMode = "create"
        self._lock = threading.Lock()
        self._is_lost = False
        self.was_abandoned = False

    def _has_lapsed(self, info: Info) -> bool:
        """Watching it is for a machine whose clock is behind the service's."""
        if not info.size:
            return True
        watched = time.monotonic() - self._first_seen.setdefault(info.tag, time.monotonic())
        return max(time.time() - info.modified / 1e9 - 1, watched) > LAPSE_SECONDS

    def exists(self) -> bool:
        return client.head(self._key) is not None

    def is_held(self) -> bool:
        return (info := client.head(self._key)) is not None and not self._has_lapsed(info)

    def _write(self, mode: "PutMode") -> bool:
        try:  # The bytes differ each time, so that the ETag does.
            self._mode = client.put(self._key, secrets.token_hex(8).encode(), mode)
        except (FileExistsError, FileNotFoundError):
            return False
        return True

    def _take(self, folder: str, wait: float) -> None:
        if self._write("create"):
            return
        for _ in waiting(folder, wait, _POLL_SECONDS * random.uniform(0.5, 1.5)):
            found = client.version_of(self._key)
            if found is None and self._write("create"):
                return
            if found and self._has_lapsed(found[1]) and self._write(found[0]):
                self.was_abandoned = True
                return

    def renew(self) -> bool:
        """Whether this is still the holder."""
        with self._lock:
            self._is_lost = self._is_lost or not self._write(self._mode)
            return not self._is_lost

    def leave(self) -> None:
        """Give the lease up, but leave it there, empty, as a sign of unfinished work."""
        with self._lock:
            self._is_lost = True
            client.put(self._key, b"", self._mode)

    def _keep(self, released: threading.Event) -> None:
        while not released.wait(LAPSE_SECONDS / _RENEWALS):
            with contextlib.suppress(OSError, EmbtoolError):
                self.renew()

    def _release(self) -> None:
        with self._lock, contextlib.suppress(OSError, EmbtoolError):
            found = None if self._is_lost else client.version_of(self._key)
            if found and found[0] == self._mode:
                client.delete(self._key)
            self._is_lost = True

    @contextlib.contextmanager
    def held(self, folder: str, wait: float) -> Iterator[None]:
        """folder: what the lease is for, in messages."""
        self._take(folder, wait)
        released = threading.Event()
        try:
            threading.Thread(target=self._keep, args=(released,), daemon=True).start()
            yield
        finally:
            released.set()
            self._release()
