"""Hash tables in a checkpoint: their values become a table with keys, and go back by those keys.

The variables that hold the keys stay among the carried ones.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from embtool.engine.source import Source, SourceTable
from embtool.errors import BadInput, BrokenSource, listed, log
from embtool.formats.checkpoints.hashed.join import KeyedPart, key_list, keyed_table
from embtool.formats.checkpoints.hashed.names import KEYS, VALUES, HashTable, hash_tables
from embtool.formats.checkpoints.tensorflow.bundle import (
    Bundle,
    Variable,
    number_type,
    variable_rows,
)
from embtool.formats.checkpoints.tensorflow.candidates import is_matrix
from embtool.formats.checkpoints.tensorflow.names import FORMAT_NAME
from embtool.formats.checkpoints.tensorflow.origin import Origin, unpack
from embtool.layout.layout import DIV
from embtool.rows.chained import ChainedRows
from embtool.rows.readers import OffsetRows, RowReader
from embtool.rows.sorting.key_lists import KeyList
from embtool.rows.sorting.reorder import MovedRows
from embtool.tables.table import PARAMETERS

_INSTEAD = "Store it in a format that has keys, or give a trainer's checkpoint to --like"


def find_hash_tables(bundle: Bundle) -> list[HashTable]:
    """Those with integer keys, and with at least one."""
    variables = bundle.variables
    stems = [
        stem
        for key, values in variables.items()
        if key.endswith(VALUES)
        and _is_pair(variables.get((stem := key.removesuffix(VALUES)) + KEYS), values)
    ]
    try:
        found = hash_tables(stems, bundle.prefix)
    except BrokenSource as error:  # The checkpoint's other tables may be whole.
        log.warning(f"{error} No hash table of it is read with its keys")
        return []
    return [
        item
        for item in found
        if any(variables[stem + KEYS].shape[0] for stem in item.stems[PARAMETERS])
    ]


def _is_pair(keys: Variable | None, values: Variable) -> bool:
    if keys is None or keys.shape != values.shape[:1]:
        return False
    dtype, one_row = number_type(keys.dtype), replace(values, shape=(1, *values.shape[1:]))
    return dtype is not None and dtype.kind in "iu" and is_matrix(one_row)


def value_keys(stems: Mapping[str, Sequence[str]] | None) -> set[str]:
    return {stem + VALUES for own in (stems or {}).values() for stem in own}


def read_hash_table(bundle: Bundle, item: HashTable, step: int) -> SourceTable:
    def part(stem: str) -> KeyedPart:
        return KeyedPart(*(bundle.rows(bundle.variables[stem + end]) for end in (KEYS, VALUES)))

    # Partitions without a key are carried.
    stems = {
        array: [stem for stem in own if bundle.variables[stem + KEYS].shape[0]]
        for array, own in item.stems.items()
    }
    arrays = {array: list(map(part, own)) for array, own in item.stems.items()}
    keys = {array: own[0] + VALUES for array, own in item.stems.items()}
    origin = Origin(name=item.name, keys=keys, stems=stems)
    return keyed_table(item.name, arrays, item.optimizer).with_spec(
        step=step, origin=origin.to_json()
    )


def with_hash_tables_apart(source: Source) -> Source:
    """Replace each hash table by the variables that it came from, each in its own keys' order."""
    tables: list[SourceTable] = []
    for table in source.tables.values():
        tables += _variables_of(table, source) if Origin.of(table.spec).stems else [table]
    return source.with_tables(tables)


def _variables_of(table: SourceTable, source: Source) -> Iterator[SourceTable]:
    spec, origin, extras = table.spec, Origin.of(table.spec), source.extras_of(FORMAT_NAME)
    stems, what = origin.stems or {}, f"table {spec.name!r} is a hash table of its checkpoint"
    carried = {item.variable.key: item for item in unpack(extras)} if extras else {}
    if table.keys is None or any(stem + KEYS not in carried for stem in stems[PARAMETERS]):
        raise BadInput(f"{what}, but has lost its keys, so it cannot go back. {_INSTEAD}.")
    if stems.keys() != spec.arrays.keys():
        raise BadInput(
            f"{what}, which has {listed(stems)}, but it now has {listed(spec.arrays)}. {_INSTEAD}."
        )
    if spec.name != origin.name:
        log.warning(f"{what}, where it keeps the name {origin.name!r}")
    own = KeyList(table.keys())
    for array, parts in stems.items():
        keys: list[RowReader] = [
            variable_rows(item.variable, item.blobs)
            for item in (carried[it + KEYS] for it in parts)
        ]
        count = sum(reader.rows for reader in keys)
        origins, found = key_list(ChainedRows(keys), what).origins_in(own) if keys else (None, 0)
        if origins is None or not found == count == spec.rows:
            raise BadInput(
                f"{what}, which has {count:,} keys for its {array}. Of the table's {spec.rows:,} "
                f"keys, {found:,} are among them, and embtool cannot add or drop one. {_INSTEAD}."
            )
        values, start = MovedRows(table.readers[array], origins), 0
        for stem, reader in zip(parts, keys, strict=True):
            yield _whole_variable(stem + VALUES, OffsetRows(values, start, reader.rows), spec.step)
            start += reader.rows


def _whole_variable(key: str, values: RowReader, step: int) -> SourceTable:
    origin = Origin(name=key, keys={PARAMETERS: key}, sliced=False, layout=(DIV, 1), order=(DIV, 1))
    return SourceTable.of(key, {PARAMETERS: values}, step=step, origin=origin.to_json())
