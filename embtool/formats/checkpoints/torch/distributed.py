"""A Distributed Checkpoint: a `.metadata` pickle, and data files of items laid end to end."""

import functools
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from embtool.containers import pickles, zstd
from embtool.containers.arrays import StoredArray
from embtool.containers.pickles import Call, Global, Value
from embtool.containers.safetensors import parse_header
from embtool.errors import BadInput, BrokenSource, listed, log
from embtool.formats.checkpoints.torch import files
from embtool.formats.checkpoints.torch.tensors import (
    Chunk,
    Shape,
    Tensor,
    as_shape,
    lazy_tensor,
    recut,
    tiled,
)
from embtool.formats.checkpoints.torch.trees import Checkpoint, Item
from embtool.formats.metadata import Malformed, check_path, parsing
from embtool.rows.readers import RowReader
from embtool.storage import unpacking
from embtool.storage.blobs import Blob
from embtool.storage.interface import Key
from embtool.storage.location import Location
from embtool.storage.scratch import ScratchStore
from embtool.storage.threads import concurrently
from embtool.tables.bounds import MAX_HEADER_BYTES
from embtool.tables.dtypes import is_number
from embtool.tables.table import RowType
from embtool.units import KIB

METADATA = ".metadata"
_RANK_METADATA = re.compile(r"__[0-9]+\.metadata")
_ZSTD = "stream.zstd/1"
_ARCHIVE_BYTES = 64 * KIB  # More than the zip archive around one tensor takes.
_CLASSES = "torch.distributed.checkpoint.metadata"
# PyTorch 2.1 has these only here, and later versions still find them.
_OLD_CLASSES = "torch.distributed._shard.sharded_tensor.metadata"
_Shard = Mapping[str, tuple[Shape, StoredArray]]  # The offsets and the values of each key's chunk.


def open_folder(folder: Location) -> Checkpoint:
    """A checkpoint, or a folder that has one for the model and others beside it."""
    if _metadata_in(folder) or not _metadata_in(folder / "model"):
        return _open_one(folder)
    tree, items, others = dict[str, Value](), dict[str, Item](), {}
    for name in folder.names():
        if (folder / name).is_file():
            others[name] = (folder / name).open().whole()
        elif any(file.endswith((".distcp", METADATA)) for file in (folder / name).names()):
            part = _open_one(folder / name)
            tree |= {f"{name}.{key}": value for key, value in part.tree.items()}
            items |= {f"{name}.{key}": replace(it, folder=name) for key, it in part.items.items()}
    return Checkpoint("dcp", tree, items, others)


def _metadata_in(folder: Location) -> list[str]:
    """Without collectives, each rank writes its own."""
    names = folder.names()
    return [METADATA] if METADATA in names else list(filter(_RANK_METADATA.fullmatch, names))


@dataclass(frozen=True)
class _Stored:
    """An item's bytes. `rest` goes on to the end of its file."""

    blob: Blob
    rest: Blob
    is_compressed: bool


