"""What every optimizer offers around its rule: clipping and decoupled weight decay."""

from collections.abc import Mapping

from embtool.errors import BadInput
from embtool.kernels.rule import Array, Bound, Knob, Number, Rule, Settings, Slots, Switch, math_of
from embtool.tables.table import Setting

COMMON_SETTINGS: Mapping[str, Knob] = {
    "clip_gradient_min": Bound(),
    "clip_gradient_max": Bound(),
    "clip_weight_min": Bound(),
    "clip_weight_max": Bound(),
    "weight_decay": Number(None),
    "multiply_weight_decay_by_lr": Switch(default=False),
    # When false, rows without a gradient take the step too, with a gradient of zero.
    "lazy": Switch(default=True),
}


def full_step(
    rule: Rule, parameters: Array, slots: Slots, gradient: Array, settings: Settings, step: Array
) -> tuple[Array, Slots]:
    """Clip the summed gradient, decay the weights, apply the rule, clip the weights."""
    gradient = _clipped(gradient, settings, "clip_gradient")
    if (decay := settings.get("weight_decay")) is not None:
        decay = decay * settings["lr"] if settings["multiply_weight_decay_by_lr"] else decay
        parameters = parameters - decay * parameters
    parameters, slots = rule.apply(parameters, slots, gradient, settings, step)
    return _clipped(parameters, settings, "clip_weight"), slots


def _clipped(values: Array, settings: Settings, name: str) -> Array:
    low, high = settings.get(f"{name}_min"), settings.get(f"{name}_max")
    return values if low is None and high is None else math_of(values).clip(values, low, high)


def check_bounds(settings: Mapping[str, Setting], table: str) -> None:
    """Refuse a lower clipping bound that is above its upper one."""
    for name in ("clip_gradient", "clip_weight"):
        low, high = settings.get(f"{name}_min"), settings.get(f"{name}_max")
        if isinstance(low, float) and isinstance(high, float) and low > high:
            raise BadInput(f"table {table!r}: {name}_min {low:g} is above {name}_max {high:g}.")
