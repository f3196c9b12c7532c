"""One saved step as plain files, and the trees of arrays in its items."""

import json
import re
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypedDict, TypeVar

from embtool.errors import BrokenSource
from embtool.formats.checkpoints.orbax import ocdbt
from embtool.formats.checkpoints.orbax.steps import STEP_METADATA, TREE_METADATA, Files, Step
from embtool.formats.checkpoints.orbax.zarr import Array
from embtool.formats.metadata import parsing

_OF_A_PROCESS = re.compile(r"(?:ocdbt\.|array_metadatas/)process_([0-9]+)")
_COUNTERS = (("step",), ("step", "value"), ("global_step",), ("global_step", "value"))
# The ends of the names of the handlers that save trees. The last is that of Orbax's v1 API.
_TREE_HANDLERS = ("StandardCheckpointHandler", "PyTreeCheckpointHandler", ".PyTreeHandler")
T = TypeVar("T")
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
        return dotted(self.keys)

    @property
    def path(self) -> str:
        return join(self.item, self.name)

    @property
    def parent(self) -> "Leaf":
        return Leaf(self.item, self.keys[:-1])

    def child(self, *names: str) -> "Leaf":
        return Leaf(self.item, (*self.keys, *((name, DICT_KEY) for name in names)))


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


def dotted(keys: Iterable[Key]) -> str:
    return ".".join(name for name, _ in keys)


def join(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder else name


def outside(files: Mapping[str, T], folders: Container[str]) -> dict[str, T]:
    def is_inside(path: str) -> bool:
        return any(path[:index] in folders for index, char in enumerate(path) if char == "/")

    return {path: item for path, item in files.items() if not is_inside(path)}


def items_of(files: Iterable[str]) -> list[str]:
    """The items that hold trees."""
    paths = (path.rpartition("/") for path in files)
    return [item for item, _, name in paths if name == TREE_METADATA and "/" not in item]


def stores_array(entry: Mapping[str, Any]) -> bool:
    """Whether this entry of a tree's metadata is an array, and not a string or an empty node."""
    value = entry["value_metadata"]
    return not value.get("skip_deserialize") and value["value_type"] != "string"


def is_complete(tree: Mapping[str, object]) -> bool:
    """Whether an item's metadata says that every chunk was stored, even those all zero."""
    return bool(tree.get("store_array_data_equal_to_fill_value"))


def is_counter(leaf: Leaf, array: Array) -> bool:
    """Whether this is the trainer's count of steps."""
    is_integer = array.dtype is not None and array.dtype.kind in "iu"
    return leaf.names in _COUNTERS and not array.shape and is_integer


def open_step(step: Step) -> Checkpoint:
    """Every array is checked for missing chunks, but none is read."""
    found = {str(file.key.relative_to(step.folder.key)): file for file, _ in step.folder.walk()}
    found |= step.manager_files()
    files, where = {name: found[name].open() for name in sorted(found)}, str(step.folder)
    _check_items(files, where)
    processes = {match[1] for match in map(_OF_A_PROCESS.search, files) if match}
    leaves: dict[Leaf, Array | str] = {}
    write_shapes = {}
    for item in items_of(files):
        folder, prefix = str(step.folder / item), join(item, "")
        inside = {path[len(prefix) :]: files[path] for path in files if path.startswith(prefix)}
        with parsing(f"{folder}/{TREE_METADATA}"):
            metadata = json.loads(inside[TREE_METADATA].whole())
            # Orbax writes no database for an item without arrays, whatever its metadata says.
            needs_database = any(map(stores_array, metadata["tree_metadata"].values()))
            if metadata.get("use_ocdbt", ocdbt.MANIFEST in inside) and (
                needs_database or ocdbt.MANIFEST in inside
            ):
                plain = ocdbt.flattened(inside, folder)
                for path in inside:
                    del files[prefix + path]
                files.update({prefix + path: blob for path, blob in plain.items()})
            complete = is_complete(metadata)
            for entry in metadata["tree_metadata"].values():
                leaf, value = Leaf.from_entry(item, entry), entry["value_metadata"]
                if not stores_array(entry):
                    leaves[leaf] = str(value["value_type"])
                else:
                    what = f"{folder}: array {leaf.name!r}"
                    leaves[leaf] = Array.open(files, leaf.path, what, complete)
                    write_shapes[leaf] = tuple(value.get("write_shape") or ())
    return Checkpoint(where, files, leaves, write_shapes, len(processes))


def _check_items(files: Files, where: str) -> None:
    if STEP_METADATA not in files:
        return
    with parsing(f"{where}/{STEP_METADATA}"):
        handlers = json.loads(files[STEP_METADATA].whole()).get("item_handlers")
    if not isinstance(handlers, dict):
        return
    for item, handler in handlers.items():
        if str(handler).endswith(_TREE_HANDLERS) and join(item, TREE_METADATA) not in files:
            raise BrokenSource(
                f"{where} lacks {item}/{TREE_METADATA}. Was it copied or saved completely?"
            )
