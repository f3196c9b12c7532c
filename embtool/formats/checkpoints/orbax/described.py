"""The spec of a checkpoint that saved none, made from a tables file and the slice that saved it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from embtool.engine.source import SourceTable
from embtool.errors import BadInput, listed, log
from embtool.formats.checkpoints.keras_optimizers import slots_of
from embtool.formats.checkpoints.orbax.checkpoint import Checkpoint
from embtool.formats.checkpoints.orbax.optimizers import for_trainer, read_optimizer
from embtool.formats.checkpoints.orbax.spec import (
    OptimizerSpec,
    Spec,
    mismatch,
    parse_spec,
    spec_text,
)
from embtool.formats.checkpoints.orbax.stacks import (
    CORES_PER_DEVICE,
    Variables,
    saving_devices,
    shapes_of,
)
from embtool.formats.checkpoints.tables_file import TablesFile
from embtool.layout.layout import DIV, SPARSECORE, Layout
from embtool.layout.stacking import rotated_stack
from embtool.layout.target import SourceLayout
from embtool.tables.table import Table


@dataclass(frozen=True)
class Described:
    """A spec, and what a spec has no place for.

    layout: the slice, with the strides that the tables file gives.
    ranks: for each table, the turn of each of its features when the trainer visits them all.
    """

    spec: Spec
    layout: Layout
    ranks: Mapping[str, Sequence[int]]


def needs_spec(checkpoint: Checkpoint, found: Mapping[str, Variables]) -> BadInput:
    example = {"tables": [{"name": "user", "vocabulary_size": 1000, "embedding_dim": 16}]}
    how = (
        "The DistributedEmbedding's get_config(), as JSON, is such a file."
        if any(variables.keras_prefix for variables in found.values())
        else "Or pass --spec spec.pbtxt, which the trainer makes with "
        "str(embedding.create_proto_from_feature_specs(feature_specs, global_device_count, "
        "num_sparsecore_per_device))."
    )
    return BadInput(
        f"{checkpoint.where} holds the SparseCore stacks {listed(found)}, but not the embedding "
        "spec that says where their rows lie. Pass the slice that saved it and a tables file, as "
        f"in --source-layout v5p-16 --spec tables.json, with {json.dumps(example)}. {how}"
    )


def describe(
    checkpoint: Checkpoint,
    found: Mapping[str, Variables],
    file: TablesFile,
    said: SourceLayout | None,
) -> Described:
    layout = _saving_slice(checkpoint, found, said)
    groups = file.stacks_named(list(found), layout.shards)
    shared = [name for name, group in groups.items() if group[1:]]
    stride = layout.sparsecores_per_device if file.rotation is None else file.rotation
    if shared and stride is None:
        raise BadInput(
            f"the rows of the stacks {listed(shared)} depend on the SparseCores that a device has. "
            "Give --source-layout as a topology, such as v5p-8."
        )
    if shared and file.rotation is None and not any(item.keras_prefix for item in found.values()):
        log.warning(
            f"{checkpoint.where}: the stacks {listed(shared)} are taken to hold their tables in "
            f"the order of their names, rotated by the library's default of {stride}. If the "
            f'trainer passes its own rotation=, give "rotation" in {file.where}'
        )
    tables = {table.name: table for table in file.in_visiting_order(groups.values())}
    stacks = []
    for name, group in groups.items():
        stack = rotated_stack(name, [table.name for table in group], layout.shards, stride or 0)
        stacks.append(replace(stack, stride=file.rotation))
    layout = replace(layout, stacks=tuple(stacks))
    members = {
        name: (table, _optimizer(table, found[layout.stack_of(name).name], file.where))
        for name, table in tables.items()
    }
    spec = parse_spec(spec_text({}, layout, members), file.where)
    if fault := mismatch(spec, shapes_of(found)):
        raise BadInput(
            f"{checkpoint.where} does not match {file.where} on {layout.shards} SparseCores: "
            f"{fault}. Check --source-layout, and the tables' sizes."
        )
    ranks = {
        name: [turn] * max(1, len(table.features))
        for turn, (name, table) in enumerate(tables.items())
    }
    unlimited = tuple(replace(stack, limits=(0, 0)) for stack in spec.stacks)
    return Described(replace(spec, stacks=unlimited), layout, ranks)


def _saving_slice(
    checkpoint: Checkpoint, found: Mapping[str, Variables], said: SourceLayout | None
) -> Layout:
    """Slices with different rotations may give the same shapes, so the devices are counted too."""
    devices = saving_devices(checkpoint, next(iter(found.values()))) or 1
    if said is None or said.shards is None or said.strategy == DIV:
        raise BadInput(
            f"{checkpoint.where} holds the SparseCore stacks {listed(found)}, and does not record "
            "their sharding. Pass the slice that saved them, such as --source-layout v5p-8."
            + (f" It had {devices} devices." if devices > 1 else "")
        )
    layout = replace(said.layout(said.shards, checkpoint.where), strategy=SPARSECORE)
    cores = [layout.sparsecores_per_device] if layout.sparsecores_per_device else CORES_PER_DEVICE
    if devices > 1 and all(layout.shards != devices * count for count in cores):
        raise BadInput(
            f"{checkpoint.where} was saved from {devices} devices, which does not fit "
            f"--source-layout {said.topology or f'{said.strategy}:{said.shards}'}. "
            "Pass the slice that saved it, not the one that it is going to."
        )
    return layout


def _optimizer(table: Table, variables: Variables, where: str) -> OptimizerSpec:
    optimizer = for_trainer(SourceTable(table, {})).optimizer
    saved = read_optimizer(optimizer, variables.slot_names)[1]
    # A keras-rs layer that is not trainable has no slots.
    is_frozen = variables.keras_prefix and not saved
    if table.optimizer and not is_frozen and {*saved} != {*slots_of(table.optimizer)}:
        raise BadInput(
            f"{where}: table {table.name!r} has the optimizer {table.optimizer.name}, but its "
            f"stack has the slots {listed(variables.slot_names) or 'of none'}."
        )
    return optimizer
