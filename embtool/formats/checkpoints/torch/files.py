"""What `torch.save` writes: a zip archive of a pickle and its storages, or the legacy stream."""

import functools
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from embtool.containers import pickles
from embtool.containers.pickles import Call, Global, Persistent, Value
from embtool.containers.zips import ZipMembers, open_zip
from embtool.errors import BadInput, listed
from embtool.formats.checkpoints.torch.tensors import (
    Chunk,
    Shape,
    Tensor,
    as_shape,
    item_type,
    lazy_tensor,
    packed_strides,
    span_of,
    tiled,
    view,
)
from embtool.formats.checkpoints.torch.trees import Checkpoint, entries_of, nodes_of
from embtool.formats.metadata import Malformed, parsing
from embtool.storage.blobs import Blob
from embtool.storage.location import Location

PICKLE, STORAGES = "data.pkl", "data"
ZIP_MAGIC = b"PK\x03\x04"
_COUNT_BYTES = 8
_KINDS = {
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Double": "float64",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Bool": "bool",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
    "QInt8": "qint8",
    "QUInt8": "quint8",
    "QInt32": "qint32",
    "QUInt4x2": "quint4x2",
}
_DTYPES = {f"{name}Storage": dtype for name, dtype in (_KINDS | {"Untyped": "uint8"}).items()}
_CLASSES = {dtype: Global("torch", f"{name}Storage") for name, dtype in _KINDS.items()}
_V1, _V2, _V3 = (Global("torch._utils", f"_rebuild_tensor{end}") for end in ("", "_v2", "_v3"))


@dataclass(eq=False)
class Storage(Tensor):
    """The items that tensors are views of. A quantized tensor holds one directly."""

    key: str = ""


@dataclass(eq=False)
class _Sharded(Tensor):
    """A `ShardedTensor`, with the chunks that have been found so far."""

    chunks: list[Chunk] = field(default_factory=list)


class _Tensors:
    """Makes a `Tensor` of each call that would rebuild one. Equal views become one object."""

    def __init__(self, file: Blob, locate: Callable[[str], Blob]) -> None:
        self.storages: dict[str, Storage] = {}
        self._views: dict[tuple[str, str, Shape, int, Shape], Tensor] = {}
        self._file, self._locate = file, locate

    def interpret(self, record: Call | Persistent) -> Value:
        if isinstance(record, Persistent):
            # The legacy form gives the class of a whole module along with its source code.
            return record.id[1] if record.id[0] == "module" else self._storage(*record.id[1:])
        if record.function in (_V1, _V2, _V3):
            return self._tensor(record)
        if record.name == "torch._tensor._rebuild_from_type_v2":
            return self._subclass(record)
        return record

    def _storage(self, kind: Global, key: str, _: str, count: int, part: Value = None) -> Storage:
        if part is not None or not isinstance(key, str) or kind.name not in _DTYPES:
            raise Malformed("a storage is of an unknown kind")
        if key not in self.storages:
            whole = self._view(key, _DTYPES[kind.name], as_shape([count]), 0, (1,))
            self.storages[key] = Storage(whole.dtype, whole.shape, whole.cut, key)
        return self.storages[key]

    def _tensor(self, call: Call) -> Tensor:
        storage, offset, shape, strides, *rest = call.arguments
        dtype = rest.pop(2).name if call.function == _V3 else storage.dtype
        if any(rest[2:]):
            raise BadInput(
                f"{self._file.name} has a tensor that is negated or conjugated lazily. Save it "
                "after resolve_neg() and resolve_conj()."
            )
        (offset,), shape, strides = map(as_shape, ([offset], shape, strides))
        span = span_of(shape, strides)
        if span and (offset + span) * item_type(dtype).itemsize > storage.nbytes:
            raise Malformed("a tensor reaches beyond its storage")
        how = storage.key, dtype, shape, offset, strides
        return self._views.setdefault(how, self._view(*how))

    def _view(self, key: str, dtype: str, shape: Shape, offset: int, strides: Shape) -> Tensor:
        def make() -> Tensor:
            return view(self._locate(key), dtype, shape, offset, strides)

        return lazy_tensor(dtype, shape, self._file.costs, make)

    def _subclass(self, call: Call) -> Value:
        function, kind, arguments, state = call.arguments
        if kind == Global("torch", "Tensor"):  # It has attributes, which are left out.
            return self.interpret(Call(function, arguments))
        if kind.name == "DTensor":
            raise BadInput(
                f"{self._file.name} holds one rank's part of DTensors, which embtool reads only "
                "from a Distributed Checkpoint. Save them with dcp.save."
            )
        if kind.name != "ShardedTensor":
            return call
        shards = [shard.fields for shard in state[0]]
        chunks = [
            Chunk(as_shape(it["metadata"].fields["shard_offsets"]), it["tensor"]) for it in shards
        ]
        dtype, shape = arguments[1].name, as_shape(arguments[2])
        return _Sharded(
            dtype, shape, lambda row: tiled(dtype, shape, chunks, "it").cut(row), chunks
        )


def load(path: Location) -> Value:
    """The saved object. A storage's CRC is checked when it is first read."""
    file = path.open()
    with parsing(file.name):
        return _load_zip(path) if file.read(0, 4) == ZIP_MAGIC else _load_legacy(file)


