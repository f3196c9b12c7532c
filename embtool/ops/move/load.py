"""`load`: bringing tables, or one shard's rows, into a set."""

import itertools
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace as changed
from typing import Protocol, TypedDict, cast, final

import numpy as np
import xxhash

from embtool.containers.arrays import StoredArray, array_in_memory
from embtool.engine.group import Group
from embtool.engine.plan import block_bytes
from embtool.engine.run import DEFAULT_RUN, Run
from embtool.engine.source import Source, SourceTable
from embtool.errors import BadInput, listed
from embtool.formats.arrays.increment import Increment
from embtool.formats.arrays.tables import check_slot_shape, source_from_arrays
from embtool.layout.target import KEEP_LAYOUT
from embtool.ops.move.add_tables import MovedTables, add_tables
from embtool.ops.move.increments import AppliedIncrements, apply_increments
from embtool.ops.read.matching import check_same_keys
from embtool.ops.settings import configured, with_config_read
from embtool.ops.shorthands import PickLike, TargetLike, as_pick, as_target
from embtool.ops.sources import (
    ALL,
    Pick,
    hints_of,
    only_table,
    open_inputs,
    pick_tables,
    picked_names,
    set_to_change,
)
from embtool.rows.readers import MemoryRows, RowReader
from embtool.rows.sharded import OneShard
from embtool.storage.inputs import PathLike, locate
from embtool.storage.location import Location
from embtool.tables.dtypes import is_number, raw_bytes
from embtool.tables.table import PARAMETERS, Table
from embtool.tableset import Commit, Draft, SetSource

_IN_MEMORY = "the input in memory"


class SupportsArray(Protocol):
    def __array__(self) -> np.ndarray: ...


Input = PathLike | SupportsArray | Mapping[str, SupportsArray]
Slots = Mapping[str, Location | np.ndarray]


@final
class ReplacedShard(TypedDict):
    tables: list[str]
    shard_id: int
    rows_changed: int


Loaded = MovedTables | ReplacedShard | AppliedIncrements


def load(
    path: PathLike,
    sources: Input | Iterable[Input],
    *,
    pick: PickLike = ALL,
    slots: Mapping[str, PathLike | SupportsArray | Sequence[str]] | None = None,
    optimizer: str | None = None,
    settings: Mapping[str, object] | None = None,
    replace: bool = False,
    shard_id: int | None = None,
    target: TargetLike = KEEP_LAYOUT,
    run: Run = DEFAULT_RUN,
) -> Commit[Loaded]:
    """Copy tables from `sources` into the set at `path`, making it if need be.

    A source is a path, an array, or a mapping of arrays with the keys that a file would have.
    `slots` has a file or an array for each slot of a single table. For a checkpoint, it may have
    the key of a carried array, or a list of keys with one for each table. With `replace` and
    `shard_id`, only that shard's rows are taken, and the set's settings and layout stay. Files
    from `store(since=...)` are applied in order, and refused unless the set holds their base.
    """
    pick, target = as_pick(pick), as_target(target)
    table_set, inputs = set_to_change(path), _as_inputs(sources)
    if not inputs:
        raise BadInput("load needs a source.")
    if shard_id is not None and (not replace or optimizer or settings or target):
        raise BadInput("--shard-id needs --replace, and takes no optimizer, settings or layout.")
    given_slots, slot_keys = _files_and_keys(slots or {})

    def edit(draft: Draft) -> Loaded:
        draft.depends_on(item for item in given_slots.values() if isinstance(item, Location))
        _check_same_everywhere(given_slots, draft.run.group)
        whole, increments = _open(inputs, pick, shard_id, slot_keys, draft.run.group)
        _check_keys_apply(slot_keys, whole)
        if increments and whole:
            raise BadInput(
                f"{whole[0].name} is not from store --since. Load tables and increments apart."
            )
        if increments:
            if slots or optimizer or settings or target or shard_id is not None:
                raise BadInput(
                    f"{increments[0].name} holds only changed rows, so it takes no slot, "
                    "optimizer, settings, layout or shard."
                )
            return apply_increments(draft, increments, pick)
        if shard_id is not None:
            return _replace_shard(draft, whole, pick, given_slots, shard_id)
        present, given = draft.specs, with_config_read(settings or {})
        opened = [
            source.with_tables(
                _configured(_with_old_features(item, present), optimizer, given, source)
                for item in source.tables.values()
            )
            for source in _with_slots(pick_tables(whole, pick), given_slots, pick)
        ]
        return add_tables(draft, opened, target, replacing=replace)

    return table_set.commit(run, "load", edit, create=shard_id is None)


