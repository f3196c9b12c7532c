"""Opening an Orbax checkpoint as a source."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from embtool.engine.source import Source, SourceTable, by_name
from embtool.errors import BadInput, listed, log
from embtool.formats.checkpoints.orbax import stacks, textproto
from embtool.formats.checkpoints.orbax.checkpoint import Checkpoint, Leaf, open_step
from embtool.formats.checkpoints.orbax.chunks import ChunkedRows
from embtool.formats.checkpoints.orbax.extras import FORMAT_NAME, NOTE_FILE, About, pack
from embtool.formats.checkpoints.orbax.folders import outside, parsing
from embtool.formats.checkpoints.orbax.origin import Origin
from embtool.formats.checkpoints.orbax.spec import (
    STACKS,
    Spec,
    feature_ranks,
    parse_spec,
    read_spec_file,
    spec_paths,
)
from embtool.formats.checkpoints.orbax.stacks import Variables
from embtool.formats.checkpoints.orbax.steps import find_step
from embtool.formats.interface import Hints
from embtool.layout.layout import DIV, Layout
from embtool.storage.interface import Key, Location
from embtool.tables.dtypes import is_float
from embtool.tables.table import PARAMETERS, Optimizer

_COUNTERS = (("step",), ("step", "value"), ("global_step",), ("global_step", "value"))


def read(path: Location, hints: Hints) -> Source:
    step = find_step(path, hints.version)
    checkpoint = open_step(step)
    spec, spec_path = _find_spec(checkpoint, hints.spec)
    found = stacks.find_variables(checkpoint, {stack.name for stack in spec.stacks} if spec else ())
    note_path = next((path for path in checkpoint.files if Key(path).name == NOTE_FILE), None)
    counter = _counter(checkpoint)
    steps = (step.number or 0) if counter is None else counter
    with parsing(checkpoint.where):
        note = json.loads(checkpoint.files[note_path].whole()) if note_path else {}
        if spec:
            tables, layout = _stacked_tables(checkpoint, spec, found, hints, note)
            taken = [leaf for variables in found.values() for leaf in variables.leaves]
        elif found:
            raise BadInput(
                f"{checkpoint.where} holds the SparseCore stacks {listed(found)}, but not the "
                "embedding spec that says where their rows lie. Pass it with --spec FILE."
            )
        else:
            (tables, taken), layout = _plain_tables(checkpoint, hints.tables), None
        tables = [_as_noted(table, note.get("tables", {}), steps) for table in tables]
    furthest = max(table.spec.step for table in tables)
    about = About(
        furthest if step.number is None else step.number,
        furthest,
        step.prefix,
        step.digits,
        next(iter(found.values())).node.up(1).to_json() if found else None,
        [leaf.path for leaf in taken],
        spec_path,
        textproto.without(spec.message, STACKS) if spec else {},
    )
    others = outside(checkpoint.files, set(about.taken))
    rest = {name: item for name, item in others.items() if name not in (note_path, spec_path)}
    paths = (path, step.folder) if path.is_folder() else (path,)
    return Source(
        str(path),
        FORMAT_NAME,
        paths,
        by_name(tables),
        layout,
        step.number,
        extras=(pack(about, rest),),
    )


def _find_spec(checkpoint: Checkpoint, given: Location | None) -> tuple[Spec | None, str | None]:
    with parsing(checkpoint.where):
        paths = spec_paths(checkpoint.files)
    if given is not None:
        return read_spec_file(given), paths[0] if len(paths) == 1 else None
    if len(paths) > 1:
        raise BadInput(f"{checkpoint.where} has several specs: {listed(paths)}. Pick with --spec.")
    if not paths:
        return None, None
    where = f"{checkpoint.where}/{paths[0]}"
    with parsing(where):
        text = checkpoint.files[paths[0]].whole().decode("utf-8-sig")
    return parse_spec(text.split("\n"), where), paths[0]


def _counter(checkpoint: Checkpoint) -> int | None:
    for leaf, array in checkpoint.arrays.items():
        if leaf.names in _COUNTERS and not array.shape and array.dtype and array.dtype.kind in "iu":
            return max(0, int(ChunkedRows(array).slice(0, 1)[0]))
    return None


def _stacked_tables(
    checkpoint: Checkpoint, spec: Spec, found: Mapping[str, Variables], hints: Hints, note: Any
) -> tuple[list[SourceTable], Layout]:
    sharded = _is_sharded(checkpoint, spec, found, hints)
    tables, ranks = [], feature_ranks(spec)
    for stack in spec.stacks:
        for members in [stack.members] if sharded else [(member,) for member in stack.members]:
            variables = found[stack.name if sharded else members[0].name]
            wanted = [member for member in members if member.name in hints.tables] or members
            arrays = stacks.open_arrays(variables, sum(item.rows for item in wanted))
            for member in members:
                tables.append(
                    stacks.member_table(
                        member, stack, variables, arrays, sharded, ranks[member.name]
                    )
                )
    tables.sort(key=lambda table: min(ranks[table.spec.name]))  # Auto stacking depends on it.
    layout = stacks.revealed_layout(checkpoint, spec, found)
    if note.get("layout", {}).get("shards") == spec.shards:
        layout = replace(layout, **note["layout"])
    specs = [table.spec for table in tables]
    layout = stacks.with_stacks(layout, spec, specs, note.get("stacks", {}))
    return tables, layout if sharded else Layout(batch_size=layout.batch_size, stacks=layout.stacks)


def _is_sharded(
    checkpoint: Checkpoint, spec: Spec, found: Mapping[str, Variables], hints: Hints
) -> bool:
    """Without a target, the library's converter unshards the tables but keeps the old spec."""
    fault, unstacked = stacks.mismatch(spec, found), stacks.is_unstacked(spec, found)
    said = hints.layout
    if unstacked and said and said.strategy == DIV and said.shards in (None, 1):
        return False
    if fault and not unstacked:
        raise BadInput(f"{checkpoint.where} does not match the spec: {fault}.")
    if fault:
        log.warning(
            f"{checkpoint.where} holds its tables in id order, although its spec has stacks"
        )
    return not fault


