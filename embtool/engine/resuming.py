"""Naming a long reshard, so that running it again finds the journal of what it had written."""

import json

import xxhash

from embtool.engine.run import Run
from embtool.engine.source import Source
from embtool.layout.layout import Layout, layout_to_json
from embtool.tables.table import table_to_json
from embtool.units import MIB
from embtool.version import __version__

LONG_BYTES = 256 * MIB


def resumable_job(source: Source, layout: Layout, run: Run) -> str | None:
    """A hash of all that decides which bytes are written, unless the job is too short to resume."""
    is_long = sum(spec.nbytes for spec in source.specs.values()) >= LONG_BYTES
    if not (is_long or run.group.size > 1):
        return None
    layouts = [item and layout_to_json(item) for item in (source.layout, layout)]
    facts = [__version__, source.identity, layouts, run.group.size]
    facts += [table_to_json(spec) for spec in source.specs.values()]
    return run.group.from_chief(
        lambda: xxhash.xxh3_64_hexdigest(json.dumps([facts, source.revision()]).encode())
    )
