"""Writers take turns. The lock only saves wasted work: the exclusive publish keeps them right."""

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator
from pathlib import Path

from embtool.core.errors import Conflict, log

_POLL_SECONDS = 0.02
_PATIENCE_SECONDS = 2.0


@contextlib.contextmanager
def writer_lock(root: Path, wait: float) -> Iterator[bool]:
    """Hold the lock on the set's directory. The system frees it if the process dies.

    Gives false if the directory went away meanwhile.
    """
    try:
        descriptor = os.open(root, os.O_RDONLY)
    except FileNotFoundError:
        yield False
        return
    try:
        _acquire(descriptor, root, wait)
        yield root.exists() and os.path.samestat(os.fstat(descriptor), root.stat())
    finally:
        os.close(descriptor)


def _acquire(descriptor: int, root: Path, wait: float) -> None:
    start, told = time.monotonic(), False
    while True:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            waited = time.monotonic() - start
            if waited >= wait:
                raise Conflict(
                    f"{root} is busy: another writer still held it after {wait:g} seconds. "
                    "Nothing was changed; try again, or raise --wait."
                ) from None
            if waited > _PATIENCE_SECONDS and not told:
                log.warning(f"waiting for another writer of {root}")
                told = True
            time.sleep(_POLL_SECONDS)
            continue
        except OSError:
            pass  # This file system has no locks.
        return


def is_being_written(root: Path) -> bool:
    try:
        with writer_lock(root, wait=0):
            return False
    except Conflict:
        return True
    except OSError:
        return False
