"""The flavour, layout and keys under which each table is written."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from embtool.engine.source import Source
from embtool.errors import BadInput, listed, log
from embtool.formats.checkpoints.tensorflow import names
from embtool.formats.checkpoints.tensorflow.names import V1, V2, V3
from embtool.formats.checkpoints.tensorflow.origin import Origin
from embtool.formats.checkpoints.tensorflow.stacks import cores_per_chip
from embtool.formats.interface import Destination
from embtool.layout.layout import DIV, MOD, SPARSECORE, Layout, Stack
from embtool.layout.placement import Placement
from embtool.layout.stacking import ACTIVATION_BYTES_LIMIT, ALIGNMENT, rotated_stack
from embtool.layout.target import Target
from embtool.tables.table import PARAMETERS, Table
from embtool.units import GIB, round_up

_CHIP_BYTES_LIMIT = 2 * GIB
_WHOLE = (DIV, 1)
_KERAS_OWN = re.compile(
    r"(?:^|/)(?:_embeddings|_kernel|[0-9]+|layer_with_weights-[0-9]+/[^/]+)/\.ATTRIBUTES/"
)


def _saved_origins(source: Source) -> Mapping[str, Mapping[str, object]]:
    extras = source.extras_of(names.FORMAT_NAME)
    return extras.about.get("origins", {}) if extras else {}


def with_inherited_origins(source: Source) -> Source:
    """A table from elsewhere that replaced one of the checkpoint's takes over its keys."""
    origins = _saved_origins(source)
    return source.with_tables(
        table.with_spec(origin=origins[name])
        if name in origins and not Origin.of(table.spec).keys
        else table
        for name, table in source.tables.items()
    )


def flavour_of(table: Table, layout: Layout) -> str:
    """A table stays in its flavour, but v3 needs SparseCores."""
    own = Origin.of(table).flavour
    return V2 if own == V3 and layout.strategy != SPARSECORE else own


def fit_layout(source: Source, layout: Layout, target: Target) -> Layout:
    source = with_inherited_origins(source)
    flavours = {Origin.of(spec).flavour for spec in source.specs.values()}
    if V3 in flavours:
        if layout.strategy == SPARSECORE or (layout.sparsecores_per_device and not target.strategy):
            return _for_sparsecores(source, layout, target.stack == "auto")
        log.warning(f"{layout} has no SparseCores, so the stacks are taken apart into v2 tables")
    if layout.strategy == SPARSECORE:
        if target.strategy == SPARSECORE:
            raise BadInput(
                "only tables from a v3 checkpoint are written in TensorFlow's SparseCore layout. "
                "Choose div, or --format orbax."
            )
        log.warning("v1 and v2 checkpoints have no SparseCore layout, so each host gets a shard")
        was_mod = source.layout is not None and source.layout.strategy == MOD
        layout = Layout(MOD if was_mod else DIV, layout.hosts, layout.hosts, layout.topology)
    if layout.strategy == MOD and flavours != {V1}:
        if target.strategy == MOD:
            raise BadInput("TensorFlow reads a v2 checkpoint as div, so mod would scramble it.")
        return replace(layout, strategy=DIV)
    return layout


def _for_sparsecores(source: Source, layout: Layout, regroup: bool) -> Layout:
    per_chip = cores_per_chip(layout)
    if layout.sparsecores_per_device not in (None, per_chip):
        log.warning(
            f"{layout.shards} shards do not fill chips of {layout.sparsecores_per_device} "
            f"SparseCores, so the checkpoint is laid out for chips of {per_chip}"
        )
    specs = [spec for spec in source.specs.values() if Origin.of(spec).member is not None]
    fitted = replace(layout, strategy=SPARSECORE, sparsecores_per_device=per_chip)
    if regroup:
        stacks = [
            Stack("_".join(map(member_name, group)), tuple(table.name for table in group), ())
            for group in _auto_groups(specs, fitted)
        ]
    elif fitted == layout:
        return layout
    else:
        stacks = list(layout.stacks)
    rotated = (rotated_stack(item.name, item.tables, layout.shards, per_chip) for item in stacks)
    return replace(fitted, stacks=tuple(rotated))


