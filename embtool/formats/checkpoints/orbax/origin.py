"""What a table remembers of its Orbax checkpoint, so that it can be written back alike."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from embtool.formats.checkpoints.orbax.checkpoint import Key, Leaf
from embtool.formats.checkpoints.orbax.extras import FORMAT_NAME
from embtool.formats.checkpoints.orbax.textproto import Message
from embtool.tables.table import Table


@dataclass(frozen=True)
class Origin:
    """An ordinary array has only `leaf`, and a SparseCore table has all the rest.

    home: the node of the tree that held its stack.
    slots: the keys of each slot below the stack's `slot`.
    no_slots: the type of the empty `slot`, if there was one.
    leading_axis: `shard` or `device`, if its arrays had three axes.
    spec, stack_spec: its part of the embedding spec, and its stack's without the tables.
    feature_ranks: where its features came among those of all tables.
    """

    leaf: Leaf | None = None
    home: Leaf | None = None
    slots: Mapping[str, tuple[Key, ...]] = field(default_factory=dict)
    no_slots: str | None = None
    leading_axis: str | None = None
    spec: Message = field(default_factory=dict)
    stack_spec: Message = field(default_factory=dict)
    feature_ranks: Sequence[int] = ()

    @classmethod
    def of(cls, table: Table) -> "Origin":
        record = dict(table.origin)
        if record.pop("format", None) != FORMAT_NAME:
            return cls()
        if "leaf" in record:
            return cls(leaf=Leaf.from_json(record["leaf"]))
        slots = {slot: tuple(map(tuple, keys)) for slot, keys in record.pop("slots").items()}
        return cls(home=Leaf.from_json(record.pop("home")), slots=slots, **record)

    def to_json(self) -> dict[str, object]:
        if self.leaf:
            return {"format": FORMAT_NAME, "leaf": self.leaf.to_json()}
        return {
            "format": FORMAT_NAME,
            "home": self.home and self.home.to_json(),
            "slots": {slot: list(map(list, keys)) for slot, keys in self.slots.items()},
            "no_slots": self.no_slots,
            "leading_axis": self.leading_axis,
            "spec": self.spec,
            "stack_spec": self.stack_spec,
            "feature_ranks": list(self.feature_ranks),
        }