def _files_and_keys(slots: Mapping[str, object]) -> tuple[Slots, dict[str, str]]:
    """The slots with values of their own, and each key's slot. What names no file is a key."""
    own: dict[str, Location | np.ndarray] = {}
    keys: dict[str, str] = {}
    for slot, item in slots.items():
        if slot == PARAMETERS:
            raise BadInput(f"{PARAMETERS!r} is not a slot: give it as the source.")
        names = item if isinstance(item, list | tuple) and item else [item]
        if all(isinstance(name, str) and not _names_a_file(name) for name in names):
            for key in map(str, names):
                if keys.setdefault(key, slot) != slot:
                    raise BadInput(
                        f"--slot: there is no file {key}, and a key cannot be two slots."
                    )
        elif len(names) > 1 and isinstance(names[0], str):
            raise BadInput(f"--slot names {slot!r} twice. Only a checkpoint's keys may repeat it.")
        elif isinstance(names[0], str | os.PathLike):
            own[slot] = locate(names[0]).pinned()
        else:
            own[slot] = _as_array(item, f"slot {slot!r}")
    return own, keys


def _names_a_file(name: str) -> bool:
    from embtool.formats.shards import per_shard

    path = locate(name)
    return path.is_standard_stream or per_shard.is_pattern(path) or path.exists()


def _check_keys_apply(keys: Mapping[str, str], sources: Sequence[Source]) -> None:
    """Only the readers of checkpoints take keys, and each refuses one that it does not know."""
    if keys and not any(item.extras and not isinstance(item, SetSource) for item in sources):
        raise BadInput(
            f"--slot: {listed(keys)} does not exist. Name a file, or load a checkpoint itself to "
            "name one of its arrays."
        )


def _as_inputs(sources: Input | Iterable[Input]) -> list[Input]:
    if isinstance(sources, str | os.PathLike | Mapping):
        return [sources]
    if hasattr(sources, "__array__"):
        values = _as_array(sources, _IN_MEMORY)
        holds_paths = values.ndim == 1 and values.dtype.kind in "UO"
        return values.tolist() if holds_paths else [values]
    return list(sources)


def _as_array(value: object, what: str) -> np.ndarray:
    """A NumPy array is not copied, so a memory map stays on its disk."""
    if not hasattr(value, "__array__"):
        raise BadInput(f"{what} must be an array, not {type(value).__name__}.")
    return np.asarray(value)


def _arrays_in(item: object) -> dict[str, np.ndarray]:
    if not isinstance(item, Mapping):
        return {PARAMETERS: _as_array(item, "a source that is no path")}
    if not all(isinstance(key, str) for key in item):
        raise BadInput(f"the keys of a mapping of arrays must be strings: {listed(item)}.")
    return {key: _as_array(value, f"the value of {key!r}") for key, value in item.items()}


def _open(
    inputs: Sequence[Input],
    pick: Pick,
    shard: int | None,
    slot_keys: Mapping[str, str],
    group: Group,
) -> tuple[list[Source], list[Increment]]:
    """Open the inputs in their order, since that is how `pick` names lone arrays."""
    sources: list[Source] = []
    increments: list[Increment] = []
    for are_paths, some in itertools.groupby(inputs, lambda it: isinstance(it, str | os.PathLike)):
        if are_paths:
            opened = open_inputs(cast(list[PathLike], list(some)), pick, shard, slot_keys)
            sources += opened[0]
            increments += opened[1]
            continue
        for arrays in map(_arrays_in, some):
            _check_same_everywhere(arrays, group)
            stored = {key: array_in_memory(values) for key, values in arrays.items()}
            sources.append(source_from_arrays(_IN_MEMORY, "arrays", stored, "table", keyed=True))
    return sources, increments


def _check_same_everywhere(arrays: Slots, group: Group) -> None:
    """Each process writes some of the rows, so all of them must hold the same arrays."""
    if group.size == 1 or not any(isinstance(item, np.ndarray) for item in arrays.values()):
        return
    digest = xxhash.xxh3_128()
    for key, values in arrays.items():
        if isinstance(values, np.ndarray) and values.ndim and is_number(values.dtype):
            digest.update(repr((key, values.shape, values.dtype.name)).encode())
            for chunk in MemoryRows(values).chunks():
                digest.update(raw_bytes(chunk))
    group.agree("arrays", digest.hexdigest())


def _with_old_features(table: SourceTable, present: Mapping[str, Table]) -> SourceTable:
    """New rows from a format that records no features still serve the same model inputs."""
    new, old = table.spec, present.get(table.spec.name)
    if old is None or new.features or old.dim != new.dim:
        return table
    return table.with_spec(features=old.features, combiner=new.combiner or old.combiner)


