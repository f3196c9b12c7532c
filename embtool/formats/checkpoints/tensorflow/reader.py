"""A checkpoint as a source: its tables in id order, and its other variables as extras."""

from collections import Counter
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field, replace

from embtool.engine.source import Source, SourceTable, by_name
from embtool.errors import BadInput, listed, log
from embtool.formats.arrays.tables import no_table
from embtool.formats.checkpoints.hashed.names import VALUES, HashTable
from embtool.formats.checkpoints.tensorflow import graph, names, stacks
from embtool.formats.checkpoints.tensorflow.bundle import Bundle
from embtool.formats.checkpoints.tensorflow.candidates import (
    TABLE_WORDS,
    Candidate,
    find_candidates,
    specified,
    with_named_slots,
    with_optimizer_slots,
)
from embtool.formats.checkpoints.tensorflow.hash_tables import (
    find_hash_tables,
    read_hash_table,
    value_keys,
)
from embtool.formats.checkpoints.tensorflow.names import FORMAT_NAME, V1, V3, VALUE
from embtool.formats.checkpoints.tensorflow.optimizer_slots import OptimizerSlots, find_optimizers
from embtool.formats.checkpoints.tensorflow.origin import Origin, find_counters, pack
from embtool.formats.checkpoints.tensorflow.prefixes import data_path, find_prefix, split_number
from embtool.formats.checkpoints.tensorflow.protos import Proto, TableLayout
from embtool.formats.interface import Hints
from embtool.formats.metadata import Malformed, parsing
from embtool.layout.layout import DIV, MOD, SPARSECORE, Layout, Stack
from embtool.layout.placement import Placement
from embtool.layout.target import SourceLayout
from embtool.rows.sharded import ShardedRows
from embtool.storage.location import Location
from embtool.tables.table import PARAMETERS


@dataclass(frozen=True)
class _Member(Candidate):
    """A table inside a stack. Its `arrays` are the stack's, and `record` is its layout."""

    record: TableLayout = field(kw_only=True)


def read(path: Location, hints: Hints) -> Source:
    bundle = Bundle(find_prefix(path, hints.version))
    with parsing(bundle.index):
        nodes = graph.read_nodes(bundle.string(names.GRAPH_KEY) or b"")
        optimizers = find_optimizers(nodes, bundle.variables)
        found, records = _candidates(bundle, hints, nodes, optimizers)
    wanted = {*hints.tables}
    hashed = _hash_tables(bundle, found, hints)
    joined = {key for item in hashed for key in value_keys(item.stems)}
    # The only matrix is a table under its key, whether or not it holds a hash table's values.
    if len(found) == 1 and hashed and not wanted:
        hashed = [replace(hashed[0], name=found[0].name)]
    found = [item for item in found if item.key not in joined]
    if not found and not hashed:
        raise no_table(path, {key: list(item.shape) for key, item in bundle.variables.items()})
    chosen = [item for item in found if (item.name in wanted if wanted else item.implied)]
    for item in chosen:
        _warn_if_hash_table(item, bundle)
    orders = _orders(chosen, hints, path)
    layout = _layout(chosen, orders, hints.layout, bundle.file_count)
    counters = find_counters(bundle, (item.counter for item in optimizers if item.counter))
    step = next(iter(counters.values()), 0)
    tables = by_name(_table(bundle, item, orders.get(item.name), step, layout) for item in found)
    # A table that was not picked is left behind, but any other matrix travels.
    taken = [item for item in found if item.implied or item.name in wanted]
    used = {*records, *(variable.key for item in taken for variable in item.arrays.values())}
    specs = [tables[item.name].spec for item in chosen]
    are_implied = not any(item.implied for item in found)
    if hashed and not wanted and not are_implied:
        log.warning(
            f"{path}: its hash tables are carried, unless --table picks them: "
            f"{listed(item.name for item in hashed)}"
        )
    for saved in hashed:
        table = tables[saved.name] = replace(
            read_hash_table(bundle, saved, step), implied=are_implied
        )
        if saved.name in wanted if wanted else are_implied:
            used |= value_keys(Origin.of(table.spec).stems)
            specs.append(table.spec)
    rest = [variable for key, variable in bundle.variables.items() if key not in used]
    data = [data_path(bundle.prefix, number, bundle.file_count) for number in bundle.files]
    extras = pack(bundle, rest, counters, specs)
    unpicked = [item.name for item in taken if wanted and item.name not in wanted]
    return Source(
        str(path),
        FORMAT_NAME,
        (bundle.index, *data),
        tables,
        layout,
        version=split_number(bundle.prefix.name)[1],
        extras=(replace(extras, about={**extras.about, "unpicked": unpicked}),),
    )


