"""The `--once` keys of a set. A manifest holds the latest, and names files of the earlier ones."""

import json
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from embtool.rows.readers import MemoryRows
from embtool.rows.sorting.key_lists import KeyText, decode_batches
from embtool.tables.table import ID
from embtool.tableset.checksums import Dataset
from embtool.tableset.deltas import merge_start
from embtool.tableset.files import SetFiles, SingleFile
from embtool.tableset.keys import key_datasets
from embtool.tableset.manifest import DATA, History, KeyFile

MOST_IN_MANIFEST = 128


def once_datasets(file: KeyFile) -> list[Dataset]:
    return [*key_datasets(file), Dataset.whole("versions", ID, file.rows)]


def committed_keys(files: SetFiles, history: History) -> dict[str, int]:
    """Every key, with the version that committed it."""
    found: dict[str, int] = {}
    for file in history.once_files:
        ends, text, versions = (
            files.file(file.stem).rows(*entry) for entry in enumerate(once_datasets(file))
        )
        keys = (json.loads(key) for batch in decode_batches(ends, text) for key in batch)
        found.update(zip(keys, versions.slice(0, file.rows).tolist(), strict=True))
    return found | dict(history.once)


def with_keys_filed(files: SetFiles, history: History) -> History:
    """Move the manifest's keys to a file, along with those of the files that they outgrow."""
    start = merge_start([*(file.rows for file in history.once_files), len(history.once)])
    kept = history.once_files[:start]
    keys = committed_keys(files, replace(history, once_files=history.once_files[len(kept) :]))
    return replace(history, once={}, once_files=(*kept, _write(files, keys)))


def _write(files: SetFiles, keys: Mapping[str, int]) -> KeyFile:
    # As JSON, since a key from a command line need not be valid Unicode.
    ends, text = KeyText([list(map(json.dumps, keys))]).readers()
    versions = MemoryRows(np.fromiter(keys.values(), ID.dtype))
    file = KeyFile("", text.rows, ends.rows)
    stem = SingleFile(files, DATA, once_datasets(file)).copy([ends, text, versions])
    return replace(file, stem=stem)
