"""`store` and `shard`: any source to any format, with no set between."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace

from embtool.engine.resuming import resumable_job
from embtool.engine.run import DEFAULT_RUN, Run
from embtool.engine.source import Source
from embtool.errors import BadInput, log
from embtool.fdo.limits.files import GivenLimits, read_limits
from embtool.formats.catalog import format_to_write
from embtool.formats.interface import Format
from embtool.formats.shards import per_shard, shard_files
from embtool.layout.target import KEEP_LAYOUT, Target
from embtool.ops.carried import check_carried
from embtool.ops.move.dtypes import Conversion, StoreDetails, without_slots
from embtool.ops.move.increments import store_since
from embtool.ops.move.like.template import Like, filled_template
from embtool.ops.move.relayout import relayout
from embtool.ops.outputs import Written, destination_for, write_output
from embtool.ops.shorthands import PickLike, TargetLike, as_pick, as_target
from embtool.ops.sources import ALL, as_list, open_source
from embtool.storage.inputs import PathLike, locate


def store(
    source: PathLike,
    dest: PathLike,
    *,
    pick: PickLike = ALL,
    format: str | None = None,
    slots: bool = True,
    dtype: str | None = None,
    since: int | None = None,
    limits: PathLike | None = None,
    carry: Sequence[str] = (),
    like: PathLike | None = None,
    like_layout: str | None = None,
    like_spec: PathLike | None = None,
    optimizer: str | None = None,
    settings: Mapping[str, object] | None = None,
    step: int | None = None,
    dense: str | None = None,
    target: TargetLike = KEEP_LAYOUT,
    run: Run = DEFAULT_RUN,
) -> Written[StoreDetails]:
    """Write tables to `dest`, in `format` or the one that its suffix names.

    With `{shard}` in `dest`, each shard's rows go to a file of their own. `carry` has the keys
    of carried arrays that are not tied to any table's rows.

    With `like`, a trainer's own checkpoint, write that with the source's rows in it. `like_layout`
    and `like_spec` describe it, and `optimizer` and `settings` the source, where they do not say.
    `step` and `dense="source"` replace its step and its carried arrays.
    """
    pick, target = as_pick(pick), as_target(target)
    path, carry = locate(dest), as_list(carry)
    if like is not None:
        if flag := _first_given(format=format, dtype=dtype, since=since):
            raise BadInput(f"--like takes no {flag}: the output is just like {like}.")
        if target or per_shard.is_pattern(path):
            raise BadInput(f"--like takes no layout: the output has that of {like}.")
        how = Like(
            like, like_layout, like_spec, slots, optimizer, settings or {}, step, dense, carry
        )
        return _store_like(open_source(source, pick), dest, how, limits, run)
    if flag := _first_given(
        like_layout=like_layout,
        like_spec=like_spec,
        optimizer=optimizer,
        set=settings or None,
        step=step,
        dense=dense,
    ):
        raise BadInput(f"{flag} needs --like TEMPLATE.")
    if per_shard.is_pattern(path):
        write = functools.partial(per_shard.PerShardWriter, format=format)
        chosen = replace(per_shard.FORMAT, write=write)
    else:
        chosen = format_to_write(path, format)
    if target and not chosen.has_layout:
        log.warning(f"{chosen.name} holds rows in id order, so the layout does not apply to it")
    opened = open_source(source, pick)
    check_carried(opened, chosen, carry)
    if not slots:
        opened = opened.with_tables(map(without_slots, opened.tables.values()))
    if since is not None:
        return store_since(opened, pick, since, dest, chosen, dtype, run)
    conversion = Conversion(opened, dtype, chosen)
    given = None if limits is None else read_limits(limits)
    written = write_tables(conversion.source, dest, chosen, target, run, limits=given)
    return replace(written, details=conversion.report(run.group)) if written.written else written


def _first_given(**values: object) -> str | None:
    """The flag of the first of these that has a value."""
    given = (name for name, value in values.items() if value is not None)
    return next((f"--{name.replace('_', '-')}" for name in given), None)


def _store_like(
    source: Source, dest: PathLike, like: Like, limits: PathLike | None, run: Run
) -> Written[StoreDetails]:
    given = None if limits is None else read_limits(limits)
    filled, format, details = filled_template(source, like)
    written = write_tables(filled, dest, format, KEEP_LAYOUT, run, limits=given, like=like)
    return replace(written, details=details)


def shard(
    source: PathLike,
    directory: PathLike,
    *,
    pick: PickLike = ALL,
    shard_ids: int | Sequence[int] = (),
    target: TargetLike = KEEP_LAYOUT,
    run: Run = DEFAULT_RUN,
) -> Written:
    """Write one standalone HDF5 file for each shard, or for each of `shard_ids`."""
    pick, target = as_pick(pick), as_target(target)
    opened = open_source(source, pick)
    return write_tables(
        opened, directory, shard_files.FORMAT, target, run, shards=as_list(shard_ids)
    )


def write_tables(
    source: Source,
    dest: PathLike,
    format: Format,
    target: Target,
    run: Run,
    *,
    shards: Sequence[int] = (),
    limits: GivenLimits | None = None,
    like: Like | None = None,
    resume: bool = False,
) -> Written:
    """Write an opened source in a format. With `resume`, a long job keeps a journal."""
    assert format.write is not None
    destination = destination_for(dest, run)
    if like:
        destination = replace(destination, is_like=True, step=like.step)
    if format.has_layout and destination.path.is_standard_stream:
        raise BadInput(f"{format.name} is made of several files, so it cannot go to stdout.")
    run.group.agree("source", source.identity)
    source, layout = relayout(source, target, limits, format)
    sink = format.write(source, replace(destination, layout=layout, target=target, shards=shards))
    job = resumable_job(source, layout, run) if resume else None
    plan = write_output(sink, source.paths, run, job)
    shown = layout if format.has_layout else None
    return Written(
        locate(dest).for_result(), format.name, list(source.tables), shown, plan, not run.dry_run
    )
