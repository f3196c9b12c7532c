"""What a table loses on its way into a trainer's checkpoint. Nothing is lost silently."""

from collections.abc import Mapping

from embtool.engine.source import Source
from embtool.errors import listed, log
from embtool.tables.table import Optimizer, Setting

# The settings that every optimizer has, each with the value that switches it off.
UNCLIPPED: Mapping[str, Setting] = {
    f"clip_{what}_{end}": "none" for what in ("gradient", "weight") for end in ("min", "max")
}
PLAIN: Mapping[str, Setting] = {**UNCLIPPED, "weight_decay": 0.0, "lazy": True}


def differing(settings: Mapping[str, Setting], fixed: Mapping[str, Setting]) -> str:
    """The settings that differ from the `fixed` ones, as `--set` spells them."""
    other = (key for key, value in fixed.items() if settings.get(key, value) != value)
    return listed((f"{key}={str(settings[key]).lower()}" for key in other), len(fixed))


def in_force(optimizer: Optimizer) -> dict[str, Setting]:
    """The settings, with those of embtool's defaults that a trainer may not share."""
    defaults: dict[str, dict[str, Setting]] = {
        "adam": {"bias_correction": "step_size"},
        "adagrad_momentum": {"momentum": 0.0, "initial_accumulators": 0.0},
    }
    return {**defaults.get(optimizer.name, {}), **optimizer.settings}


def warn_of_foreign_extras(source: Source, format: str) -> None:
    if source.extras and not source.extras_of(format):
        log.warning(
            f"only the tables go from {source.extras[0].format} to {format}: any dense weights "
            f"and other variables of {source.name} are left out"
        )
