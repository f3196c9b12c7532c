"""Tables under the optimizers that TensorFlow's trainers have."""

from collections.abc import Mapping

from embtool.engine.source import SourceTable
from embtool.errors import listed, log
from embtool.formats.checkpoints.equivalents import equivalence_to, with_full_slots
from embtool.formats.checkpoints.tensorflow import flavours
from embtool.formats.checkpoints.tensorflow.names import SLOT_NAMINGS, V1, V3
from embtool.formats.checkpoints.tensorflow.origin import Origin
from embtool.formats.checkpoints.trainers import (
    PLAIN,
    UNCLIPPED,
    differing,
    in_force,
)
from embtool.tables.table import Optimizer, Setting, Table

_IN_V1 = {"sgd", *(item.optimizer for item in SLOT_NAMINGS)}
_IN_TPU_EMBEDDING = {"sgd", "adagrad", "adagrad_momentum", "adam", "ftrl"}
# Settings that TensorFlow's rules for tables lack, with the values that they always use.
_FIXED: Mapping[str, Mapping[str, Setting]] = {
    "adagrad": {"epsilon": 0.0, "update_slots": True},
    "rmsprop": {"epsilon_inside_sqrt": True},
    "centered_rmsprop": {"epsilon_inside_sqrt": True},
    "adam": {"bias_correction": "none"},
}
_CPU_ADAM: Mapping[str, Setting] = {"bias_correction": "step_size", "sum_inside_sqrt": False}
# Settings that a trainer has, but that are easily forgotten, as no key hints at them.
_OFF: Mapping[str, Setting] = {
    **PLAIN,
    "use_nesterov": False,
    "multiply_linear_by_lr": False,
    "l2_shrinkage": 0.0,
}


def for_tensorflow(table: SourceTable, flavour: str, is_inherited: bool = False) -> SourceTable:
    """The table with slots as TensorFlow means them. Warns of whatever would train otherwise."""
    table = with_full_slots(table, "TensorFlow")
    spec, optimizer, origin = table.spec, table.spec.optimizer, Origin.of(table.spec)
    if optimizer is None:
        return table
    what, settings = f"table {spec.name!r}", in_force(optimizer)
    # A table that is back from a SparseCore trainer, in the place of one that had RMSProp.
    is_back = is_inherited and origin.optimizer == "rmsprop" and optimizer.name != "rmsprop"
    if is_back and (way := equivalence_to(table, Optimizer("rmsprop"))):
        log.warning(f"{what}: its {optimizer.name} is written as the checkpoint's own rmsprop")
        return for_tensorflow(way.applied(table), flavour)
    offered = _IN_V1 if flavour == V1 else _IN_TPU_EMBEDDING
    if optimizer.name not in {*offered, origin.optimizer}:
        log.warning(
            f"{what}: TensorFlow has no {optimizer.name} for {flavour} tables, so its slots go "
            f"under their own names: {listed(spec.slots) or 'none'}"
        )
        return table
    # An optimizer object has options that TPUEmbedding's rules lack.
    is_own = origin.under_optimizer and origin.optimizer == optimizer.name
    fixed = {} if is_own else _fixed(spec, optimizer, flavour)
    if lost := differing(settings, fixed):
        log.warning(f"{what}: TensorFlow's {optimizer.name} will train without {lost}")
    known = {"lazy"} if is_own else fixed  # An optimizer object has no such option.
    if unsaved := differing(settings, {key: off for key, off in _OFF.items() if key not in known}):
        log.warning(f"{what}: a checkpoint does not record {unsaved}: set the same in the trainer")
    if settings.get("momentum") and (way := equivalence_to(table, Optimizer(optimizer.name))):
        # Left as it is, the buffer would move the weights 1/lr times too far.
        table = way.applied(table)
        log.warning(
            f"{what}: TensorFlow has no lr_inside_momentum=false, so mom is multiplied by "
            f"lr={settings['lr']}, which takes the same steps at a constant learning rate"
        )
    return table


def _fixed(table: Table, optimizer: Optimizer, flavour: str) -> Mapping[str, Setting]:
    fixed = _FIXED.get(optimizer.name, {})
    if flavour == V3:
        return {**fixed, **UNCLIPPED, "weight_decay": 0.0}
    if optimizer.name != "adam":
        return {**fixed, "lazy": True}
    on_cpu = flavours.keys_of(table).get("momenta", "").endswith("/Adam")
    return _CPU_ADAM if on_cpu else fixed
