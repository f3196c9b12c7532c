"""The arrays among a step's extras: reading them, and giving them other values."""

import functools
import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, replace

from embtool.engine.source import CarriedArray, Extras, Source
from embtool.errors import listed, log
from embtool.formats.byte_rows import json_of
from embtool.formats.checkpoints.counters import counter_at
from embtool.formats.checkpoints.keras import configs
from embtool.formats.checkpoints.orbax import zarr
from embtool.formats.checkpoints.orbax.checkpoint import (
    Leaf,
    is_complete,
    is_counter,
    items_of,
    join,
    outside,
    stores_array,
)
from embtool.formats.checkpoints.orbax.origin import FORMAT_NAME, Origin, pack, unpack
from embtool.formats.checkpoints.orbax.plain import KERAS_CONFIG
from embtool.formats.checkpoints.orbax.stacks import array_leaf
from embtool.formats.checkpoints.orbax.steps import TREE_METADATA, Files
from embtool.formats.checkpoints.orbax.textproto import string
from embtool.formats.checkpoints.orbax.zarr_rows import along_first_axis
from embtool.formats.metadata import parsing
from embtool.rows.readers import MemoryRows, RowReader
from embtool.rows.retyped import RetypedRows
from embtool.storage.blobs import Blob, MemoryBlob
from embtool.tables.dtypes import raw_bytes
from embtool.tables.table import BYTE, Table


def carried(extras: Extras) -> dict[str, CarriedArray]:
    return {
        key: CarriedArray(
            array.shape,
            array.dtype.name if array.dtype else array.stored_dtype,
            functools.partial(along_first_axis, array) if array.readable_dtype else None,
        )
        for key, (_, array) in _arrays(extras).items()
    }


def with_carried(extras: Extras, arrays: Mapping[str, CarriedArray]) -> Extras:
    """The step counter stays, as it must agree with the name of the step's directory."""
    own = _arrays(extras)
    counters = _step_counters(own.values())
    changes = [
        (array, values())
        for key, (leaf, array) in own.items()
        if key in arrays and (values := arrays[key].values) and leaf not in counters
    ]
    return _with_values(extras, changes)


def keys_of(table: Table) -> list[str]:
    origin = Origin.of(table)
    leaves = origin.leaves
    if origin.home:
        stack = origin.home.child(string(origin.stack_spec, "stack_name"))
        leaves = [
            array_leaf(stack, keys, origin.keras_prefix) for keys in (None, *origin.slots.values())
        ]
    return [key for leaf in leaves for key in (leaf.name, leaf.path)]


def at_step(source: Source, step: int) -> Source:
    """The source with this step in its tables, its directory's name and its trainer's counters."""
    source = source.with_tables(table.with_spec(step=step) for table in source.tables.values())
    if (extras := source.extras_of(FORMAT_NAME)) is None:
        return source
    arrays = dict(_arrays(extras).values())
    counts = _optax_counts(arrays)
    slots = [leaf for spec in source.specs.values() for leaf in Origin.of(spec).leaves[1:]]
    # The count beside a table's slots corrects their bias. Other counts belong to dense state.
    own = {leaf for leaf, state in counts.items() if any(_is_below(it, state) for it in slots)}
    counters = _step_counters(arrays.items()) | own
    changes, others = [], []
    for leaf, array in arrays.items():
        if array.dtype and leaf in counters:
            changes.append((array, MemoryRows(counter_at(step, array.dtype, leaf.name))))
        elif leaf in counts and (count := int(along_first_axis(array).slice(0, 1)[0])) != step:
            others.append(f"{leaf.name} at {count:,}")
    if others:
        log.warning(
            f"--step leaves optax's counts for schedules and dense weights: {listed(others)}"
        )
    origin = replace(unpack(extras)[0], number=step, steps=step)
    return replace(source, extras=(replace(_with_values(extras, changes), about=asdict(origin)),))


def _step_counters(arrays: Collection[tuple[Leaf, zarr.Array]]) -> set[Leaf]:
    """The top-level counter, that of a `TrainState` or an `nnx.Optimizer`, and those of Keras."""
    states = {
        Leaf(leaf.item, leaf.keys[: leaf.names.index("opt_state")])
        for leaf, _ in arrays
        if "opt_state" in leaf.names
    }
    return {
        leaf
        for leaf, array in arrays
        if is_counter(leaf, array)
        or _holder(leaf, array, "step") in states
        or (leaf.names[-1:] == ("iteration",) and not array.shape)
    }


