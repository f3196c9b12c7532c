"""Finding the tables among a model's weights, and naming them after their layers."""

import functools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from embtool.containers.arrays import StoredArray
from embtool.engine.source import Source, SourceTable, by_name
from embtool.errors import BadInput, listed, log
from embtool.formats.arrays.tables import is_matrix, no_table
from embtool.formats.checkpoints.counters import step_in
from embtool.formats.checkpoints.keras import sparsecore
from embtool.formats.checkpoints.keras.files import Model, group_of
from embtool.formats.checkpoints.keras.origin import FORMAT_NAME, Origin, Place, pack, saved_arrays
from embtool.formats.checkpoints.keras.slots import Optimizers, Training
from embtool.formats.checkpoints.places import table_origin, with_named_slots
from embtool.formats.checkpoints.tables_file import objects_in
from embtool.formats.interface import Hints
from embtool.tables.dtypes import is_number
from embtool.tables.table import PARAMETERS

_LEGACY_TABLE = re.compile(r"(?!optimizer_weights/).+/embeddings(?::[0-9]+)?", re.DOTALL)
# Keras names a layer's group after its class, or after the attribute that holds it.
_DENSE_GROUP = re.compile(r"(?:einsum_)?dense(?:_[0-9]+)?|optimizer")
_PLAIN_EMBEDDING = re.compile(r".*layers/(?:embedding|embed_reduce)(?:_[0-9]+)?/vars", re.S)
_DISTRIBUTED = re.compile(r".*layers/distributed_embedding(?:_[0-9]+)?/vars", re.S)


@dataclass(frozen=True)
class _Matrix:
    """`implied`: an Embedding's table. `likely`: its layer may be one, so it is worth a word."""

    key: str
    name: str
    implied: bool = False
    likely: bool = False


def read(model: Model, name: str, hints: Hints) -> Source:
    stacked = [group for group in model.layers if _is_stacked(model, group)]
    found, stacks = _find_tables(model, stacked, hints)
    wanted = hints.tables or [item.name for item in found if item.implied]
    picked = {item.key: item.name for item in found if item.name in wanted}
    optimizers = Optimizers(model)
    matched = {item.key: optimizers.training(item.key).slots for item in found}
    fits = functools.partial(_has_rows_of, model)
    slots = with_named_slots(matched, hints.slots, picked, model.arrays, fits, model.path)
    if not hints.slots:
        _warn_of_order(model, optimizers, [item for item in found if item.key in picked])
    tables = [
        table.with_spec(origin=table_origin(FORMAT_NAME, table.spec.name, ()))
        for table in stacks.tables
    ]
    places = dict(stacks.places)
    for item in found:
        own = slots[item.key]
        training = replace(optimizers.training(item.key), slots=own)
        table, places[item.name] = _table(model, item, training)
        keys = [item.key, *(key for key in matched[item.key].values() if key in own.values())]
        tables.append(table.with_spec(origin=table_origin(FORMAT_NAME, item.name, keys)))
    _check_names(model, tables)
    source = Source(name, FORMAT_NAME, model.paths, by_name(tables), stacks.layout)
    if model.form is None:
        return source
    origin = Origin(
        model.form,
        model.path.name,
        saved_arrays(model),
        model.attributes,
        places,
        stacks.configs,
        batch_size=stacks.layout.batch_size if stacks.layout else None,
        unread=[group for group in stacked if group not in stacks.configs],
        counters=[*optimizers.counters, *(model.layers[group][-1] for group in stacked)],
        copies=optimizers.copies,
    )
    taken = {key for group in stacks.configs for key in model.layers[group][:-1]}
    taken |= {key for own in picked for key in (own, *slots[own].values())}
    return replace(source, extras=(pack(model, origin, taken),))


def _find_tables(
    model: Model, stacked: Sequence[str], hints: Hints
) -> tuple[list[_Matrix], sparsecore.Stacks]:
    """The plain matrices that may be tables, and the SparseCore tables unless none is wanted."""
    cut = [group for group in model.layers if _is_cut(model, group)]
    skipped = {key for group in (*stacked, *cut) for key in model.layers[group]}
    found = _named([item for item in _matrices(model) if item.key not in skipped], hints.tables)
    found = [item for item in found if item.key not in hints.slots or item.name in hints.tables]
    stacks = sparsecore.Stacks()
    if not (hints.tables and {item.name for item in found}.issuperset(hints.tables)):
        if cut:
            raise BadInput(
                f"{model.path} looks like one shard of a model, and its {listed(cut)} may be a "
                "part of keras-rs SparseCore weights, whose rows are not in id order. Give the "
                "model's .weights.json instead."
            )
        if stacked:
            stacks = sparsecore.unstack(model, stacked, hints)
    if stacks.tables or any(item.implied for item in found):
        found = [item for item in found if item.likely or item.name in hints.tables]
    elif len(found) == 1:
        found = [replace(found[0], implied=True)]
    return found, stacks


def _has_rows_of(model: Model, key: str, table: str) -> bool:
    array, shape = model.arrays[key], model.arrays[table].shape
    return array.shape in (shape, shape[:1]) and is_number(array.dtype)


