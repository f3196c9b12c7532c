"""What a set keeps beside rows: keys, statistics and the rest of a checkpoint."""

import io
from collections.abc import Iterator

import numpy as np
import xxhash

from embtool.core.errors import BadInput
from embtool.core.sheets import Sheet
from embtool.core.tables import RowType, Table
from embtool.engine.rows import FileRows, LazyRows, RowReader
from embtool.engine.source import Extras, Keys
from embtool.storage import fs, hdf5
from embtool.storage.files import Scratch
from embtool.tableset.checksums import Dataset
from embtool.tableset.files import SetFiles, SingleFile
from embtool.tableset.manifest import (
    DATA,
    EXTRAS,
    FDO,
    Batch,
    FileRecord,
    KeyFile,
    StoredExtras,
    StoredSheet,
)

BYTE = RowType(np.dtype(np.uint8), ())
_OFFSET = RowType(np.dtype("<i8"), ())
_KEY_BATCH = 1 << 16


def key_datasets(rows: int, text_bytes: int) -> list[Dataset]:
    return [Dataset.whole("ends", _OFFSET, rows), Dataset.whole("text", BYTE, text_bytes)]


def write_keys(files: SetFiles, table: Table, keys: Keys) -> KeyFile:
    # The file's layout needs the length of the text, so the keys pass through scratch.
    ends, text = Scratch(), Scratch()
    count = text_bytes = 0
    for batch in keys():
        encoded = [key.encode() for key in batch]
        lengths = np.fromiter(map(len, encoded), _OFFSET.dtype)
        ends.append((text_bytes + lengths.cumsum()).tobytes())
        text.append(b"".join(encoded))
        count, text_bytes = count + len(batch), text_bytes + int(lengths.sum())
    if count != table.rows:
        raise BadInput(f"table {table.name!r} has {table.rows:,} rows but {count:,} keys.")
    datasets = key_datasets(count, text_bytes)
    readers = [
        FileRows(scratch, 0, dataset.rows, dataset.row_type)
        for scratch, dataset in zip((ends, text), datasets, strict=True)
    ]
    return KeyFile(_copy_into_file(files, DATA, datasets, readers), text_bytes)


def read_keys(files: SetFiles, table: Table, stored: KeyFile) -> Iterator[list[str]]:
    file = files.file(stored.stem)
    ends, text = (
        file.rows(position, dataset, table.name)
        for position, dataset in enumerate(key_datasets(table.rows, stored.text_bytes))
    )
    start = 0
    for batch in ends.chunks(_KEY_BATCH):
        data, edges = text.slice(start, int(batch[-1])).tobytes(), (batch - start).tolist()
        yield [data[low:high].decode() for low, high in zip([0, *edges], edges, strict=False)]
        start = int(batch[-1])


def blob_datasets(sizes: list[int]) -> list[Dataset]:
    return [Dataset.whole(f"blobs/{number}", BYTE, size) for number, size in enumerate(sizes)]


def write_extras(files: SetFiles, extras: Extras) -> StoredExtras:
    sizes = {name: blob.rows for name, blob in extras.blobs.items()}
    datasets = blob_datasets(list(sizes.values()))
    stem = _copy_into_file(files, EXTRAS, datasets, list(extras.blobs.values()))
    return StoredExtras(stem, extras.format, extras.about, sizes)


def read_extras(files: SetFiles, stored: StoredExtras) -> Extras:
    def blob(position: int, dataset: Dataset) -> RowReader:
        return LazyRows(dataset.rows, BYTE, lambda: files.file(stored.stem).rows(position, dataset))

    blobs = (blob(*entry) for entry in enumerate(blob_datasets(list(stored.blobs.values()))))
    return Extras(stored.format, stored.about, dict(zip(stored.blobs, blobs, strict=True)))


def _copy_into_file(
    files: SetFiles, folder: str, datasets: list[Dataset], readers: list[RowReader] | list[FileRows]
) -> str:
    file = SingleFile(files, folder, datasets)
    for filler, reader in zip(file.fillers, readers, strict=True):
        for chunk in reader.chunks():
            filler.append(chunk)
    return file.finish()


def write_sheet(files: SetFiles, sheet: Sheet) -> StoredSheet:
    data = hdf5.build_skeleton(lambda file: hdf5.write_sheet(file, sheet)).whole()
    stem = files.new_stem(FDO)
    path = files.path_for(stem)
    fs.write_file(path, data)
    fs.sync(path)
    record = FileRecord(len(data), xxhash.xxh3_64_hexdigest(data), index=0)
    files.batches[stem] = Batch(seed="", datasets=0, files=(record,))
    return StoredSheet(stem, sheet.kind, sheet.about)


def read_sheet(files: SetFiles, stored: StoredSheet) -> Sheet:
    file = files.file(stored.stem)
    with hdf5.open_hdf5(io.BytesIO(file.whole()), file.path) as opened:
        hdf5.members(opened, file.path)
        return hdf5.read_sheet(opened)