def _hash_tables(bundle: Bundle, found: Sequence[Candidate], hints: Hints) -> list[HashTable]:
    """The hash tables to join. If the user asks for a variable of one, they all stay matrices."""
    asked = {item.key for item in found if item.name in hints.tables or len(item.arrays) > 1}
    if hints.spec or any(key.endswith(VALUES) for key in asked):
        return []
    taken = {item.name for item in found}
    return [item for item in find_hash_tables(bundle) if item.name not in taken]


def _warn_if_hash_table(item: Candidate, bundle: Bundle) -> None:
    """A hash table is saved as `NAME-keys` and `NAME-values`, in no particular order."""
    name, found, rest = item.key.rpartition("-values")
    if found and (keys := f"{name}-keys{rest}") in bundle.variables:
        log.warning(
            f"{bundle.prefix}: {item.key!r} holds the values of a hash table, whose ids are in "
            f"{keys!r}. Taken as a matrix, its rows are numbered 0, 1, 2, ... as saved"
        )


def _candidates(
    bundle: Bundle, hints: Hints, nodes: Proto, optimizers: Sequence[OptimizerSlots]
) -> tuple[list[Candidate], list[str]]:
    """What could be tables, and the keys of the SparseCore layouts that describe them."""
    marked = graph.keys_known_as(nodes, TABLE_WORDS)
    layouts = dict(stacks.read_layouts(bundle))
    members = {key: tables for some in layouts.values() for key, tables in some.items()}
    found = find_candidates(bundle.variables, marked)
    for optimizer in optimizers:
        found = with_optimizer_slots(found, optimizer, hints.tables, bundle.variables, members)
    if hints.spec:
        found = _overridden(found, specified(hints.spec, bundle.variables, found), members)
    if absent := sorted(members.keys() - {item.key for item in found}):
        raise Malformed(
            f"its SparseCore layouts name the stack {absent[0]!r}, which it does not hold"
        )
    found = with_named_slots(found, hints.slots, hints.tables, bundle.variables, members)
    found = _distinct([table for item in found for table in _unstack(item, members.get(item.key))])
    if len(found) == 1:
        found = [replace(found[0], implied=True)]
    return [_as_asked(item, hints.tables) for item in found], list(layouts)


def _overridden(
    found: list[Candidate], listed_tables: list[Candidate], stacked: Container[str]
) -> list[Candidate]:
    """The tables of a spec are the only ones, so that a dense matrix can be left alone."""
    keys = Counter(variable.key for item in listed_tables for variable in item.arrays.values())
    for key in keys:
        if keys[key] > 1 or key in stacked:
            cause = "is used twice" if keys[key] > 1 else "is a SparseCore stack, not a table"
            raise BadInput(f"--spec: {key!r} {cause}.")
    taken = {item.name for item in listed_tables}
    rest = [
        replace(item, implied=False)
        for item in found
        if keys.keys().isdisjoint(variable.key for variable in item.arrays.values())
        and item.name not in taken
    ]
    return listed_tables + rest


def _unstack(item: Candidate, members: Sequence[TableLayout] | None) -> list[Candidate]:
    if members is None:
        return [item]
    stacks.check_members(members, item.arrays[PARAMETERS])
    return [
        _Member(record.table_name, V3, item.arrays, item.optimizer, implied=True, record=record)
        for record in members
    ]


def _distinct(found: list[Candidate]) -> list[Candidate]:
    """Tables that would share a name go by their paths."""
    counts = Counter(item.name for item in found)

    def path_of(item: Candidate) -> str:
        if isinstance(item, _Member):
            return f"{names.split_object_key(item.key)[0]}/{item.name}"
        return item.key

    found = [replace(item, name=path_of(item)) if counts[item.name] > 1 else item for item in found]
    if len({item.name for item in found}) < len(found):
        raise Malformed("two of its tables have the same name")
    return found


def _as_asked(item: Candidate, wanted: Sequence[str]) -> Candidate:
    """A table may be asked for by its key too."""
    if item.name in wanted or isinstance(item, _Member):
        return item
    spellings = (item.key, item.key.removesuffix(VALUE))
    return replace(item, name=next((name for name in spellings if name in wanted), item.name))


def _partitions(item: Candidate) -> int:
    return len(item.arrays[PARAMETERS].row_starts)