def _table(model: Model, matrix: _Matrix, training: Training) -> tuple[SourceTable, Place]:
    keys = {PARAMETERS: matrix.key, **training.slots}
    table = SourceTable.of(
        matrix.name,
        {array: model.arrays[key].rows(1) for array, key in keys.items()},
        optimizer=training.optimizer,
        step=step_in(model.arrays[training.counter].rows(0)) if training.counter else 0,
    )
    place = Place(
        table.spec.rows,
        table.spec.dim,
        key=matrix.key,
        layer=model.name_of(group_of(matrix.key)),
        slots=training.slots,
        optimizer=training.optimizer.name if training.optimizer else None,
        counter=training.counter,
    )
    return replace(table, implied=matrix.implied), place


def _warn_of_order(model: Model, optimizers: Optimizers, picked: Sequence[_Matrix]) -> None:
    """The file does not record in which order the optimizer got weights of one shape."""
    shapes = Counter(
        array.shape for key, array in model.arrays.items() if optimizers.training(key).slots
    )
    if alike := [item.name for item in picked if shapes[model.arrays[item.key].shape] > 1]:
        log.warning(
            f"{model.path}: several weights share a shape, so the slots of {listed(alike)} are "
            "taken in the order that `fit` uses. If your training loop used another, name them "
            "with `load --slot SLOT=KEY`"
        )


def _check_names(model: Model, tables: Sequence[SourceTable]) -> None:
    if not tables:
        raise no_table(model.path, model.arrays)
    for name, count in Counter(table.spec.name for table in tables).items():
        if count > 1:
            raise BadInput(f"{model.path}: two of its tables are named {name!r}.")


def _holder(group: str) -> str:
    return group.removesuffix("vars").rstrip("/").rpartition("/")[2]


def _is_padded(array: StoredArray) -> bool:
    return is_matrix(array) and array.shape[0] % 8 == array.shape[1] % 8 == 0


def _is_stacked(model: Model, group: str) -> bool:
    *stacks, last = (model.arrays[key] for key in model.layers[group])
    counts_steps = not last.shape and not _DENSE_GROUP.fullmatch(_holder(group))
    return bool(stacks) and counts_steps and all(map(_is_padded, stacks))


def _is_cut(model: Model, group: str) -> bool:
    """Whether a group may hold just some variables of a keras-rs layer, as one shard can."""
    keys, holder = model.layers[group], _holder(group)
    arrays = [model.arrays[key] for key in keys]
    if _DENSE_GROUP.fullmatch(holder) or _PLAIN_EMBEDDING.fullmatch(group):
        return False
    if not _is_padded(arrays[0]) or not all(_is_padded(item) for item in arrays if item.shape):
        return False
    if keys[0] != f"{group}/0":
        return True
    return bool(arrays[-1].shape and (group in model.split or _DISTRIBUTED.fullmatch(group)))


def _matrices(model: Model) -> Iterator[_Matrix]:
    layers = model.layers
    declared = {
        str(item.get("name"))
        for item in objects_in(model.config)
        if {"input_dim", "output_dim", "embeddings_initializer"} <= item.keys()
    }
    first = {keys[0]: group for group, keys in layers.items()}
    for key, array in model.arrays.items():
        if key in first:
            yield from _of_layer(model, first[key], layers[first[key]], declared)
        elif _LEGACY_TABLE.fullmatch(key) and is_matrix(array):
            yield _Matrix(key, _legacy_name(key), implied=True, likely=True)
        elif is_matrix(array):
            yield _Matrix(key, key)


def _of_layer(model: Model, group: str, keys: list[str], declared: set[str]) -> Iterator[_Matrix]:
    holder, array = _holder(group), model.arrays[keys[0]]
    name = model.name_of(group) or holder or keys[0]
    alone = len(keys) == 1 and not _DENSE_GROUP.fullmatch(holder)
    says_so = name in declared or "embed" in f"{holder} {name}".lower()
    if is_matrix(array):
        yield _Matrix(keys[0], name if alone else keys[0], implied=alone and says_so, likely=alone)
    elif says_so and _is_quantized(array) and not _DENSE_GROUP.fullmatch(holder):
        log.warning(f"{model.path}: left out the layer {name!r}, which is quantized")


def _is_quantized(array: StoredArray) -> bool:
    return len(array.shape) == 2 and array.dtype.kind in "iu"


def _legacy_name(key: str) -> str:
    """The key is `<top layer>/<scopes>/embeddings`. TensorFlow numbers a scope that it reuses."""
    groups = key.removeprefix("model_weights/").split("/")[:-1] or [key]
    top, scope = groups[0], groups[-1]
    return top if re.fullmatch(rf"{re.escape(top)}_[0-9]+", scope) else scope


def _named(found: list[_Matrix], wanted: Sequence[str]) -> list[_Matrix]:
    """A matrix goes by its key if it was asked for so, or if its name is not its alone."""
    counts = Counter(item.name for item in found)
    return [
        replace(item, name=item.key) if item.key in wanted or counts[item.name] > 1 else item
        for item in found
    ]
