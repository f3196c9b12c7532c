"""The one way out: check, plan, write aside and publish anything but a commit to a set."""

import contextlib
import operator
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Generic, TypeVar, cast

from embtool.engine.plan import Plan
from embtool.engine.run import Run
from embtool.engine.sink import Sink
from embtool.errors import BadInput
from embtool.formats.interface import Destination
from embtool.layout.layout import Layout
from embtool.reprs import brief_repr
from embtool.storage.inputs import PathLike, check_unchanged, locate
from embtool.storage.journal import Journal, hidden_beside
from embtool.storage.location import Location
from embtool.storage.publishing import Output, check_places, is_unfinished, new_token, publishing
from embtool.storage.threads import concurrently
from embtool.tableset import TableSet

Details = TypeVar("Details", bound=Mapping[str, object], covariant=True)


@dataclass(frozen=True)
class Written(Generic[Details]):
    """The outcome of writing files outside a set. After a dry run, `written` is false."""

    path: Path | str
    format: str
    tables: Sequence[str]
    layout: Layout | None
    plan: Plan
    written: bool
    details: Details = field(default_factory=lambda: cast(Details, {}))

    __repr__ = brief_repr


def destination_for(name: PathLike, run: Run) -> Destination:
    """Where the user said to write, with a token that all processes share."""
    ends_in_slash = os.fspath(name).endswith("/")
    return Destination(locate(name), run.group.from_chief(new_token), is_folder=ends_in_slash)


def write_output(sink: Sink, inputs: Sequence[Location], run: Run, job: str | None = None) -> Plan:
    """Run a sink and publish its outputs, or in a dry run only check and plan them.

    inputs: no output may overlap them, and nothing is published if one of them has changed.
    job: names work that can be resumed, so that an earlier attempt's files are reused.
    """
    first = sink.outputs[0]
    run.warn_of_guards(f"writing {first.location}")
    check_outputs(sink.outputs, inputs, run)
    if run.dry_run:
        return sink.plan(run)
    with _publishing(sink.outputs, inputs, run) if run.group.is_chief else contextlib.nullcontext():
        plan = sink.write(run, _journal_beside(first, job, run))
    run.group.barrier()
    return plan


def check_outputs(outputs: Sequence[Output], inputs: Sequence[Location], run: Run) -> None:
    """Refuse what `write_output` would refuse. Call it first to fail before any long work."""

    def check() -> None:
        check_places(outputs, inputs)
        may_replace = cache(lambda: run.force or is_unfinished(outputs))
        checks = [
            call
            for output in outputs
            for call in (
                partial(_check_harms_no_set, output),
                partial(output.check_free, may_replace),
            )
        ]
        concurrently(outputs[0].location.store.costs, operator.call, checks)

    run.group.from_chief(check)


def _check_harms_no_set(output: Output) -> None:
    """`--force` is for an earlier output. Only a set may replace a set, and its history."""
    for found in () if output.is_stdout else TableSet.endangered_by(output.location):
        if not (output.is_set and found.root == output.location.resolved()):
            raise BadInput(
                f"writing {output.location} would destroy or damage the table set {found.root}. "
                "Write elsewhere, or delete the set first."
            )


@contextlib.contextmanager
def _publishing(outputs: Sequence[Output], inputs: Sequence[Location], run: Run) -> Iterator[None]:
    with contextlib.ExitStack() as turns:
        for output in outputs:
            # In a bucket a set is written in place, by a commit that takes the turn itself.
            if (
                output.is_set
                and not output.location.store.is_remote
                and output.location.is_folder()
            ):
                turns.enter_context(TableSet(output.location).writers_turn(run.wait))
        with publishing(outputs, run.force):
            yield
            check_unchanged(inputs)
            for output in outputs if run.force else ():
                _check_harms_no_set(output)  # One may have been made there meanwhile.


def _journal_beside(output: Output, job: str | None, run: Run) -> Journal | None:
    """The working files of other jobs for this output are of no more use, and are removed."""
    if output.is_stdout:
        return None
    own = hidden_beside(output.location, f"{job}.journal")
    prefix = hidden_beside(output.location, "").name
    with contextlib.suppress(PermissionError):
        for name in own.parent.names() if run.group.is_chief else ():
            is_working = name.startswith(prefix) and name.endswith((".journal", ".regrouped"))
            if is_working and name != own.name:
                own.with_name(name).delete()
    return Journal(own, job, output.token, run.group.rank) if job else None
