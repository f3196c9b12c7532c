"""Tables as a SparseCore trainer would hold them on the target: its arrays and its spec."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass

from embtool.engine.source import SourceTable
from embtool.errors import BadInput, listed, log
from embtool.formats.checkpoints.orbax import optimizers
from embtool.formats.checkpoints.orbax.checkpoint import DICT_KEY, TUPLE_KEY, Key
from embtool.formats.checkpoints.orbax.origin import Origin
from embtool.formats.checkpoints.orbax.spec import FEATURES
from embtool.formats.checkpoints.orbax.textproto import Message, integer, string, updated
from embtool.layout.layout import Layout, Limits, Stack
from embtool.layout.stacking import PaddedStack, auto_stacks_alike, pad_stack
from embtool.tables.table import Feature, Table

_DEFAULT_LIMIT = 256  # The library's, for both limits.


@dataclass(frozen=True)
class Exported:
    """A table, the keys of its slots below `slot`, and its optimizer as the spec records it."""

    table: SourceTable
    slot_keys: Mapping[str, tuple[Key, ...]]
    optimizer: Message | None

    @property
    def spec(self) -> Table:
        return self.table.spec

    @property
    def slot_names(self) -> list[str]:
        return [".".join(name for name, _ in keys) for keys in self.slot_keys.values()]

    def note(self) -> dict[str, object]:
        """What reading the checkpoint would not tell."""
        note: dict[str, object] = {"step": self.spec.step}
        read, slots = optimizers.read_optimizer(self.optimizer, self.slot_names)
        custom = self.optimizer and self.optimizer.get("type") == [optimizers.CUSTOM]
        if custom and self.spec.optimizer and self.spec.optimizer != read:
            note["optimizer"] = asdict(self.spec.optimizer)
            note["slots"] = dict(zip(slots, self.slot_keys, strict=True))
        return note


def exported(table: SourceTable) -> Exported:
    spec, origin = table.spec, Origin.of(table.spec)
    recorded, old_keys = origin.spec.get("optimizer", [None])[-1], origin.slots
    old = Exported(table, old_keys, recorded)
    as_read = optimizers.read_optimizer(recorded, old.slot_names)[0]
    same_slots = origin != Origin() and {*old_keys} == {*spec.slots}
    if same_slots and spec.optimizer == as_read:
        return old
    same_rule = (
        as_read if spec.optimizer and as_read and spec.optimizer.name == as_read.name else None
    )
    if same_rule is None or same_rule.name in optimizers.KINDS:
        table = optimizers.for_library(table)
    spec = table.spec
    keys = {
        own: ((name, TUPLE_KEY if name.isdigit() else DICT_KEY),)
        for own, name in zip(spec.slots, optimizers.slot_names(table), strict=True)
    }
    if len({*keys.values()}) < len(keys):
        raise BadInput(f"table {spec.name!r}: its slots' names would collide: {listed(keys)}.")
    message = optimizers.optimizer_message(spec.optimizer, recorded) if spec.optimizer else None
    return Exported(table, old_keys if same_slots and {*keys} == {*old_keys} else keys, message)


def stack_note(stack: Stack) -> dict[str, object]:
    note: dict[str, object] = {"estimated": bool(stack.limits and stack.limits.estimated)}
    return note if stack.stride is None else {**note, "stride": stack.stride}


def check_stacks(layout: Layout, tables: Mapping[str, Exported], chosen: bool) -> None:
    """`chosen` says that the user has said how to stack."""
    stacks, specs = layout.stacks_of(tables), [item.spec for item in tables.values()]
    automatic = [stack for stack in stacks if stack.auto_budget]
    budget = automatic[0].auto_budget if automatic and not chosen else None
    if budget and not auto_stacks_alike(automatic, specs, layout, budget):
        raise BadInput(
            f"the stacks {listed(stack.name for stack in automatic)} look auto-stacked, and on "
            "this slice and batch size the trainer would make other stacks, with other names. "
            "Pass --stack auto to regroup as it will, or --stack keep."
        )
    for stack in stacks:
        if len({_arrays_of(tables[name]) for name in stack.tables}) > 1:
            raise BadInput(
                f"stack {stack.name!r}: {listed(stack.tables)} differ in slots or dtype, so they "
                "cannot share arrays. Pass --stack auto or --stack none."
            )
    if layout.shards & (layout.shards - 1):
        log.warning(
            f"jax-tpu-embedding trains on a power of two of SparseCores, not {layout.shards}"
        )
    if (layout.batch_size or 0) % layout.shards:
        log.warning(
            f"jax-tpu-embedding cannot share a batch of {layout.batch_size} evenly among "
            f"{layout.shards} SparseCores: see --batch-size"
        )
    if odd := [
        spec.name for spec in specs if any(row.dtype != "float32" for row in spec.arrays.values())
    ]:
        log.warning(
            f"jax-tpu-embedding trains float32 only, but these keep their dtype: {listed(odd)}"
        )
    if bare := [stack.name for stack in stacks if not stack.limits]:
        log.warning(
            f"no FDO limits are known for {listed(bare)}, so the spec has the library's "
            f"{_DEFAULT_LIMIT}/{_DEFAULT_LIMIT}: measure them with fdo scan"
        )


def _arrays_of(item: Exported) -> frozenset[object]:
    arrays = item.spec.arrays.items()
    return frozenset((item.slot_keys.get(name), row.dtype, len(row.shape)) for name, row in arrays)


def stack_message(stack: Stack, tables: Mapping[str, Exported], layout: Layout) -> Message:
    """A stack's spec. Like the library's, it lists tables in the order of their features."""
    members = [item for name, item in tables.items() if name in stack.tables]
    padded = pad_stack(stack, {item.spec.name: item.spec for item in members}, layout.shards)
    starts, samples = _sample_offsets([item.spec for item in members], layout.batch_size)
    old = Origin.of(members[0].spec).stack_spec
    limits = stack.limits or Limits(_DEFAULT_LIMIT, _DEFAULT_LIMIT, layout.shards)
    budget = integer(old, "activation_mem_bytes_limit")
    return updated(
        old,
        stack_name=stack.name,
        stack_vocab_size=padded.rows,
        stack_embedding_dim=padded.width,
        total_sample_count=samples or integer(old, "total_sample_count"),
        max_ids_per_partition=limits.max_ids,
        max_unique_ids_per_partition=limits.max_uniques,
        num_sparsecores=layout.shards,
        table_specs=[_table_message(item, padded, layout, starts) for item in members],
        activation_mem_bytes_limit=budget
        if string(old, "stack_name") == stack.name
        else stack.auto_budget or budget,
    )


def _features(table: Table, batch_size: int | None) -> Sequence[Feature]:
    """A table that records no feature gets one of its own name, with an id a sample."""
    if table.features or not batch_size:
        return table.features
    return [Feature(table.name, (batch_size, 1), (batch_size, table.dim))]


def _sample_offsets(
    tables: Sequence[Table], batch_size: int | None
) -> tuple[dict[tuple[str, int], int], int]:
    """Where the samples of each table's nth feature start in the stack's, and their total."""
    visits = []
    for table in tables:
        ranks = Origin.of(table).feature_ranks
        for index, feature in enumerate(_features(table, batch_size)):
            rank = ranks[index] if index < len(ranks) else float("inf")
            visits.append((rank, (table.name, index), feature.samples))
    visits.sort(key=lambda visit: visit[0])
    starts = list(itertools.accumulate((visit[2] for visit in visits), initial=0))
    return {visit[1]: start for visit, start in zip(visits, starts, strict=False)}, starts[-1]


def _table_message(
    item: Exported, padded: PaddedStack, layout: Layout, starts: Mapping[tuple[str, int], int]
) -> Message:
    table, old = item.spec, Origin.of(item.spec).spec
    offset, rotation = padded.row_offsets[table.name], layout.placement(table).rotation
    old_features = {string(record, "feature_name"): record for record in old.get(FEATURES, ())}
    features = [
        updated(
            old_features.get(feature.name, {}),
            feature_name=feature.name,
            input_shape=feature.input_shape,
            output_shape=feature.output_shape,
            row_offset=starts[table.name, index],
            col_offset=offset * layout.shards,
            col_shift=rotation,
        )
        for index, feature in enumerate(_features(table, layout.batch_size))
    ]
    return updated(
        old,
        table_name=table.name,
        vocab_size=table.rows,
        embedding_dim=table.dim,
        padded_vocab_size=padded.padded_rows[table.name],
        padded_embedding_dim=padded.width,
        row_offset_in_shard=offset,
        shard_rotation=rotation,
        feature_specs=features,
        combiner=table.combiner,
        optimizer=item.optimizer,
    )
