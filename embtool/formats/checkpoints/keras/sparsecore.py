"""keras-rs weights from SparseCores: stacked and sharded, with no record of how.

The config of their `DistributedEmbedding` gives the tables, and the rule that stacked them.
"""

import copy
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from embtool.containers.text import read_json
from embtool.engine.source import SourceTable
from embtool.errors import BadInput, listed, log
from embtool.formats.checkpoints.counters import step_in
from embtool.formats.checkpoints.keras.files import Model
from embtool.formats.checkpoints.keras.origin import Place
from embtool.formats.checkpoints.keras_optimizers import slots_of
from embtool.formats.checkpoints.stacked_rows import unstacked
from embtool.formats.checkpoints.tables_file import layer_configs, objects_in, stacks_of
from embtool.formats.interface import Hints
from embtool.formats.metadata import parsing
from embtool.layout.layout import DIV, SPARSECORE, Layout, Stack, layout_from_json, layout_to_json
from embtool.layout.stacking import pad_stack, rotated_stack, stack_name
from embtool.tables.table import PARAMETERS, Table

NOTE = "embtool"  # An attribute of a layer that embtool wrote. Keras ignores it, and drops it.

Config = Mapping[str, Any]


@dataclass(frozen=True)
class Stacks:
    """What a model keeps on SparseCores. `configs` has that of each layer, by its group."""

    tables: list[SourceTable] = field(default_factory=list)
    places: dict[str, Place] = field(default_factory=dict)
    configs: dict[str, Config] = field(default_factory=dict)
    layout: Layout | None = None


def note_for(layout: Layout, config: Config) -> str:
    return json.dumps({"layout": layout_to_json(replace(layout, stacks=())), "config": config})


def unstack(model: Model, groups: Sequence[str], hints: Hints) -> Stacks:
    """The tables of the layers that have these groups."""
    layout, configs = _noted(model, groups, hints) or _told(model, groups, hints)
    where = str(hints.spec or f"{model.path}: config.json")
    found = Stacks()
    stacks: list[Stack] = []
    for group, config in configs.items():
        layer = _fitting(model, group, config, layout, where)
        found.configs[group] = layer.config
        stacks += (stack for stack in layer.layout.stacks if stack.tables[1:])
        for table in _layer_tables(model, group, layer):
            spec = table.spec
            found.tables.append(table)
            found.places[spec.name] = Place(
                spec.rows,
                spec.dim,
                group=group,
                slots=dict.fromkeys(spec.slots, ""),
                optimizer=spec.optimizer.name if spec.optimizer else None,
                counter=model.layers[group][-1],
            )
    batch_sizes = {item.input_shape[:1] for table in found.tables for item in table.spec.features}
    batch_size = min(batch_sizes)[0] if len(batch_sizes) == 1 and min(batch_sizes) else None
    # Lone tables have no rotation, so `mod:N` describes them as well as a topology does.
    return replace(found, layout=replace(layout, stacks=tuple(stacks), batch_size=batch_size))


def _noted(
    model: Model, groups: Sequence[str], hints: Hints
) -> tuple[Layout, dict[str, Config]] | None:
    """The layout and the layers' configs, if embtool wrote the file."""
    if not all(NOTE in model.attributes[group] for group in groups):
        return None
    if hints.spec:
        log.warning(f"{model.path} records its tables, so --spec does not apply to it")
    with parsing(model.path):
        notes = {group: json.loads(model.attributes[group][NOTE]) for group in groups}
        configs = {group: note["config"] for group, note in notes.items()}
        return layout_from_json(notes[groups[0]]["layout"]), configs


def _told(model: Model, groups: Sequence[str], hints: Hints) -> tuple[Layout, dict[str, Config]]:
    said = hints.layout
    if said is None or said.shards is None or said.strategy == DIV:
        raise BadInput(
            f"{model.path} holds keras-rs SparseCore weights, which do not record their sharding. "
            "Pass the slice that saved them, such as --source-layout v5p-8, or pick other "
            "layers with --table."
        )
    config = read_json(hints.spec) if hints.spec else model.config
    configs = {group: _config_of(model, group, config, len(groups) == 1) for group in groups}
    if any("rotation" in found for found in configs.values()):
        raise BadInput(
            '--spec gives a "rotation", which keras-rs never takes, and '
            f"{model.path} is from keras-rs. Leave it out if these are this model's tables."
        )
    return said.layout(said.shards, model.path), configs


