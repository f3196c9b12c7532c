"""Giving a long reshard a journal, so that running it again reuses what it had written."""

import json
import os
from collections.abc import Callable
from pathlib import Path

import xxhash

from embtool.core.layout import Layout, layout_to_json
from embtool.core.sizes import MIB
from embtool.core.tables import table_to_json
from embtool.core.version import __version__
from embtool.engine.run import Run
from embtool.engine.source import Source
from embtool.ops.sources import files_of
from embtool.storage import fs
from embtool.storage.journal import Journal
from embtool.tableset.draft import Draft
from embtool.tableset.files import new_token
from embtool.tableset.manifest import DATA
from embtool.tableset.snapshot import SET_FORMAT

LONG_BYTES = 256 * MIB


def journal_beside(
    path: Path, token: str, source: Source, layout: Layout, run: Run
) -> Journal | None:
    """For a copy at `path`, whose temporary names hold `token`."""
    prefix = f".{xxhash.xxh3_64_hexdigest(os.fsencode(path.absolute().name))}."
    journal = _journal(
        lambda job: path.absolute().with_name(f"{prefix}{job}.journal"), token, source, layout, run
    )
    if run.group.is_chief and not run.dry_run:
        for other in path.absolute().parent.glob(f"{prefix}*.journal"):
            if not journal or other != journal.folder:
                fs.discard(other)
    return journal


def journal_within(draft: Draft, layout: Layout) -> Journal | None:
    """For a set's next version. It is named like a file of that version, which a commit removes."""
    version, token = draft.base.version + 1, draft.run.group.from_chief(new_token)

    def folder(job: str) -> Path:
        return draft.root / DATA / f"{version:08d}-{job}-resume.journal"

    return _journal(folder, token, draft.source(), layout, draft.run)


def _journal(
    folder: Callable[[str], Path], token: str, source: Source, layout: Layout, run: Run
) -> Journal | None:
    is_long = sum(spec.nbytes for spec in source.specs.values()) >= LONG_BYTES
    if run.dry_run or not (is_long or run.group.size > 1):
        return None
    layouts = [item and layout_to_json(item) for item in (source.layout, layout)]
    facts = [__version__, source.identity, layouts, run.group.size]
    facts += [table_to_json(spec) for spec in source.specs.values()]
    job = run.group.from_chief(
        lambda: xxhash.xxh3_64_hexdigest(json.dumps([facts, _origin(source)]).encode())
    )
    return Journal(folder(job), job, token, run.group.rank)


def _origin(source: Source) -> object:
    """What a source's identity leaves out, and a reused row depends on.

    A set's tables can trade names. Files can be alike in size and date, but no copying or
    unpacking sets a change time.
    """
    if source.format == SET_FORMAT:
        return source.version
    return [(str(file.resolve()), file.stat().st_ctime_ns) for file in files_of(source)]
