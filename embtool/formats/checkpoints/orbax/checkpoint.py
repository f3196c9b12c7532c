"""One saved step as plain files, and the trees of arrays in its items."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TypedDict

from embtool.errors import BrokenSource
from embtool.formats.checkpoints.orbax import ocdbt
from embtool.formats.checkpoints.orbax.folders import Files, below, files_in, join, parsing
from embtool.formats.checkpoints.orbax.steps import STEP_METADATA, TREE_METADATA, Step
from embtool.formats.checkpoints.orbax.zarr import Array
from embtool.storage.interface import Blob

_OF_A_PROCESS = re.compile(r"(?:ocdbt\.|array_metadatas/)process_([0-9]+)")
DICT_KEY, TUPLE_KEY = 2, 1
Key = tuple[str, int]  # A name, and one of the two types above.


class LeafJson(TypedDict):
    item: str
    keys: list[list[str | int]]


@dataclass(frozen=True)
class Leaf:
    """A leaf of an item's tree. An item is a directory of the step, or `""` for the step itself."""

    item: str
    keys: tuple[Key, ...]

    @classmethod
    def from_entry(cls, item: str, entry: Mapping[str, list[Mapping[str, str | int]]]) -> "Leaf":
        return cls(
            item, tuple((str(key["key"]), int(key["key_type"])) for key in entry["key_metadata"])
        )

    @classmethod
    def from_json(cls, record: LeafJson) -> "Leaf":
        return cls(record["item"], tuple((str(name), int(kind)) for name, kind in record["keys"]))

    def to_json(self) -> LeafJson:
        return {"item": self.item, "keys": [list(key) for key in self.keys]}

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(name for name, _ in self.keys)

    @property
    def name(self) -> str:
        return ".".join(self.names)

    @property
    def path(self) -> str:
        return join(self.item, self.name)

    def up(self, levels: int) -> "Leaf":
        return Leaf(self.item, self.keys[:-levels])

    def down(self, *names: str, kind: int = DICT_KEY) -> "Leaf":
        return Leaf(self.item, (*self.keys, *((name, kind) for name in names)))


@dataclass(frozen=True)
class Checkpoint:
    """`leaves` maps to each one's array, or to the type of a leaf that is none, such as `None`."""

    where: str
    files: Files
    leaves: dict[Leaf, Array | str]
    write_shapes: dict[Leaf, tuple[int, ...]]  # Of the part that one device saved, if recorded.
    processes: int

    @property
    def arrays(self) -> dict[Leaf, Array]:
        return {leaf: value for leaf, value in self.leaves.items() if isinstance(value, Array)}


def items_of(files: Iterable[str]) -> list[str]:
    """The items that hold trees."""
    paths = (path.rpartition("/") for path in files)
    return [item for item, _, name in paths if name == TREE_METADATA and "/" not in item]


def open_step(step: Step) -> Checkpoint:
    """Every array is checked for missing chunks, but none is read."""
    files, where = files_in(step.folder), str(step.folder)
    _check_items(files, where)
    processes = {match[1] for match in map(_OF_A_PROCESS.search, files) if match}
    leaves: dict[Leaf, Array | str] = {}
    write_shapes = {}
    for item in items_of(files):
        folder, inside = str(step.folder / item), below(files, item)
        with parsing(f"{folder}/{TREE_METADATA}"):
            metadata = json.loads(inside[TREE_METADATA].whole())
            if metadata.get("use_ocdbt", ocdbt.MANIFEST in inside):
                _swap(files, item, inside, ocdbt.flattened(inside, folder))
            complete = bool(metadata.get("store_array_data_equal_to_fill_value"))
            for entry in metadata["tree_metadata"].values():
                leaf, value = Leaf.from_entry(item, entry), entry["value_metadata"]
                if value.get("skip_deserialize") or value["value_type"] == "string":
                    leaves[leaf] = str(value["value_type"])
                else:
                    what = f"{folder}: array {leaf.name!r}"
                    leaves[leaf] = Array.open(files, leaf.path, what, complete)
                    write_shapes[leaf] = tuple(value.get("write_shape") or ())
    return Checkpoint(where, files, leaves, write_shapes, len(processes))


def _swap(files: dict[str, Blob], item: str, old: Files, new: Files) -> None:
    for path in old:
        del files[join(item, path)]
    files.update({join(item, path): extent for path, extent in new.items()})


def _check_items(files: Files, where: str) -> None:
    if STEP_METADATA not in files:
        return
    with parsing(f"{where}/{STEP_METADATA}"):
        handlers = json.loads(files[STEP_METADATA].whole()).get("item_handlers")
    for item, handler in handlers.items() if isinstance(handlers, dict) else ():
        is_tree = str(handler).endswith(("StandardCheckpointHandler", "PyTreeCheckpointHandler"))
        if is_tree and join(item, TREE_METADATA) not in files:
            raise BrokenSource(
                f"{where} lacks {item}/{TREE_METADATA}. Was it copied or saved completely?"
            )
