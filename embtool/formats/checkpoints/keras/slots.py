"""The variables of a model's optimizers, as the slots of its plain tables."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from embtool.containers.arrays import StoredArray
from embtool.formats.checkpoints.keras.files import Model
from embtool.formats.checkpoints.keras_optimizers import Match, Variable, match_optimizer
from embtool.formats.checkpoints.tables_file import objects_in
from embtool.tables.table import Optimizer

_COMPILED = ("optimizer/vars", "optimizer/inner_optimizer/vars")


@dataclass(frozen=True)
class Training:
    """How a weight is trained. `slots` and `counter` hold keys."""

    slots: Mapping[str, str] = field(default_factory=dict)
    optimizer: Optimizer | None = None
    counter: str | None = None


class Optimizers:
    """A model's optimizers.

    copies: a `LossScaleOptimizer` saves the variables of the one inside it a second time.
    counters: the keys of the variables that count steps.
    """

    def __init__(self, model: Model) -> None:
        groups = {
            group: keys
            for group, keys in model.layers.items()
            # A lone shard lacks weights that may own the state.
            if model.form and "opt" in group.lower() and _is_whole_number(model.arrays[keys[0]])
        }
        state = {key for keys in groups.values() for key in keys}
        weights = {key: array.shape for key, array in model.arrays.items() if key not in state}
        self.copies: dict[str, str] = {}
        self._matches: list[Match] = []
        for group, keys in groups.items():
            inner = groups.get(group.removesuffix("vars") + "inner_optimizer/vars", [])
            last = keys[len(keys) - len(inner) :]
            if inner and _shapes(model, last) == _shapes(model, inner):
                self.copies |= dict(zip(last, inner, strict=True))
            else:
                self._matches.append(_match(model, group, weights))
        self.counters = [match.counter for match in self._matches if match.counter]

    def training(self, key: str) -> Training:
        """Nothing is known of a weight that no optimizer has, or that several have."""
        having = [match for match in self._matches if key in match.slots]
        if len(self._matches) == 1 and self._matches[0].optimizer and not self._matches[0].slots:
            having = self._matches  # Plain SGD has no slots.
        if len(having) != 1:
            return Training()
        return Training(having[0].slots.get(key, {}), having[0].optimizer, having[0].counter)


def _is_whole_number(array: StoredArray) -> bool:
    return not array.shape and array.dtype.kind in "iu"


def _shapes(model: Model, keys: Sequence[str]) -> list[tuple[int, ...]]:
    return [model.arrays[key].shape for key in keys]


def _match(model: Model, group: str, weights: Mapping[str, tuple[int, ...]]) -> Match:
    state = [Variable(key, model.arrays[key].shape) for key in model.layers[group]]
    places: dict[str, int] = {}
    class_name, config = model.name_of(group) or "", None
    if group in _COMPILED:
        by_shape: dict[tuple[int, ...], list[str]] = {}
        for key, shape in weights.items():
            by_shape.setdefault(shape, []).append(key)
        for keys in by_shape.values():
            places |= _places(keys)
        compiled = model.config.get("compile_config") if isinstance(model.config, dict) else None
        for item in objects_in(compiled):
            own = item.get("config")
            if isinstance(own, dict) and own.get("name") == class_name and "learning_rate" in own:
                class_name, config = str(item.get("class_name")), own
                break
    variables = [Variable(key, shape, place=places.get(key)) for key, shape in weights.items()]
    return match_optimizer(state, variables, class_name, config)


def _places(keys: Sequence[str]) -> dict[str, int]:
    """The order of these weights, if their layers are of one class and in one model's list.

    Keras numbers such layers in the order in which it hands their weights to the optimizer.
    """
    steps = [key.split("/") for key in keys]
    for depth in range(0, min(map(len, steps)) - 2, 2):
        if any(own[depth] != "layers" for own in steps):
            break
        names = [own[depth + 1] for own in steps]
        if len(set(names)) == 1:
            continue
        parts = [re.fullmatch(r"(.*?)(?:_([0-9]+))?", name, re.DOTALL) for name in names]
        if len({part[1] for part in parts if part}) == 1:
            return {key: int(part[2] or 0) for key, part in zip(keys, parts, strict=True) if part}
        break
    return {}
