"""How an operation runs, as opposed to what it does."""

from collections.abc import Callable
from dataclasses import dataclass

from embtool.engine.group import ALONE, Group
from embtool.errors import BadInput, log
from embtool.units import MIB, parse_size


class _Memory:
    """A field that holds a number of bytes, and may be given as text such as `1GiB`."""

    def __get__(self, run: "Run | None", owner: type) -> int:
        return 512 * MIB if run is None else vars(run)["memory"]

    def __set__(self, run: "Run", size: int | str) -> None:
        vars(run)["memory"] = parse_size(size) if isinstance(size, str) else size


@dataclass(frozen=True, kw_only=True)
class Run:
    """Options that all operations share. Each uses those that apply to it.

    memory: the most bytes of buffers to hold, as a number or as text such as `1GiB`.
    dry_run: check the input and plan the work, but write nothing.
    force: replace an output that exists.
    wait: seconds to wait for another writer of the set.
    if_version: commit only on top of this version.
    once: a key; if the set has committed it already, do nothing.
    progress: called with the work's name, the bytes done and the total (0 if unknown).
    group: the processes that share the work.
    """

    memory: _Memory = _Memory()
    dry_run: bool = False
    force: bool = False
    wait: float = 600.0
    if_version: int | None = None
    once: str | None = None
    progress: Callable[[str, int, int], None] | None = None
    group: Group = ALONE

    def __post_init__(self) -> None:
        if self.memory < 1:
            raise BadInput("--memory must be more than 0.")
        if not self.wait >= 0:
            raise BadInput(f"--wait must be 0 or more seconds, not {self.wait}.")
        if self.once == "":
            raise BadInput("--once needs a key that is not empty.")

    def warn_of_guards(self, work: str) -> None:
        """For work that commits to no set."""
        for flag, value in (("--once", self.once), ("--if-version", self.if_version)):
            if value is not None:
                log.warning(f"{flag} guards a commit to a set, so it does not apply to {work}")

    def report(self, work: str, done: int, total: int) -> None:
        if self.progress:
            self.progress(work, done, total)


DEFAULT_RUN = Run()
