"""Finding the tables among a model's weights, and naming them after their layers."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from embtool.containers.arrays import StoredArray
from embtool.engine.source import SourceTable, by_name
from embtool.errors import BadInput, listed, log
from embtool.formats.arrays.tables import is_matrix
from embtool.formats.checkpoints.keras import sparsecore
from embtool.formats.checkpoints.keras.files import Model, objects_in
from embtool.formats.interface import Hints
from embtool.layout.layout import Layout
from embtool.tables.table import PARAMETERS

_VARIABLE = re.compile(r"((?:.*/)?vars)/([0-9]{1,9})", re.DOTALL)
_LEGACY_TABLE = re.compile(r"(?!optimizer_weights/).+/embeddings(?::[0-9]+)?", re.DOTALL)
# Keras names a layer's group after its class, or after the attribute that holds it.
_DENSE_GROUP = re.compile(r"(?:einsum_)?dense(?:_[0-9]+)?|optimizer")


@dataclass(frozen=True)
class _Matrix:
    """`implied`: an Embedding's table. `likely`: its layer may be one, so it is worth a word."""

    key: str
    name: str
    implied: bool = False
    likely: bool = False


def tables_of(model: Model, hints: Hints) -> tuple[dict[str, SourceTable], Layout | None]:
    layers = _layers(model)
    stacked = {group: keys for group, keys in layers.items() if _is_stacked(model, group, keys)}
    skipped = {key for keys in stacked.values() for key in keys}
    found = [item for item in _matrices(model, layers) if item.key not in skipped]
    found = _named(found, hints.tables)
    layout = None
    tables: list[SourceTable] = []
    if stacked and not (hints.tables and {item.name for item in found}.issuperset(hints.tables)):
        tables, layout = sparsecore.unstack(model, stacked, hints)
    if tables or any(item.implied for item in found):
        found = [item for item in found if item.likely or item.name in hints.tables]
    elif len(found) == 1:
        found = [replace(found[0], implied=True)]
    for item in found:
        table = SourceTable.of(item.name, {PARAMETERS: model.arrays[item.key].rows(1)})
        tables.append(replace(table, implied=item.implied))
    if not tables:
        held = listed(f"{key} {array}" for key, array in model.arrays.items()) or "nothing"
        raise BadInput(f"{model.path} holds no table, which is a 2-D array of floats: {held}.")
    for name, count in Counter(table.spec.name for table in tables).items():
        if count > 1:
            raise BadInput(f"{model.path}: two of its tables are named {name!r}.")
    return by_name(tables), layout


def _layers(model: Model) -> dict[str, list[str]]:
    """The keys of each layer's variables, in order, by their group."""
    layers: dict[str, list[str]] = {}
    matches = filter(None, map(_VARIABLE.fullmatch, model.arrays))
    for match in sorted(matches, key=lambda match: (match[1], int(match[2]))):
        layers.setdefault(match[1], []).append(match[0])
    return layers


def _holder(group: str) -> str:
    return group.removesuffix("vars").rstrip("/").rpartition("/")[2]


def _is_stacked(model: Model, group: str, keys: Sequence[str]) -> bool:
    *stacks, last = (model.arrays[key] for key in keys)
    padded = (is_matrix(item) and item.shape[0] % 8 == item.shape[1] % 8 == 0 for item in stacks)
    counts_steps = not last.shape and not _DENSE_GROUP.fullmatch(_holder(group))
    return bool(stacks) and counts_steps and all(padded)


def _matrices(model: Model, layers: dict[str, list[str]]) -> Iterator[_Matrix]:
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
    name = model.names.get(group) or holder or keys[0]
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
