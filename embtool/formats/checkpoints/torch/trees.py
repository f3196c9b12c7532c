"""A checkpoint's nested dictionaries, and the dotted key of everything in them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from embtool.containers.pickles import MAX_DEPTH, Call, Value
from embtool.formats.checkpoints.torch.tensors import Tensor
from embtool.formats.metadata import Malformed

Path = tuple[str | int, ...]
Form = Literal["file", "ranks", "dcp", "huggingface"]
# A small pickle can share its parts so that it has countless paths.
_MOST_NODES = 1 << 22
_MOST_CHARACTERS = 1 << 28  # Of all keys. An item of a list counts as one.
_MOST_KEY_LENGTH = 4096
_PARAMETERS = ("torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state")
_IN_MODULE = ("_parameters", "_buffers", "_modules")


@dataclass(frozen=True)
class Item:
    """Where a value of a Distributed Checkpoint lies: in which folder, and under which key."""

    folder: str
    key: str
    path: Path


@dataclass(frozen=True)
class Checkpoint:
    """All that was saved, with each tensor as a `Tensor`.

    items: for a Distributed Checkpoint, whose `tree` is one dictionary with the same keys.
    files: what lay beside its `model` and `optimizer` folders.
    """

    form: Form
    tree: Value
    items: Mapping[str, Item] = field(default_factory=dict)
    files: Mapping[str, bytes] = field(default_factory=dict)


@dataclass(frozen=True)
class Node:
    """A value, which is `holder[place]` unless it cannot be replaced."""

    value: Value
    holder: Value = None
    place: Value = None


def entries_of(value: Value) -> dict[Value, Value] | None:
    """The content of a dictionary of any class."""
    if isinstance(value, Call) and (value.entries or value.name == "collections.OrderedDict"):
        return value.entries
    return value if isinstance(value, dict) else None


def unwrapped(value: Value) -> Value:
    """The tensor of an `nn.Parameter`. Anything else as it is."""
    is_parameter = isinstance(value, Call) and value.name in _PARAMETERS
    return value.arguments[0] if is_parameter else value


def _holders(value: Value) -> Iterator[dict[Value, Value] | Sequence[Value]]:
    if (entries := entries_of(value)) is not None:
        yield entries
    elif isinstance(value, list | tuple):
        yield value
    elif isinstance(value, Call):  # A whole `nn.Module` has the keys of its `state_dict`.
        yield from filter(None, (entries_of(value.fields.get(name)) for name in _IN_MODULE))


def nodes_of(tree: Value) -> dict[str, Node]:
    """Every value by its key, in the order of saving. The root's key is empty."""
    nodes: dict[str, Node] = {}
    characters = 0

    def visit(key: str, node: Node, above: tuple[int, ...]) -> None:
        nonlocal characters
        characters += len(key) + (len(node.value) if isinstance(node.value, list | tuple) else 0)
        if len(nodes) > _MOST_NODES or characters > _MOST_CHARACTERS:
            raise Malformed("it has too many keys")
        if len(above) > MAX_DEPTH or len(key) > _MOST_KEY_LENGTH:
            raise Malformed("it has a key that is too long")
        if key in nodes:  # `{"a.b": 1, "a": {"b": 2}}`
            key = f"{key}#{len(nodes)}"
        nodes[key] = node
        if id(node.value) in above:
            return
        for holder in _holders(node.value):
            for place, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
                if isinstance(holder, dict) or not isinstance(value, int | float | str):
                    child = Node(unwrapped(value), holder, place)
                    name = place if isinstance(place, str | int) else "?"
                    visit(f"{key}.{name}" if key else str(name), child, (*above, id(node.value)))

    visit("", Node(unwrapped(tree)), ())
    return nodes


def tensors_of(nodes: Mapping[str, Node]) -> dict[str, Tensor]:
    return {key: node.value for key, node in nodes.items() if isinstance(node.value, Tensor)}


def flattened(value: Value, path: Path = ()) -> Iterator[tuple[Path, Value]]:
    """The values that `dcp.save` would write one by one."""
    if (entries := entries_of(value)) is not None:
        for key, item in entries.items():
            yield from flattened(item, (*path, str(key)))
    elif isinstance(value, list) and _is_nested(value):
        for number, item in enumerate(value):
            yield from flattened(item, (*path, number))
    else:
        yield path, unwrapped(value)


def _is_nested(value: Value) -> bool:
    if isinstance(value, list):
        return any(map(_is_nested, value))
    return isinstance(unwrapped(value), Tensor) or entries_of(value) is not None


def nested(values: Iterable[tuple[Path, Value]]) -> dict[Value, Value]:
    """The inverse of `flattened`. A number in a path is a place in a list."""
    root: dict[Value, Value] = {}
    for path, value in values:
        holder: Value = root
        for step, following in zip(path, (*path[1:], None), strict=True):
            new = value if following is None else [] if isinstance(following, int) else {}
            if isinstance(step, int):
                if not 0 <= step <= _MOST_NODES:
                    raise Malformed("a list is impossibly long")
                holder.extend([None] * (step + 1 - len(holder)))
                holder[step] = new if holder[step] is None else holder[step]
            else:
                holder.setdefault(step, new)
            holder = holder[step]
        if holder is not value:
            raise Malformed(f"it has two values at {path}")
    for node in nodes_of(root).values():
        _number_parameters(node.value)
    return root


def _number_parameters(value: Value) -> None:
    """`dcp.save` makes text of an optimizer's numbers, which `load_state_dict` would then skip."""
    if isinstance(value, dict) and "param_groups" in value and isinstance(value.get("state"), dict):
        states = value["state"].items()
        value["state"] = {int(key) if str(key).isdecimal() else key: it for key, it in states}
