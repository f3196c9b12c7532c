"""keras-rs weights from SparseCores: stacked and sharded, with no record of how.

The config of their `DistributedEmbedding` gives the tables, and the rule that stacked them.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from embtool.containers.arrays import StoredArray
from embtool.containers.text import read_json
from embtool.engine.source import SourceTable
from embtool.errors import BadInput, listed
from embtool.formats.checkpoints.keras.files import Model, objects_in
from embtool.formats.checkpoints.stacked_rows import unstacked
from embtool.formats.checkpoints.tables_file import slots_of, stacks_of
from embtool.formats.interface import Hints
from embtool.layout.layout import DIV, SPARSECORE, Layout, Stack
from embtool.layout.stacking import pad_stack, rotated_stack, stack_name
from embtool.tables.table import PARAMETERS, Table


def unstack(
    model: Model, layers: Mapping[str, Sequence[str]], hints: Hints
) -> tuple[list[SourceTable], Layout]:
    """The tables of these layers, each given as its group and the keys of its variables."""
    said = hints.layout
    if said is None or said.shards is None or said.strategy == DIV:
        raise BadInput(
            f"{model.path} holds keras-rs SparseCore weights, which do not record their sharding. "
            "Pass the slice that saved them, such as --source-layout v5p-8, or pick other "
            "layers with --table."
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


def _config_of(model: Model, group: str, config: object, alone: bool) -> Mapping[str, object]:
    found = [
        item
        for item in objects_in(config)
        if isinstance(tables := item.get("tables"), list)
        and all(isinstance(table, dict) for table in tables)
    ]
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
        stack_name(names) if names[1:] else names[0],
        names,
        layout.shards,
        layout.sparsecores_per_device or 0,
    )


def _layer_tables(
    arrays: Sequence[StoredArray], groups: Sequence[Sequence[Table]], layout: Layout, model: Model
) -> Iterator[SourceTable]:
    *saved, counter = arrays
    specs = {table.name: table for group in groups for table in group}
    padded = [pad_stack(stack, specs, layout.shards) for stack in layout.stacks]
    shapes = [[sizes.rows, sizes.width] for sizes in padded]
    held = [list(array.shape) for array in saved]
    slots = _slots(groups, shapes, held)
    wanted = [shape for shape, some in zip(shapes, slots, strict=True) for _ in (PARAMETERS, *some)]
    if wanted != held:
        raise BadInput(
            f"{model.path} holds the stacks and slots {listed(held)}, but on {layout.shards} "
            f"SparseCores its tables take {listed(wanted)}. Check --source-layout and --spec."
        )
    step = max(0, int(np.nan_to_num(counter.rows(0).slice(0, 1)[0], posinf=0)))
    remaining = iter(saved)
    for group, sizes, some in zip(groups, padded, slots, strict=True):
        stored = {array: next(remaining).rows(1) for array in (PARAMETERS, *some)}
        for spec in group:
            place = (layout.placement(spec), sizes.row_offsets[spec.name], spec.dim)
            readers = {array: unstacked(rows, *place) for array, rows in stored.items()}
            yield SourceTable(replace(spec, step=step), readers).with_readers(readers)


def _slots(
    groups: Sequence[Sequence[Table]], shapes: list[list[int]], held: list[list[int]]
) -> list[tuple[str, ...]]:
    """The names of each stack's slots. Without its optimizer, they are counted and numbered."""
    if len(held) == len(groups):  # A layer that is not trainable has none.
        return [()] * len(groups)
    runs = {number: len(list(run)) for number, (_, run) in enumerate(itertools.groupby(held))}
    countable = all(one != other for one, other in itertools.pairwise(shapes))
    found = []
    for number, group in enumerate(groups):
        names = listed(table.name for table in group)
        known = {slots_of(table.optimizer) for table in group if table.optimizer}
        if len(known) > 1:
            raise BadInput(f"{names} cannot share a stack: their optimizers differ.")
        if not (known or countable):
            raise BadInput(
                f'--spec must give the "optimizer" of {names}, to tell slots from stacks.'
            )
        counted = tuple(f"slot_{slot}" for slot in range(runs.get(number, 1) - 1))
        found.append(known.pop() if known else counted)
    return found
