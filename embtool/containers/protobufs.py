"""Classes of protobuf messages, made at run time, so that no compiled schema is needed."""

from collections.abc import Collection, Mapping

from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory

Fields = Mapping[str, tuple[int, str]]
_Field = descriptor_pb2.FieldDescriptorProto


def message_classes(
    messages: Mapping[str, Fields], one_of: Mapping[str, Collection[str]]
) -> dict[str, type[message.Message]]:
    """Each field is its number and its type. `T[]` repeats a type, and `T{}` maps strings to it.

    one_of: for some messages, the fields that make up a `oneof`, which is named `kind`.
    """
    file = descriptor_pb2.FileDescriptorProto(name="messages.proto", syntax="proto3")
    for name, fields in messages.items():
        described = file.message_type.add(name=name)
        _add_fields(described, fields)
        if name in one_of:
            described.oneof_decl.add(name="kind")
            for field in described.field:
                if field.name in one_of[name]:
                    field.oneof_index = 0
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {
        name: message_factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in messages
    }


def _add_fields(described: descriptor_pb2.DescriptorProto, fields: Fields) -> None:
    for name, (number, kind) in fields.items():
        item = kind.rstrip("[]{}")
        field = described.field.add(name=name, number=number)
        field.label = _Field.LABEL_OPTIONAL if item == kind else _Field.LABEL_REPEATED
        if kind.endswith("{}"):
            entry = described.nested_type.add(name=f"{name.title()}Entry")
            entry.options.map_entry = True
            _add_fields(entry, {"key": (1, "string"), "value": (2, item)})
            item = f"{described.name}.{entry.name}"
        if item.islower():
            field.type = getattr(_Field, f"TYPE_{item.upper()}")
        else:
            field.type, field.type_name = _Field.TYPE_MESSAGE, f".{item}"
