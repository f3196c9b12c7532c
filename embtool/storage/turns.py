"""Waiting for another writer, in any store."""

import time
from collections.abc import Iterator

from embtool.errors import Conflict, log

_PATIENCE_SECONDS = 2.0


def waiting(folder: object, wait: float, pause: float) -> Iterator[None]:
    """Yield for each attempt at a lock, and raise `Conflict` after `wait` seconds."""
    start, told = time.monotonic(), False
    while True:
        yield
        waited = time.monotonic() - start
        if waited >= wait:
            raise Conflict(
                f"{folder} is busy: another writer still held it after {wait:g} seconds. "
                "Nothing was changed; try again, or raise --wait."
            )
        if waited > _PATIENCE_SECONDS and not told:
            log.warning(f"waiting for another writer of {folder}")
            told = True
        time.sleep(pause)
