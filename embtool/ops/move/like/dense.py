"""`--dense source`: a template's carried arrays, with a source's values."""

import re
from dataclasses import replace

from embtool.engine.source import CarriedArray, Source
from embtool.errors import BadInput, listed, log
from embtool.formats.catalog import all_formats
from embtool.formats.interface import Format
from embtool.ops.carried import carried_arrays
from embtool.ops.move.dtypes import cast_rows
from embtool.ops.move.like.details import DenseArrays
from embtool.tables.dtypes import FLOATS, dtype_named
from embtool.tables.table import Table

# A Keras optimizer's variables, and in TensorFlow the weights that it trains, have only numbers.
_NUMBERED = re.compile(r"(.*opt[^/]*/(?:vars|_variables|_trainable_variables))/([0-9]+)", re.I)


def with_dense_of(source: Source, template: Source, format: Format) -> tuple[Source, DenseArrays]:
    """Replace each carried array that the source has under the same key and in the same shape."""
    extras = template.extras_of(format.name)
    if not (extras and format.with_carried):
        raise BadInput(
            f"{format.name}'s other arrays cannot be replaced. Leave out --dense source."
        )
    offered, own = carried_arrays(source), carried_arrays(template)
    unlike = _unlike_lists(source, template)
    shared = [key for key in own if key in offered]
    if shifted := {key for key in shared if _list_of(key) in unlike}:
        log.warning(
            f"{listed(sorted(unlike))} holds arrays by number, and {source.name} has other weights "
            "or another optimizer, so the template's values stay there"
        )
    found = {key: _in_place_of(own[key], offered[key], key) for key in shared if key not in shifted}
    copied = {key: array for key, array in found.items() if array}
    settled = {*copied, *shifted}
    if missed := [key for key in own if key not in settled and own[key].values]:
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


def _list_of(key: str) -> str | None:
    return match[1] if (match := _NUMBERED.fullmatch(key)) else None


def _unlike_lists(source: Source, template: Source) -> set[str]:
    """The numbered lists in which one number may mean different things on the two sides."""
    given, own = _last_numbers(source), _last_numbers(template)
    is_same_optimizer = all(
        _state_of(spec) == _state_of(template.specs[name]) for name, spec in source.specs.items()
    )
    return {
        name
        for name in own.keys() & given.keys()
        if own[name] != given[name] or not (is_same_optimizer or "_trainable_" in name)
    }


def _state_of(table: Table) -> tuple[str | None, set[str]]:
    return table.optimizer.name if table.optimizer else None, {*table.slots}


def _last_numbers(source: Source) -> dict[str, int]:
    keys = list(carried_arrays(source))
    for extras in source.extras:
        if format := all_formats().get(extras.format):
            keys += (key for spec in source.specs.values() for key in format.keys_of(spec))
    last: dict[str, int] = {}
    for match in filter(None, map(_NUMBERED.fullmatch, keys)):
        last[match[1]] = max(int(match[2]), last.get(match[1], 0))
    return last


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
