from typing import Annotated

import typer

from embtool.cli.declarations import Declaration, Section, Sharing, source_if_set, together
from embtool.cli.flags import LayoutFlags, PickAndRename, SourceArgument, Writing
from embtool.cli.output.replies import Reply, written_reply
from embtool.ops.move.store import shard


def _sharing(source: str, directory: str, spec: str | None) -> Sharing:
    return together([source, directory], small_files=[spec])


DECLARATION = Declaration(Section.MOVE, _sharing, watched_set=source_if_set)


def command(
    source: SourceArgument,
    directory: Annotated[str, typer.Argument(metavar="DIR", help="A new directory.")],
    pick: PickAndRename,
    target: LayoutFlags,
    run: Writing,
    shard_ids: Annotated[
        list[int] | None, typer.Option("--shard-id", metavar="I", help="Only this shard (repeats).")
    ] = None,
) -> Reply:
    """Write a standalone file for each shard, for the Load ops.

    \b
      embtool shard ads.emb shards/ --topology v3-32
    """
    return written_reply(
        shard(source, directory, pick=pick, shard_ids=shard_ids or (), target=target, run=run)
    )
