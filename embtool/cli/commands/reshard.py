from typing import Annotated

from embtool.cli.declarations import Declaration, Section, Sharing, source_if_set, together, usage
from embtool.cli.flags import (
    CommittingOrWriting,
    LayoutFlags,
    LimitsOption,
    PickAndRename,
    SourceArgument,
)
from embtool.cli.output.replies import Reply, commit_reply, tables_in_layout, written_reply
from embtool.ops.move.reshard import reshard
from embtool.ops.outputs import Written


def _sharing(source: str, dest: str | None, limits: str | None, spec: str | None) -> Sharing:
    return together([source, dest or source], small_files=[limits, spec])


def _written_set(source: str, dest: str | None) -> str | None:
    root = source_if_set(source)
    return dest if root and dest else root


DECLARATION = Declaration(Section.MOVE, _sharing, watched_set=_written_set)


def command(
    source: SourceArgument,
    pick: PickAndRename,
    target: LayoutFlags,
    run: CommittingOrWriting,
    dest: Annotated[str | None, usage("[DEST]", "For a copy, in the source's own format.")] = None,
    limits: LimitsOption = None,
) -> Reply:
    """Change the layout, in a set or as a copy.

    embtool reshard ads.emb --topology v6e-8
    embtool reshard ckpt/ new/ --topology v6e-16
    """
    result = reshard(source, dest, target=target, pick=pick, limits=limits, run=run)
    if isinstance(result, Written):
        return written_reply(result)
    moved = result.details
    return commit_reply(result, dest or source, run.dry_run, lambda: tables_in_layout(moved))
