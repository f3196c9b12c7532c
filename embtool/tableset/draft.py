"""The next version of a set while it is being written. Nobody else sees it until it commits."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from embtool.engine.group import ALONE
from embtool.engine.plan import Plan, Transfer, thread_bytes
from embtool.engine.resuming import resumable_job
from embtool.engine.run import Run
from embtool.engine.sink import run_sink
from embtool.engine.source import Extras, Keys, LeftBehind, Recipe, SourceTable
from embtool.errors import BadInput, Damaged
from embtool.layout.layout import Layout
from embtool.rows.sorting.key_lists import KeyText
from embtool.storage.journal import Journal
from embtool.storage.location import Location
from embtool.storage.publishing import new_token
from embtool.tables.bounds import MAX_TABLES
from embtool.tables.statistics import Sheet
from embtool.tables.table import Table
from embtool.tableset import attachments, once, rescue
from embtool.tableset.audit import Audit
from embtool.tableset.checksums import block_rows_for
from embtool.tableset.deltas import Changes, DeltaWriter
from embtool.tableset.history import check_kept, next_history, unused_sizes
from embtool.tableset.hostfiles import HostFiles
from embtool.tableset.keys import append_keys, write_keys
from embtool.tableset.manifest import (
    DATA,
    LARGEST_NUMBER,
    History,
    Manifest,
    StoredSheet,
    StoredTable,
)
from embtool.tableset.snapshot import Snapshot

_SMALL_SHEET_BYTES = 256 << 10  # A sheet joins a file below this size, so that files stay few.
_Rewrite = tuple[Table, Sequence[Recipe]]


class Draft(Snapshot):
    """A snapshot that can be edited, and that reads its own unpublished changes.

    In a dry run the edits only add to `plan`. In a group, every process calls `write_tables`;
    the edits of one file each (deltas, keys, sheets, extras) are made by one process.
    """

    def __init__(self, root: Location, base: Manifest, run: Run) -> None:
        super().__init__(root, base)
        self.base = base
        self.run = run
        self.plan = Plan()
        self.frees_space = False
        # As when the command before it in a pipe has failed. A retry needs the `once` key unused.
        self.had_empty_list = False
        self.inputs: list[Location] = []
        self._must_commit = False
        self._deltas = DeltaWriter(self.files, run.group, run.memory)
        self._grown_in_dry_run: dict[str, SourceTable] = {}

    @property
    def is_changed(self) -> bool:
        return self._must_commit or self.manifest != self.base

    @property
    def is_new(self) -> bool:
        return not self.base.made_by

    def table(self, name: str) -> SourceTable:
        if grown := self._grown_in_dry_run.get(name):
            return replace(grown, spec=self.spec(name))
        return super().table(name)

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """Let the chief make edits that the whole group would otherwise share."""
        run, self.run = self.run, replace(self.run, group=ALONE)
        try:
            yield
        finally:
            self.run = run

    def depends_on(self, inputs: Iterable[Location]) -> None:
        """Commit nothing if a pinned file under these has been saved again by then."""
        self.inputs.extend(inputs)

    def _change(self, manifest: Manifest) -> None:
        """Replace the manifest, and remove the new files that this leaves unused."""
        unused = self.manifest.stems - manifest.stems
        self.manifest = manifest
        self.files.remove([stem for stem in self.files.new_stems if stem in unused])

    def _put(self, *tables: StoredTable) -> None:
        named = {item.spec.name: item for item in tables}
        self._change(replace(self.manifest, tables={**self.manifest.tables, **named}))

    def describe(self, spec: Table) -> None:
        """Change a table's settings or step. Its name and shapes stay."""
        stored = self.manifest.tables[spec.name]
        assert (spec.rows, list(spec.arrays.items())) == (
            stored.spec.rows,
            list(stored.spec.arrays.items()),
        )
        self._put(replace(stored, spec=spec))

    def keep_tables(self, names: Mapping[str, str]) -> None:
        """Leave just these tables, each under its new name. No row moves."""
        stored = self.manifest.tables
        tables = {
            new: replace(stored[old], spec=replace(stored[old].spec, name=new))
            for old, new in names.items()
        }
        self._change(replace(self.manifest, tables=tables, layout=self.layout.keeping(names)))

    def relayout(self, layout: Layout) -> None:
        """Move every table to the layout. A long move that is killed can be resumed."""
        journal = None
        if not self.run.dry_run and (job := resumable_job(self.source(), layout, self.run)):
            # It is named like a file of the next version, so the next commit removes it.
            folder = self.root / DATA / f"{self.base.version + 1:08d}-{job}-resume.journal"
            journal = Journal(
                folder, job, self.run.group.from_chief(new_token), self.run.group.rank
            )
        self.rewrite([], layout, journal)

    def compact(self, picked: Sequence[str]) -> dict[str, int]:
        """Rewrite the picked tables that have deltas or share files with rows no longer used.

        Returns how many deltas each had. Files are freed whole, so a table that is rewritten takes
        its picked neighbours along.
        """
        live: collections.Counter[str] = collections.Counter()
        for table in self.manifest.tables.values():
            live[table.base] += len(table.spec.arrays)
        tables = [self.manifest.tables[name] for name in picked]
        stale = {
            table.base
            for table in tables
            if table.deltas or live[table.base] < self.manifest.batches[table.base].datasets
        }
        deltas = {table.spec.name: len(table.deltas) for table in tables if table.base in stale}
        self.rewrite([(table.spec, table.copies()) for table in map(self.table, deltas)])
        return deltas

    def write_tables(
        self,
        tables: Sequence[SourceTable],
        layout: Layout | None = None,
        journal: Journal | None = None,
    ) -> None:
        """Add tables or replace them whole, with their keys."""
        self.rewrite([(table.spec, table.copies()) for table in tables], layout, journal)
        if self.run.group.is_chief:
            for table in tables:
                self.set_keys(table.spec.name, table.keys)

    def rewrite(
        self,
        tables: Sequence[_Rewrite],
        layout: Layout | None = None,
        journal: Journal | None = None,
    ) -> None:
        """Write new host files for these tables, whose keys stay.

        Any other table whose rows a new `layout` moves is rewritten with them.
        """
        old, layout = self.manifest.layout, layout or self.manifest.layout
        named = {spec.name for spec, _ in tables}
        if len(named | self.manifest.tables.keys()) > MAX_TABLES:
            raise BadInput(f"{self.root}: a set holds at most {MAX_TABLES:,} tables.")
        moved = [
            (table.spec, self.table(name).copies())
            for name, table in self.manifest.tables.items()
            if name not in named
            and (layout.hosts, layout.placement(table.base_spec))
            != (old.hosts, old.placement(table.base_spec))
        ]
        written = self._write_base([*moved, *tables], layout, journal) if moved or tables else []
        if not self.run.dry_run:
            self._change(replace(self.manifest, layout=layout))
            self._put(*written)

    def _write_base(
        self, tables: Sequence[_Rewrite], layout: Layout, journal: Journal | None
    ) -> list[StoredTable]:
        token = journal.token if journal else self.run.group.from_chief(new_token)
        seed = journal.job if journal else token  # Each attempt must write the same bytes.
        stem = self.files.new_stem(DATA, token)
        stored, first_dataset = [], 0
        for number, (spec, _) in enumerate(tables):
            known = self.manifest.tables.get(spec.name)
            block_rows = block_rows_for(max(row.nbytes for row in spec.arrays.values()))
            table_id, keys = (known.id, known.keys) if known else (f"{seed}{number:x}", ())
            stored.append(StoredTable(table_id, spec, stem, first_dataset, block_rows, keys=keys))
            first_dataset += len(spec.arrays)
        sink = HostFiles(self.files, layout, stored, [recipes for _, recipes in tables], seed)
        self.plan += sink.plan(self.run)
        if self.run.dry_run:
            for _, recipes in tables:
                for recipe in recipes:
                    recipe.check()
        else:
            run_sink(sink, self.root, self.run, journal)
            self.files.batches[stem] = sink.batch
        return stored

    def set_keys(self, name: str, keys: Keys | None) -> None:
        if not self.run.dry_run and ((stored := self.manifest.tables[name]).keys or keys):
            text, rows = KeyText(keys() if keys else ()), stored.spec.rows
            if keys and len(text) != rows:
                raise BadInput(f"table {name!r} has {rows:,} rows but {len(text):,} keys.")
            self._put(replace(stored, keys=(write_keys(self.files, text),) if keys else ()))

    def grow(self, grown: SourceTable, keys: KeyText | None) -> None:
        """Write only those rows of `grown` that lie beyond its table's end, and their `keys`.

        In a group, every process calls this, and only the chief needs the keys.
        """
        grown.spec.check_shape()
        name, stop = grown.spec.name, grown.spec.rows
        stored = self.manifest.tables[name]
        start, key_files = stored.spec.rows, stored.keys
        if self.run.dry_run:
            self._grown_in_dry_run[name], key_files = grown, ()
        if keys:
            self.plan += Plan(
                files=1, bytes=sum(it.rows * it.row_type.nbytes for it in keys.readers())
            )
            if not self.run.dry_run and self.run.group.is_chief:
                key_files = append_keys(self.files, name, key_files, keys)
        spec, added_rows = replace(stored.spec, rows=stop), stored.added_rows + stop - start
        self._put(replace(stored, spec=spec, keys=key_files, added_rows=added_rows))

        def changes() -> Changes:
            most = max(1, thread_bytes(self.run.memory) // Transfer.cost_of_row(spec.row_bytes))
            for low in range(start, stop, most):
                high = min(low + most, stop)
                rows = {array: item.slice(low, high) for array, item in grown.readers.items()}
                yield np.arange(low, high), rows
                self.run.report(
                    "adding", (high - start) * spec.row_bytes, (stop - start) * spec.row_bytes
                )

        if self.run.group.is_chief:
            self.put_batches(name, stop - start, changes())
        self.pool_deltas()

    def put_batches(self, name: str, rows: int, changes: Changes) -> None:
        """Give `rows` rows new values in every array. They come in batches of ascending ids."""
        stored = self.manifest.tables[name]
        self.plan += Plan(files=1 if rows else 0, bytes=rows * (stored.spec.row_bytes + 8))
        if rows and not self.run.dry_run:
            self._put(self._deltas.append(stored, rows, changes))
            self._merge_deltas(name, self._deltas.start_of_own_merge(self.manifest.tables[name]))

    def pool_deltas(self) -> None:
        """Let every process see the deltas of all, which must hold different ids."""
        if self.run.group.size > 1:
            self._put(*self._deltas.pool(self.manifest.tables))

    def merge_pooled_deltas(self) -> None:
        """Have the chief merge deltas that have become very many. No edit may follow."""
        for name, stored in self.manifest.tables.items():
            if (start := self._deltas.start_of_pooled_merge(stored)) is not None:
                self.run.group.from_chief(functools.partial(self._merge_deltas, name, start))

    def _merge_deltas(self, name: str, start: int | None) -> None:
        if start is not None:
            stored = self.manifest.tables[name]
            self._put(self._deltas.merge(stored, start, self.table(name).readers))

    def add_sheet(self, sheet: Sheet, join: Callable[[Sheet, Sheet], Sheet] | None = None) -> None:
        """With `join`, it is joined to the last sheet of its kind while that one is small."""
        replacing = [item for item in self.manifest.sheets if item.kind == sheet.kind][-1:]
        if join and replacing and self.files.batches[replacing[0].stem].size < _SMALL_SHEET_BYTES:
            sheet = join(attachments.read_sheet(self.files, replacing[0]), sheet)
        else:
            replacing = []
        self.plan += Plan(files=1, bytes=sum(column.nbytes for column in sheet.columns.values()))
        if not self.run.dry_run and self.run.group.is_chief:
            kept = [stored for stored in self.manifest.sheets if stored not in replacing]
            sheets = (*kept, attachments.write_sheet(self.files, sheet))
            self._change(replace(self.manifest, sheets=sheets))

    def map_sheets(self, change: Callable[[Sheet], Sheet | None]) -> None:
        """Replace each sheet by what `change` makes of it, if anything. Their order stays."""
        sheets: list[StoredSheet] = []
        for stored in self.manifest.sheets if self.run.group.is_chief else ():
            old = attachments.read_sheet(self.files, stored)
            if (new := change(old)) is not None:
                is_kept = new.same_as(old) or self.run.dry_run
                sheets.append(stored if is_kept else attachments.write_sheet(self.files, new))
        self._change(replace(self.manifest, sheets=tuple(sheets)))

    def has_extras(self, format: str) -> bool:
        return any(stored.format == format for stored in self.manifest.extras)

    def set_extras(self, extras: Extras) -> None:
        """Keep the rest of a checkpoint, in place of any earlier one of its format."""
        self.plan += Plan(files=1, bytes=sum(blob.rows for blob in extras.blobs.values()))
        if not self.run.dry_run and self.run.group.is_chief:
            kept = [stored for stored in self.manifest.extras if stored.format != extras.format]
            written = attachments.write_extras(self.files, extras)
            self._change(replace(self.manifest, extras=(*kept, written)))

    def set_left_behind(self, format: str, arrays: Mapping[str, LeftBehind]) -> None:
        """Record the carried arrays that rows have moved without. Their file stays as it is."""
        extras = (
            replace(stored, left_behind=arrays) if stored.format == format else stored
            for stored in self.manifest.extras
        )
        self._change(replace(self.manifest, extras=tuple(extras)))

    def restore(self, version: int) -> int:
        """Go back to what a kept version held. Returns how many `once` keys that forgets."""
        check_kept(self.root, self.base, version)
        old = rescue.recovered(self.root, version)
        if problems := Audit(Snapshot(self.root, old), (), self.run).check_frames():
            advice = f"{problems[0].message} Version {version} needs it; choose another."
            raise Damaged(replace(problems[0], message=advice))
        history = replace(
            self.manifest.history, once=old.history.once, once_files=old.history.once_files
        )
        self.manifest = replace(old, version=self.base.version, history=history)
        self.files.batches |= old.batches
        self._must_commit = True
        try:
            before, after = once.committed_keys(self.files, self.base.history), self.once_keys()
        except Damaged:  # Only the count needs them, and that must not stop a rollback.
            return sum(made > version for made in self.base.history.once.values())
        return len(before.keys() - after.keys())

    def once_keys(self) -> dict[str, int]:
        """For each `once` key, the version that committed it."""
        return once.committed_keys(self.files, self.manifest.history)

    def file_once_keys(self) -> None:
        """Make room in the manifest for this commit's key. A prune may have no disk to spare."""
        history = self.manifest.history
        is_full = self.run.once is not None and len(history.once) >= once.MOST_IN_MANIFEST
        if is_full and not (self.run.dry_run or self.frees_space):
            self._change_history(once.with_keys_filed(self.files, history))

    @property
    def oldest_version(self) -> int:
        """The oldest version that is kept once this draft is committed."""
        return self._next_history().oldest

    def _next_history(self) -> History:
        return next_history(self.base, replace(self.manifest, version=self.base.version + 1), None)

    def _change_history(self, history: History) -> None:
        self._change(replace(self.manifest, history=history))

    def set_keep(self, keep: int) -> None:
        """From now on, keep so many versions that changed rows."""
        if keep > LARGEST_NUMBER:
            raise BadInput(f"--keep can be at most {LARGEST_NUMBER}, which keeps every version.")
        self._change_history(replace(self.manifest.history, keep=keep))

    def prune(self, keep: int) -> None:
        """Drop the versions before the last `keep` that changed rows."""
        history = self.manifest.history
        kept = history.row_versions[-keep:]
        oldest = kept[0] if len(history.row_versions) >= keep else history.oldest
        self._change_history(replace(history, oldest=oldest, row_versions=kept))

    def record_lost_versions(self) -> list[int]:
        """Accept the loss of versions with damaged manifests, which `verify` then passes over."""
        history = self.manifest.history
        lost = list(rescue.damaged_manifests(self.root, self.manifest))
        self._change_history(replace(history, lost=tuple(sorted({*history.lost, *lost}))))
        return lost

    def free_unused_files(self) -> int:
        """Commit if that would remove any file, even on a full disk. Returns the bytes freed."""
        after = replace(self.manifest, history=self._next_history())
        # Only a commit shows that no running writer owns a file that is meant for this version.
        sizes = unused_sizes(self.root, after, after.version + 1)
        self.frees_space = self._must_commit = bool(sizes)
        return sum(sizes)
