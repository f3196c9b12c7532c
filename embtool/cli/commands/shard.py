from typing import Annotated

from embtool.cli.declarations import Declaration, Section, Sharing, source_if_set, together, usage
from embtool.cli.flags import LayoutFlags, PickAndRename, SourceArgument, Writing
from embtool.cli.output.replies import Reply, written_reply
from embtool.ops.move.store import shard


def _sharing(source: str, directory: str, spec: str | None) -> Sharing:
    return together([source, directory], small_files=[spec])


DECLARATION = Declaration(Section.MOVE, _sharing, watched_set=source_if_set)


def command(
    source: SourceArgument,
    directory: Annotated[str, usage("DIR", "A new directory.")],
    pick: PickAndRename,
    target: LayoutFlags,
    run: Writing,
    shard_ids: Annotated[
        list[int] | None, usage("--shard-id I", "Only this shard (repeats).")
    ] = None,
) -> Reply:
    """Write a standalone file for each shard, for the Load ops.

    embtool shard ads.emb shards/ --topology v3-32
    """
    written = shard(source, directory, pick=pick, shard_ids=shard_ids or (), target=target, run=run)
    return written_reply(written)
