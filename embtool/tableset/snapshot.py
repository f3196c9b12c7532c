"""One version of a set, opened for reading. Readers take no lock and write nothing."""

from collections.abc import Iterator
from dataclasses import dataclass

import xxhash

from embtool.engine.source import Extras, Source, SourceTable
from embtool.layout.layout import Layout
from embtool.rows.readers import RowReader
from embtool.storage.location import Location
from embtool.tables.statistics import Sheet
from embtool.tables.table import Table
from embtool.tableset import attachments, versions
from embtool.tableset.deltas import DeltaFile, OverlaidRows
from embtool.tableset.files import SetFiles
from embtool.tableset.history import file_sizes
from embtool.tableset.hostfiles import BaseArray
from embtool.tableset.keys import read_keys
from embtool.tableset.manifest import Manifest


@dataclass(frozen=True)
class DiskUse:
    """Of a table set, in bytes.

    version_bytes: the files of the version inspected; `delta_bytes` of them are its deltas.
    keep: how many versions that changed rows the set keeps.
    """

    total_bytes: int
    version_bytes: int
    delta_bytes: int
    deltas: int
    oldest_version: int
    keep: int


@dataclass(frozen=True, kw_only=True)
class SetSource(Source):
    """An opened table set, with the version that it reads from."""

    snapshot: "Snapshot"

    def revision(self) -> object:
        return self.version  # Tables can trade names, which leaves the identity as it was.


class Snapshot:
    def __init__(self, root: Location, manifest: Manifest, newest: int = 0) -> None:
        self.root = root
        self._newest = newest  # The set's newest version when this was opened, if that is known.
        self.manifest = manifest
        self.files = SetFiles(root, manifest)

    @property
    def layout(self) -> Layout:
        return self.manifest.layout

    @property
    def specs(self) -> dict[str, Table]:
        return {name: table.spec for name, table in self.manifest.tables.items()}

    def spec(self, name: str) -> Table:
        return self.manifest.tables[name].spec

    def table(self, name: str) -> SourceTable:
        stored = self.manifest.tables[name]
        deltas = [DeltaFile(self.files, stored, delta) for delta in stored.deltas]
        readers: dict[str, RowReader] = {}
        rows, where = stored.spec.rows, f"{self.root}: table {name!r}"
        for array in stored.spec.arrays:
            base = BaseArray(self.files, self.manifest.layout, stored, array).reader()
            is_whole = not (deltas or stored.added_rows)
            readers[array] = base if is_whole else OverlaidRows(base, deltas, array, rows, where)
        if not stored.keys:
            return SourceTable(stored.spec, readers)
        keys = read_keys(self.files, name, stored.keys)
        return SourceTable(stored.spec, readers, keys)

    def sheets(self) -> Iterator[Sheet]:
        for stored in self.manifest.sheets:
            yield attachments.read_sheet(self.files, stored)

    def extras(self) -> list[Extras]:
        return [attachments.read_extras(self.files, stored) for stored in self.manifest.extras]

    def source(self, name: str | None = None) -> SetSource:
        manifest = self.manifest
        row_files = [table.stems for table in manifest.tables.values()]
        return SetSource(
            name=name or str(self.root),
            format="set",
            paths=(self.root,),
            tables={table: self.table(table) for table in manifest.tables},
            layout=manifest.layout,
            version=manifest.version,
            identity=xxhash.xxh3_64_hexdigest(repr(row_files).encode()),
            extras=tuple(self.extras()),
            sheets=self.sheets,
            snapshot=self,
        )

    def disk_use(self) -> DiskUse:
        manifest = self.manifest
        deltas = [delta for table in manifest.tables.values() for delta in table.deltas]
        oldest = manifest.history.oldest
        if manifest.version != self._newest:
            oldest = versions.oldest_kept(self.root, self._newest)
        sizes = file_sizes(self.root, oldest)
        own = sizes.get(versions.manifest_path(self.root, manifest.version), 0)
        return DiskUse(
            total_bytes=sum(sizes.values()),
            version_bytes=own + sum(batch.size for batch in manifest.batches.values()),
            delta_bytes=sum(manifest.batches[delta.stem].size for delta in deltas),
            deltas=len(deltas),
            oldest_version=oldest,
            keep=manifest.history.keep,
        )
