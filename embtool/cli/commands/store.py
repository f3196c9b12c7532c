from dataclasses import replace
from typing import Annotated

from embtool.cli.declarations import Declaration, Section, Sharing, source_if_set, together, usage
from embtool.cli.flags import (
    LayoutFlags,
    LimitsOption,
    OptimizerOption,
    PickAndRename,
    SettingsOption,
    SourceArgument,
    Writing,
    pairs,
)
from embtool.cli.output.replies import Reply, table, written_reply
from embtool.errors import BadInput, listed
from embtool.ops.move.like.details import LikeDetails
from embtool.ops.move.store import store
from embtool.units import counted


def _sharing(
    source: str,
    dest: str,
    since: int | None,
    limits: str | None,
    spec: str | None,
    like: str | None,
    like_spec: str | None,
) -> Sharing:
    if since is not None:
        return Sharing.CHIEF_ALONE
    return together([source, dest, like or ""], small_files=[limits, spec, like_spec])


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
        str | None, usage("--dtype T", "The parameters' dtype, such as bfloat16 or int8.")
    ] = None,
    since: Annotated[
        int | None, usage("--since N", "Only the rows changed since version N.")
    ] = None,
    limits: LimitsOption = None,
    carry: Annotated[
        list[str] | None, usage("--carry KEY", "A carried array not tied to rows (repeats).")
    ] = None,
    like: Annotated[
        str | None, usage("--like TEMPLATE", "Write this checkpoint, with SOURCE's rows in it.")
    ] = None,
    like_layout: Annotated[
        str | None, usage("--like-layout LAYOUT", "As --source-layout, for TEMPLATE.")
    ] = None,
    like_spec: Annotated[str | None, usage("--like-spec FILE", "As --spec, for TEMPLATE.")] = None,
    optimizer: OptimizerOption = None,
    settings: SettingsOption = None,
    step: Annotated[int | None, usage("--step N", "The step, in place of TEMPLATE's.")] = None,
    dense: Annotated[
        str | None, usage("--dense WHOSE", "Other arrays from template (default) or source.")
    ] = None,
) -> Reply:
    """Write tables out in another format (also: export).

    embtool store ads.emb ads.h5
    embtool store ads.emb serve.safetensors --no-slots --dtype int8
    embtool store ads.emb 'host{shard}.npz' --shards 8 --strategy mod
    embtool store old/ckpt warm --like fresh/ckpt --rename user=users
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
        carry=carry or (),
        like=like,
        like_layout=like_layout,
        like_spec=like_spec,
        optimizer=optimizer,
        settings=pairs(settings, "--set"),
        step=step,
        dense=dense,
        target=target,
        run=run,
    )
    reply = written_reply(written)
    if like is None:
        return reply
    return replace(reply, lines=[*reply.lines, *_like_lines(written.details)])


def _like_lines(details: LikeDetails) -> list[str]:
    lines = table(
        ("table", "rows copied", "rows kept", "slots"),
        (list(item.values()) for item in details["matched"]),
    )
    if details["untouched"]:
        lines.append(f"untouched: {listed(details['untouched'])}")
    if dense := details.get("dense"):
        kept = f"; kept: {listed(dense['kept'])}" if dense["kept"] else ""
        lines.append(f"copied {counted(len(dense['copied']), 'carried array')}{kept}")
    return lines
