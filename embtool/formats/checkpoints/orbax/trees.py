"""Everything in a new step but its tables' rows: the metadata, and what the source carried."""

import base64
import json
import time
from collections.abc import Iterable

import numpy as np

from embtool.engine.source import Extras
from embtool.errors import BadInput
from embtool.formats.checkpoints.orbax import zarr
from embtool.formats.checkpoints.orbax.checkpoint import Leaf, items_of, join, outside
from embtool.formats.checkpoints.orbax.origin import (
    StepOrigin,
    bytes_reader,
    json_of,
    json_reader,
    unpack,
)
from embtool.formats.checkpoints.orbax.spec import SPEC_FILE
from embtool.formats.checkpoints.orbax.steps import STEP_METADATA, TREE_METADATA
from embtool.formats.metadata import check_path
from embtool.rows.readers import RowReader

_NNX_HOME = Leaf("model", ()).child("embedding_layer", "embedding_table", "value")
_HANDLERS = "orbax.checkpoint._src.handlers"
_TREE_HANDLER = f"{_HANDLERS}.standard_checkpoint_handler.StandardCheckpointHandler"
_PROTO_HANDLER = f"{_HANDLERS}.proto_checkpoint_handler.ProtoCheckpointHandler"
# The source's mesh does not exist on the target. A trainer restores onto shardings of its own.
_ON_ONE_CPU = json.dumps({"sharding_type": "SingleDeviceSharding", "device_str": "cpu:0"})
_WRITE_SHAPES = "array_metadatas/process_"
_COMMIT_MARK = "commit_success.txt"  # On object storage, Orbax ignores a step without it.


class NewStep:
    """The small files of a step, and the trees to which arrays are added."""

    def __init__(self, extras: Extras | None, steps: int, replaced: Iterable[Leaf]) -> None:
        self.origin, files = unpack(extras) if extras else (StepOrigin(), {})
        self._taken = {*self.origin.taken, *(leaf.path for leaf in replaced)}
        self._files = outside(files, self._taken)
        self._trees = {
            item: json_of(self._files[join(item, TREE_METADATA)]) for item in items_of(self._files)
        }
        self._added: dict[Leaf, zarr.Grid] = {}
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

    def files(self) -> dict[str, RowReader]:
        files = {path: item for path, item in self._files.items() if _WRITE_SHAPES not in path}
        for item, tree in self._trees.items():
            # A second description of the tree, which Orbax can do without, would be stale.
            current = {key: value for key, value in tree.items() if key != "value_metadata_tree"}
            files[join(item, TREE_METADATA)] = json_reader(current | {"use_ocdbt": False})
            leaves = self._leaves(item).items()
            names = (leaf.name for leaf, kind in leaves if kind == "jax.Array")
            shardings = {base64.urlsafe_b64encode(n.encode()).decode(): _ON_ONE_CPU for n in names}
            files[join(item, "_sharding")] = json_reader(shardings)
            if (path := join(item, f"{_WRITE_SHAPES}0")) in self._files:
                files[path] = json_reader(self._write_shapes(item, self._files[path]))
        for item in ("", *self._trees):
            files.setdefault(join(item, _COMMIT_MARK), bytes_reader(b""))
        return files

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