def _config_of(model: Model, group: str, config: object, alone: bool) -> Mapping[str, object]:
    found = layer_configs(config)
    name = model.name_of(group)
    if not (alone and len(found) == 1):
        found = [item for item in found if item.get("name") == name]
    if not found or any(item != found[0] for item in found):
        raise BadInput(
            f"{model.path} does not record the tables of its SparseCore layer {name or group!r}. "
            "Pass --spec with the layer's get_config() as JSON, or with "
            '{"tables": [{"name", "vocabulary_size", "embedding_dim", "optimizer"}]}.'
        )
    return found[0]


def stack_of(tables: Sequence[Table], layout: Layout, flag: str = "--source-layout") -> Stack:
    names = [table.name for table in tables]
    if names[1:] and layout.sparsecores_per_device is None:
        raise BadInput(
            f"the rows of the stacked tables {listed(names)} depend on the SparseCores that a "
            f"device has. Give {flag} as a topology, such as v5p-8."
        )
    return rotated_stack(
        stack_name(names) if names[1:] else names[0],
        names,
        layout.shards,
        layout.sparsecores_per_device or 0,
    )


@dataclass(frozen=True)
class _Layer:
    """A reading of a layer's config. `groups` and `slots` go stack by stack."""

    config: Config
    layout: Layout
    groups: list[list[Table]]
    slots: list[tuple[str, ...]]
    shapes: list[list[int]]


def _fitting(model: Model, group: str, config: Config, layout: Layout, where: str) -> _Layer:
    """The reading of the config that gives the saved shapes."""
    held = [list(model.arrays[key].shape) for key in model.layers[group][:-1]]
    layers = [_layer(reading, layout, held, where) for reading in _readings(config)]
    fitting = [layer for layer in layers if layer.shapes == held]
    if not fitting:
        raise BadInput(
            f"{model.path} holds the stacks and slots {listed(held)}, but on {layout.shards} "
            f"SparseCores its tables take {listed(layers[0].shapes)}. "
            "Check --source-layout and --spec."
        )
    if any(layer.layout != fitting[0].layout for layer in fitting):
        raise BadInput(
            f"{where} does not say which tables share a learning-rate schedule, and so a stack. "
            'Pass --spec with the stacks listed in "table_stacking".'
        )
    return fitting[0]


def _readings(config: Config) -> Iterator[Config]:
    """keras-rs stacks tables only if they have the very same schedule, which no config records.

    Equal schedules may be one object, or one for each optimizer, or one for each table.
    """
    previous = None
    for owner in ("model", "optimizer", "table"):
        reading = copy.deepcopy(config)
        for table in reading["tables"]:
            for options in list(objects_in(table.get("optimizer"))):
                if isinstance(schedule := options.get("learning_rate"), dict):
                    names = {"optimizer": options.get("name"), "table": table.get("name")}
                    schedule["owner"] = names.get(owner)
        if reading != previous:
            yield reading
        previous = reading


def _layer(config: Config, layout: Layout, held: list[list[int]], where: str) -> _Layer:
    groups = stacks_of(config, layout.shards, where)
    stacks = tuple(stack_of(some, layout) for some in groups)
    specs = {table.name: table for group in groups for table in group}
    padded = [pad_stack(stack, specs, layout.shards) for stack in stacks]
    shapes = [[sizes.rows, sizes.width] for sizes in padded]
    slots = _slots(groups, shapes, held)
    wanted = [shape for shape, some in zip(shapes, slots, strict=True) for _ in (PARAMETERS, *some)]
    layout = replace(layout, strategy=SPARSECORE, stacks=stacks)
    return _Layer(config, layout, groups, slots, wanted)


def _layer_tables(model: Model, group: str, layer: _Layer) -> Iterator[SourceTable]:
    *saved, counter = (model.arrays[key] for key in model.layers[group])
    step, remaining, layout = step_in(counter.rows(0)), iter(saved), layer.layout
    for stack, tables, slots in zip(layout.stacks, layer.groups, layer.slots, strict=True):
        sizes = pad_stack(stack, {spec.name: spec for spec in tables}, layout.shards)
        stored = {array: next(remaining).rows(1) for array in (PARAMETERS, *slots)}
        for spec in tables:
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
