"""The limits in the JSON of `fdo scan` or `fdo limits`, checked against a layout."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

from embtool.containers.detect import open_container
from embtool.containers.kinds import JSON_TEXT, WAYS_OUT, Kind
from embtool.containers.text import parse_json, preview, whole_text
from embtool.errors import BadInput, listed
from embtool.fdo.limits.advice import ESTIMATED
from embtool.fdo.statistics.stored import same_stacking
from embtool.layout.layout import Layout, Limits, Stack
from embtool.layout.slices import Slice
from embtool.layout.topology import parse_topology
from embtool.storage.inputs import PathLike
from embtool.tables.bounds import INT32_MAX

T = TypeVar("T")


class GivenLimits(NamedTuple):
    """The name of a file of limits, and its list of them."""

    name: str
    records: Sequence[object]


class Sizes(NamedTuple):
    """What a scan found of a stack besides its limits. A file written by hand may have none."""

    buffer_size: int | None = None
    samples: int | None = None
    minibatching: bool = False


def read_limits(path: PathLike) -> GivenLimits:
    with open_container(path) as file:
        if file.kind is Kind.NOTHING or file.kind in WAYS_OUT:
            raise file.refusal("JSON")
        is_json = file.kind in JSON_TEXT or preview(file.head).lstrip().startswith("{")
        found = parse_json(whole_text(file.stream), file.name) if is_json else None
    if isinstance(found, dict) and isinstance(error := found.get("error"), dict):
        cause = error.get("message")
        raise BadInput(f"{file.name} holds no limits, since the command before failed: {cause}")
    if not isinstance(found, dict) or not isinstance(limits := found.get("limits"), list):
        raise BadInput(f"{file.name} is not the output of fdo scan --json or fdo limits --json.")
    return GivenLimits(file.name, limits)


def limits_by_stack(
    name: str, records: Sequence[object], layout: Layout, stacks: Sequence[Stack]
) -> dict[tuple[str, ...], Limits]:
    """Return the limits of each stack that has some, by its tables."""
    entries = _entries_for(name, records, layout)
    found = {}
    for stack in stacks:
        fitting = {item.limits for item in entries if item.limits and _is_for(item, stack, layout)}
        if len(fitting) > 1:
            raise BadInput(f"{name} has several limits for stack {stack.name!r}. Keep one.")
        if fitting:
            found[stack.tables] = fitting.pop()
    uncovered = {table for stack in stacks if stack.tables not in found for table in stack.tables}
    strays = [
        entry.name
        for entry in entries
        if not any(_is_for(entry, stack, layout) for stack in stacks)
        and (not entry.tables or uncovered.intersection(entry.tables))
    ]
    if strays or not found:
        raise BadInput(
            f"{name} was measured for another stacking, with "
            f"{listed(strays or [entry.name for entry in entries])}, but the stacks here are "
            f"{listed(stack.name for stack in stacks)}. Give both commands the same --stack."
        )
    return found


def slices_in(given: GivenLimits) -> list[Slice]:
    """The slices and batch sizes that the limits were measured for."""
    return list(dict.fromkeys(on for on, _ in _entries(*given)))


def sizes_for(given: GivenLimits, layout: Layout, stacks: Sequence[Stack]) -> list[Sizes]:
    here = [
        (entry, _sizes(record, given.name))
        for record, (on, entry) in zip(given.records, _entries(*given), strict=True)
        if isinstance(record, dict) and on.holds_for(layout)
    ]
    return [
        next((sizes for entry, sizes in here if _is_for(entry, stack, layout)), Sizes())
        for stack in stacks
    ]


def _sizes(record: Mapping[str, object], where: str) -> Sizes:
    buffer_size, samples = (
        None if record.get(key) is None else _count(record, key, where)
        for key in ("suggested_coo_buffer_size_per_device", "samples")
    )
    return Sizes(buffer_size, samples, record.get("needs_minibatching") is True)


def _is_for(entry: Stack, stack: Stack, layout: Layout) -> bool:
    """An entry that lists no tables, as in a file written by hand, is matched by its name."""
    if not entry.tables:
        return entry.name == stack.name
    return same_stacking(entry.tables, entry.rotations, stack, layout.shards)


def _entries_for(name: str, records: Sequence[object], layout: Layout) -> list[Stack]:
    """Return the file's stacks, with their limits, for the layout's slice and batch size."""
    entries, size = _entries(name, records), layout.batch_size
    sizes = list(dict.fromkeys(on.batch_size for on, _ in entries if on.is_on(layout)))
    if not sizes:
        slices = dict.fromkeys(on.name for on, _ in entries)
        raise BadInput(
            f"{name} was measured for {listed(slices) or 'nothing'}, not for the topology "
            f"{layout.topology or layout}. Run fdo scan with that --topology."
        )
    if size is None and len(sizes) > 1:
        raise BadInput(f"{name} has the batch sizes {listed(sizes)}. Choose with --batch-size.")
    if size is not None and size not in sizes:
        raise BadInput(
            f"{name} was measured for batch size {listed(size or 'unknown' for size in sizes)}, "
            f"not {size}. Give both commands the same --batch-size."
        )
    return [stack for on, stack in entries if on.holds_for(layout)]


def _entries(name: str, records: Sequence[object]) -> list[tuple[Slice, Stack]]:
    return [_entry(record, f"{name}, limit {n}") for n, record in enumerate(records, 1)]


def _entry(record: object, where: str) -> tuple[Slice, Stack]:
    if not isinstance(record, dict) or not isinstance(record.get("stack"), str):
        raise BadInput(f"{where}: expected an object that names its stack.")
    named = record.get("topology")
    topology = None if named is None else parse_topology(str(named))
    if topology is None and "shards" not in record:
        raise BadInput(f"{where}: it names no topology.")
    limits = Limits(
        _count(record, "max_ids_per_partition", where),
        _count(record, "max_unique_ids_per_partition", where),
        topology.sparsecores if topology else _count(record, "shards", where),
        None if record.get("batch_size") is None else _count(record, "batch_size", where),
        estimated=record.get("basis") == ESTIMATED,
    )
    tables, rotations = _list(record, "tables", str, where), _list(record, "rotations", int, where)
    measured_on = Slice(topology.name if topology else None, limits.shards, None, limits.batch_size)
    return measured_on, Stack(record["stack"], tables, rotations, limits)


def _count(record: Mapping[str, object], key: str, where: str) -> int:
    if type(value := record.get(key)) is not int or not 1 <= value <= INT32_MAX:
        raise BadInput(
            f"{where}: {key} must be an integer from 1 to {INT32_MAX}, not {value!r:.40}."
        )
    return value


def _list(record: Mapping[str, object], key: str, kind: type[T], where: str) -> tuple[T, ...]:
    values = record.get(key, [])
    if not isinstance(values, list) or any(type(value) is not kind for value in values):
        raise BadInput(f"{where}: {key} must be a list of {kind.__name__}.")
    return tuple(values)
