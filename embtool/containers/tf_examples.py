"""TFRecords of `tf.Example` as records. A feature is a column of lists, null where it is absent."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory, text_format
from google.protobuf.unknown_fields import UnknownFieldSet

from embtool.containers.columns import ColumnType
from embtool.containers.detect import Container
from embtool.containers.records import Batch, Records, by_position
from embtool.containers.spelling import column_name
from embtool.containers.tfrecord import numbered_records
from embtool.errors import BadInput, unknown
from embtool.units import KIB

# A `tf.SequenceExample` starts like an example, so its second field is here to tell them apart.
_SCHEMA = """
name: "example.proto" syntax: "proto3"
message_type { name: "Bytes"
  field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_BYTES } }
message_type { name: "Floats"
  field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_FLOAT } }
message_type { name: "Integers"
  field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_INT64 } }
message_type { name: "Feature"
  oneof_decl { name: "kind" }
  field { name: "bytes_list" number: 1 type: TYPE_MESSAGE type_name: ".Bytes" oneof_index: 0 }
  field { name: "float_list" number: 2 type: TYPE_MESSAGE type_name: ".Floats" oneof_index: 0 }
  field { name: "int64_list" number: 3 type: TYPE_MESSAGE type_name: ".Integers" oneof_index: 0 } }
message_type { name: "Features"
  field { name: "feature" number: 1 label: LABEL_REPEATED
    type: TYPE_MESSAGE type_name: ".Features.FeatureEntry" }
  nested_type { name: "FeatureEntry"
    options { map_entry: true }
    field { name: "key" number: 1 type: TYPE_STRING }
    field { name: "value" number: 2 type: TYPE_MESSAGE type_name: ".Feature" } } }
message_type { name: "Example"
  field { name: "features" number: 1 type: TYPE_MESSAGE type_name: ".Features" }
  field { name: "feature_lists" number: 2 type: TYPE_BYTES } }
"""
_ITEM_TYPES = {"bytes_list": pa.binary(), "float_list": pa.float32(), "int64_list": pa.int64()}
_CHUNK_BYTES = 256 * KIB  # Parsed, an id of one byte takes up to 40.
_MOST_RECORDS = 1 << 12


_Chunk = tuple[str, np.ndarray, list[Mapping[str, message.Message]]]


def _example_class() -> type[message.Message]:
    pool = descriptor_pool.DescriptorPool()
    pool.Add(text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto()))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


_EXAMPLE = _example_class()


def _features(data: bytes, file: str, number: int) -> Mapping[str, message.Message]:
    try:
        example: Any = _EXAMPLE.FromString(data)  # Its class is made at run time.
        # Protobuf parses most messages as any other, and sets aside the fields that do not fit.
        is_example = not (UnknownFieldSet(example) or UnknownFieldSet(example.features))
    except message.DecodeError:
        is_example = False
    if not is_example or example.feature_lists:
        what = "a tf.SequenceExample or the like" if is_example else "another kind of data"
        raise BadInput(
            f"{file}, record {number} is {what}, not a tf.Example. "
            "Write each sample as a tf.Example, with a list for each feature."
        )
    return example.features.feature


class ExampleRecords(Records):
    """`names` are the first records' features and those asked for. After reading, they are all."""

    def __init__(
        self, container: Container, files: Iterable[Container], share: Iterable[Container] | None
    ) -> None:
        self.name, self.options = container.name, container.options
        self._kinds: dict[str, str] = {}
        chunks = (chunk for file in files for chunk in _chunks(file))
        first = list(itertools.islice(chunks, 1))
        self._is_whole = share is None
        self._chunks: Iterator[_Chunk] = itertools.chain(first, chunks)
        if share is not None:
            self._chunks = (chunk for file in share for chunk in _chunks(file))
        examples = first[0][2] if first else []
        self._seen = {name for example in examples for name in example}
        self.names = sorted(self._seen)
        self.types = [_column_type(name, examples) for name in self.names]

    def found(self) -> dict[str, str | None]:
        seen = {name: self._kinds.get(name, "") for name in self._seen}
        return {name: seen.get(name) for name in self.names}

    def position(self, name: str) -> int:
        """Any name may yet come, so one that never does is refused only after the last batch."""
        if column_name(name) not in map(column_name, self.names):
            self.names.append(name)
            self.types.append(ColumnType.OTHER)
        return super().position(name)

    def batches(self, positions: Sequence[int] | None = None) -> Iterator[Batch]:
        wanted = self._wanted(positions)
        for chunk in self._chunks:
            self._seen.update(*chunk[2])
            columns = [self._column(self.names[position], chunk) for position in wanted]
            yield Batch(by_position(columns, wanted), chunk[0], "record", chunk[1])
        unseen = [name for name in self.names if name not in self._seen]
        if unseen and self._is_whole:
            raise unknown("column", unseen[0], sorted(self._seen), self.name)
        late = sorted(self._seen.difference(self.names))
        self.names += late
        self.types += [ColumnType.OTHER] * len(late)

    def _column(self, name: str, chunk: _Chunk) -> pa.Array:
        file, numbers, examples = chunk
        items: list[int | float | bytes] = []
        ends, is_absent = [0], np.zeros(len(examples), bool)
        kind = self._kinds.get(name)
        for index, example in enumerate(examples):
            if (feature := example.get(name)) is None:
                is_absent[index] = True
            elif kind and (values := getattr(feature, kind).value[:]):
                items += values
            elif (own := feature.WhichOneof("kind")) and (values := getattr(feature, own).value):
                if kind:
                    raise BadInput(
                        f"{file}, record {numbers[index]}: feature {name!r} has its values in "
                        f"{own}, but earlier records have them in {kind}."
                    )
                kind = self._kinds[name] = own
                items += values
            ends.append(len(items))
        flat = pa.array(items, _ITEM_TYPES.get(kind or "", pa.null()))
        return pa.ListArray.from_arrays(pa.array(ends, pa.int32()), flat, mask=pa.array(is_absent))


def _chunks(file: Container) -> Iterator[_Chunk]:
    examples, size = [], 0
    for number, data in numbered_records(file.stream):
        examples.append(_features(data, file.name, number))
        size += len(data)
        if size >= _CHUNK_BYTES or len(examples) == _MOST_RECORDS:
            yield file.name, np.arange(number - len(examples), number) + 1, examples
            examples, size = [], 0
    if examples:
        yield file.name, np.arange(number - len(examples), number) + 1, examples


def _column_type(name: str, examples: Sequence[Mapping[str, message.Message]]) -> ColumnType:
    kind = next(example[name] for example in examples if name in example).WhichOneof("kind")
    return ColumnType.LIST if kind == "float_list" else ColumnType.OTHER
