"""`store`, `shard` and `reshard`: any source to any destination, with no set between."""

import contextlib
import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from embtool.core.errors import BadInput, log
from embtool.core.layout import Layout
from embtool.core.target import KEEP_LAYOUT, Target, resolve_layout
from embtool.engine.run import DEFAULT_RUN, Run
from embtool.engine.source import Source
from embtool.formats import per_shard, shard_files
from embtool.formats.catalog import all_formats, format_to_write
from embtool.formats.interface import Format
from embtool.ops.admit import layout_summary, rescale_features, write_sources
from embtool.ops.convert import Conversion, without_slots
from embtool.ops.limits import limits_for_checkpoint, limits_for_set
from embtool.ops.resuming import journal_beside, journal_within
from embtool.ops.sets import set_root
from embtool.ops.sources import ALL, PathLike, Pick, open_source, split_version
from embtool.ops.writing import Written, check_output, destination_for, write_out
from embtool.storage.outputs import Output, publishing
from embtool.tableset import versions
from embtool.tableset.commit import Commit, commit
from embtool.tableset.draft import Draft
from embtool.tableset.files import new_token


def store(
    source: PathLike,
    dest: PathLike,
    *,
    pick: Pick = ALL,
    format: str | None = None,
    slots: bool = True,
    dtype: str | None = None,
    since: int | None = None,
    limits: PathLike | None = None,
    target: Target = KEEP_LAYOUT,
    run: Run = DEFAULT_RUN,
) -> Written:
    """Write tables to `dest`, in `format` or the one that its suffix names.

    With `{shard}` in `dest`, each shard's rows go to a file of their own.
    """
    path = _destination_path(dest)
    if per_shard.is_pattern(path):
        write = functools.partial(per_shard.PerShardWriter, format=format)
        chosen = replace(per_shard.FORMAT, write=write)
    else:
        chosen = format_to_write(path, format)
    if target and not chosen.has_layout:
        log.warning(f"{chosen.name} holds rows in id order, so the layout does not apply to it")
    opened = open_source(source, pick)
    if not slots:
        opened = opened.with_tables(map(without_slots, opened.tables.values()))
    if since is not None:
        from embtool.ops.increments import store_since

        return store_since(opened, pick, since, path, chosen, dtype, run)
    conversion = Conversion(opened, dtype, chosen)
    written = _write(conversion.source, dest, chosen, target, run, limits=limits)
    return replace(written, details=conversion.report(run))


def shard(
    source: PathLike,
    directory: PathLike,
    *,
    pick: Pick = ALL,
    shard_ids: Sequence[int] = (),
    target: Target = KEEP_LAYOUT,
    run: Run = DEFAULT_RUN,
) -> Written:
    """Write one standalone HDF5 file for each shard, or for each of `shard_ids`."""
    return _write(open_source(source, pick), directory, shard_files.FORMAT, target, run, shard_ids)


def reshard(
    source: PathLike,
    dest: PathLike | None = None,
    *,
    target: Target,
    pick: Pick = ALL,
    limits: PathLike | None = None,
    run: Run = DEFAULT_RUN,
) -> Commit | Written:
    """Change the layout: of a set as a new version, or as a copy at `dest`.

    The copy is in the source's format, or a set if that format has no shards.
    """
    if not target:
        raise BadInput("reshard needs a layout: pass --topology or --shards.")
    if dest is None:
        return _reshard_set(source, target, pick, limits, run)
    if run.once is not None or run.if_version is not None:
        raise BadInput("--once and --if-version guard a set that is changed, so they take no DEST.")
    opened = open_source(source, pick)
    own = all_formats().get(opened.format)
    if not (own and own.has_layout and own.write):
        root = set_root(dest)
        if own:
            log.warning(f"{own.name} cannot be written in shards, so {root} will be a table set")
        return _copy_set(opened, root, target, limits, run)
    return _write(opened, dest, own, target, run, limits=limits, resume=True)


def _destination_path(name: PathLike) -> Path:
    if not str(name):
        raise BadInput("the destination is empty. Is a shell variable unset?")
    return Path(name)


def _write(
    source: Source,
    dest: PathLike,
    format: Format,
    target: Target,
    run: Run,
    shards: Sequence[int] = (),
    limits: PathLike | None = None,
    resume: bool = False,
) -> Written:
    assert format.write is not None
    path = _destination_path(dest)
    if format.has_layout and Output(path, False).is_stdout:
        raise BadInput(f"{format.name} is made of several files, so it cannot go to stdout.")
    source, destination = destination_for(source, path, target, run)
    destination = replace(destination, shards=shards, is_folder=os.fspath(dest).endswith(os.sep))
    layout = format.fit_layout(source, destination) if format.fit_layout else destination.layout
    if format.has_limits:
        layout = limits_for_checkpoint(source, layout, limits)
    elif limits is not None:
        raise BadInput(f"{format.name} has no place for FDO limits, so leave out --limits.")
    plan = write_out(source, replace(destination, layout=layout), format.write, run, resume)
    shown = layout if format.has_layout else None
    return Written(path, format.name, list(source.tables), shown, plan, not run.dry_run)


def _reshard_set(
    name: PathLike, target: Target, pick: Pick, limits: PathLike | None, run: Run
) -> Commit:
    path, _ = split_version(name)
    if path.exists() and not versions.is_set(path):
        raise BadInput(
            f"{name} is not a table set, so it needs a destination: reshard SOURCE DEST."
        )
    if pick.tables or pick.table_ids or pick.rename:
        raise BadInput("a set has one layout for all of its tables. To pick some, give a DEST.")

    def edit(draft: Draft) -> Mapping[str, Any]:
        old = draft.manifest.layout
        layout = resolve_layout(target, old, list(draft.specs.values()))
        layout = limits_for_set(draft.source(), layout, limits)
        draft.journal = journal_within(draft, layout)
        draft.rewrite([], layout)
        rescale_features(draft, old, layout)
        return {"tables": list(draft.specs), "layout": layout_summary(layout)}

    return commit(set_root(name), run, "reshard", edit)


def _copy_set(
    source: Source, path: Path, target: Target, limits: PathLike | None, run: Run
) -> Commit:
    token = run.group.from_chief(new_token)
    output = Output(path, run.force, token)
    check_output(output, source.paths, is_set=True)
    writes = run.group.is_chief and not run.dry_run
    old = source.layout or Layout()
    layout = resolve_layout(target, old, list(source.specs.values()))
    layout = limits_for_set(source, layout, limits)

    def edit(draft: Draft) -> Mapping[str, Any]:
        draft.journal = journal_beside(output.path, token, source, layout, run)
        return write_sources(draft, [source], old, layout)

    with publishing([output]) if writes else contextlib.nullcontext():
        result = commit(output.staging, run, "reshard", edit, create=True)
    run.group.barrier()
    return result
