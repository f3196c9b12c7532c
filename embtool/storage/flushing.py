"""Emptying a disk's own cache during a long write, so that the last sync has little to wait for."""

import contextlib
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from embtool.storage import fs
from embtool.storage.traffic import TRAFFIC
from embtool.units import MIB

FLUSH_BYTES = 64 * MIB
_POLL_SECONDS = 0.02


@contextlib.contextmanager
def flushing(folder: Path) -> Iterator[None]:
    """Sync a folder on that disk whenever much has been written. A failure is raised at the end.

    Syncing the files would do as well, but a mounted bucket would upload them whole each time.
    """
    ended = threading.Event()

    def flush(flushed: int) -> None:
        while not ended.wait(_POLL_SECONDS):
            if (written := _written()) - flushed >= FLUSH_BYTES:
                flushed = written
                with contextlib.suppress(PermissionError):  # It may be written but not listed.
                    fs.sync(folder)

    with ThreadPoolExecutor(1, "embtool") as thread:
        try:
            flushes = thread.submit(flush, _written())
            yield
        finally:
            ended.set()
        flushes.result()


def _written() -> int:
    return TRAFFIC.totals()["bytes_written"]