def _configured(
    table: SourceTable, optimizer: str | None, settings: Mapping[str, object], source: Source
) -> SourceTable:
    try:
        return configured(table, optimizer, settings)
    except BadInput as error:
        raise BadInput(f"{source.name}: {error}") from None


def _with_slots(sources: list[Source], slots: Slots, pick: Pick) -> list[Source]:
    if not slots:
        return sources
    if len(sources) > 1:
        raise BadInput("--slot adds to one table, so it takes one source.")
    table = only_table(sources[0])
    readers = {slot: _slot_reader(file, slot, table.spec, pick) for slot, file in slots.items()}
    return [sources[0].with_tables([table.with_readers({**table.readers, **readers})])]


def _slot_reader(given: Location | np.ndarray, slot: str, table: Table, pick: Pick) -> RowReader:
    from embtool.formats.catalog import open_arrays
    from embtool.formats.shards import per_shard

    arrays: Mapping[str, StoredArray]
    if isinstance(given, np.ndarray):
        path, arrays = _IN_MEMORY, {slot: array_in_memory(given)}
    elif per_shard.is_pattern(given):
        path, arrays = str(given), per_shard.sharded_arrays(given, hints_of(pick).layout)[0]
    else:
        path, arrays = str(given), open_arrays(given)
    keys = [key for key in arrays if len(arrays) == 1 or key in (slot, f"{table.name}/{slot}")]
    if len(keys) != 1 or not is_number(arrays[keys[0]].dtype):
        raise BadInput(
            f"{path} needs one array of numbers, or one named {slot!r}: {listed(arrays)}."
        )
    what = f"{path}: table {table.name!r}: slot {slot!r}"
    check_slot_shape(arrays[keys[0]].shape, (table.rows, table.dim), what, slot)
    return arrays[keys[0]].rows(1)


def _replace_shard(
    draft: Draft, whole: Sequence[Source], pick: Pick, slots: Slots, shard: int
) -> ReplacedShard:
    if len(whole) == 1 and whole[0].unnamed:  # The arrays of a Retrieve op, for a table of the set.
        pick = changed(
            pick, tables=picked_names(draft.specs.values(), pick, draft.root), table_ids=()
        )
        if len(pick.tables) > 1:
            raise BadInput(f"{whole[0].name}: pick its table with --table: {listed(pick.tables)}.")
    rows = {}
    for source in _with_slots(pick_tables(whole, pick), slots, pick):
        picked_names(draft.specs.values(), Pick(tables=list(source.tables)), draft.root)
        for name, table in source.tables.items():
            rows[name] = _put_shard(draft, source, table, shard)
        draft.depends_on(source.paths)
    return {"tables": list(rows), "shard_id": shard, "rows_changed": sum(rows.values())}


def _put_shard(draft: Draft, source: Source, table: SourceTable, shard: int) -> int:
    spec, layout = draft.specs[table.spec.name], draft.layout
    layout.check_shard(shard)
    placement, where = layout.placement(spec), f"{source.name}: table {spec.name!r}"
    count = placement.shard_rows(shard)
    if dict(table.spec.arrays) != dict(spec.arrays):
        raise BadInput(f"{where} has {_shapes(table.spec)}, but the set has {_shapes(spec)}.")
    if table.spec.rows == spec.rows:
        check_same_keys(table, draft.table(spec.name), where, draft.root)
        if (
            source.layout
            and source.layout.shards > 1
            and source.layout.placement(spec) != placement
        ):
            raise BadInput(
                f"{where} lies in {source.layout}, unlike the set, so its shard {shard} is another."
            )
        readers: Mapping[str, RowReader] = {
            array: OneShard(reader, placement, shard) for array, reader in table.readers.items()
        }
    elif table.spec.rows == max(1, count) and not source.layout:
        readers = table.readers
    else:
        raise BadInput(
            f"{where} has {table.spec.rows} rows, but the set's has {spec.rows}, "
            f"{count} of them in shard {shard}."
        )
    step = max(1, block_bytes(draft.run.memory) // spec.row_bytes)
    ranges = ((start, min(start + step, count)) for start in range(0, count, step))
    changes = (
        (
            placement.id_at(shard, np.arange(start, stop)),
            {array: reader.slice(start, stop) for array, reader in readers.items()},
        )
        for start, stop in ranges
    )
    if draft.run.group.is_chief:
        draft.put_batches(spec.name, count, changes)
    return count


def _shapes(table: Table) -> str:
    return listed(
        f"{name} {list(row.shape)} {row.dtype.name}" for name, row in table.arrays.items()
    )
