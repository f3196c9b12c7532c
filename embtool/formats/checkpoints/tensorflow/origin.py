"""What is kept of a TensorFlow checkpoint, so that it can be written back alike.

Each table keeps its keys. The other variables are carried as bytes, with their own checksums.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from embtool.engine.source import Extras
from embtool.formats.byte_rows import bytes_reader
from embtool.formats.checkpoints.counters import counter_at, step_in
from embtool.formats.checkpoints.tensorflow import crc
from embtool.formats.checkpoints.tensorflow.bundle import (
    DTYPE_CODES,
    STRING,
    Bundle,
    Slice,
    Variable,
    number_type,
    string_bytes,
)
from embtool.formats.checkpoints.tensorflow.names import FORMAT_NAME, V1, VALUE
from embtool.layout.layout import Layout
from embtool.rows.readers import RowReader
from embtool.rows.retyped import RetypedRows
from embtool.tables.table import RowType, Table

Order = tuple[str, int]  # A strategy and a number of shards.
_LEFT_OUT_IF_NONE = ("order", "member", "sparsecore", "under_optimizer", "stems")
GLOBAL_STEP = "global_step"
# A count of saves, which numbers the files of an object checkpoint, is not among them.
_OF_OPTIMIZER = ("optimizer/iter", "optimizer/inner_optimizer/_iterations", "optimizer/_iterations")
_COUNTERS = (GLOBAL_STEP, *(path + VALUE for path in (GLOBAL_STEP, *_OF_OPTIMIZER, "step")))


@dataclass(frozen=True)
class Origin:
    """The defaults describe a table that came from another format.

    name: the table's name when it was read.
    keys: the checkpoint's key for each array.
    sliced: whether it was saved in slices, even if only one.
    layout: that of the whole checkpoint, if it had one.
    order: that of this table's rows, for v1 and v2.
    member, sparsecore: the trainer's name for a v3 table, and its layout record in base64.
    under_optimizer: an optimizer object kept its slots, so the object graph ties its keys together.
    stems: for a hash table, the keys of each array's partitions, without `-keys` or `-values`.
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
    under_optimizer: bool | None = None
    stems: Mapping[str, Sequence[str]] | None = None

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


@dataclass(frozen=True)
class Carried:
    """A variable with the bytes of each of its slices, whose places are not yet known."""

    variable: Variable
    blobs: Sequence[RowReader]

    @classmethod
    def scalar(cls, key: str, dtype: int, data: bytes, checksum: int) -> "Carried":
        variable = Variable(key, dtype, (), (Slice(None, 0, 0, len(data), checksum),))
        return cls(variable, [bytes_reader(data)])

    @classmethod
    def string(cls, key: str, text: bytes) -> "Carried":
        return cls.scalar(key, STRING, *string_bytes(text))

    @classmethod
    def counter(cls, key: str, step: int, dtype: int = DTYPE_CODES["int64"]) -> "Carried":
        own = number_type(dtype)
        assert own is not None
        data = counter_at(step, own, key).tobytes()
        return cls.scalar(key, dtype, data, crc.checksum(data))


def find_counters(bundle: Bundle, of_optimizers: Iterable[str]) -> dict[str, int]:
    """The value of each variable that counts steps, by key. The first gives the tables' step."""
    found = {}
    for variable in filter(None, map(bundle.variables.get, (*_COUNTERS, *of_optimizers))):
        dtype = number_type(variable.dtype)
        if not variable.shape and dtype is not None and dtype.kind == "i":
            found[variable.key] = step_in(
                RetypedRows(bundle.stored(variable)[0], RowType(dtype, ()))
            )
    return found


def counters_in(extras: Extras) -> Mapping[str, int]:
    """Older table sets record only the first counter."""
    about = extras.about
    return about.get("counters", {about["counter"]: about["step"]} if about["counter"] else {})


def pack(
    bundle: Bundle,
    variables: Iterable[Variable],
    counters: Mapping[str, int],
    tables: Iterable[Table],
) -> Extras:
    """The origins of the `tables` are for whichever tables take their places later."""
    counter, step = next(iter(counters.items()), (None, 0))
    about = {
        "prefix": bundle.prefix.name,
        "counter": counter,
        "step": step,
        "counters": counters,
        "origins": {table.name: table.origin for table in tables},
    }
    items = (Carried(variable, bundle.stored(variable)) for variable in variables)
    return with_packed(Extras(FORMAT_NAME, about, {}), items)


def with_packed(extras: Extras, items: Iterable[Carried]) -> Extras:
    records: list[object] = []
    blobs: list[RowReader] = []
    for item in items:
        variable = item.variable
        parts = [[part.extents, part.checksum] for part in variable.slices]
        records.append([variable.key, variable.dtype, variable.shape, parts])
        blobs += item.blobs
    numbered = {str(number): blob for number, blob in enumerate(blobs)}
    return replace(extras, about={**extras.about, "variables": records}, blobs=numbered)


def unpack(extras: Extras) -> Iterator[Carried]:
    count = 0
    for key, dtype, shape, records in extras.about["variables"]:
        blobs = [extras.blobs[str(count + number)] for number in range(len(records))]
        parts = tuple(
            Slice(extents and tuple(map(tuple, extents)), 0, 0, blob.rows, checksum)
            for (extents, checksum), blob in zip(records, blobs, strict=True)
        )
        count += len(blobs)
        yield Carried(Variable(key, dtype, tuple(shape), parts), blobs)