def _orders(chosen: Sequence[Candidate], hints: Hints, where: Location) -> dict[str, Placement]:
    """How the rows of each chosen table lie in its variables, stacks aside."""
    said = hints.layout
    plain = [item for item in chosen if item.flavour != V3]
    cut = [item for item in plain if item.flavour == V1 and _partitions(item) > 1]
    unsaid = [item for item in cut if item.order is None and _partitions(item) < item.rows]
    if unsaid and (said is None or said.strategy == SPARSECORE):
        tables = listed(f"{item.name} ({_partitions(item)} shards)" for item in unsaid)
        raise BadInput(
            f"{where} does not record whether ids were dealt to shards by div or mod: {tables}. "
            "Pass --source-layout div (TPUEstimator's default) or mod (that of "
            "tf.compat.v1.nn.embedding_lookup)."
        )
    orders = {}
    for item in plain:
        shards, order, rows = _partitions(item), item.order, item.rows
        if order is None and item.flavour == V1 and said and (shards > 1 or not cut):
            order = said.strategy
            if shards == 1:  # It may have been saved again in one part.
                shards = min(said.shards or 1, rows)
            elif said.shards and shards != min(said.shards, rows):
                said.layout(shards, f"{where}: table {item.name!r}")
        orders[item.name] = Placement(rows, shards, interleaved=order == MOD)
        if order == MOD:
            _check_mod_sizes(item, shards, hints.slots, where)
    return orders


def _check_mod_sizes(item: Candidate, shards: int, named: Container[str], where: Location) -> None:
    runs = Placement(item.rows, shards)
    starts = [runs.rows_before(shard) for shard in range(shards)]
    for variable in item.arrays.values():
        if variable.key in named and variable.row_starts != item.arrays[PARAMETERS].row_starts:
            raise BadInput(
                f"{where}: {variable.key!r} is not partitioned as {item.name!r} is, so its rows "
                "may not be in the same mod order, and it cannot be a slot of that table."
            )
        if variable.row_starts not in ([0], starts):
            raise BadInput(
                f"{where}: the slices of {variable.key!r} do not have the sizes of {shards} mod "
                "shards. Is it div?"
            )


def _layout(
    chosen: Sequence[Candidate],
    orders: Mapping[str, Placement],
    said: SourceLayout | None,
    file_count: int,
) -> Layout | None:
    if members := [item for item in chosen if isinstance(item, _Member)]:
        return stacks.layout_of(members[0].record, _stacks(members), file_count)
    sharded = [placement for placement in orders.values() if placement.shards > 1]
    if not sharded:
        return None
    strategy = MOD if all(placement.interleaved for placement in sharded) else DIV
    shards = max(placement.shards for placement in sharded)
    if said and said.strategy == strategy and said.shards in (shards, None) and said.topology:
        return said.layout(shards, "")
    return Layout(strategy, shards, shards)  # A shard for each host, as TPUs hold them.


def _stacks(members: Sequence[_Member]) -> list[Stack]:
    groups: dict[str, list[_Member]] = {}
    for item in members:
        groups.setdefault(item.key, []).append(item)
    found = (
        Stack(
            group[0].record.stacked_table_name,
            tuple(item.name for item in group),
            tuple(stacks.rotation_of(item.record) for item in group),
        )
        for group in groups.values()
    )
    return [stack for stack in found if stack != Stack(stack.name, (stack.name,), (0,))]


def _table(
    bundle: Bundle, item: Candidate, order: Placement | None, step: int, layout: Layout | None
) -> SourceTable:
    readers = {array: bundle.rows(variable) for array, variable in item.arrays.items()}
    origin = Origin(
        flavour=item.flavour,
        name=item.name,
        keys={array: variable.key for array, variable in item.arrays.items()},
        optimizer=item.optimizer.name if item.optimizer else None,
        sliced=item.arrays[PARAMETERS].is_sliced,
        under_optimizer=item.under_optimizer or None,
        layout=(layout.strategy, layout.shards) if layout else None,
    )
    if isinstance(item, _Member):
        readers, text = stacks.member_rows(item.record, readers), stacks.member_text(item.record)
        origin = replace(origin, member=item.record.table_name, sparsecore=text)
    elif order:
        origin = replace(origin, order=(MOD if order.interleaved else DIV, order.shards))
    if order and order.interleaved:
        readers = {
            array: ShardedRows(
                order,
                reader.row_type,
                lambda shard: (shard * 0, order.rows_before(shard)),
                [reader].__getitem__,
                costs=reader.costs,
            )
            for array, reader in readers.items()
        }
    table = SourceTable.of(
        item.name, readers, optimizer=item.optimizer, step=step, origin=origin.to_json()
    )
    return replace(table, implied=item.implied)
