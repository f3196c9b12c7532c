"""Writing tables back into the Keras model that they came from."""

import copy
from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from embtool.engine.sink import Sink
from embtool.engine.source import Extras, Source, SourceTable
from embtool.errors import BadInput, listed, log
from embtool.formats.byte_rows import json_of, json_reader
from embtool.formats.checkpoints.counters import counter_at
from embtool.formats.checkpoints.keras import configs
from embtool.formats.checkpoints.keras.files import CONFIG, group_of
from embtool.formats.checkpoints.keras.origin import (
    FORMAT_NAME,
    Origin,
    Place,
    array_bytes,
    other_files,
)
from embtool.formats.checkpoints.keras.saving import Array, save
from embtool.formats.checkpoints.keras.sparsecore import NOTE, note_for
from embtool.formats.checkpoints.keras.stacking import Layer, plan_layers, stacked_rows
from embtool.formats.checkpoints.places import by_saved_name, without_tables
from embtool.formats.checkpoints.tables_file import layer_configs
from embtool.formats.checkpoints.trainers import SavedSlot, slots_to_write
from embtool.formats.interface import Destination
from embtool.layout.layout import SPARSECORE, Layout
from embtool.layout.target import Target
from embtool.rows.readers import MemoryRows, RowReader
from embtool.tables.table import PARAMETERS, RowType


def fit_layout(source: Source, layout: Layout, target: Target) -> Layout:
    """The layout with the stacks that keras-rs will make. Plain layers are in id order."""
    model = _Model(source, layout, target)
    if not model.layers:
        if target:
            log.warning("Keras holds plain layers' rows in id order, so the layout does not apply")
        return Layout()
    stacks = [stack for layer in model.layers.values() for stack in layer.stacks]
    fitted = replace(layout, stacks=tuple(stack for stack in stacks if stack.tables[1:]))
    if layout.sparsecores_per_device:
        fitted = replace(fitted, strategy=SPARSECORE)
    return fitted.keeping({saved: table.spec.name for saved, table in model.tables.items()})


def write(source: Source, destination: Destination) -> Sink:
    model = _Model(source, destination.layout, destination.target)
    origin = model.origin
    arrays: dict[str, Array] = {}
    for key, values in array_bytes(model.extras).items():
        saved = origin.arrays[key]
        arrays[key] = Array(tuple(saved.shape), saved.row_type.dtype, values, saved.shard)
    if not destination.is_like:
        _check_no_stack_is_mirrored(origin, arrays)
    arrays |= _counters(model, destination.step)
    tables = {
        name: _with_saved_slots(table, origin.places[name], origin).with_spec(name=name)
        for name, table in model.tables.items()
    }
    for name, table in tables.items():
        place = origin.places[name]
        if place.key is not None:
            for array, key in {PARAMETERS: place.key, **place.slots}.items():
                arrays[key] = _array(table.readers[array], origin.arrays[key].shard)
    arrays |= {
        key: replace(arrays[own], shard=origin.arrays[key].shard)
        for key, own in origin.copies.items()
    }
    attributes = {
        key: own
        for key, own in origin.attributes.items()
        if key not in origin.arrays or group_of(key) not in model.layers
    }
    for group, layer in model.layers.items():
        _put_stacks(model, group, tables, arrays)
        attributes[group] = {**attributes[group], NOTE: note_for(model.layout, layer.config)}
    return save(arrays, attributes, _other_files(model), origin, destination)


class _Model:
    """A source's tables under the names that they were saved with, and the rest of their model."""

    def __init__(self, source: Source, layout: Layout, target: Target) -> None:
        self.extras = _extras_of(source)
        self.origin = origin = Origin.of(self.extras)
        has_none = f"{origin.name} has no layer"
        self.tables = by_saved_name(source, [FORMAT_NAME], origin.places, has_none)
        _check_whole(origin, self.tables, array_bytes(self.extras))
        self.specs = {name: replace(table.spec, name=name) for name, table in self.tables.items()}
        self.layout = layout.keeping({table.spec.name: name for name, table in self.tables.items()})
        self.stack_mode = target.stack
        if origin.unread and target:
            raise BadInput(
                f"the SparseCore tables of {origin.name} were not picked, so they cannot move to "
                "another layout. Leave out --table, or the layout."
            )
        self.layers: dict[str, Layer] = plan_layers(origin, self.specs, self.layout, target.stack)


def _extras_of(source: Source) -> Extras:
    if extras := source.extras_of(FORMAT_NAME):
        return extras
    raise BadInput(
        f"{source.name} was not loaded from a whole Keras 3 model, so there is none to write its "
        "tables into. Save one with Keras, and pass it to store as --like MODEL."
    )


