"""Opening the x of a term, and pairing what it holds with the tables of the set."""

import itertools
import os
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from embtool.containers.arrays import StoredArray, arrays_in_memory
from embtool.containers.detect import Container, open_container
from embtool.containers.kinds import COLUMNAR, JSON_TEXT, Kind
from embtool.containers.spelling import column_name
from embtool.engine.plan import block_bytes
from embtool.engine.source import Keys, Source, SourceTable
from embtool.errors import BadInput, listed, unknown
from embtool.gradients.steps import GradientTargets, Sparse
from embtool.ops.change.axpy.arithmetic import RowSums, Term
from embtool.ops.read.matching import check_same_keys
from embtool.ops.sources import Pick, open_whole, picked_names
from embtool.storage.inputs import PathLike, locate, open_input
from embtool.storage.scratch import Scratch
from embtool.tables.dtypes import is_number
from embtool.tables.ids import checked_ids
from embtool.tables.table import PARAMETERS, RowType, Table
from embtool.tableset import Draft

if TYPE_CHECKING:
    from embtool.containers.records import Records

Operand = PathLike | np.ndarray | Mapping[str, ArrayLike]
Arrays = Mapping[str, StoredArray]
_IDS, _VALUES = "ids", ("values", "grads")
_RECORDS = {Kind.DELIMITED, *JSON_TEXT, *COLUMNAR}  # word2vec and GloVe have no ids.


