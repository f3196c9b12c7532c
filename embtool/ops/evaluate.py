"""The evaluator's job: verifying a set's versions for as long as others work on it."""

import time
from collections.abc import Iterator
from pathlib import Path

from embtool.ops.verify import Verification, verify
from embtool.tableset import versions

_POLL_SECONDS = 0.2


def evaluate(root: Path, patience: float) -> Iterator[Verification]:
    """The newest version and each later one, until the set is idle for `patience` seconds."""
    seen, active = 0, time.monotonic()
    while time.monotonic() - active < patience:
        if (newest := versions.newest_version(root)) > seen:
            yield verify(f"{root}@{newest}")
            seen, active = newest, time.monotonic()
        time.sleep(_POLL_SECONDS)
