"""The limits in the JSON of `fdo scan` or `fdo limits`, checked against a layout."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from embtool.core.errors import BadInput, listed
from embtool.core.layout import Layout, Limits, Stack
from embtool.core.limits import MAX_HEADER_BYTES
from embtool.core.topology import parse_topology
from embtool.fdo.advice import ESTIMATED
from embtool.fdo.stored import same_stacking
from embtool.storage.inputs import open_input

_MOST = 2**31 - 1


@dataclass(frozen=True)
class _Entry:
    """Without `tables`, as in a file written by hand, the stack's name must do."""

    topology: str | None
    stack: str
    tables: tuple[str, ...]
    rotations: tuple[int, ...]
    limits: Limits

    def is_on(self, layout: Layout) -> bool:
        same_name = not (self.topology and layout.topology) or self.topology == layout.topology
        return same_name and self.limits.shards == layout.shards

    def is_for(self, stack: Stack) -> bool:
        if not self.tables:
            return self.stack == stack.name
        return same_stacking(self.tables, self.rotations, stack, self.limits.shards)

    def concerns(self, stack: Stack) -> bool:
        return not set(stack.tables).isdisjoint(self.tables or [self.stack])


def read_limits(path: Path) -> tuple[str, Any]:
    """The file's name and its list of limits."""
    with open_input(path) as stream:
        data = stream.buffered().read(MAX_HEADER_BYTES)
    try:
        found = json.loads(data)
    except (ValueError, RecursionError):
        found = None
    if isinstance(found, dict) and isinstance(found.get("error"), dict):
        cause = found["error"].get("message")
        raise BadInput(f"{stream.name} holds no limits, since the command before failed: {cause}")
    if not isinstance(found, dict) or not isinstance(found.get("limits"), list):
        raise BadInput(f"{stream.name} is not the output of fdo scan --json or fdo limits --json.")
    return stream.name, found["limits"]


def limits_by_stack(
    name: str, records: Sequence[Any], layout: Layout, stacks: Sequence[Stack]
) -> dict[tuple[str, ...], Limits]:
    """The limits of each stack that has some, by its tables."""
    entries = _for_batch_size(name, _on_slice(name, records, layout), layout.batch_size)
    found = {}
    for stack in stacks:
        if fitting := [entry for entry in entries if entry.is_for(stack)]:
            if len({entry.limits for entry in fitting}) > 1:
                raise BadInput(f"{name} has several limits for stack {stack.name!r}. Keep one.")
            found[stack.tables] = fitting[0].limits
    strays = [
        entry.stack
        for entry in entries
        if not any(map(entry.is_for, stacks))
        and (not entry.tables or any(entry.concerns(s) for s in stacks if s.tables not in found))
    ]
    if strays or not found:
        raise BadInput(
            f"{name} was measured for another stacking, with "
            f"{listed(strays or [entry.stack for entry in entries])}, but the stacks here are "
            f"{listed(stack.name for stack in stacks)}. Give both commands the same --stack."
        )
    return found


def _on_slice(name: str, records: Sequence[Any], layout: Layout) -> list[_Entry]:
    entries = [_entry(record, f"{name}, limit {n}") for n, record in enumerate(records, 1)]
    if chosen := [entry for entry in entries if entry.is_on(layout)]:
        return chosen
    slices = {entry.topology or f"{entry.limits.shards} SparseCores": None for entry in entries}
    raise BadInput(
        f"{name} was measured for {listed(slices) or 'nothing'}, not for the topology "
        f"{layout.topology or layout}. Run fdo scan with that --topology."
    )


def _for_batch_size(name: str, entries: Sequence[_Entry], size: int | None) -> list[_Entry]:
    sizes = list(dict.fromkeys(entry.limits.batch_size for entry in entries))
    if size is None and len(sizes) > 1:
        raise BadInput(f"{name} has the batch sizes {listed(sizes)}. Choose with --batch-size.")
    if size is not None and size not in sizes:
        raise BadInput(
            f"{name} was measured for batch size {listed(size or 'unknown' for size in sizes)}, "
            f"not {size}. Give both commands the same --batch-size."
        )
    return [entry for entry in entries if size in (None, entry.limits.batch_size)]


def _entry(record: Any, where: str) -> _Entry:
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
    return _Entry(topology.name if topology else None, record["stack"], tables, rotations, limits)


def _count(record: Mapping[str, Any], key: str, where: str) -> int:
    if type(value := record.get(key)) is not int or not 1 <= value <= _MOST:
        raise BadInput(f"{where}: {key} must be an integer from 1 to {_MOST}, not {value!r:.40}.")
    return value


def _list(record: Mapping[str, Any], key: str, kind: type, where: str) -> tuple[Any, ...]:
    values = record.get(key, [])
    if not isinstance(values, list) or any(type(value) is not kind for value in values):
        raise BadInput(f"{where}: {key} must be a list of {kind.__name__}.")
    return tuple(values)