class _Folder:
    """The entries of a folder's metadata, and the items that they point to."""

    def __init__(self, folder: Location) -> None:
        self.entries: dict[str, Mapping[str, Value]] = {}
        self.paths: dict[str, Value] = {}
        self._folder = folder
        self._sizes: dict[str, dict[Shape, Shape]] = {}
        self._stored: dict[tuple[str, Shape | None], _Stored] = {}
        self._shards: dict[tuple[str, int], _Shard] = {}
        self._file = functools.cache(self._open)

    def add(self, metadata: Mapping[str, Value]) -> None:
        self.paths |= metadata.get("planner_data") or {}
        for key, entry in metadata["state_dict_metadata"].items():
            self.entries.setdefault(key, entry.fields)
            for chunk in entry.fields.get("chunks", ()):
                offsets, sizes = _size(chunk.fields["offsets"]), _size(chunk.fields["sizes"])
                if all(sizes):
                    self._sizes.setdefault(key, {})[offsets] = sizes
        for index, place in metadata["storage_data"].items():
            offsets = index.fields.get("offset")
            where = index.fields["fqn"], None if offsets is None else _size(offsets)
            self._stored[where] = self._item(place.fields)

    def _open(self, name: str) -> Blob:
        check_path(name, self._folder / METADATA)
        if not (path := self._folder / name).is_file():
            raise BrokenSource(f"{path} is missing. Was the checkpoint copied completely?")
        return path.open()

    def _item(self, place: Mapping[str, Value]) -> _Stored:
        transforms = list(place.get("transform_descriptors") or ())
        if transforms not in ([], [_ZSTD]):
            raise BadInput(
                f"{self._folder} was saved through {listed(transforms)}, but embtool undoes only "
                f"{_ZSTD}. Load it with PyTorch, and save it without extensions."
            )
        start, length = as_shape([place["offset"], place["length"]])
        file = self._file(place["relative_path"])
        blob, rest = file.part(start, length), file.part(start, file.size - start)
        return _Stored(blob, rest, is_compressed=bool(transforms))

    def value(self, key: str) -> Value:
        entry = self.entries[key]
        if "chunks" not in entry:
            return _load(self._stored[key, None], MAX_HEADER_BYTES)
        properties = entry["properties"]
        dtype = (properties.fields.get("dtype") or properties.state[0]).name
        chunks = [
            Chunk(offsets, self._chunk(key, offsets, dtype, sizes))
            for offsets, sizes in self._sizes.get(key, {}).items()
        ]
        return tiled(dtype, _size(entry["size"]), chunks, f"{self._folder}: {key}")

    def _chunk(self, key: str, offsets: Shape, dtype: str, shape: Shape) -> Tensor:
        stored = self._stored[key, offsets]

        @functools.cache
        def make() -> Tensor:
            with parsing(stored.blob.name):
                if stored.is_compressed or stored.blob.read(0, 4) == files.ZIP_MAGIC:
                    found = _load(stored, tensor.nbytes + _ARCHIVE_BYTES)
                else:
                    at, array = self._shard(stored)[key]
                    found = _tensor(array, dtype) if at == offsets else None
                if not isinstance(found, Tensor) or (found.dtype, found.shape) != (dtype, shape):
                    raise Malformed(f"it does not hold the chunk of {key} that {METADATA} says")
            return found

        tensor = lazy_tensor(dtype, shape, stored.blob.costs, make)
        return tensor

    def _shard(self, stored: _Stored) -> _Shard:
        """With `SerializationFormat.SAFETENSORS`, a file ends in one blob of all its chunks."""
        where = stored.rest.name, stored.rest.size
        if where not in self._shards:
            self._shards[where] = _read_shard(stored.rest)
        return self._shards[where]


def _open_one(folder: Location) -> Checkpoint:
    if not (names := _metadata_in(folder)):
        raise BrokenSource(
            f"{folder} has no {METADATA}. Either the save did not finish, or the copy left out "
            "hidden files."
        )
    opened = _Folder(folder)
    with parsing(folder / names[0]):
        for name in names:
            opened.add(pickles.load((folder / name).open())[0].fields)
        # Ranks race to list their keys, so only sorting gives the same order for every save.
        keys = sorted(opened.entries)
        values = concurrently(folder.store.costs, opened.value, keys)
        items = {key: Item("", key, _path(opened.paths.get(key, [key]))) for key in keys}
    return Checkpoint("dcp", dict(zip(keys, values, strict=True)), items)


def _path(steps: Value) -> tuple[str | int, ...]:
    if not steps or not all(isinstance(step, str | int) for step in steps):
        raise Malformed("a key has no path")
    return tuple(steps)


def _size(call: Call) -> Shape:
    return as_shape(call.arguments[0])


def _load(stored: _Stored, most: int) -> Value:
    blob = stored.blob
    if stored.is_compressed:
        blob = zstd.unpacked(blob, most, unpacking.scratch_for(most), blob.name)
    return files.load(ScratchStore().add(Key(blob.name), blob))


def _read_shard(blob: Blob) -> _Shard:
    arrays, metadata = parse_header(blob, blob.size)
    chunks = json.loads(metadata["DCP_SHARDING_INFO"])
    return {key: (as_shape(chunks[key]["saved_offsets"]), it) for key, it in arrays.items()}


