"""What a table remembers of its TensorFlow checkpoint, so that it can be written back alike."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from embtool.formats.checkpoints.tensorflow.names import FORMAT_NAME, V1
from embtool.layout.layout import Layout
from embtool.tables.table import Table

Order = tuple[str, int]  # A strategy and a number of shards.
_LEFT_OUT_IF_NONE = ("order", "member", "sparsecore")


@dataclass(frozen=True)
class Origin:
    """The defaults describe a table that came from another format.

    name: the table's name when it was read.
    keys: the checkpoint's key for each array.
    sliced: whether it was saved in slices, even if only one.
    layout: that of the whole checkpoint, if it had one.
    order: that of this table's rows, for v1 and v2.
    member, sparsecore: the trainer's name for a v3 table, and its layout record in base64.
    """

    flavour: str = V1
    name: str | None = None
    keys: Mapping[str, str] = field(default_factory=dict)
    optimizer: str | None = None
    sliced: bool = True
    layout: Order | None = None
    order: Order | None = None
    member: str | None = None
    sparsecore: str | None = None

    @classmethod
    def of(cls, table: Table) -> "Origin":
        record = dict(table.origin)
        if record.pop("format", None) != FORMAT_NAME:
            return cls()
        for name in ("layout", "order"):
            record[name] = tuple(record[name]) if record.get(name) else None
        return cls(**record)

    def to_json(self) -> dict[str, object]:
        record: dict[str, object] = {"format": FORMAT_NAME}
        for name, value in vars(self).items():
            if value is not None or name not in _LEFT_OUT_IF_NONE:
                record[name] = list(value) if isinstance(value, tuple) else value
        return record

    def was_saved_in(self, layout: Layout) -> bool:
        return self.layout == (layout.strategy, layout.shards)
