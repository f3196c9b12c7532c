"""What a set keeps beside rows: keys, statistics and the rest of a checkpoint."""

import xxhash

from embtool.containers import hdf5
from embtool.engine.source import Extras
from embtool.rows.readers import LazyRows, RowReader
from embtool.storage.blobs import MemoryBlob
from embtool.tables.statistics import Sheet
from embtool.tables.table import BYTE
from embtool.tableset.checksums import Dataset
from embtool.tableset.files import SetFiles, SingleFile
from embtool.tableset.manifest import (
    EXTRAS,
    FDO,
    Batch,
    FileRecord,
    StoredExtras,
    StoredSheet,
)


def blob_datasets(sizes: list[int]) -> list[Dataset]:
    return [Dataset.whole(f"blobs/{number}", BYTE, size) for number, size in enumerate(sizes)]


def write_extras(files: SetFiles, extras: Extras) -> StoredExtras:
    sizes = {name: blob.rows for name, blob in extras.blobs.items()}
    datasets = blob_datasets(list(sizes.values()))
    stem = SingleFile(files, EXTRAS, datasets).copy(list(extras.blobs.values()))
    return StoredExtras(stem, extras.format, extras.about, sizes, extras.left_behind)


def read_extras(files: SetFiles, stored: StoredExtras) -> Extras:
    def blob(position: int, dataset: Dataset) -> RowReader:
        return LazyRows(dataset.rows, BYTE, lambda: files.file(stored.stem).rows(position, dataset))

    blobs = (blob(*entry) for entry in enumerate(blob_datasets(list(stored.blobs.values()))))
    named = dict(zip(stored.blobs, blobs, strict=True))
    return Extras(stored.format, stored.about, named, stored.left_behind)


def write_sheet(files: SetFiles, sheet: Sheet) -> StoredSheet:
    data = hdf5.build_skeleton(lambda file: hdf5.write_sheet(file, sheet)).whole()
    stem = files.new_stem(FDO)
    path = files.path_for(stem)
    path.write(bytes(data))
    path.sync()
    record = FileRecord(len(data), xxhash.xxh3_64_hexdigest(data), index=0)
    files.batches[stem] = Batch(seed="", datasets=0, files=(record,))
    return StoredSheet(stem, sheet.kind, sheet.about)


def read_sheet(files: SetFiles, stored: StoredSheet) -> Sheet:
    file = files.file(stored.stem)
    with hdf5.open_hdf5(MemoryBlob(file.verified(), file.name)) as opened:
        hdf5.members(opened, file.path)
        return hdf5.read_sheet(opened)
