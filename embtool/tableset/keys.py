"""A table's keys in a set: their UTF-8 text back to back, and the offset at which each one ends."""

from collections.abc import Iterator

from embtool.engine.source import Keys
from embtool.errors import BadInput
from embtool.rows.sorting.key_lists import KeyText, decode_batches
from embtool.tables.table import BYTE, ID, Table
from embtool.tableset.checksums import Dataset
from embtool.tableset.files import SetFiles, SingleFile
from embtool.tableset.manifest import DATA, KeyFile


def key_datasets(rows: int, text_bytes: int) -> list[Dataset]:
    """The datasets of a file of keys, in their stored order."""
    return [Dataset.whole("ends", ID, rows), Dataset.whole("text", BYTE, text_bytes)]


def write_keys(files: SetFiles, table: Table, keys: Keys) -> KeyFile:
    """Write the keys to a new file, by way of scratch, since its layout needs their size."""
    spooled = KeyText(keys())
    if len(spooled) != table.rows:
        raise BadInput(f"table {table.name!r} has {table.rows:,} rows but {len(spooled):,} keys.")
    ends, text = spooled.readers()
    stem = SingleFile(files, DATA, key_datasets(ends.rows, text.rows)).copy([ends, text])
    return KeyFile(stem, text.rows)


def read_keys(files: SetFiles, table: Table, stored: KeyFile) -> Iterator[list[str]]:
    """Yield the keys in id order, in batches of bounded size."""
    file = files.file(stored.stem)
    ends, text = (
        file.rows(position, dataset, table.name)
        for position, dataset in enumerate(key_datasets(table.rows, stored.text_bytes))
    )
    yield from decode_batches(ends, text)