def _check_whole(origin: Origin, tables: Collection[str], carried: Collection[str]) -> None:
    """A matrix that is not written as a table must be carried, or be a slot of one that is."""
    slots = {key for name in tables for key in origin.places[name].slots.values()}
    filled = {*carried, *slots, *origin.copies}
    others = (name for name in origin.places if name not in tables)
    if missing := [name for name in others if origin.places[name].key not in filled]:
        raise without_tables(origin.name, missing)


def _with_saved_slots(table: SourceTable, place: Place, origin: Origin) -> SourceTable:
    """The table with just the slots that the model has for it."""
    row, saved = (table.spec.dim,), {}
    for slot, key in place.slots.items():
        if key:
            old = origin.arrays[key].row_type
            saved[slot] = SavedSlot(key, RowType(old.dtype, row if old.shape else ()))
        else:  # It lies in a SparseCore stack.
            saved[slot] = SavedSlot(slot, RowType(np.dtype(np.float32), row))
    slots = slots_to_write(table, saved, place.optimizer, first_sum=0.1)
    return table.with_readers({PARAMETERS: table.readers[PARAMETERS], **slots})


def _array(reader: RowReader, shard: int) -> Array:
    return Array((reader.rows, *reader.row_type.shape), reader.row_type.dtype, reader, shard)


def _counters(model: _Model, step: int | None) -> dict[str, Array]:
    """Each counter at `step`, or else at that of its furthest table, if it has one."""
    origin, counters = model.origin, {}
    for key in origin.counters:
        own = [
            spec.step for name, spec in model.specs.items() if origin.places[name].counter == key
        ]
        if steps := own if step is None else [step]:
            saved = origin.arrays[key]
            values = counter_at(max(steps), saved.row_type.dtype, key)
            counters[key] = Array((), values.dtype, MemoryRows(values), saved.shard)
    return counters


def _check_no_stack_is_mirrored(origin: Origin, carried: Mapping[str, Array]) -> None:
    """With `gradient_accumulation_steps`, the model's optimizer has an array like each stack."""
    stacks, weights = set(), set()
    for key, saved in origin.arrays.items():
        if group_of(key) in origin.configs and saved.shape:
            stacks.add(tuple(saved.shape))
        elif f"{group_of(key)}/0" not in origin.counters:
            weights.add(tuple(saved.shape))
    if mirrors := [key for key, array in carried.items() if array.shape in stacks - weights]:
        raise BadInput(
            f"{origin.name}: {listed(mirrors)} follow the rows of SparseCore stacks, and embtool "
            "cannot move them along. Save the model without gradient_accumulation_steps."
        )


def _put_stacks(
    model: _Model, group: str, tables: Mapping[str, SourceTable], arrays: dict[str, Array]
) -> None:
    """Make the stacks a layer's variables. Its counter stays the last, however many they are."""
    saved = model.origin.arrays
    count = sum(group_of(key) == group for key in saved) - 1
    old = [saved[f"{group}/{number}"] for number in range(count)]
    counter = arrays.pop(f"{group}/{count}")
    stacks = [
        rows
        for stack in model.layers[group].stacks
        for rows in stacked_rows(stack, tables, model.layout)
    ]
    for number, rows in enumerate(stacks):
        arrays[f"{group}/{number}"] = _array(rows, old[min(number, count - 1)].shard)
    arrays[f"{group}/{len(stacks)}"] = counter


def _other_files(model: _Model) -> dict[str, RowReader]:
    """The files beside the weights, with a config that builds the model as it now is."""
    origin, files = model.origin, other_files(model.extras)
    saved = json_of(files[CONFIG]) if CONFIG in files else None
    config = copy.deepcopy(saved)
    for name, spec in model.specs.items():
        place = origin.places[name]
        is_resized = (spec.rows, spec.dim) != (place.rows, place.dim)
        if is_resized and not configs.resize(config, place.layer or name, place, spec):
            log.warning(f"table {name!r} is now {spec.rows} x {spec.dim}: build its layer so")
    for layer in model.layers.values():
        names = {table["name"] for table in layer.config["tables"]}
        found = [
            item
            for item in layer_configs(config)
            if names & {table.get("name") for table in item["tables"]}
        ]
        for item in found:
            configs.rescale(item, origin.batch_size, model.layout.batch_size)
            configs.restack(item, model.stack_mode, model.layout)
        if model.stack_mode and not found:
            log.warning(f"build the layer with table_stacking={layer.config['table_stacking']!r}")
    vocabularies = [name for name in files if name.endswith("/vocabulary.txt")]
    if vocabularies and any(table.keys for table in model.tables.values()):
        log.warning(f"the tables' keys are not written, and {listed(vocabularies)} stays as it was")
    return files if config == saved else {**files, CONFIG: json_reader(config)}
