"""The scratch space and the memory that compressed data takes to unpack."""

import contextlib
import itertools
import os
import resource
import threading
import weakref
from pathlib import Path

from embtool.errors import SystemFailure, log
from embtool.storage.scratch import Scratch
from embtool.units import MIB, format_size

SMALL_BYTES = 4 * MIB
_MOST_FILES = 32
_UNREMARKABLE_MEMORY = 128 * MIB
_CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")
_lock = threading.Lock()
_files: "weakref.WeakValueDictionary[int, Scratch]" = weakref.WeakValueDictionary()
_turns = itertools.cycle(range(1, _MOST_FILES))


def scratch_for(size: int) -> Scratch:
    """A scratch file for `size` bytes. Its space is freed when its last user drops it.

    A scratch file cannot be closed while it is needed, so their number is bounded. Small users
    all share one. A large user gets its own, unless too many are in use.
    """
    with _lock:
        unused = (number for number in range(1, _MOST_FILES) if number not in _files)
        number = 0 if size <= SMALL_BYTES else next(unused, None) or next(_turns)
        return _files.setdefault(number, Scratch())


def check_memory(needed: int, cause: str, remedy: str) -> None:
    """Warn of a decoder that needs much memory. Refuse one that needs more than there is."""
    if needed <= _UNREMARKABLE_MEMORY:
        return
    need = f"{cause}, so it needs about {format_size(needed)} of memory"
    if needed > (limit := _memory_limit()):
        raise SystemFailure(f"{need}, but this machine allows {format_size(limit)}. {remedy}.")
    log.warning(f"{need} beyond --memory. {remedy}")


def _memory_limit() -> int:
    """The machine's memory, or less where `ulimit -v` or a container says so."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    if (address_space := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        limits.append(address_space)
    with contextlib.suppress(OSError, ValueError):  # There is no such file, or it says "max".
        limits.append(int(_CGROUP_LIMIT.read_bytes()))
    return min(limits)
