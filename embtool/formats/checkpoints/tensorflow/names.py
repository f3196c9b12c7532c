"""How TensorFlow names the slots of a table, and spells keys in an object checkpoint."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from embtool.tables.table import Optimizer, Setting, Table

FORMAT_NAME = "tf"
V1, V2, V3 = "v1", "v2", "v3"
VALUE = "/.ATTRIBUTES/VARIABLE_VALUE"
OPTIMIZER_SLOT = "/.OPTIMIZER_SLOT/"
GRAPH_KEY = "_CHECKPOINTABLE_OBJECT_GRAPH"
LAYOUTS_NAME = "_sparse_core_table_layouts"


@dataclass(frozen=True)
class SlotNaming:
    """An optimizer's slots, each with the suffix of its key in a v1 checkpoint.

    settings: where the optimizer that writes these keys differs from embtool's defaults.
    only_tables: no optimizer of dense weights writes such keys.
    """

    optimizer: str
    suffixes: Mapping[str, str]
    settings: Mapping[str, Setting] = field(default_factory=dict)
    only_tables: bool = False


_TPU_ADAM: dict[str, Setting] = {
    "bias_correction": "none",
    "sum_inside_sqrt": True,
    "epsilon": 1e-7,
}
# TPUEstimator's naming comes before that of `tf.compat.v1.train`.
SLOT_NAMINGS = (
    SlotNaming("momentum", {"momenta": "Momentum"}),
    SlotNaming("adagrad", {"accumulators": "Adagrad"}),
    SlotNaming("proximal_adagrad", {"accumulators": "ProximalAdagrad"}),
    SlotNaming(
        "adagrad_momentum",
        {"accumulators": "AdagradMomentum/Accumulator", "momenta": "AdagradMomentum/Momentum"},
        only_tables=True,
    ),
    SlotNaming(
        "rmsprop", {"ms": "RMSProp/ms", "mom": "RMSProp/mom"}, {"initial_ms": 0.0}, only_tables=True
    ),
    SlotNaming("rmsprop", {"ms": "RMSProp", "mom": "RMSProp_1"}),
    SlotNaming("centered_rmsprop", {"ms": "RMSProp", "mom": "RMSProp_2", "mg": "RMSProp_1"}),
    SlotNaming("adam", {"momenta": "Adam/m", "velocities": "Adam/v"}, _TPU_ADAM, only_tables=True),
    SlotNaming("adam", {"momenta": "Adam", "velocities": "Adam_1"}),
    SlotNaming("ftrl", {"accumulators": "Ftrl", "linears": "Ftrl_1"}),
    SlotNaming("adadelta", {"accumulators": "Adadelta", "updates": "Adadelta_1"}),
    SlotNaming("ProximalYogi", {"v": "ProximalYogi", "m": "ProximalYogi_1"}, only_tables=True),
)


def naming_of(suffixes: Collection[str]) -> SlotNaming | None:
    """The naming that explains most of these suffixes, and lacks the fewest."""

    def fit(naming: SlotNaming) -> tuple[int, int]:
        present = sum(suffix in suffixes for suffix in naming.suffixes.values())
        return present, present - len(naming.suffixes)

    best = max(SLOT_NAMINGS, key=fit)
    return best if fit(best)[0] else None


def optimizer_for(slots: Collection[str]) -> Optimizer | None:
    """The TPU optimizer that has exactly these slots."""
    fitting = (item for item in SLOT_NAMINGS if set(item.suffixes) == set(slots))
    return next((Optimizer(item.optimizer, dict(item.settings)) for item in fitting), None)


def estimator_suffixes(table: Table) -> dict[str, str]:
    """TPUEstimator's suffix for each slot. One that it does not know goes by its own name."""
    optimizer = table.optimizer or optimizer_for(table.slots)
    known = (
        item.suffixes for item in SLOT_NAMINGS if optimizer and item.optimizer == optimizer.name
    )
    suffixes: Mapping[str, str] = next(known, {})
    return {slot: suffixes.get(slot, slot) for slot in table.slots}


def escape(name: str) -> str:
    return name.replace(".", "..").replace("/", ".S")


def unescape(part: str) -> str:
    return re.sub(r"\.([.S])", lambda match: "/" if match[1] == "S" else ".", part)


def object_key(owner: str, name: str) -> str:
    """The key of the variable `name` of the object at the path `owner`."""
    prefix = f"{owner}/" if owner else ""
    return prefix + escape(name) + VALUE


def split_object_key(key: str) -> tuple[str, str]:
    owner, _, last = key.removesuffix(VALUE).rpartition("/")
    return owner, unescape(last)
