"""Slots that an optimizer object keeps for a variable, as the object graph records them.

Older optimizers save theirs under the variable's key, after `.OPTIMIZER_SLOT`. Those of Keras 2.11
and later save one list, `_variables`, for all of their weights.
"""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from embtool.formats.checkpoints import keras_optimizers
from embtool.formats.checkpoints.tensorflow.bundle import Variable
from embtool.formats.checkpoints.tensorflow.protos import Proto
from embtool.tables.table import Optimizer


@dataclass(frozen=True)
class OptimizerSlots:
    """What one optimizer keeps.

    slots: the key of each slot, by the key of its weight and then by embtool's name for it.
    rules: the rule for each weight, where embtool has it.
    counter: the key of the variable that counts its steps.
    """

    slots: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    rules: Mapping[str, Optimizer] = field(default_factory=dict)
    counter: str | None = None


# Each rule with embtool's names for its slots. Where other optimizers use the same slot names for
# other things, the pattern finds the optimizer's name in the variable's.
_NAMINGS: Sequence[tuple[str | None, Mapping[str, str], str]] = (
    ("proximal_adagrad", {"accumulator": "accumulators"}, r"/ProximalAdagrad(_[0-9]+)?$"),
    ("adagrad", {"accumulator": "accumulators"}, ""),
    ("adam", {"m": "momenta", "v": "velocities"}, r"(^|/)(Lazy)?AdamW?(_[0-9]+)?(/|$)"),
    ("momentum", {"momentum": "momenta"}, r"/Momentum(_[0-9]+)?$"),
    (None, {"rms": "ms"}, ""),
    ("rmsprop", {"rms": "ms", "momentum": "mom"}, ""),
    ("centered_rmsprop", {"rms": "ms", "momentum": "mom", "mg": "mg"}, ""),
    ("ftrl", {"accum": "accumulators", "linear": "linears"}, ""),
    ("ftrl", {"accumulator": "accumulators", "linear": "linears"}, ""),
    ("adadelta", {"accum": "accumulators", "accum_update": "updates"}, ""),
    ("adadelta", {"accum_grad": "accumulators", "accum_var": "updates"}, ""),
)
SLOT_WORDS = sorted({slot for _, ours, _ in _NAMINGS for slot in ours})


def naming_for(slots: Collection[str], path: str) -> tuple[str | None, Mapping[str, str]]:
    """The rule that has just these slots, with embtool's names for them. `path` is a slot's."""
    for rule, ours, pattern in _NAMINGS:
        if ours.keys() == {*slots} and re.search(pattern, path):
            return rule, ours
    return None, {}


def find_optimizers(nodes: Proto, variables: Mapping[str, Variable]) -> list[OptimizerSlots]:
    """The optimizers in an object graph. Those that have slots come first."""
    saved = {
        number: keras_optimizers.Variable(key, variables[key].shape, attribute.full_name)
        for number, node in enumerate(nodes)
        for attribute in node.attributes
        if (key := attribute.checkpoint_key) in variables
    }
    found = [_with_slot_variables(node, saved) for node in nodes if node.slot_variables]
    found += _with_lists(nodes, saved)
    return sorted(found, key=lambda optimizer: not optimizer.slots)


def _children(node: Proto) -> dict[str, int]:
    return {child.local_name: child.node_id for child in node.children}


def _with_slot_variables(
    node: Proto, saved: Mapping[int, keras_optimizers.Variable]
) -> OptimizerSlots:
    by_weight: dict[str, dict[str, keras_optimizers.Variable]] = {}
    for slot in node.slot_variables:
        if slot.original_variable_node_id in saved and slot.slot_variable_node_id in saved:
            own = by_weight.setdefault(saved[slot.original_variable_node_id].key, {})
            own[slot.slot_name] = saved[slot.slot_variable_node_id]
    slots, rules = {}, {}
    counter = saved.get(_children(node).get("iter", -1))
    for weight, own in by_weight.items():
        rule, ours = naming_for(own, next(iter(own.values())).path)
        if ours:
            slots[weight] = {name: own[theirs].key for theirs, name in ours.items()}
        if rule:
            # Keras's optimizers, which alone count steps, start this average at zero.
            is_zeroed = counter and "ms" in slots[weight]
            rules[weight] = Optimizer(rule, {"initial_ms": 0.0} if is_zeroed else {})
    return OptimizerSlots(slots, rules, counter.key if counter else None)


def _with_lists(
    nodes: Proto, saved: Mapping[int, keras_optimizers.Variable]
) -> Iterator[OptimizerSlots]:
    def items(number: int) -> list[int]:
        children = _children(nodes[number])
        return [children[name] for name in sorted(filter(str.isdecimal, children), key=int)]

    called_so = {_children(node).get("optimizer") for node in nodes}
    for number, node in enumerate(nodes):
        children = _children(node)
        if "_variables" not in children or not ("_iterations" in children or number in called_so):
            continue
        state = dict.fromkeys(items(children["_variables"]))
        is_listed = "_trainable_variables" in children
        if is_listed:
            trained = items(children["_trainable_variables"])
        else:
            trained = [item for item in saved if item not in state]
        # A gap would shift every later slot to the wrong weight.
        if not all(item in saved for item in (*state, *trained)):
            continue
        weights = [
            replace(saved[item], place=place if is_listed else None)
            for place, item in enumerate(trained)
        ]
        match = keras_optimizers.match_optimizer(
            [saved[item] for item in state], weights, all_trained=is_listed
        )
        ruled = match.slots or [weight.key for weight in weights if is_listed]
        rules = dict.fromkeys(ruled, match.optimizer) if match.optimizer else {}
        yield OptimizerSlots(match.slots, rules, match.counter)
