from typing import Annotated

from embtool.cli.declarations import Declaration, Section, Sharing, source_if_set, together, usage
from embtool.cli.flags import LayoutFlags, LimitsOption, PickAndRename, SourceArgument, Writing
from embtool.cli.output.replies import Reply, written_reply
from embtool.errors import BadInput
from embtool.ops.move.store import store


def _sharing(
    source: str, dest: str, since: int | None, limits: str | None, spec: str | None
) -> Sharing:
    if since is not None:
        return Sharing.CHIEF_ALONE
    return together([source, dest], small_files=[limits, spec])


DECLARATION = Declaration(Section.MOVE, _sharing, watched_set=source_if_set)


def command(
    source: SourceArgument,
    dest: Annotated[str, usage("DEST", "A new file or directory, or - for stdout.")],
    pick: PickAndRename,
    target: LayoutFlags,
    run: Writing,
    as_json: bool,
    format: Annotated[
        str | None, usage("--format F", "h5, npz, npy, safetensors, ... (default: by suffix).")
    ] = None,
    no_slots: Annotated[bool, usage("--no-slots", "Write the parameters only.")] = False,
    dtype: Annotated[
        str | None, usage("--dtype T", "Parameters as bfloat16, float16, int8, ...")
    ] = None,
    since: Annotated[
        int | None, usage("--since N", "Only the rows changed since version N.")
    ] = None,
    limits: LimitsOption = None,
) -> Reply:
    """Write tables out in another format (also: export).

    embtool store ads.emb ads.h5
    embtool store ads.emb serve.safetensors --no-slots --dtype int8
    embtool store ads.emb 'host{shard}.npz' --shards 8 --strategy mod
    """
    if dest == "-" and as_json and not run.dry_run:
        raise BadInput("stdout cannot take both the tables and --json.")
    written = store(
        source,
        dest,
        pick=pick,
        format=format,
        slots=not no_slots,
        dtype=dtype,
        since=since,
        limits=limits,
        target=target,
        run=run,
    )
    return written_reply(written)
