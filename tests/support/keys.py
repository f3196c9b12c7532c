"""Helpers for tests of tables with keys."""

import itertools
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from embtool.ops.sources import only_table, open_source


def keys_of(source, table=None):
    opened = open_source(source)
    keys = (opened.tables[table] if table else only_table(opened)).keys
    return keys and list(itertools.chain.from_iterable(keys()))


def write_parquet(path, **columns):
    """Arrays of two dimensions become columns of lists."""
    lists = {
        name: pa.array(list(values)) if getattr(values, "ndim", 1) == 2 else values
        for name, values in columns.items()
    }
    pq.write_table(pa.table(lists), path)


def write_keys(path, keys):
    Path(path).write_text("".join(f"{key}\n" for key in keys))
