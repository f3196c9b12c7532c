"""What is kept of a PyTorch checkpoint, so that it can be written back with other rows."""

import functools
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from embtool.containers import pickles
from embtool.containers.pickles import Call, Persistent, Value
from embtool.engine.source import CarriedArray, Extras
from embtool.formats.byte_rows import bytes_of, bytes_reader, under_prefix
from embtool.formats.checkpoints.places import saved_keys
from embtool.formats.checkpoints.torch.files import Storage
from embtool.formats.checkpoints.torch.tensors import Tensor, as_shape, item_type, recut
from embtool.formats.checkpoints.torch.trees import Checkpoint, Item, nodes_of, tensors_of
from embtool.formats.metadata import parsing
from embtool.rows.readers import RowReader
from embtool.storage.blobs import MemoryBlob
from embtool.tables.dtypes import is_number
from embtool.tables.table import BYTE, Table

TORCH, DCP = FORMAT_NAMES = ("torch", "dcp")
_ORIGIN, _FILE = "origin", "file:"
_SPARSE = "torch._utils._rebuild_sparse_tensor"  # Such as SGD's momentum under sparse gradients.


@dataclass(frozen=True)
class Place:
    """Where a table lay.

    keys: that of its parameters, and then that of each slot.
    counter: the key of the value that counts its steps.
    collision: under managed collision, the keys of the raw ids and of the rows that they own.
    """

    keys: Mapping[str, str]
    optimizer: str | None = None
    counter: str | None = None
    collision: tuple[str, ...] = ()


@dataclass(frozen=True)
class Origin:
    """A checkpoint as it was saved. Only the tensors among `blobs` still have their values."""

    checkpoint: Checkpoint
    places: Mapping[str, Place]
    blobs: Mapping[Tensor, str] = field(default_factory=dict)


def pack(format: str, origin: Origin, taken: Collection[Tensor]) -> Extras:
    """The checkpoint without the tensors that are `taken` as tables and slots."""
    checkpoint, blobs = origin.checkpoint, dict[str, RowReader]()

    def spell(tensor: Tensor) -> Persistent:
        name = str(len(blobs)) if tensor not in taken else None
        if name is not None:
            blobs[name] = tensor.cut(BYTE) if tensor.nbytes else bytes_reader(b"")
        return Persistent((name, tensor.dtype, tensor.shape, isinstance(tensor, Storage)))

    record = (
        checkpoint.tree,
        {key: vars(item) for key, item in checkpoint.items.items()},
        {name: vars(place) for name, place in origin.places.items()},
    )
    blobs[_ORIGIN] = bytes_reader(pickles.dump(record, spell))
    blobs |= {_FILE + name: bytes_reader(data) for name, data in checkpoint.files.items()}
    return Extras(format, {"form": checkpoint.form}, blobs)


def unpack(extras: Extras) -> Origin:
    """A copy of the checkpoint, which the caller may change."""
    blobs: dict[Tensor, str] = {}

    def interpret(record: Call | Persistent) -> Value:
        if isinstance(record, Call):
            return record
        name, dtype, shape, is_storage = record.id
        cut = functools.partial(recut, bytes_reader(b"") if name is None else extras.blobs[name])
        tensor = (Storage if is_storage else Tensor)(dtype, shape, cut)
        if name is not None:
            blobs[tensor] = name
        return tensor

    blob = MemoryBlob(
        bytes_of(extras.blobs[_ORIGIN]), f"the record of a {extras.format} checkpoint"
    )
    (tree, items, places), _ = pickles.load(blob, interpret=interpret)
    files = {name: bytes_of(data) for name, data in under_prefix(extras.blobs, _FILE).items()}
    items = {key: Item(**item) for key, item in items.items()}
    places = {name: Place(**place) for name, place in places.items()}
    return Origin(Checkpoint(extras.about["form"], tree, items, files), places, blobs)


def keys_of(table: Table) -> list[str]:
    return saved_keys(table, FORMAT_NAMES)


def carried(extras: Extras) -> dict[str, CarriedArray]:
    origin, arrays = unpack(extras), {}
    for key, node in nodes_of(origin.checkpoint.tree).items():
        if isinstance(tensor := node.value, Tensor) and tensor in origin.blobs:
            values = tensor.rows if is_number(item_type(tensor.dtype)) else None
            arrays[key] = CarriedArray(tensor.shape, tensor.dtype, values)
        elif isinstance(tensor, Call) and tensor.name == _SPARSE:
            with parsing(key):
                size = next(part for part in tensor.arguments[1] if isinstance(part, Call))
                arrays[key] = CarriedArray(as_shape(size.arguments[0]), "sparse", None)
    return arrays


def with_carried(extras: Extras, arrays: Mapping[str, CarriedArray]) -> Extras:
    """The tables' counters stay as they are, since they follow the tables' steps."""
    origin = unpack(extras)
    counters = {place.counter for place in origin.places.values()}
    changed = {
        origin.blobs[tensor]: recut(array.values(), BYTE)
        for key, tensor in tensors_of(nodes_of(origin.checkpoint.tree)).items()
        if (array := arrays.get(key)) and array.values and tensor.nbytes and key not in counters
    }
    return replace(extras, blobs={**extras.blobs, **changed})
