"""The parts of TensorFlow's protos that embtool uses. Other fields pass through unchanged."""

from collections.abc import Sequence
from typing import Any, Protocol

from google.protobuf import message, text_format

from embtool.containers.protobufs import message_classes
from embtool.formats.metadata import Malformed

Proto = Any  # A message. Its class is made at run time, so its fields have no static types.

_MESSAGES = {
    "Version": {"producer": (1, "int32"), "min_consumer": (2, "int32")},
    "Header": {"num_shards": (1, "int32"), "endianness": (2, "int32"), "version": (3, "Version")},
    "Dim": {"size": (1, "int64")},
    "Shape": {"dim": (2, "Dim[]")},
    "Extent": {"start": (1, "int64"), "length": (2, "int64")},
    "Slice": {"extent": (1, "Extent[]")},
    "Entry": {
        "dtype": (1, "int32"),
        "shape": (2, "Shape"),
        "shard_id": (3, "int32"),
        "offset": (4, "int64"),
        "size": (5, "int64"),
        "crc32c": (6, "fixed32"),
        "slices": (7, "Slice[]"),
    },
    "TableLayout": {
        "table_name": (1, "string"),
        "stacked_table_name": (2, "string"),
        "num_sparse_cores": (3, "int64"),
        "num_partitions": (4, "int64"),
        "total_rows_per_sparse_core_shard": (5, "int64"),
        "unsharded_shape": (6, "int64[]"),
        "unsharded_padded_shape": (7, "int64[]"),
        "sparse_core_shard_row_offset": (8, "int64"),
        "sparse_core_shard_rotation": (9, "int64"),
        "per_sparse_core_batch_size": (10, "int64"),
    },
    "TableLayouts": {"tables": (1, "TableLayout[]")},
    "Child": {"node_id": (1, "int32"), "local_name": (2, "string")},
    "Attribute": {
        "name": (1, "string"),
        "full_name": (2, "string"),
        "checkpoint_key": (3, "string"),
    },
    "Slot": {
        "original_variable_node_id": (1, "int32"),
        "slot_name": (2, "string"),
        "slot_variable_node_id": (3, "int32"),
    },
    "Flag": {"value": (1, "bool")},
    "Node": {
        "children": (1, "Child[]"),
        "attributes": (2, "Attribute[]"),
        "slot_variables": (3, "Slot[]"),
        "has_checkpoint_values": (5, "Flag"),
    },
    "ObjectGraph": {"nodes": (1, "Node[]")},
    "CheckpointState": {
        "model_checkpoint_path": (1, "bytes"),
        "all_model_checkpoint_paths": (2, "bytes[]"),
    },
}


class TableLayout(Protocol):
    """Where a v3 table lies in its stack."""

    table_name: str
    stacked_table_name: str
    num_sparse_cores: int
    num_partitions: int
    total_rows_per_sparse_core_shard: int
    unsharded_shape: Sequence[int]
    unsharded_padded_shape: Sequence[int]
    sparse_core_shard_row_offset: int
    sparse_core_shard_rotation: int

    def SerializeToString(self) -> bytes: ...


# No length means the whole axis, and 0 means none of it, so it must be known whether it is set.
_CLASSES = message_classes(_MESSAGES, one_of={"Extent": ["length"]})


def new(kind: str, **fields: object) -> Proto:
    return _CLASSES[kind](**fields)


def parse(kind: str, data: bytes) -> Proto:
    try:
        return _CLASSES[kind].FromString(data)
    except message.DecodeError:
        raise Malformed(f"a record ({kind}) cannot be decoded") from None


def parse_state(text: str) -> Proto:
    """The `checkpoint` file of a directory. Text that does not parse names no checkpoint."""
    try:
        return text_format.Parse(text, new("CheckpointState"), allow_unknown_field=True)
    except (text_format.ParseError, RecursionError):
        return new("CheckpointState")


def state_text(name: bytes) -> str:
    state = new("CheckpointState", model_checkpoint_path=name, all_model_checkpoint_paths=[name])
    return text_format.MessageToString(state)
