"""Everything in a new step but its tables' rows: the metadata, and what the source carried."""

import math
import time
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from embtool.engine.source import Extras
from embtool.errors import BadInput
from embtool.formats.byte_rows import bytes_reader, json_of, json_reader, under_prefix
from embtool.formats.checkpoints.orbax import shardings, zarr
from embtool.formats.checkpoints.orbax.checkpoint import TUPLE_KEY, Leaf, items_of, join, outside
from embtool.formats.checkpoints.orbax.origin import StepOrigin, unpack
from embtool.formats.checkpoints.orbax.spec import SPEC_FILE
from embtool.formats.checkpoints.orbax.stacks import SLOT, TABLE
from embtool.formats.checkpoints.orbax.steps import (
    COMMIT_MARK,
    MANAGER_METADATA,
    STEP_METADATA,
    TREE_METADATA,
)
from embtool.formats.interface import Destination
from embtool.formats.metadata import check_path, parsing
from embtool.layout.layout import SPARSECORE, Layout
from embtool.rows.readers import RowReader

_NNX_HOME = Leaf("model", ()).child("embedding_layer", "embedding_table", "value")
_HANDLERS = "orbax.checkpoint._src.handlers"
_TREE_HANDLER = f"{_HANDLERS}.standard_checkpoint_handler.StandardCheckpointHandler"
_PROTO_HANDLER = f"{_HANDLERS}.proto_checkpoint_handler.ProtoCheckpointHandler"
_WRITE_SHAPES = "array_metadatas/process_"


