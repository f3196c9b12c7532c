"""The state of `torch.optim` and of TorchRec's fused optimizers, as rules and slots."""

from collections.abc import Mapping

from embtool.containers.pickles import Value
from embtool.tables.bounds import EXACT_FLOATS
from embtool.tables.table import Optimizer, Setting

Group = Mapping[str, Value]  # One of `param_groups`.
# For each rule, the slot that each state is. Of those that a table has all states for, the first.
_PLAIN = (
    ("adam", {"exp_avg": "momenta", "exp_avg_sq": "velocities"}),
    ("adagrad", {"sum": "accumulators"}),
    ("adadelta", {"square_avg": "accumulators", "acc_delta": "updates"}),
    ("centered_rmsprop", {"square_avg": "ms", "momentum_buffer": "mom", "grad_avg": "mg"}),
    ("centered_rmsprop", {"square_avg": "ms", "grad_avg": "mg"}),
    ("rmsprop", {"square_avg": "ms", "momentum_buffer": "mom"}),
    ("rmsprop", {"square_avg": "ms"}),
    ("momentum", {"momentum_buffer": "momenta"}),
)
_FUSED = (
    ("adam", {"momentum1": "momenta", "exp_avg_sq": "velocities"}),
    ("adam", {"momentum1": "momenta", "momentum2": "velocities"}),
    ("adagrad", {"momentum1": "accumulators"}),
)
_ROW_WISE = {"adagrad": "rowwise_adagrad", "adam": "partial_rowwise_adam"}
_RMSPROP: Mapping[str, Setting] = {
    "initial_ms": 0.0,
    "epsilon_inside_sqrt": False,
    "lr_inside_momentum": False,
}
# What is no option in PyTorch, but part of the rule.
_FIXED: Mapping[str, Mapping[str, Setting]] = {
    "adagrad": {"initial_accumulators": 0.0},
    "rowwise_adagrad": {"initial_accumulators": 0.0},
    "adam": {"bias_correction": "moments"},
    "rmsprop": _RMSPROP,
    "centered_rmsprop": _RMSPROP,
}
_SETTINGS = {
    "lr": "lr",
    "eps": "epsilon",
    "alpha": "rho",
    "rho": "rho",
    "momentum": "momentum",
    "initial_accumulator_value": "initial_accumulators",
}
# With any of these, the steps are not those of embtool's rule. The last two mean NAdam and RAdam.
_UNSUPPORTED = ("amsgrad", "maximize", "lr_decay", "dampening", "momentum_decay", "rectified")


def slot_names(states: Mapping[str, object]) -> tuple[str | None, dict[str, str]]:
    """The rule that has these states, and the slot that each is. Others keep their own names."""
    for rule, slots in (*_PLAIN, *_FUSED):
        if slots.keys() <= states.keys():
            return rule, {**slots, **{state: state for state in states if state not in slots}}
    return None, {state: state for state in states}


def row_wise(rule: str, has_equal_blocks: bool) -> str:
    """The rule that keeps a mean over the row. No rule of embtool's has uneven column blocks."""
    name = _ROW_WISE.get(rule, f"rowwise_{rule}")
    return name if has_equal_blocks else f"{name}_uneven"


def optimizer_for(rule: str, group: Group) -> tuple[Optimizer, list[str]]:
    """The optimizer, and those of its options that embtool's rule lacks.

    If there are any, it has no learning rate, so that no update takes other steps unasked.
    """
    settings = dict(_FIXED.get(rule, {}))
    numbers = {_SETTINGS[name]: value for name, value in group.items() if name in _SETTINGS}
    if isinstance(betas := group.get("betas"), tuple | list):
        numbers |= dict(zip(("beta1", "beta2"), betas, strict=False))
    settings |= {name: float(value) for name, value in numbers.items() if _is_number(value)}
    if rule == "momentum" and group.get("nesterov") is True:
        settings["use_nesterov"] = True
    if rule == "adam" and "betas" in group and "weight_decay" not in group:  # SparseAdam
        settings["bias_correction"] = "step_size"
    elif "weight_decay" in group and "adagrad" not in rule:  # These step rows without a gradient.
        settings["lazy"] = False
    is_radam = "decoupled_weight_decay" in group and not {"amsgrad", "momentum_decay"} & {*group}
    options = {**group, "rectified": is_radam}
    lacking = [name for name in _UNSUPPORTED if options.get(name)]
    if decay := group.get("weight_decay"):
        if group.get("decoupled_weight_decay") is True and _is_number(decay):
            settings |= {"weight_decay": float(decay), "multiply_weight_decay_by_lr": True}
        else:
            lacking.append("weight_decay")
    if lacking:
        settings.pop("lr", None)
    return Optimizer(rule, settings), lacking


def unrecorded(optimizer: Optimizer | None, *, has_step: bool) -> list[str]:
    """What a step needs besides `lr`, where embtool's default would not be the trainer's."""
    if optimizer and optimizer.name == "adagrad" and "epsilon" not in optimizer.settings:
        return ["epsilon"]
    return ["step"] if optimizer and optimizer.name.endswith("adam") and not has_step else []


def _is_number(value: Value) -> bool:
    return type(value) in (int, float) and abs(value) < EXACT_FLOATS
