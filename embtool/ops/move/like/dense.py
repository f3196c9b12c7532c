"""`--dense source`: a template's carried arrays, with a source's values."""

from dataclasses import replace

from embtool.engine.source import CarriedArray, Source
from embtool.errors import BadInput, listed, log
from embtool.formats.interface import Format
from embtool.ops.carried import carried_arrays
from embtool.ops.move.dtypes import cast_rows
from embtool.ops.move.like.details import DenseArrays
from embtool.tables.dtypes import FLOATS, dtype_named


def with_dense_of(source: Source, template: Source, format: Format) -> tuple[Source, DenseArrays]:
    """Replace each carried array that the source has under the same key and in the same shape."""
    extras = template.extras_of(format.name)
    if not (extras and format.with_carried):
        raise BadInput(
            f"{format.name}'s other arrays cannot be replaced. Leave out --dense source."
        )
    offered, own = carried_arrays(source), carried_arrays(template)
    found = {key: _in_place_of(own[key], offered[key], key) for key in own if key in offered}
    copied = {key: array for key, array in found.items() if array}
    if missed := [key for key in own if key not in copied and own[key].values]:
        log.warning(
            f"{source.name} has no array of the same name, shape and kind as {listed(missed)}, "
            "so the template's values stay there"
        )
    if not own:
        log.warning(f"{template.name} has no carried arrays for --dense source to replace")
    filled = replace(template, extras=(format.with_carried(extras, copied) if copied else extras,))
    now = carried_arrays(filled)
    taken = {key for key, array in copied.items() if not _is_counter_kept(now[key], array)}
    return filled, {
        "copied": [key for key in own if key in taken],
        "kept": [key for key in own if key not in taken],
    }


def _is_counter_kept(now: CarriedArray, given: CarriedArray) -> bool:
    """A format leaves its step counter alone, and only it knows which scalar that is."""
    if now.shape or now.values is None or given.values is None:
        return False
    return now.values().slice(0, 1).tobytes() != given.values().slice(0, 1).tobytes()


def _in_place_of(own: CarriedArray, given: CarriedArray, key: str) -> CarriedArray | None:
    values = given.values
    if values is None or given.shape != own.shape:
        return None
    if given.dtype == own.dtype:
        return given
    if not {given.dtype, own.dtype} <= {*FLOATS}:
        return None
    dtype, remedy = dtype_named(own.dtype), "Give the trainer a wider dtype."
    return replace(own, values=lambda: cast_rows(values(), dtype, key, remedy))
