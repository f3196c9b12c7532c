"""TFRecords of `tf.Example` as records. A feature is a column of lists, null where it is absent."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from google.protobuf import message
from google.protobuf.unknown_fields import UnknownFieldSet

from embtool.containers.columns import ColumnType
from embtool.containers.detect import Container
from embtool.containers.named_fields import Chunk, NamedFields
from embtool.containers.protobufs import message_classes
from embtool.containers.records import Batch, by_position
from embtool.containers.tfrecord import numbered_records
from embtool.errors import BadInput
from embtool.units import KIB

# A `tf.SequenceExample` starts like an example, so its second field is here to tell them apart.
_MESSAGES = {
    "Bytes": {"value": (1, "bytes[]")},
    "Floats": {"value": (1, "float[]")},
    "Integers": {"value": (1, "int64[]")},
    "Feature": {
        "bytes_list": (1, "Bytes"),
        "float_list": (2, "Floats"),
        "int64_list": (3, "Integers"),
    },
    "Features": {"feature": (1, "Feature{}")},
    "Example": {"features": (1, "Features"), "feature_lists": (2, "bytes")},
}
_EXAMPLE = message_classes(_MESSAGES, one_of={"Feature": _MESSAGES["Feature"]})["Example"]
_ITEM_TYPES = {"bytes_list": pa.binary(), "float_list": pa.float32(), "int64_list": pa.int64()}
_CHUNK_BYTES = 256 * KIB  # Parsed, an id of one byte takes up to 40.
_MOST_RECORDS = 1 << 12
_Chunk = Chunk[message.Message]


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


class ExampleRecords(NamedFields[message.Message]):
    """`names` are the first records' features and those asked for. After reading, they are all."""

    def _chunks(self, file: Container) -> Iterator[_Chunk]:
        examples, size = [], 0
        for number, data in numbered_records(file.stream):
            examples.append(_features(data, file.name, number))
            size += len(data)
            if size >= _CHUNK_BYTES or len(examples) == _MOST_RECORDS:
                yield Chunk(file.name, np.arange(number - len(examples), number) + 1, examples)
                examples, size = [], 0
        if examples:
            yield Chunk(file.name, np.arange(number - len(examples), number) + 1, examples)

    def _learn_names(self, records: Sequence[Mapping[str, message.Message]]) -> None:
        self._seen.update(*records)
        self.names = sorted(self._seen)
        self.types = [_column_type(name, records) for name in self.names]

    def _batch(self, chunk: _Chunk, positions: Sequence[int] | None) -> Batch:
        self._seen.update(*chunk.records)
        wanted = self._wanted(positions)
        columns = [self._column(self.names[position], chunk) for position in wanted]
        return Batch(by_position(columns, wanted), chunk.file, "record", chunk.numbers)

    def batches(self, positions: Sequence[int] | None = None) -> Iterator[Batch]:
        yield from super().batches(self._wanted(positions))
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


def _column_type(name: str, examples: Sequence[Mapping[str, message.Message]]) -> ColumnType:
    kind = next(example[name] for example in examples if name in example).WhichOneof("kind")
    return ColumnType.LIST if kind == "float_list" else ColumnType.OTHER