def _plain_tables(
    checkpoint: Checkpoint, picked: Sequence[str]
) -> tuple[list[SourceTable], list[Leaf]]:
    """Every matrix of floats, and the leaves of those that are going to be taken."""
    matrices = {
        leaf: array
        for leaf, array in checkpoint.arrays.items()
        if len(array.shape) == 2 and all(array.shape) and array.dtype and is_float(array.dtype)
    }
    if not matrices:
        raise BadInput(f"{checkpoint.where} holds no table, which is a 2-D array of floats.")
    names = {leaf: leaf.name for leaf in matrices}
    if len(set(names.values())) < len(names):
        names = {leaf: leaf.path for leaf in matrices}
    tables = []
    for leaf, array in matrices.items():
        origin = Origin(leaf=leaf).to_json()
        table = SourceTable.of(names[leaf], {PARAMETERS: ChunkedRows(array)}, origin=origin)
        tables.append(replace(table, implied=len(matrices) == 1))
    return tables, [leaf for leaf in matrices if len(matrices) == 1 or names[leaf] in picked]


def _as_noted(table: SourceTable, notes: Mapping[str, Any], steps: int) -> SourceTable:
    """The table with its step, and with the optimizer that the spec could only call CUSTOM."""
    note = notes.get(table.spec.name, {})
    table = table.with_spec(step=int(note.get("step", steps)))
    if "optimizer" not in note:
        return table
    origin, names = Origin.of(table.spec), note["slots"]
    optimizer = Optimizer(str(note["optimizer"]["name"]), dict(note["optimizer"]["settings"]))
    slots = {names.get(slot, slot): keys for slot, keys in origin.slots.items()}
    readers = {names.get(array, array): reader for array, reader in table.readers.items()}
    return table.with_readers(readers).with_spec(
        optimizer=optimizer, origin=replace(origin, slots=slots).to_json()
    )
