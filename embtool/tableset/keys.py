"""A table's keys in a set: their UTF-8 text back to back, and the offset at which each one ends."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from embtool.rows.readers import RowReader
from embtool.rows.sorting.key_lists import KeyText
from embtool.rows.sorting.stored_keys import StoredKeys
from embtool.tables.table import BYTE, ID
from embtool.tableset.checksums import Dataset
from embtool.tableset.deltas import merge_start
from embtool.tableset.files import SetFiles, SingleFile
from embtool.tableset.manifest import DATA, KeyFile


def key_datasets(file: KeyFile) -> list[Dataset]:
    """The datasets of a file of keys, in their stored order."""
    return [Dataset.whole("ends", ID, file.rows), Dataset.whole("text", BYTE, file.text_bytes)]


def write_keys(files: SetFiles, keys: KeyText) -> KeyFile:
    ends, text = keys.readers()
    file = KeyFile("", text.rows, ends.rows)
    return replace(file, stem=SingleFile(files, DATA, key_datasets(file)).copy([ends, text]))


def append_keys(
    files: SetFiles, table: str, stored: Sequence[KeyFile], added: KeyText
) -> tuple[KeyFile, ...]:
    """A table's files of keys once it has these too. They merge as deltas do, to stay few."""
    kept = stored[: merge_start([*(file.rows for file in stored), len(added)])]
    merged = KeyText(read_keys(files, table, stored[len(kept) :])())
    merged.extend(added)
    return (*kept, write_keys(files, merged))


def read_keys(files: SetFiles, table: str, stored: Sequence[KeyFile]) -> StoredKeys:
    def parts() -> Iterator[tuple[RowReader, RowReader]]:
        for file in stored:
            ends, text = (
                files.file(file.stem).rows(*entry, table) for entry in enumerate(key_datasets(file))
            )
            yield ends, text

    return StoredKeys(parts)