def _auto_groups(tables: Sequence[Table], layout: Layout) -> list[list[Table]]:
    """TensorFlow's rule. Unlike JAX's it goes by name, and bounds a stack's bytes on a chip."""
    chips = layout.shards // cores_per_chip(layout)

    def kind(table: Table) -> object:
        return owner_of(table), round_up(table.dim, ALIGNMENT), table.optimizer, table.slots

    def fits(group: list[Table]) -> bool:
        row_bytes = 4 * round_up(group[0].dim, ALIGNMENT)
        samples = len(group) * ((layout.batch_size or 0) // layout.shards)
        rows = sum(round_up(table.rows, ALIGNMENT * layout.shards) for table in group) // chips
        return row_bytes * samples < ACTIVATION_BYTES_LIMIT and row_bytes * rows < _CHIP_BYTES_LIMIT

    groups: list[list[Table]] = []
    for table in sorted(tables, key=member_name):
        alike = (group for group in groups if kind(group[0]) == kind(table))
        if group := next((group for group in alike if fits([*group, table])), None):
            group.append(table)
        else:
            groups.append([table])
    return groups


def placement_of(table: Table, destination: Destination) -> Placement:
    """Where a v1 or v2 table's rows go. Unless asked, each stays partitioned as it was."""
    layout, origin = destination.layout, Origin.of(table)
    # Beside stacks, it is a dense model's table.
    if destination.is_like or layout.strategy == SPARSECORE:
        strategy, shards = origin.order or _WHOLE
    elif origin.layout and not origin.sliced and origin.order == _WHOLE:
        strategy, shards = _WHOLE  # Its trainer partitions other tables, but not this one.
    elif origin.order and origin.was_saved_in(layout) and not destination.target:
        strategy, shards = origin.order
    else:
        strategy, shards = layout.strategy, layout.shards
    return Placement(table.rows, shards, strategy == MOD)


def warn_of_orders(placements: Mapping[str, Placement], source: Source, asked: bool) -> None:
    in_mod, reordered = [], []
    for name, placement in placements.items():
        strategy, shards = Origin.of(source.tables[name].spec).order or _WHOLE
        if placement.interleaved and placement.shards > 1:
            in_mod.append(f"{name} (mod:{placement.shards})")
        elif strategy == MOD and shards > 1 and placement.shards > 1 and not asked:
            reordered.append(name)
    if in_mod:
        log.warning(
            f"a v1 checkpoint does not record that rows are in mod order: {listed(in_mod)}. "
            "Restore it with as many partitions, and read it with --source-layout mod"
        )
    if reordered:
        log.warning(f"{listed(reordered)} came in mod order but is written in div: see --strategy")


def warn_of_slots(table: Table, is_inherited: bool) -> None:
    """Say if the trainer would look for other slots than the table has."""
    origin = Origin.of(table)
    saved = [slot for slot in origin.keys if slot != PARAMETERS]
    if (is_inherited or origin.under_optimizer) and set(saved) != set(table.slots):
        log.warning(
            f"table {table.name!r} has the slots {listed(table.slots) or 'none'}, but its trainer "
            f"saved {listed(saved) or 'none'}, and will look for those"
        )
    elif _gets_new_keys(table) and any(names.OPTIMIZER_SLOT in key for key in origin.keys.values()):
        log.warning(
            f"table {table.name!r} was {origin.name!r}, and its optimizer will not find its slots "
            "under the new name. To keep them, use store --like"
        )


def warn_of_new_tables(source: Source) -> None:
    """A table from elsewhere may have been meant for the place of one that is not written."""
    origins = [Origin.of(spec) for spec in source.specs.values()]
    new = [name for name, origin in zip(source.tables, origins, strict=True) if not origin.keys]
    written = {origin.name for origin in origins}
    absent = [name for name in _saved_origins(source) if name not in written]
    if new and absent:
        log.warning(
            f"the checkpoint came with {listed(absent)}, and gets {listed(new)} under new "
            "keys. For a table to take another's place, give it that name with --rename"
        )


def warn_of_unpicked(source: Source) -> None:
    extras = source.extras_of(names.FORMAT_NAME)
    written = {*source.tables, *(Origin.of(spec).name for spec in source.specs.values())}
    unpicked = extras.about.get("unpicked", ()) if extras else ()
    if absent := [name for name in unpicked if name not in written]:
        log.warning(
            f"the checkpoint is written without {listed(absent)}, as they were not picked. To keep "
            "them, pick them too, or use store --like"
        )


def owner_of(table: Table) -> str:
    """The path of the object that holds a v2 or v3 table."""
    return names.split_object_key(Origin.of(table).keys[PARAMETERS])[0]


def member_name(table: Table) -> str:
    """What the trainer calls a v3 table."""
    origin = Origin.of(table)
    return origin.member if origin.member and table.name == origin.name else table.name


def object_keys(table: Table, name: str) -> dict[str, str]:
    """TPUEmbedding's keys for a table or a stack of this name."""
    slots = {slot: f"{name}/{slot}" for slot in table.slots}
    local = {PARAMETERS: name, **slots}
    return {array: names.object_key(owner_of(table), text) for array, text in local.items()}


def _gets_new_keys(table: Table) -> bool:
    """Whether it was renamed. A key that Keras chose stays, as no trainer would seek another."""
    origin = Origin.of(table)
    is_layers = origin.under_optimizer and _KERAS_OWN.search(origin.keys[PARAMETERS])
    return origin.name != table.name and not is_layers


def keys_of(table: Table) -> dict[str, str]:
    """The key of each array of a table that is written by itself."""
    origin = Origin.of(table)
    flavour, old = origin.flavour, origin.keys
    if flavour == V3:
        return object_keys(table, member_name(table))
    renamed = _gets_new_keys(table)
    if flavour == V2:
        name = table.name if renamed else names.split_object_key(old[PARAMETERS])[1]
        keys = object_keys(table, name)
        path = old[PARAMETERS].removesuffix(names.VALUE)
        under = (f"{path}/", path + names.escape("/"))
        kept = {array: key for array, key in old.items() if not (renamed and key.startswith(under))}
        return {array: kept.get(array, key) for array, key in keys.items()}
    base = table.name if renamed else old[PARAMETERS]
    keys = {slot: f"{base}/{suffix}" for slot, suffix in names.estimator_suffixes(table).items()}
    # A v1 key names its optimizer, so it holds only while the table keeps that one.
    if origin.optimizer is None or not table.optimizer or origin.optimizer == table.optimizer.name:
        for slot in keys.keys() & old.keys():
            suffix = old[slot].removeprefix(f"{old[PARAMETERS]}/")
            keys[slot] = old[slot] if suffix == old[slot] else f"{base}/{suffix}"
    return {PARAMETERS: base, **keys}