class TermReader:
    def __init__(self, draft: Draft, pick: Pick, array: str) -> None:
        self._draft = draft
        self._specs = draft.specs
        self._pick = pick
        self._array = array
        self._scratch = Scratch()
        self._piece_bytes = block_bytes(draft.run.memory)
        self._names_seen: set[str] = set()
        self.picked = picked_names(self._specs.values(), pick, draft.root)

    def read(self, alpha: float, x: Operand, number: int) -> dict[str, Term]:
        """The term for each table of the set that `x` has rows for."""
        if not isinstance(x, str | os.PathLike):
            given, where = x if isinstance(x, Mapping) else {_VALUES[0]: x}, f"term {number}"
            return self._from_arrays(alpha, arrays_in_memory(given, where), where, "")
        location = locate(x).pinned()
        if location.is_stream():  # If it turns out to be a table, it is opened again.
            with open_input(location) as stream:
                location = stream.as_file()
        with open_container(location, self._pick.records) as container:
            self._draft.depends_on(container.inputs)
            if container.has_arrays and _are_rows(arrays := container.arrays()):
                return self._from_arrays(alpha, arrays, container.name, container.stem)
            if (records := self._sparse_records(container)) is not None:
                return self._from_records(alpha, records, container.stem)
        (source,) = open_whole([location], replace(self._pick, tables=()))
        self._draft.depends_on(source.paths)
        return self._from_source(alpha, source, str(location))

    def _sparse_records(self, container: Container) -> "Records | None":
        """Records that are read as `update` reads them. Any others are a table."""
        from embtool.formats.catalog import recognise

        if container.content not in _RECORDS:
            return None
        if container.parts and not recognise(container).has_parts:
            return None  # A checkpoint's directory may start with a file of text.
        from embtool.gradients.records import EXPECTED, are_sparse_rows

        records = container.records(EXPECTED)
        widths = {self._specs[name].dim for name in self.picked}
        return records if are_sparse_rows(records, widths) else None

    def check_renames(self) -> None:
        for old in self._pick.rename:
            if old not in self._names_seen:
                raise unknown("table", old, sorted(self._names_seen), "--rename")

    def _pairs(
        self, names: Collection[str], optional: Collection[str], unnamed: bool, where: str
    ) -> dict[str, str]:
        """For tables of the set, the name in x of what goes to each. `optional` ones may not."""
        self._names_seen.update(names, optional)
        renamed = {name: self._pick.rename.get(name, name) for name in (*names, *optional)}
        picked = set(self.picked)
        pairs = {new: old for old, new in renamed.items() if new in picked}
        if len(pairs) < sum(new in picked for new in renamed.values()):
            raise BadInput(f"{where}: after --rename, two of its tables have the same name.")
        strays = [renamed[name] for name in names if renamed[name] not in self._specs]
        if not pairs and len(names) == len(picked) == 1 and (strays or unnamed):
            return {self.picked[0]: next(iter(names))}
        if not pairs and unnamed:
            raise BadInput(
                f"{where} does not say which table it is for. "
                f"Pick one with --table: {listed(self.picked)}."
            )
        if not pairs:
            raise BadInput(
                f"{where} has nothing for {listed(map(repr, self.picked))}: it holds "
                f"{listed(map(repr, renamed)) or 'no table'}. Pair them with --rename OLD=NEW."
            )
        if strays and not (self._pick.tables or self._pick.table_ids):
            raise BadInput(
                f"{where} holds {listed(map(repr, strays))}, which {self._draft.root} does not. "
                "Pick the others with --table, or pair them with --rename OLD=NEW."
            )
        return pairs

    def _from_source(self, alpha: float, source: Source, where: str) -> dict[str, Term]:
        implied = [name for name, table in source.tables.items() if table.implied]
        optional = [name for name, table in source.tables.items() if not table.implied]
        terms = {}
        for name, own in self._pairs(implied, optional, source.unnamed, where).items():
            table = source.tables[own]
            array = PARAMETERS if source.unnamed and not table.spec.slots else self._array
            if array not in table.readers:
                raise unknown("array", array, table.readers, f"{where}: table {own!r}")
            reader = table.readers[array]
            self._check_shape((reader.rows, *reader.row_type.shape), self._specs[name], where)
            self._check_keys(table, name, where)
            terms[name] = Term(alpha, where, reader)
        return terms

    def _from_arrays(self, alpha: float, arrays: Arrays, where: str, stem: str) -> dict[str, Term]:
        groups: dict[str, dict[str, StoredArray]] = {}
        for key, array in arrays.items():
            prefix, _, last = key.rpartition("/")
            groups.setdefault(prefix, {})[last] = array
        if "" in groups and len(groups) > 1:
            raise BadInput(f"{where} has arrays both under a table's name and under none.")
        if unnamed := "" in groups:
            groups = {stem: groups[""]}
        return {
            name: self._term(alpha, groups[own], self._specs[name], where)
            for name, own in self._pairs(groups, (), unnamed, where).items()
        }

    def _term(self, alpha: float, group: Arrays, table: Table, where: str) -> Term:
        prefix, wanted = f"{where}: table {table.name!r}:", (self._array, *_VALUES)
        keys = [key for key in wanted if key in group]
        if len(keys) != 1:
            raise BadInput(f"{prefix} one of {listed(wanted)} is needed; it has {listed(group)}.")
        if bags := {"offsets", "weights"}.intersection(group).difference(table.arrays):
            raise BadInput(f"{prefix} it has {listed(sorted(bags))}, but only update takes bags.")
        values, ids = group[keys[0]], group.get(_IDS)
        if not is_number(values.dtype):
            raise BadInput(f"{prefix} {keys[0]} is {values}, but must hold numbers.")
        if ids is None:
            self._check_shape(values.shape, table, where)
            return Term(alpha, where, values.rows(1))
        row = row_of(table, self._array)
        shape = (*ids.shape, *row.shape)
        if not ids.shape or not is_number(ids.dtype) or values.shape != shape:
            raise BadInput(
                f"{prefix} ids is {ids} and {keys[0]} is {values}, but they must be "
                f"integers [n] and numbers [{listed(('n', *row.shape))}]."
            )
        return self._sparse(alpha, ids, values, table, where)

    def _sparse(
        self, alpha: float, ids: StoredArray, values: StoredArray, table: Table, where: str
    ) -> Term:
        sums, lead = (
            RowSums(row_of(table, self._array), Scratch(), self._piece_bytes),
            len(ids.shape),
        )
        chunks = (array.rows(lead).chunks(sums.piece_rows) for array in (ids, values))
        for some, rows in zip(*chunks, strict=True):
            sums.add(checked_ids(some, table, where), rows)
        return sums.term(alpha, where, self._scratch)

    def _from_records(self, alpha: float, records: "Records", stem: str) -> dict[str, Term]:
        from embtool.gradients.records import record_steps

        where, default = records.name, None
        if "table" not in map(column_name, records.names):
            (default,) = self._pairs([stem], (), unnamed=True, where=where)
        sums: dict[str, RowSums] = {}
        runs = Scratch()
        targets = GradientTargets(self._specs, self.picked, self._piece_bytes, default=default)
        for piece in itertools.chain.from_iterable(record_steps(records, targets)):
            assert isinstance(piece, Sparse)
            if not (row := row_of(self._specs[piece.table], self._array)).shape:
                raise BadInput(f"{where} has whole rows, but {self._array!r} has one number a row.")
            sums.setdefault(piece.table, RowSums(row, runs, self._piece_bytes))
            sums[piece.table].add(piece.ids, piece.gradients)
        return {name: item.term(alpha, where, self._scratch) for name, item in sums.items()}

    def _check_shape(self, shape: tuple[int, ...], table: Table, where: str) -> None:
        if shape != (own := (table.rows, *row_of(table, self._array).shape)):
            raise BadInput(
                f"{where} has shape {list(shape)}, but {self._array!r} of table {table.name!r} "
                f"has {list(own)}. Sparse rows need an array named ids beside them."
            )

    def _check_keys(self, theirs: SourceTable, name: str, where: str) -> None:
        ours, where = self._draft.table(name), f"{where}: table {name!r}"
        if theirs.keys and not ours.keys:
            _check_not_ids(theirs.keys, theirs.spec.rows, where)
        check_same_keys(theirs, ours, where, self._draft.root)


def row_of(table: Table, array: str) -> RowType:
    if array not in table.arrays:
        raise unknown("array", array, table.arrays, f"table {table.name!r}")
    return table.arrays[array]


def _check_not_ids(keys: Keys, rows: int, where: str) -> None:
    """Refuse keys that are the row numbers in another order, as ids that were saved as text are."""
    moved = None
    for row, key in enumerate(itertools.chain.from_iterable(keys())):
        if not (len(key) < 20 and key.isdecimal() and int(key) < rows):
            return
        if moved is None and int(key) != row:
            moved = f"id {row} has the key {key!r}"
    if moved:
        raise BadInput(
            f"{where}: {moved}, and all keys look like ids in another order. If they are, save "
            "them as integers in a column 'id'. If not, give the set its keys: remap --old-keys."
        )


def _are_rows(arrays: Arrays) -> bool:
    """Whether a file's arrays are rows for tables, as opposed to tables."""
    leaves = {key.rpartition("/")[2] for key in arrays}
    return _IDS in leaves or (bool(leaves) and leaves <= set(_VALUES))
