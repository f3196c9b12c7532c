"""What a table loses or is given on its way into a trainer's checkpoint, with a warning of each."""

from collections.abc import Mapping
from dataclasses import dataclass

from embtool.engine.source import Source, SourceTable
from embtool.errors import BadInput, listed, log
from embtool.rows.readers import ConstantRows, RowReader
from embtool.tables.table import Optimizer, RowType, Setting, settings_text

# The settings that every optimizer has, each with the value that switches it off.
UNCLIPPED: Mapping[str, Setting] = {
    f"clip_{what}_{end}": "none" for what in ("gradient", "weight") for end in ("min", "max")
}
PLAIN: Mapping[str, Setting] = {**UNCLIPPED, "weight_decay": 0.0, "lazy": True}


def differing(settings: Mapping[str, Setting], fixed: Mapping[str, Setting]) -> str:
    """The settings that differ from the `fixed` ones, as `--set` spells them."""
    other = (key for key, value in fixed.items() if settings.get(key, value) != value)
    return listed((settings_text({key: settings[key]}) for key in other), len(fixed))


def in_force(optimizer: Optimizer) -> dict[str, Setting]:
    """The settings, with those of embtool's defaults that a trainer may not share."""
    defaults: dict[str, dict[str, Setting]] = {
        "adam": {"bias_correction": "step_size"},
        "adagrad_momentum": {"momentum": 0.0, "initial_accumulators": 0.0},
    }
    return {**defaults.get(optimizer.name, {}), **optimizer.settings}


def with_momentum_buffer(readers: Mapping[str, RowReader]) -> dict[str, RowReader]:
    """Without momentum, a trainer's RMSProp saves no `mom`. No step reads it, so zeros will do."""
    if "ms" not in readers or "mom" in readers:
        return dict(readers)
    return {**readers, "mom": ConstantRows(readers["ms"].rows, readers["ms"].row_type, 0)}


@dataclass(frozen=True)
class SavedSlot:
    """An array that a checkpoint has for a table's slot. `row_type` is at the table's new width."""

    key: str
    row_type: RowType


def slots_to_write(
    table: SourceTable, saved: Mapping[str, SavedSlot], optimizer: str | None, first_sum: float
) -> dict[str, RowReader]:
    """Rows for each `saved` slot. One that the table lacks starts as the trainer would start it.

    optimizer: the checkpoint's, if that is known.
    first_sum: what the trainer starts a sum of squares at. Everything else starts at zero.
    """
    spec, what = table.spec, f"table {table.spec.name!r}"
    if spec.optimizer and optimizer not in (None, spec.optimizer.name):
        log.warning(f"{what}: its checkpoint is for {optimizer}, not {spec.optimizer.name}")
    lost = [slot for slot in spec.slots if slot not in saved]
    if "mom" in lost and spec.optimizer and not spec.optimizer.settings.get("momentum"):
        lost.remove("mom")  # Without momentum, no step reads it.
    if lost:
        log.warning(f"{what}: its checkpoint has no place for {listed(lost)}")
    readers: dict[str, RowReader] = {}
    fresh = []
    for slot, place in saved.items():
        if slot not in spec.slots:
            # Adadelta, which alone has `updates`, keeps a mean under the name of a sum.
            value = first_sum if slot == "accumulators" and "updates" not in saved else 0
            readers[slot] = ConstantRows(spec.rows, place.row_type, value)
            fresh.append(f"{place.key} is set to {value:g}")
        elif spec.arrays[slot].shape == place.row_type.shape:
            readers[slot] = table.readers[slot]
        else:
            raise BadInput(
                f"{what}: its slot {slot!r} is not shaped like the checkpoint's {place.key}. "
                "To convert it, use store --like CHECKPOINT."
            )
    if fresh:
        log.warning(f"{what}: the slots that it lacks get initial values: {listed(fresh)}")
    return readers


def warn_of_foreign_extras(source: Source, format: str) -> None:
    if source.extras and not source.extras_of(format):
        log.warning(
            f"only the tables go from {source.extras[0].format} to {format}: any dense weights "
            f"and other variables of {source.name} are left out"
        )