def _tensor(array: StoredArray, dtype: str) -> Tensor:
    """`dtype` is for an array that holds no plain numbers."""

    def cut(row_type: RowType) -> RowReader:
        return recut(array.rows(max(0, len(array.shape) - len(row_type.shape))), row_type)

    return Tensor(array.dtype.name if is_number(array.dtype) else dtype, array.shape, cut)


def open_hugging_face(paths: Sequence[Location], name: str) -> Checkpoint:
    """The files of `HuggingFaceStorageWriter`, one for each rank. They record no whole shapes."""
    chunks: dict[str, dict[Shape, Chunk]] = {}
    for path in paths:
        with parsing(path):
            for key, (offsets, array) in _read_shard(path.open()).items():
                if is_number(array.dtype):
                    chunks.setdefault(key, {})[offsets] = Chunk(offsets, _tensor(array, ""))
                else:
                    log.warning(f"{path}: left out {key!r}, which holds no plain numbers")
    log.warning(
        f"{name} records no whole shapes, so a table ends where its last chunk does. Check that "
        f"these {len(paths)} files are those of all ranks"
    )
    tree = {}
    with parsing(name):
        for key in sorted(chunks):
            own = list(chunks[key].values())
            shape = tuple(map(max, zip(*(chunk.ends for chunk in own), strict=True)))
            tree[key] = tiled(own[0].tensor.dtype, shape, own, f"{name}: {key}")
    return Checkpoint("huggingface", tree, {key: Item("", key, (key,)) for key in tree})


@dataclass
class Piece:
    """An item to be written: a chunk of rows from `first_row`, or a value that is no tensor."""

    item: Item
    value: Value
    first_row: int | None = None
    extent: tuple[int, int] = (0, 0)  # Its offset and length, once it is written.


def metadata_for(values: Mapping[Item, Value], pieces: Sequence[Piece], file: str) -> bytes:
    """The `.metadata` of these values, whose pieces all lie in `file`."""
    chunks: dict[Item, list[Call]] = {item: [] for item in values}
    places = {}
    for piece in pieces:
        index: dict[str, Value] = {"fqn": piece.item.key, "index": None}
        if piece.first_row is not None:
            shape = piece.value.shape
            offsets = _torch_size((piece.first_row, *[0] * len(shape))[: len(shape)])
            index |= {"index": len(chunks[piece.item]), "offset": offsets}
            box = {"offsets": offsets, "sizes": _torch_size(shape)}
            chunks[piece.item].append(_object("ChunkStorageMetadata", box))
        place = {"relative_path": file, "offset": piece.extent[0], "length": piece.extent[1]}
        places[_object("MetadataIndex", index)] = _object(
            "_StorageInfo", place, "torch.distributed.checkpoint.filesystem"
        )
    fields = {
        "state_dict_metadata": {it.key: _entry(value, chunks[it]) for it, value in values.items()},
        "planner_data": {item.key: item.path for item in values},
        "storage_data": places,
        "storage_meta": None,
        "version": "1.0.0",
    }
    return pickles.dump(_object("Metadata", fields))


def _entry(value: Value, chunks: list[Call]) -> Call:
    if not chunks:
        return _object("BytesStorageMetadata", None)
    layout = Call(Global("torch.serialization", "_get_layout"), ("torch.strided",))
    contiguous = Call(Global(_OLD_CLASSES, "MEM_FORMAT_ENCODING"), (0,))
    state = (Global("torch", value.dtype), layout, False, contiguous, False)
    properties = _object("TensorProperties", state, _OLD_CLASSES)
    fields = {"properties": properties, "size": _torch_size(value.shape), "chunks": chunks}
    return _object("TensorStorageMetadata", fields)


def _object(name: str, state: Value, module: str = _CLASSES) -> Call:
    return Call(Global(module, name), state=state, is_new=True)


def _torch_size(shape: Shape) -> Call:
    return Call(Global("torch", "Size"), (shape,))