class NewStep:
    """The small files of a step, and the trees to which arrays are added."""

    def __init__(self, extras: Extras | None, steps: int, replaced: Iterable[Leaf]) -> None:
        self.origin, files = unpack(extras) if extras else (StepOrigin(), {})
        self.manager_files = under_prefix(files, f"{MANAGER_METADATA}/")
        self._taken = {*self.origin.taken, *(leaf.path for leaf in replaced)}
        self._files = outside(files, {MANAGER_METADATA, *self._taken})
        self._trees = {
            item: json_of(self._files[join(item, TREE_METADATA)]) for item in items_of(self._files)
        }
        self._added: dict[Leaf, zarr.Grid] = {}
        leaves = (leaf for item in self._trees for leaf in self._leaves(item))
        self._removed = [leaf for leaf in leaves if leaf.path in self._taken]
        self.plain: set[Leaf] = set()  # Those removed or added that belong to no stack.
        self._added_empty: dict[Leaf, str] = {}
        for item, tree in self._trees.items():
            entries = tree["tree_metadata"].items()
            tree["tree_metadata"] = {
                k: v for k, v in entries if Leaf.from_entry(item, v).path not in self._taken
            }
        self._paths = {leaf.path for item in self._trees for leaf in self._leaves(item)}
        self.spec_path = self.origin.spec_path
        if extras is None:
            self._add_usual_items(steps)

    def _add_usual_items(self, steps: int) -> None:
        """The items that jax-tpu-embedding's `restore_checkpoint` insists on."""
        handlers = {"model": _TREE_HANDLER, "optimizer": _TREE_HANDLER}
        self._trees = {
            item: {
                "tree_metadata": {},
                "use_zarr3": False,
                "store_array_data_equal_to_fill_value": True,
            }
            for item in handlers
        }
        now = time.time_ns()
        handlers["embedding_spec"] = _PROTO_HANDLER
        self._files[STEP_METADATA] = json_reader(
            {"item_handlers": handlers, "init_timestamp_nsecs": now, "commit_timestamp_nsecs": now}
        )
        self.spec_path = f"embedding_spec/{SPEC_FILE}"
        counter = np.array(steps, np.uint32 if steps < 2**32 else np.uint64)
        grid = self.add_array(Leaf("optimizer", ()).child("step", "value"), (), (), counter.dtype)
        self._files[grid.path(())] = bytes_reader(counter.tobytes())

    @property
    def first_item(self) -> str:
        return next(iter(self._trees))

    def place_for(self, recorded: Leaf | None) -> Leaf:
        """The node that a table's origin records, if this step has its item, or the usual one."""
        home = Leaf.from_json(self.origin.home) if self.origin.home else None
        for candidate in (recorded, home):
            if candidate and candidate.item in self._trees:
                return candidate
        return Leaf(self.first_item, (recorded or _NNX_HOME).keys)

    def add_array(
        self, leaf: Leaf, shape: zarr.Shape, chunk: zarr.Shape, dtype: np.dtype
    ) -> zarr.Grid:
        """Describe an array, in its item's version of zarr. The caller writes its chunks."""
        self._add(leaf, value_type="jax.Array", skip_deserialize=False, write_shape=chunk)
        v3 = bool(self._trees[leaf.item].get("use_zarr3"))
        grid = zarr.Grid(leaf.path, shape, chunk, "/" if v3 else ".", v3)
        self._files[grid.metadata_path] = bytes_reader(zarr.metadata_text(grid, dtype))
        self._added[leaf] = grid
        return grid

    def add_empty(self, leaf: Leaf, value_type: str) -> None:
        self._add(leaf, value_type=value_type, skip_deserialize=True)
        self._added_empty[leaf] = value_type

    def _add(self, leaf: Leaf, **value: object) -> None:
        check_path(leaf.path, "rename the table or stack")
        if leaf.path in self._paths:
            raise BadInput(f"two arrays would be named {leaf.path!r}. Rename a table.")
        self._paths.add(leaf.path)
        self._trees[leaf.item]["tree_metadata"][repr(leaf.names)] = {
            "key_metadata": [{"key": name, "key_type": kind} for name, kind in leaf.keys],
            "value_metadata": value,
        }

    def _leaves(self, item: str) -> dict[Leaf, str]:
        """The type of each leaf of an item."""
        entries = self._trees[item]["tree_metadata"].values()
        return {
            Leaf.from_entry(item, entry): entry["value_metadata"]["value_type"] for entry in entries
        }

    def files(self, destination: Destination) -> dict[str, RowReader]:
        """Call it once, when all arrays have been added."""
        self._regroup_masks()
        files = {path: item for path, item in self._files.items() if _WRITE_SHAPES not in path}
        for item, tree in self._trees.items():
            # A second description of the tree, which Orbax can do without, would be stale.
            current = {key: value for key, value in tree.items() if key != "value_metadata_tree"}
            current["tree_metadata"] = _with_lists_in_order(tree["tree_metadata"])
            files[join(item, TREE_METADATA)] = json_reader(current | {"use_ocdbt": False})
            with parsing(path := join(item, shardings.SHARDING_FILE)):
                files[path] = json_reader(self._shardings(item, destination))
            if (path := join(item, f"{_WRITE_SHAPES}0")) in self._files:
                files[path] = json_reader(self._write_shapes(item, self._files[path]))
        for item in ("", *self._trees):
            files.setdefault(join(item, COMMIT_MARK), bytes_reader(b""))
        return files

    def _regroup_masks(self) -> None:
        """Give the new stacks' names to the copies of the tree in which the stacks are masked out.

        optax keeps such a copy, with an empty leaf for each array, in the dense optimizer's state.
        """
        old = {stack.names[-2:]: stack for stack in self._stacks_among(self._removed)}
        new = dict.fromkeys(self._stacks_among(self._added))
        if not (new and self.origin.home):
            return
        masks: dict[tuple[Leaf, Leaf], tuple[bool, str]] = {}
        for item, tree in self._trees.items():
            for name, entry in list(tree["tree_metadata"].items()):
                leaf, value = Leaf.from_entry(item, entry), entry["value_metadata"]
                is_mask = value.get("skip_deserialize") and leaf not in self._added_empty
                if is_mask and (found := _mirrored_stack(leaf, old)):
                    mirror, stack = found
                    del tree["tree_metadata"][name]
                    self._paths.discard(leaf.path)
                    if leaf in (mirror, mirror.child(TABLE)):
                        masks[mirror.parent, stack.parent] = leaf == mirror, value["value_type"]
        added = {**dict.fromkeys(self._added), **self._added_empty}
        for (root, home), (is_whole, mask) in masks.items():
            depth = len(home.keys)
            for leaf, empty in (new if is_whole else added).items():
                stack = Leaf(leaf.item, leaf.keys[: depth + 1])
                if stack in new and stack.parent == home:
                    self.add_empty(Leaf(root.item, root.keys + leaf.keys[depth:]), empty or mask)

    def _stacks_among(self, leaves: Iterable[Leaf]) -> list[Leaf]:
        own = (leaf for leaf in leaves if leaf not in self.plain)
        return [leaf.parent for leaf in own if leaf.names[-1:] == (TABLE,)]

    def _shardings(self, item: str, destination: Destination) -> dict[str, str]:
        """The source's records if the slice is the same, or else records that fit the new one."""
        layout, records = destination.layout, self._old_shardings(item)
        stacked = (leaf for leaf in self._removed if leaf not in self.plain)
        first = next((leaf for leaf in stacked if leaf.names[-1:] != (SLOT,)), None)
        of_stack = (
            self._old_shardings(first.item).get(shardings.key_of(first.name)) if first else None
        )
        stack, devices = shardings.for_stack(of_stack), _devices(layout)
        if not shardings.by_row(of_stack) and layout.hosts == 1:
            # No trainer has said how to cut them, and the library's converter fails on cut stacks.
            stack = replace(stack, spec=())
        new_stacks = self._added.keys() - self.plain if layout.strategy == SPARSECORE else set()
        is_kept = destination.is_like or not new_stacks
        if first and of_stack and not is_kept:
            is_kept = self._was_saved_on(layout, first.item, of_stack)
        found = {}
        for leaf, kind in self._leaves(item).items():
            if kind != "jax.Array":
                continue
            key, shape = shardings.key_of(leaf.name), self._shape(leaf)
            is_stack = leaf in new_stacks and bool(shape)
            if is_kept and (text := records.get(key, of_stack if is_stack else None)):
                found[key] = shardings.fitted(text, shape)
            else:
                own = stack if is_stack else shardings.Sharding.parse(records.get(key))
                moved = (own or replace(stack, spec=())).stretched(stack.row_axes, devices)
                found[key] = moved.fitting(shape, devices).text()
        return found

    def _old_shardings(self, item: str) -> Mapping[str, str]:
        file = self._files.get(join(item, shardings.SHARDING_FILE))
        return json_of(file) if file else {}

    def _was_saved_on(self, layout: Layout, item: str, of_stack: str) -> bool:
        """Whether the source's stacks lay on as many devices and hosts as the layout has."""
        old = shardings.Sharding.parse(of_stack)
        hosts = sum(path.startswith(join(item, _WRITE_SHAPES)) for path in self._files)
        return (
            old is not None
            and layout.sparsecores_per_device is not None
            and math.prod(old.mesh[axis] for axis in old.row_axes) == _devices(layout)
            and hosts in (0, layout.hosts)
        )

    def _shape(self, leaf: Leaf) -> zarr.Shape:
        paths = (f"{leaf.path}/{name}" for name in (zarr.V3_METADATA, zarr.V2_METADATA))
        return tuple(json_of(next(filter(None, map(self._files.get, paths))))["shape"])

    def _write_shapes(self, item: str, file: RowReader) -> dict[str, object]:
        """The first process's records, which also say which arrays are random keys."""
        old = json_of(file)
        records = [
            record
            for record in old["array_metadatas"]
            if join(item, record["array_metadata"]["param_name"]) not in self._taken
        ]
        for leaf, grid in self._added.items():
            if leaf.item == item:
                shapes = {"write_shape": grid.file_shape, "chunk_shape": grid.file_shape}
                records.append({"array_metadata": {"param_name": leaf.name, **shapes}})
        return {**old, "array_metadatas": records}


def _devices(layout: Layout) -> int:
    """The most that there can be, if the layout does not say."""
    return max(1, layout.shards // (layout.sparsecores_per_device or 1))


def _mirrored_stack(leaf: Leaf, stacks: Mapping[tuple[str, ...], Leaf]) -> tuple[Leaf, Leaf] | None:
    """The node at or above an empty leaf that stands for one of the stacks, and that stack.

    stacks: by the last two names of their paths, with which the path of such a node ends too.
    """
    names = leaf.names
    for depth in range(len(names), 0, -1):
        if names[depth : depth + 1] in ((), (TABLE,), (SLOT,)):
            above = names[:depth]
            if stack := stacks.get(above[-2:]) or stacks.get(above[-1:]):
                return Leaf(leaf.item, leaf.keys[:depth]), stack
    return None


def _with_lists_in_order(entries: Mapping[str, Any]) -> dict[str, Any]:
    """Orbax rebuilds a list only from entries that come in the order of their indexes."""

    def indexes(name: str) -> list[int]:
        return [
            int(key) for key, kind in Leaf.from_entry("", entries[name]).keys if kind == TUPLE_KEY
        ]

    return {name: entries[name] for name in sorted(entries, key=indexes)}
