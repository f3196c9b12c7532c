"""Writing a source out through a format: plan, check, write aside, publish."""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from embtool.core.errors import BadInput
from embtool.core.layout import Layout
from embtool.core.target import Target, resolve_layout, with_batch_size
from embtool.engine.group import ALONE
from embtool.engine.plan import Plan
from embtool.engine.run import Run
from embtool.engine.sink import Sink, pour
from embtool.engine.source import Source
from embtool.formats.interface import Destination
from embtool.ops.resuming import journal_beside
from embtool.storage.outputs import Output, publishing
from embtool.tableset.files import new_token
from embtool.tableset.manifest import FOLDERS
from embtool.tableset.versions import VERSIONS, newest_version

Writer = Callable[[Source, Destination], Sink]


@dataclass(frozen=True)
class Written:
    """The outcome of writing files outside a set. After a dry run, `written` is false."""

    path: Path
    format: str
    tables: Sequence[str]
    layout: Layout | None
    plan: Plan
    written: bool
    details: Mapping[str, Any] = field(default_factory=dict)


def destination_for(
    source: Source, path: Path, target: Target, run: Run
) -> tuple[Source, Destination]:
    """Where to write, and the source with its features at the target's batch size."""
    layout = resolve_layout(target, source.layout, list(source.specs.values()))
    old_batch = source.layout.batch_size if source.layout else None
    scaled = source.with_tables(
        replace(table, spec=with_batch_size(table.spec, old_batch, layout.batch_size))
        for table in source.tables.values()
    )
    token = run.group.from_chief(new_token)
    return scaled, Destination(path, layout, target, force=run.force, token=token)


def check_output(output: Output, inputs: Iterable[Path], is_set: bool = False) -> None:
    """`--force` is for an earlier output. It must not take a set, and its history, with it.

    Only an output that `is_set` itself may replace one.
    """
    output.check(inputs)
    if output.is_stdout:
        return
    path = output.path
    place = path.parent.resolve() / path.name
    roots = [item.parent for item in (place, place.parent) if item.name in (VERSIONS, *FOLDERS)]
    if place.is_dir() and not place.is_symlink():
        roots += [found.parent for found in place.glob(f"**/{VERSIONS}")]
    for root in (root for root in roots if newest_version(root) and not (is_set and root == place)):
        raise BadInput(
            f"writing {path} would destroy or damage the table set {root}. "
            "Write elsewhere, or delete the set first."
        )


def write_out(
    source: Source, destination: Destination, write: Writer, run: Run, resume: bool = False
) -> Plan:
    run.group.agree("source", source.identity)
    sink, outputs, group = write(source, destination), destination.outputs, run.group
    for output in outputs:
        check_output(output, source.paths)
    plan = sink.plan(run.memory)
    if run.dry_run:
        return plan
    folder = None if outputs[0].is_stdout else outputs[0].path.parent
    journal = None
    if resume and destination.token:
        journal = journal_beside(
            outputs[0].path, destination.token, source, destination.layout, run
        )
    with publishing(outputs) if group.is_chief else contextlib.nullcontext():
        if sink.divisible:
            pour(sink, folder, run, "writing", journal)
        else:
            group.from_chief(lambda: pour(sink, folder, replace(run, group=ALONE), "writing"))
    return replace(plan, bytes=group.from_chief(lambda: sink.nbytes))  # Exact only now, for text.
