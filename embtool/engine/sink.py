"""The writer interface, and the steps that every write goes through."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace

from embtool.engine.group import ALONE, Group
from embtool.engine.in_order import move_in_order
from embtool.engine.move import move
from embtool.engine.ordering import FileOrder
from embtool.engine.plan import Plan, Transfer, plan_transfers
from embtool.engine.run import Run
from embtool.errors import BadInput
from embtool.storage.journal import FinishedFiles, Journal, hidden_beside
from embtool.storage.location import Location
from embtool.storage.publishing import Output
from embtool.storage.threads import concurrently


class Sink:
    """A planned write. Making one checks that it can be done, and touches no file.

    outputs: what is to be published once it has run. The first marks them all as finished.
    transfers: the rows to move, between `begin` and `finish`.
    files, nbytes: what it will take on disk.
    sequential: its blocks must come one at a time and in order.
    divisible: several processes can share it, each making and writing its own files.
    resumable: it is divisible, and writing a block changes nothing but its files.
    written_here: for a divisible sink, the files that `begin` made in this process.
    """

    outputs: Sequence[Output] = ()
    transfers: Sequence[Transfer] = ()
    files = 1
    nbytes = 0
    sequential = False
    divisible = False
    resumable = False
    written_here: Sequence[Location] = ()

    def begin(self, group: Group) -> None:
        """Make the files that this process writes."""

    def finish(self, group: Group) -> None:
        """Complete them, once all rows are written."""

    def abandon(self) -> None:
        """Let go of whatever is open, after a failure. Someone else removes the files."""

    @property
    def temporary(self) -> Location:
        """A folder in the store that is written, for the objects of a first pass."""
        first = self.outputs[0]
        return hidden_beside(first.location, f"{first.token}.regrouped")

    def file_order(self, run: Run) -> FileOrder | None:
        """The order of its blocks, if its store takes files only front to back."""
        costs, group = self.temporary.store.costs, run.group if self.divisible else ALONE
        if not costs.part_bytes:
            return None
        return FileOrder(self.transfers, run.memory, costs, group, self.sequential)

    def plan(self, run: Run) -> Plan:
        order = self.file_order(run)
        moving = order.plan() if order else plan_transfers(self.transfers, run.memory)
        return moving + Plan(files=self.files, bytes=self.nbytes)

    def write(self, run: Run, journal: Journal | None) -> Plan:
        """Fill the staged outputs, and return what that took. Every process calls this."""
        place, group, plan = self.outputs[0].staging, run.group, self.plan(run)
        if self.divisible:
            run_sink(self, place, run, journal)
        else:
            group.from_chief(lambda: run_sink(self, place, replace(run, group=ALONE), None))
        # The size of a text format is known only once it is written.
        return replace(plan, bytes=group.from_chief(lambda: self.nbytes))


def run_sink(sink: Sink, place: Location, run: Run, journal: Journal | None) -> None:
    """Carry out a sink's plan, if there is room for it at `place`.

    A `journal` is kept for another attempt if the process is killed, or if a group fails for any
    reason but bad input. Otherwise it is removed.
    """
    group, journal = run.group, journal if sink.resumable else None
    order, finished, is_settled = sink.file_order(run), None, False
    group.from_chief(
        lambda: place.check_space(sink.nbytes - (journal.bytes_held() if journal else 0))
    )
    try:
        if order:
            sink.begin(group)
            finished = FinishedFiles(journal) if journal else None
            move_in_order(order, run, sink.temporary, finished)
        else:
            with journal.creating(lambda: sink.written_here) if journal else nullcontext():
                sink.begin(group)
            with place.store.writing(place.key):
                move(sink.transfers, run, "writing", sink.sequential, journal)
        sink.finish(group)
        if group.size > 1:  # Only the machine that wrote a file can sync it.
            concurrently(place.store.costs, Location.sync, sink.written_here)
            group.barrier()
        is_settled = True
    except BaseException as error:
        sink.abandon()
        stopped = group.fail(error)  # So that nobody still writes when the files are removed.
        is_settled = stopped and (group.size == 1 or isinstance(error, BadInput))
        raise
    finally:
        leftovers = []
        if order and any(route.first_pass for route in order.routes):
            leftovers.append(sink.temporary)
        is_unused = finished is not None and not finished.has_records and group.size == 1
        # Before publishing, since a later attempt must never write to a published file.
        if journal and is_settled and not is_unused:
            leftovers.append(journal.folder)
        if group.is_chief:
            concurrently(place.store.costs, Location.delete, leftovers)
