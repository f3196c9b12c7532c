"""One version of a set, opened for reading. Readers take no lock and write nothing."""

import functools
from collections.abc import Iterator
from pathlib import Path

import xxhash

from embtool.core.errors import BadInput
from embtool.core.sheets import Sheet
from embtool.engine.rows import RowReader
from embtool.engine.source import Source, SourceTable
from embtool.tableset import attachments, versions
from embtool.tableset.deltas import DeltaFile, OverlaidRows
from embtool.tableset.files import SetFiles
from embtool.tableset.hostfiles import BaseArray
from embtool.tableset.keys import read_keys
from embtool.tableset.manifest import Manifest

SET_FORMAT = "set"


class Snapshot:
    def __init__(self, root: Path, manifest: Manifest) -> None:
        self.root = root
        self.manifest = manifest
        self.files = SetFiles(root, manifest.version, manifest.batches)

    @classmethod
    def open(cls, root: Path, version: int | None = None) -> "Snapshot":
        return cls(root, versions.read_manifest(root, version))

    @classmethod
    def behind(cls, source: Source) -> "Snapshot":
        """The version that an opened set reads from."""
        assert source.format == SET_FORMAT
        try:
            return cls.open(source.paths[0], source.version)
        except BadInput:
            raise versions.pruned_meanwhile(source.paths[0], source.version or 0) from None

    def table(self, name: str) -> SourceTable:
        stored = self.manifest.tables[name]
        deltas = [DeltaFile(self.files, stored, delta) for delta in stored.deltas]
        readers: dict[str, RowReader] = {}
        for array in stored.spec.arrays:
            base = BaseArray(self.files, self.manifest.layout, stored, array).reader()
            readers[array] = OverlaidRows(base, deltas, array) if deltas else base
        if stored.keys is None:
            return SourceTable(stored.spec, readers)
        keys = functools.partial(read_keys, self.files, stored.spec, stored.keys)
        return SourceTable(stored.spec, readers, keys)

    def sheets(self) -> Iterator[Sheet]:
        for stored in self.manifest.sheets:
            yield attachments.read_sheet(self.files, stored)

    def source(self, name: str | None = None) -> Source:
        manifest = self.manifest
        row_files = [table.stems for table in manifest.tables.values()]
        return Source(
            name=name or str(self.root),
            format=SET_FORMAT,
            paths=(self.root,),
            tables={table: self.table(table) for table in manifest.tables},
            layout=manifest.layout,
            version=manifest.version,
            identity=xxhash.xxh3_64_hexdigest(repr(row_files).encode()),
            extras=tuple(attachments.read_extras(self.files, item) for item in manifest.extras),
            sheets=self.sheets,
        )