def _load_zip(path: Location) -> Value:
    with open_zip(path) as archive:
        found = {member.filename.partition("/")[2]: member for member in archive.infolist()}
    if found[PICKLE].header_offset and min(it.header_offset for it in found.values()):
        raise Malformed("it is several files laid end to end")
    if "constants.pkl" in found:
        raise BadInput(f"{path} is a TorchScript program. Save its state_dict() with torch.save.")
    members = ZipMembers(path)
    # `torch.serialization.set_crc32_options(False)` leaves every CRC zero.
    locate = members.locate if any(member.CRC for member in found.values()) else members.peek
    if "byteorder" in found and locate(found["byteorder"]).whole() != b"little":
        raise BadInput(f"{path} is big-endian. Load and save it on a little-endian machine.")
    tensors = _Tensors(path.open(), lambda key: locate(found[f"{STORAGES}/{key}"]))
    tree, _ = pickles.load(locate(found[PICKLE]), interpret=tensors.interpret)
    for key, storage in tensors.storages.items():
        _check_size(found[f"{STORAGES}/{key}"], storage)
    return tree


def _check_size(member: zipfile.ZipInfo, storage: Storage) -> None:
    if member.file_size != storage.nbytes:
        raise Malformed(f"{member.filename} has {member.file_size:,} bytes, not {storage.nbytes:,}")


def _load_legacy(file: Blob) -> Value:
    blobs: dict[str, Blob] = {}
    tensors, end = _Tensors(file, blobs.__getitem__), 0
    for _ in ("magic number", "version", "system"):
        _, end = pickles.load(file, end)
    tree, end = pickles.load(file, end, tensors.interpret)
    keys, end = pickles.load(file, end)
    if sorted(keys) != sorted(tensors.storages):
        raise Malformed("its storages are not those of its tensors")
    for key in keys:
        storage = tensors.storages[key]
        if int.from_bytes(file.part(end, _COUNT_BYTES).whole(), "little") != storage.shape[0]:
            raise Malformed(f"the storage {key} has another size than its tensors say")
        blobs[key] = file.part(end + _COUNT_BYTES, storage.nbytes)
        end += _COUNT_BYTES + storage.nbytes
    return tree


def open_files(paths: Sequence[Location], name: str) -> Checkpoint:
    """One file, or the files of all ranks, whose `ShardedTensor`s are put together."""
    with parsing(name):
        tree = load(paths[0])
        if paths[1:] and not _sharded_in(tree):
            raise BadInput(
                f"{name} holds several PyTorch files. Name one: {listed(it.name for it in paths)}."
            )
        for path in paths[1:]:
            other = load(path)
            if not _sharded_in(other):
                raise BadInput(
                    f"{path} is no rank's part of {name}. Name the ranks' files with a quoted glob."
                )
            _merge(tree, other, set())
        sharded = _sharded_in(tree)
        for key, it in sharded.items():
            whole = tiled(it.dtype, it.shape, it.chunks, f"{name}: {key}")
            it.cut, it.column_starts = whole.cut, whole.column_starts
    return Checkpoint("ranks" if sharded else "file", tree)


def _sharded_in(tree: Value) -> dict[str, _Sharded]:
    return {key: it.value for key, it in nodes_of(tree).items() if isinstance(it.value, _Sharded)}


def _merge(tree: Value, other: Value, seen: set[int]) -> None:
    """Add another rank's chunks, and the state of the tables that only it has."""
    if id(other) in seen:
        return
    seen.add(id(other))
    own, theirs = entries_of(tree), entries_of(other)
    if isinstance(tree, _Sharded):
        if (tree.dtype, tree.shape) != (other.dtype, other.shape):
            raise Malformed("its files disagree on the shape of a tensor")
        tree.chunks += other.chunks
    elif own is not None and theirs is not None:
        for key, value in theirs.items():
            if own.setdefault(key, value) is not value:
                _merge(own[key], value, seen)
    elif isinstance(tree, list | tuple) and isinstance(other, list | tuple):
        for one, two in zip(tree, other, strict=False):
            _merge(one, two, seen)


def dump(tree: Value) -> tuple[bytes, list[Tensor]]:
    """The pickle of a file, and the tensors whose values are its storages, by their numbers."""
    stored: list[Tensor] = []
    return pickles.dump(tree, functools.partial(_spelled, stored)), stored


def _spelled(stored: list[Tensor], tensor: Tensor) -> Call | Persistent:
    key = str(len(stored))
    stored.append(tensor)
    kind = _CLASSES.get(tensor.dtype)
    count = tensor.nbytes // (item_type(tensor.dtype).itemsize if kind else 1)
    storage = Persistent(
        ("storage", kind or Global("torch.storage", "UntypedStorage"), key, "cpu", count)
    )
    if isinstance(tensor, Storage):
        return storage
    hooks = Call(Global("collections", "OrderedDict"))
    arguments = (storage, 0, tensor.shape, packed_strides(tensor.shape), False, hooks)
    return Call(_V2, arguments) if kind else Call(_V3, (*arguments, Global("torch", tensor.dtype)))
