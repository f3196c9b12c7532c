"""keras-rs weights from SparseCores: stacked and sharded, with no record of how."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from embtool.core.errors import BadInput, listed
from embtool.core.layout import DIV, SPARSECORE, Layout, Stack
from embtool.core.stacking import pad_stack, rotated_stack, stack_name
from embtool.core.tables import Table
from embtool.engine.source import SourceTable
from embtool.formats.interface import Hints, StoredArray
from embtool.formats.keras.config import is_layer_config, stacks_of
from embtool.formats.keras.files import Model, objects_in
from embtool.formats.spec_file import read_json
from embtool.formats.stacked_rows import unstacked


def unstack(
    model: Model, layers: Mapping[str, Sequence[str]], hints: Hints
) -> tuple[list[SourceTable], Layout]:
    """The tables of these layers, each given as its group and the keys of its variables."""
    said = hints.layout
    if said is None or said.shards is None or said.strategy == DIV:
        raise BadInput(
            f"{model.path} holds keras-rs SparseCore weights, which do not record their sharding. "
            "Pass the slice that saved them, such as --source-layout v5p-8."
        )
    layout = said.layout(said.shards, model.path)
    config = read_json(hints.spec) if hints.spec else model.config
    tables: list[SourceTable] = []
    stacks: list[Stack] = []
    for group, keys in layers.items():
        own = _config_of(model, group, config, len(layers) == 1)
        groups = stacks_of(own, layout.shards, str(hints.spec or f"{model.path}: config.json"))
        layer = replace(
            layout, strategy=SPARSECORE, stacks=tuple(_stack(some, layout) for some in groups)
        )
        tables += _layer_tables([model.arrays[key] for key in keys], groups, layer, model)
        stacks += (stack for stack in layer.stacks if stack.tables[1:])
    batch_sizes = {item.input_shape[:1] for table in tables for item in table.spec.features}
    batch_size = min(batch_sizes)[0] if len(batch_sizes) == 1 and min(batch_sizes) else None
    # Lone tables have no rotation, so `mod:N` describes them as well as a topology does.
    return tables, replace(layout, stacks=tuple(stacks), batch_size=batch_size)


def _config_of(model: Model, group: str, config: Any, alone: bool) -> Mapping[str, Any]:
    found = [item for item in objects_in(config) if is_layer_config(item)]
    name = model.names.get(group)
    if not (alone and len(found) == 1):
        found = [item for item in found if item.get("name") == name]
    if not found or any(item != found[0] for item in found):
        raise BadInput(
            f"{model.path} does not record the tables of its SparseCore layer {name or group!r}. "
            "Pass --spec with the layer's get_config() as JSON, or with "
            '{"tables": [{"name", "vocabulary_size", "embedding_dim", "optimizer"}]}.'
        )
    return found[0]


def _stack(tables: Sequence[Table], layout: Layout) -> Stack:
    names = [table.name for table in tables]
    if names[1:] and layout.sparsecores_per_device is None:
        raise BadInput(
            f"the rows of the stacked tables {listed(names)} depend on the SparseCores that a "
            "device has. Give --source-layout as a topology, such as v5p-8."
        )
    return rotated_stack(
        stack_name(names), names, layout.shards, layout.sparsecores_per_device or 0
    )


def _layer_tables(
    arrays: Sequence[StoredArray], groups: Sequence[Sequence[Table]], layout: Layout, model: Model
) -> Iterator[SourceTable]:
    *saved, counter = arrays
    specs = {table.name: table for group in groups for table in group}
    if len(saved) == len(groups):  # A layer that is not trainable has no slots.
        specs = {name: _without_slots(table) for name, table in specs.items()}
    padded = [pad_stack(stack, specs, layout.shards) for stack in layout.stacks]
    wanted = [
        [sizes.rows, sizes.width]
        for stack, sizes in zip(layout.stacks, padded, strict=True)
        for _ in specs[stack.tables[0]].arrays
    ]
    if wanted != (held := [list(array.shape) for array in saved]):
        raise BadInput(
            f"{model.path} holds the stacks and slots {listed(held)}, but on {layout.shards} "
            f"SparseCores its tables take {listed(wanted)}. Check --source-layout and --spec."
        )
    step = max(0, int(np.nan_to_num(counter.rows(0).slice(0, 1)[0], posinf=0)))
    remaining = iter(saved)
    for stack, sizes in zip(layout.stacks, padded, strict=True):
        stored = {array: next(remaining).rows(1) for array in specs[stack.tables[0]].arrays}
        for spec in map(specs.__getitem__, stack.tables):
            if list(spec.arrays) != list(stored):
                raise BadInput(f"{listed(stack.tables)} cannot share a stack: their slots differ.")
            place = (layout.placement(spec), sizes.row_offsets[spec.name], spec.dim)
            readers = {array: unstacked(rows, *place) for array, rows in stored.items()}
            yield SourceTable(replace(spec, step=step), readers).with_readers(readers)


def _without_slots(table: Table) -> Table:
    return replace(table, arrays=dict(list(table.arrays.items())[:1]))
