"""The writer interface, and the steps that every write goes through."""

from collections.abc import Sequence
from pathlib import Path

from embtool.engine.group import Group
from embtool.engine.move import move
from embtool.engine.plan import Plan, Transfer, plan_transfers
from embtool.engine.run import Run
from embtool.storage import fs


class Sink:
    """A planned write. Making one checks that it can be done, and touches no file.

    transfers: the rows to move, between `begin` and `finish`.
    files, nbytes: what it will take on disk.
    sequential: its blocks must come one at a time and in order.
    divisible: several processes can share it, each making and writing its own files.
    written_here: for a divisible sink, the files that `begin` made in this process.
    """

    transfers: Sequence[Transfer] = ()
    files = 1
    nbytes = 0
    sequential = False
    divisible = False
    written_here: Sequence[Path] = ()

    def begin(self, group: Group) -> None:
        """Make the files that this process writes."""

    def finish(self, group: Group) -> None:
        """Complete them, once all rows are written."""

    def abandon(self) -> None:
        """Let go of whatever is open, after a failure. Someone else removes the files."""

    def plan(self, memory: int) -> Plan:
        return plan_transfers(self.transfers, memory) + Plan(files=self.files, bytes=self.nbytes)


def pour(sink: Sink, folder: Path | None, run: Run, work: str) -> None:
    """Carry out a sink's plan, if the disk that holds `folder` has the room."""
    if folder is not None:
        run.group.from_chief(lambda: fs.check_space(folder, sink.nbytes))
    try:
        sink.begin(run.group)
        move(sink.transfers, run, work, sink.sequential)
        sink.finish(run.group)
    except BaseException:
        sink.abandon()
        raise
