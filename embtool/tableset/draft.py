"""The next version of a set while it is being written. Nobody else sees it until it commits."""

import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from embtool.core.errors import BadInput
from embtool.core.layout import Layout
from embtool.core.limits import MAX_TABLES
from embtool.core.sheets import Sheet
from embtool.core.tables import Table
from embtool.engine.plan import Plan, block_bytes
from embtool.engine.run import Run
from embtool.engine.sink import pour
from embtool.engine.source import Extras, Keys, Recipe, SourceTable
from embtool.storage.journal import Journal
from embtool.tableset import attachments
from embtool.tableset.checksums import block_rows_for
from embtool.tableset.deltas import Changes, changed_ids, merge_start, write_delta
from embtool.tableset.files import new_token
from embtool.tableset.hostfiles import HostFiles
from embtool.tableset.keys import write_keys
from embtool.tableset.manifest import (
    DATA,
    Batch,
    Delta,
    FileRecord,
    Manifest,
    StoredSheet,
    StoredTable,
)
from embtool.tableset.snapshot import Snapshot

_MOST_DELTAS_EACH = 8


class Draft(Snapshot):
    """A snapshot that can be edited, and that reads its own unpublished changes.

    In a dry run the edits only add to `plan`. In a group, every process calls `write_tables`;
    the edits of one file each (deltas, keys, sheets, extras) are made by one process.
    """

    def __init__(self, root: Path, base: Manifest, run: Run) -> None:
        super().__init__(root, base)
        self.base = base
        self.run = run
        self.plan = Plan()
        self.must_commit = False
        self.journal: Journal | None = None  # For the next host files that are written.
        self._unpooled: set[str] = set()  # Deltas that the rest of the group does not know of.

    @property
    def is_changed(self) -> bool:
        return self.must_commit or self.manifest != self.base

    @property
    def is_new(self) -> bool:
        return self.base.version == 0

    @property
    def specs(self) -> dict[str, Table]:
        return {name: table.spec for name, table in self.manifest.tables.items()}

    def change(self, **fields: Any) -> None:
        """Replace fields of the manifest, and remove the new files that this leaves unused."""
        before = self.manifest.stems
        self.manifest = replace(self.manifest, **fields)
        unused = before - self.manifest.stems
        self.files.remove([stem for stem in self.files.new_stems if stem in unused])

    def restore(self, old: Manifest) -> None:
        """Go back to what an earlier version held, its `once` keys included. No row is copied."""
        history = replace(self.manifest.history, once=old.history.once)
        self.manifest = replace(old, version=self.base.version, history=history)
        self.files.batches |= old.batches
        self.must_commit = True

    def _put(self, *tables: StoredTable) -> None:
        self.change(tables={**self.manifest.tables, **{item.spec.name: item for item in tables}})

    def describe(self, spec: Table) -> None:
        """Change a table's settings or step. Its name and shapes stay."""
        stored = self.manifest.tables[spec.name]
        assert (spec.rows, list(spec.arrays.items())) == (
            stored.spec.rows,
            list(stored.spec.arrays.items()),
        )
        self._put(replace(stored, spec=spec))

    def write_tables(self, tables: Sequence[SourceTable], layout: Layout | None = None) -> None:
        """Add tables or replace them whole, with their keys."""
        self.rewrite([(table.spec, table.copies()) for table in tables], layout)
        if self.run.group.is_chief:
            for table in tables:
                self.set_keys(table.spec.name, table.keys)

    def rewrite(
        self, tables: Sequence[tuple[Table, Sequence[Recipe]]], layout: Layout | None = None
    ) -> None:
        """Write new host files for these tables, whose keys stay.

        Any other table whose rows a new `layout` moves is rewritten with them.
        """
        old, layout = self.manifest.layout, layout or self.manifest.layout
        named = {spec.name for spec, _ in tables}
        if len(named | self.manifest.tables.keys()) > MAX_TABLES:
            raise BadInput(f"{self.root}: a set holds at most {MAX_TABLES:,} tables.")
        moved = [
            (spec, self.table(name).copies())
            for name, spec in self.specs.items()
            if name not in named
            and (layout.hosts, layout.placement(spec)) != (old.hosts, old.placement(spec))
        ]
        written = self._write_base([*moved, *tables], layout) if moved or tables else []
        if not self.run.dry_run:
            self.change(layout=layout)
            self._put(*written)

    def _write_base(
        self, tables: Sequence[tuple[Table, Sequence[Recipe]]], layout: Layout
    ) -> list[StoredTable]:
        journal, self.journal = self.journal, None
        token = journal.token if journal else self.run.group.from_chief(new_token)
        seed = journal.job if journal else token  # Each attempt must write the same bytes.
        stem = self.files.new_stem(DATA, token)
        stored, first_dataset = [], 0
        for number, (spec, _) in enumerate(tables):
            known = self.manifest.tables.get(spec.name)
            block_rows = block_rows_for(max(row.nbytes for row in spec.arrays.values()))
            table_id, keys = (known.id, known.keys) if known else (f"{seed}{number:x}", None)
            stored.append(StoredTable(table_id, spec, stem, first_dataset, block_rows, keys=keys))
            first_dataset += len(spec.arrays)
        sink = HostFiles(self.files, layout, stored, [recipes for _, recipes in tables], seed)
        self.plan += sink.plan(self.run.memory)
        if not self.run.dry_run:
            pour(sink, self.root, self.run, "writing", journal)
            self.files.batches[stem] = sink.batch
        return stored

    def set_keys(self, name: str, keys: Keys | None) -> None:
        if not self.run.dry_run and ((stored := self.manifest.tables[name]).keys or keys):
            file = write_keys(self.files, stored.spec, keys) if keys else None
            self._put(replace(stored, keys=file))

    def put_rows(self, name: str, ids: np.ndarray, arrays: Mapping[str, np.ndarray]) -> None:
        """Give the rows `ids`, which are sorted and distinct, new values in every array."""
        self.put_batches(name, len(ids), [(ids, arrays)])

    def put_batches(self, name: str, rows: int, changes: Changes) -> None:
        """Like `put_rows`, for `rows` rows that come in ascending batches."""
        stored = self.manifest.tables[name]
        self.plan += Plan(files=bool(rows), bytes=rows * (stored.spec.row_bytes + 8))
        if rows and not self.run.dry_run:
            delta = write_delta(self.files, stored, rows, changes)
            self._put(replace(stored, deltas=(*stored.deltas, delta)))
            # In a group, the older deltas hold the other processes' rows too.
            older = [item for item in stored.deltas if item.stem not in self._unpooled]
            self._unpooled.add(delta.stem)
            self._merge_deltas(name, len(older) if self.run.group.size > 1 else 0)

    def pool_deltas(self, last: bool = False) -> None:
        """Let every process see the deltas of all, which must hold different ids.

        The `last` time, the chief merges them if they have become very many.
        """
        group, tables = self.run.group, self.manifest.tables
        if group.size == 1:
            return
        mine = [
            (name, vars(delta), batch.seed, batch.datasets, vars(batch.files[0]))
            for name, table in tables.items()
            for delta in table.deltas
            if delta.stem in self._unpooled and (batch := self.files.batches[delta.stem])
        ]
        deltas = {
            name: [item for item in table.deltas if item.stem not in self._unpooled]
            for name, table in tables.items()
        }
        for name, delta, seed, datasets, file in itertools.chain(*group.collect(mine)):
            deltas[name].append(Delta(**delta))
            self.files.batches[delta["stem"]] = Batch(seed, datasets, (FileRecord(**file),))
        self._unpooled.clear()
        self._put(*(replace(table, deltas=tuple(deltas[name])) for name, table in tables.items()))
        for name in (
            name for name in tables if last and len(deltas[name]) > _MOST_DELTAS_EACH * group.size
        ):
            group.from_chief(functools.partial(self._merge_deltas, name, 0))

    def _merge_deltas(self, name: str, spared: int) -> None:
        """Merge a table's newest deltas if they have piled up, but not the first `spared`."""
        stored = self.manifest.tables[name]
        if (start := merge_start(stored.deltas[spared:])) is None:
            return
        start += spared
        readers = self.table(name).readers
        most = max(1, block_bytes(self.run.memory) // stored.spec.row_bytes)

        def batches() -> Iterable[np.ndarray]:
            return changed_ids(self.files, stored, stored.deltas[start:], most)

        changes = (
            (ids, {array: reader.take(ids) for array, reader in readers.items()})
            for ids in batches()
        )
        merged = write_delta(self.files, stored, sum(map(len, batches())), changes)
        self._unpooled.add(merged.stem)
        self._put(replace(stored, deltas=(*stored.deltas[:start], merged)))

    def add_sheet(self, sheet: Sheet, replacing: Sequence[StoredSheet] = ()) -> None:
        self.plan += Plan(files=1, bytes=sum(column.nbytes for column in sheet.columns.values()))
        if not self.run.dry_run and self.run.group.is_chief:
            kept = [stored for stored in self.manifest.sheets if stored not in replacing]
            self.change(sheets=(*kept, attachments.write_sheet(self.files, sheet)))

    def set_extras(self, extras: Extras) -> None:
        """Keep the rest of a checkpoint, in place of any earlier one of its format."""
        self.plan += Plan(files=1, bytes=sum(blob.rows for blob in extras.blobs.values()))
        if not self.run.dry_run and self.run.group.is_chief:
            kept = [stored for stored in self.manifest.extras if stored.format != extras.format]
            self.change(extras=(*kept, attachments.write_extras(self.files, extras)))
