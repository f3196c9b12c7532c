"""What is kept of an Orbax checkpoint, so that it can be written back alike.

Each table keeps its place and its part of the spec. All other files are carried byte for byte.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field

from embtool.engine.source import Extras
from embtool.formats.byte_rows import bytes_reader, file_reader, json_of, json_reader
from embtool.formats.checkpoints.orbax.checkpoint import Key, Leaf, LeafJson
from embtool.formats.checkpoints.orbax.steps import Files
from embtool.formats.checkpoints.orbax.textproto import Message
from embtool.formats.metadata import check_path
from embtool.rows.chained import ChainedRows
from embtool.rows.readers import ConvertedRows, OffsetRows, RowReader
from embtool.tables.table import Table

FORMAT_NAME = "orbax"
NOTE_FILE = "_embtool.json"  # What Orbax and the spec have no place for. Trainers ignore it.


@dataclass(frozen=True)
class SlotLeaf:
    """Where a slot of an ordinary array was.

    is_wide: it had the table's shape, and not one number a row.
    is_negated: the trainer keeps it with the other sign.
    """

    leaf: Leaf
    dtype: str
    is_wide: bool
    is_negated: bool = False

    def signed(self, rows: RowReader) -> RowReader:
        """The trainer's values as embtool's, or embtool's as the trainer's."""
        if self.is_negated:
            return ConvertedRows(rows, rows.row_type, lambda values, _: -values)
        return rows


@dataclass(frozen=True)
class Origin:
    """An ordinary array has only `leaf` and `slot_leaves`, and a SparseCore table has the rest.

    home: the node of the tree that held its stack.
    slots: the keys of each slot below the stack's `slot`.
    no_slots: the type of the empty `slot`, if there was one.
    leading_axis: `shard` or `device`, if its arrays had three axes.
    spec, stack_spec: its part of the embedding spec, and its stack's without the tables.
    feature_ranks: where its features came among those of all tables.
    keras_prefix: what came before its stack's name in a variable's name, if keras-rs saved it.
    """

    leaf: Leaf | None = None
    home: Leaf | None = None
    slots: Mapping[str, tuple[Key, ...]] = field(default_factory=dict)
    no_slots: str | None = None
    leading_axis: str | None = None
    spec: Message = field(default_factory=dict)
    stack_spec: Message = field(default_factory=dict)
    feature_ranks: Sequence[int] = ()
    keras_prefix: str | None = None
    slot_leaves: Mapping[str, SlotLeaf] = field(default_factory=dict)

    @property
    def leaves(self) -> list[Leaf]:
        """Those of an ordinary array and of its slots."""
        return [self.leaf, *(slot.leaf for slot in self.slot_leaves.values())] if self.leaf else []

    @classmethod
    def of(cls, table: Table) -> "Origin":
        record = dict(table.origin)
        if record.pop("format", None) != FORMAT_NAME:
            return cls()
        if "leaf" in record:
            slot_leaves = {
                slot: SlotLeaf(**item | {"leaf": Leaf.from_json(item["leaf"])})
                for slot, item in record.get("slot_leaves", {}).items()
            }
            return cls(leaf=Leaf.from_json(record["leaf"]), slot_leaves=slot_leaves)
        slots = {slot: tuple(map(tuple, keys)) for slot, keys in record.pop("slots").items()}
        return cls(home=Leaf.from_json(record.pop("home")), slots=slots, **record)

    def to_json(self) -> dict[str, object]:
        if self.leaf:
            slot_leaves = {
                slot: asdict(item) | {"leaf": item.leaf.to_json()}
                for slot, item in self.slot_leaves.items()
            }
            return {"format": FORMAT_NAME, "leaf": self.leaf.to_json(), "slot_leaves": slot_leaves}
        return {
            "format": FORMAT_NAME,
            "home": self.home and self.home.to_json(),
            "slots": {slot: list(map(list, keys)) for slot, keys in self.slots.items()},
            "no_slots": self.no_slots,
            "leading_axis": self.leading_axis,
            "spec": self.spec,
            "stack_spec": self.stack_spec,
            "feature_ranks": list(self.feature_ranks),
            **({"keras_prefix": self.keras_prefix} if self.keras_prefix else {}),
        }


@dataclass(frozen=True)
class StepOrigin:
    """Where the tables were in their checkpoint, and what its step was called.

    number: that of the step's directory, saved when the furthest table had taken `steps`.
    home: the node of the tree that holds the first stack.
    taken: the paths of the leaves that were tables or slots.
    spec_path, spec: the spec's file, and its fields other than the stacks.
    carried_stacks: the leaves of the stacks, if only ordinary arrays beside them were taken.
    """

    number: int = 0
    steps: int = 0
    prefix: str = ""
    digits: int = 1
    home: LeafJson | None = None
    taken: list[str] = field(default_factory=list)
    spec_path: str | None = None
    spec: Message = field(default_factory=dict)
    carried_stacks: list[LeafJson] = field(default_factory=list)


def pack(origin: StepOrigin, files: Files) -> Extras:
    """There may be very many small files, so they travel as one blob and an index."""
    index = json_reader({path: extent.size for path, extent in files.items()})
    parts = [file_reader(item) for item in files.values()]
    blobs = {"index": index, "files": ChainedRows(parts or [bytes_reader(b"")])}
    return Extras(FORMAT_NAME, asdict(origin), blobs)


def unpack(extras: Extras) -> tuple[StepOrigin, dict[str, RowReader]]:
    sizes = json_of(extras.blobs["index"])
    starts = itertools.accumulate(sizes.values(), initial=0)
    files: dict[str, RowReader] = {}
    for (path, size), start in zip(sizes.items(), starts, strict=False):
        check_path(path, "the rest of the checkpoint")
        files[path] = OffsetRows(extras.blobs["files"], start, size)
    return StepOrigin(**extras.about), files
