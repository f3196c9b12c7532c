"""`reshard`: the same tables in another layout, as a set's next version or as a copy."""

import dataclasses

from embtool.engine.plan import Plan
from embtool.engine.resuming import resumable_job
from embtool.engine.run import DEFAULT_RUN, Run
from embtool.engine.sink import Sink
from embtool.engine.source import Source
from embtool.errors import BadInput, log
from embtool.fdo.limits.files import GivenLimits, read_limits
from embtool.formats.catalog import all_formats
from embtool.layout.layout import Layout
from embtool.layout.target import Target
from embtool.ops.move.add_tables import MovedTables, layout_summary, write_sources
from embtool.ops.move.relayout import relayout
from embtool.ops.move.store import write_tables
from embtool.ops.outputs import Written, destination_for, write_output
from embtool.ops.shorthands import PickLike, TargetLike, as_pick, as_target
from embtool.ops.sources import ALL, Pick, open_source, set_to_change, split_version
from embtool.storage.inputs import PathLike, locate
from embtool.storage.journal import Journal
from embtool.storage.publishing import Output
from embtool.tableset import Commit, Draft, TableSet


def reshard(
    source: PathLike,
    dest: PathLike | None = None,
    *,
    target: TargetLike,
    pick: PickLike = ALL,
    limits: PathLike | None = None,
    run: Run = DEFAULT_RUN,
) -> Commit[MovedTables] | Written:
    """Change the layout: of a set as a new version, or as a copy at `dest`.

    The copy is in the source's format, or a set if that format has no shards.
    """
    target, pick = as_target(target), as_pick(pick)
    if not target:
        raise BadInput("reshard needs a layout: pass --topology or --shards.")
    given = None if limits is None else read_limits(limits)
    if dest is None:
        return _reshard_in_place(source, target, pick, given, run)
    if run.once is not None or run.if_version is not None:
        raise BadInput("--once and --if-version guard a set that is changed, so they take no DEST.")
    opened = open_source(source, pick)
    own = all_formats().get(opened.format)
    if own and own.has_layout and own.write and own.keeps(opened, locate(dest)):
        return write_tables(opened, dest, own, target, run, limits=given, resume=True)
    root = set_to_change(dest).root
    if own and own.has_layout and own.write:
        log.warning(f"{root} will be a table set, not {own.name}")
    elif own:
        log.warning(f"{own.name} cannot be written in shards, so {root} will be a table set")
    opened, layout = relayout(opened, target, given, None)
    output = Output(root, destination_for(dest, run).token, is_folder=True, is_set=True)
    sink = _NewSet(opened, layout, output)
    write_output(sink, opened.paths, run, resumable_job(opened, layout, run))
    return sink.commit


def _reshard_in_place(
    name: PathLike, target: Target, pick: Pick, limits: GivenLimits | None, run: Run
) -> Commit[MovedTables]:
    root, _ = split_version(name)
    if root.exists() and not TableSet(root).exists():
        raise BadInput(
            f"{name} is not a table set, so it needs a destination: reshard SOURCE DEST."
        )
    if pick.tables or pick.table_ids or pick.rename:
        raise BadInput("a set has one layout for all of its tables. To pick some, give a DEST.")

    def edit(draft: Draft) -> MovedTables:
        scaled, layout = relayout(draft.source(), target, limits, None)
        draft.relayout(layout)
        for spec in scaled.specs.values():
            draft.describe(spec)
        return {"tables": list(draft.specs), "layout": layout_summary(layout)}

    return set_to_change(name).commit(run, "reshard", edit)


class _NewSet(Sink):
    """A copy as a table set: the first commit of a set under the output's staging name."""

    commit: Commit[MovedTables]

    def __init__(self, source: Source, layout: Layout, output: Output) -> None:
        self._source = source
        self._layout = layout
        self.outputs = [output]

    def plan(self, run: Run) -> Plan:
        return self.write(dataclasses.replace(run, dry_run=True), None)

    def write(self, run: Run, journal: Journal | None) -> Plan:
        def edit(draft: Draft) -> MovedTables:
            return write_sources(draft, [self._source], self._layout, journal)

        self.commit = TableSet(self.outputs[0].staging).commit_anew(run, "reshard", edit)
        return self.commit.plan