def _optax_counts(arrays: Mapping[Leaf, zarr.Array]) -> dict[Leaf, Leaf]:
    """Each `count`, and the state that it is a field of."""
    states = {leaf: _holder(leaf, array, "count") for leaf, array in arrays.items()}
    return {leaf: state for leaf, state in states.items() if state and state.keys}


def _holder(leaf: Leaf, array: zarr.Array, name: str) -> Leaf | None:
    """The node that has this leaf as a whole number called `name`. NNX adds a `value` to that."""
    own = leaf.parent if leaf.names[-1:] == ("value",) else leaf
    is_whole = array.dtype is not None and array.dtype.kind in "iu" and not array.shape
    return own.parent if is_whole and own.names[-1:] == (name,) else None


def _is_below(leaf: Leaf, node: Leaf) -> bool:
    return Leaf(leaf.item, leaf.keys[: len(node.keys)]) == node


def with_keras_sizes(source: Source) -> Source:
    """The source with its tables' sizes in the config that Keras builds the saved model from."""
    extras = source.extras_of(FORMAT_NAME)
    if extras is None or (file := unpack(extras)[1].get(KERAS_CONFIG)) is None:
        return source
    with parsing(KERAS_CONFIG):
        strings = json_of(file)
        saved, config = json.loads(strings["config"]), json.loads(strings["config"])
    for spec in source.specs.values():
        leaf = Origin.of(spec).leaf
        layer = re.search(r"([^/]+)/embeddings$", "/".join(leaf.names)) if leaf else None
        name = layer[1] if layer else spec.name
        places = configs.places_named(config, name)
        if len(places) == 1:
            configs.resize(config, name, places[0], spec)
        elif places and all((old.rows, old.dim) != (spec.rows, spec.dim) for old in places):
            log.warning(f"table {spec.name!r} is now {spec.rows} x {spec.dim}: build its layer so")
    if config == saved:
        return source
    text = json.dumps(strings | {"config": json.dumps(config)}).encode()
    files = {**_files(extras), KERAS_CONFIG: MemoryBlob(text, KERAS_CONFIG)}
    others = (item for item in source.extras if item is not extras)
    return replace(source, extras=(_with_files(extras, files), *others))


def _arrays(extras: Extras) -> dict[str, tuple[Leaf, zarr.Array]]:
    """A key is the leaf's name, or its path where several items have that name."""
    taken, files = set(extras.about["taken"]), _files(extras)
    stored: dict[Leaf, bool] = {}  # Whether its item says that it stored every chunk.
    for item in items_of(files):
        tree = json.loads(files[join(item, TREE_METADATA)].whole())
        for entry in filter(stores_array, tree["tree_metadata"].values()):
            stored[Leaf.from_entry(item, entry)] = is_complete(tree)
    names = Counter(leaf.name for leaf in stored)
    return {
        leaf.name if leaf.name and names[leaf.name] == 1 else leaf.path: (
            leaf,
            zarr.Array.open(files, leaf.path, f"carried array {leaf.path!r}", complete),
        )
        for leaf, complete in stored.items()
        if leaf.path not in taken
    }


def _files(extras: Extras) -> Files:
    return {path: _Bytes(reader, path) for path, reader in unpack(extras)[1].items()}


def _with_values(extras: Extras, changes: Sequence[tuple[zarr.Array, RowReader]]) -> Extras:
    """Each of these arrays becomes one uncompressed chunk."""
    files = outside(_files(extras), {array.grid.key for array, _ in changes})
    for array, values in changes:
        grid = replace(array.grid, file_shape=array.shape, separator="/" if array.grid.v3 else ".")
        text = zarr.metadata_text(grid, values.row_type.dtype)
        files[grid.metadata_path] = MemoryBlob(text, grid.metadata_path)
        files[grid.path((0,) * len(grid.shape))] = _Bytes(values, grid.key)
    return _with_files(extras, files)


def _with_files(extras: Extras, files: Files) -> Extras:
    return replace(extras, blobs={**extras.blobs, **pack(unpack(extras)[0], files).blobs})


class _Bytes(Blob):
    """A reader's rows, back to back."""

    def __init__(self, rows: RowReader, name: str) -> None:
        self._bytes = RetypedRows(rows, BYTE)
        self.name, self.size, self.costs = name, self._bytes.rows, rows.costs

    def read_extents(self, offsets: Iterable[int], sizes: Iterable[int], out: memoryview) -> None:
        for offset, size in zip(offsets, sizes, strict=True):
            if offset + size > self.size:
                raise self.cut_short()
            out[:size] = raw_bytes(self._bytes.slice(offset, offset + size))
            out = out[size:]
