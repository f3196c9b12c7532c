"""Tables on a JAX mesh and back: the counterparts of the Load and Retrieve ops."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from embtool.engine.run import DEFAULT_RUN, Run
from embtool.engine.source import Source, SourceTable, by_name
from embtool.errors import BadInput, listed
from embtool.formats.checkpoints.tpu_slots import stack_arrays
from embtool.layout.layout import Layout
from embtool.layout.stacking import pad_stack
from embtool.layout.target import KEEP_LAYOUT, adopt_stacks
from embtool.ops.move.add_tables import MovedTables, layout_summary
from embtool.ops.move.mesh.layouts import layout_on
from embtool.ops.move.relayout import at_batch_size
from embtool.ops.read.matching import hash_of_keys
from embtool.ops.settings import check_table_ids, with_table_settings
from embtool.ops.shorthands import PickLike, TargetLike, as_pick, as_target
from embtool.ops.sources import ALL, open_source, set_to_change
from embtool.reprs import brief_repr
from embtool.storage.inputs import PathLike
from embtool.tables.table import Table
from embtool.tableset import Commit, Draft

if TYPE_CHECKING:
    import jax

StackArrays = Mapping[str, Mapping[str, "jax.Array"]]


@dataclass(frozen=True)
class MeshTables:
    """Tables on devices.

    arrays: by stack, then `parameters` and each slot, a `jax.Array` `[padded rows, padded dim]`.
        After a dry run, a `jax.ShapeDtypeStruct`.
    layout, tables: where each table's rows lie in them, and what the tables are.
    key_hashes: for each table with keys, a hash of them in id order.
    """

    arrays: StackArrays
    layout: Layout
    tables: Mapping[str, Table]
    key_hashes: Mapping[str, str] = field(default_factory=dict)

    __repr__ = brief_repr


def to_mesh(
    source: PathLike,
    mesh: "jax.sharding.Mesh",
    *,
    pick: PickLike = ALL,
    target: TargetLike = KEEP_LAYOUT,
    run: Run = DEFAULT_RUN,
) -> MeshTables:
    """Put tables and their slots on `mesh`, padded and stacked as jax-tpu-embedding expects.

    Each process reads only the rows of its own devices. On TPUs the mesh says how many shards
    there are; elsewhere `target` does, or else the source's own SparseCore layout.
    """
    pick, target = as_pick(pick), as_target(target)
    from embtool.ops.move.mesh.placing import place_stack

    run.warn_of_guards("placing tables on a mesh")
    opened = open_source(source, pick)
    layout = layout_on(mesh, opened, target)
    stacks = layout.stacks_of(opened.tables)
    if len({stack.name for stack in stacks}) < len(stacks):
        raise BadInput(f"{opened.name}: two stacks have one name. Rename a table with Pick.")
    arrays = {stack.name: place_stack(stack, opened, layout, mesh, run) for stack in stacks}
    tables = at_batch_size(opened, layout.batch_size).specs
    hashes = {name: hash_of_keys(table.keys) for name, table in opened.tables.items() if table.keys}
    return MeshTables(arrays, layout, tables, hashes)


def from_mesh(
    path: PathLike,
    arrays: StackArrays,
    *,
    like: MeshTables,
    step: int | None = None,
    run: Run = DEFAULT_RUN,
) -> Commit[MovedTables]:
    """Commit `arrays`, which lie as `like.arrays` do, to the set at `path`, making it if need be.

    Any stack may be left out. `step` becomes the tables' step count. With several processes,
    all call this and each writes the rows of its own devices; the set then takes their layout.
    """
    from embtool.ops.move.mesh.retrieving import group_holding, stack_readers

    table_set, tables = set_to_change(path), []
    stacks = {stack.name: stack for stack in like.layout.stacks_of(like.tables)}
    if not arrays or not arrays.keys() <= stacks.keys():
        raise BadInput(f"arrays must be keyed by stack: {listed(stacks)}; not [{listed(arrays)}].")
    for name, given in arrays.items():
        padded = pad_stack(stacks[name], like.tables, like.layout.shards)
        wanted = stack_arrays(stacks[name], like.tables, padded)
        readers = stack_readers(name, given, wanted, padded, like.layout, like.tables)
        tables += [SourceTable(like.tables[table], readers[table]) for table in readers]
    every_array = [array for given in arrays.values() for array in given.values()]
    spread = not all(array.is_fully_addressable for array in every_array)
    source = Source("the mesh", "mesh", (), by_name(tables), like.layout)

    def edit(draft: Draft) -> MovedTables:
        checked = _fitted_to_set(draft, source, like.key_hashes, step)
        layout = draft.layout
        if spread or draft.is_new:  # A process can write only the host files whose rows it holds.
            layout = _layout_from_mesh(draft, like.layout, source)
        draft.rewrite([(table.spec, table.copies()) for table in checked], layout)
        return {"tables": list(source.tables), "layout": layout_summary(layout)}

    with group_holding(every_array, like.layout, run.group) as group:
        return table_set.commit(replace(run, group=group), "from_mesh", edit, create=True)


def _fitted_to_set(
    draft: Draft, source: Source, key_hashes: Mapping[str, str], step: int | None
) -> list[SourceTable]:
    """Check that the mesh's tables are still the set's, and give them the set's settings."""
    specs, tables = draft.specs, []
    for name, table in source.tables.items():
        spec = specs.get(name, table.spec)  # The set's settings may be newer than the mesh's.
        if (spec.rows, dict(spec.arrays)) != (table.spec.rows, dict(table.spec.arrays)):
            raise BadInput(
                f"{draft.root}: table {name!r} has another shape or other slots than the mesh's. "
                "Commit to a new set."
            )
        keys = draft.table(name).keys if name in specs and name in key_hashes else None
        if keys and hash_of_keys(keys) != key_hashes[name]:
            raise BadInput(
                f"{draft.root}: table {name!r} has other keys than the rows on the mesh, as after "
                "a remap. Commit to a new set, or roll this one back."
            )
        tables.append(with_table_settings(replace(table, spec=spec), {"step": step}))
    after = specs | {table.spec.name: table.spec for table in tables}
    check_table_ids(after.values(), draft.root)
    return tables


def _layout_from_mesh(draft: Draft, on_mesh: Layout, source: Source) -> Layout:
    """Take the mesh's layout, and add the stacks of the set's other tables."""
    stacked = {table for stack in on_mesh.stacks for table in stack.tables}
    others = [name for name in draft.specs if name not in stacked and name not in source.tables]
    present = {*draft.specs, *source.tables}
    layout = on_mesh.keeping({name: name for name in stacked & present})
    return adopt_stacks(layout, draft.layout.keeping({name: name for name in others}))
