"""Reading the embedding spec: which tables each stack holds, where, and for which features."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from embtool.errors import BadInput, listed
from embtool.formats.checkpoints.orbax import textproto
from embtool.formats.checkpoints.orbax.folders import Files, parsing
from embtool.formats.checkpoints.orbax.textproto import Message, integer, integers, string
from embtool.storage.inputs import open_input
from embtool.storage.interface import Location
from embtool.storage.text import lines
from embtool.tables.table import Feature
from embtool.units import ceil_div

STACKS, TABLES, FEATURES = "stacked_table_specs", "table_specs", "feature_specs"
SPEC_FILE = "proto.pbtxt"


@dataclass(frozen=True)
class Member:
    """A table of a stack. `sample_offsets` says where each feature's samples start."""

    name: str
    rows: int
    dim: int
    offset: int
    rotation: int
    combiner: str | None
    features: tuple[Feature, ...]
    sample_offsets: tuple[int, ...]
    message: Message


@dataclass(frozen=True)
class StackSpec:
    """A stack. Its members are in the spec's order, which need not be the physical one."""

    name: str
    rows: int
    width: int
    shards: int
    limits: tuple[int, int]
    budget: int
    members: tuple[Member, ...]
    message: Message

    @property
    def physical(self) -> list[Member]:
        return sorted(self.members, key=lambda member: member.offset)


@dataclass(frozen=True)
class Spec:
    stacks: tuple[StackSpec, ...]
    message: Message

    @property
    def shards(self) -> int:
        return self.stacks[0].shards

    @property
    def members(self) -> list[Member]:
        return [member for stack in self.stacks for member in stack.members]


def spec_paths(files: Files) -> list[str]:
    """The files of a step that hold a spec, whatever their item is called."""
    texts = (path for path in files if path.endswith(".pbtxt") and path.count("/") <= 1)
    return [path for path in texts if STACKS.encode() in files[path].whole()]


def read_spec_file(path: Location) -> Spec:
    with open_input(path / SPEC_FILE if path.is_folder() else path) as stream:
        return parse_spec(list(lines(stream)), path)


def parse_spec(text: Sequence[str], where: object) -> Spec:
    with parsing(f"the spec {where}"):
        message = textproto.parse(text)
        if not message.get(STACKS):
            raise BadInput(f"{where} is not an embedding spec: it has no {STACKS}.")
        spec = Spec(tuple(map(_stack, message[STACKS])), message)
        for names in ([item.name for item in spec.stacks], [item.name for item in spec.members]):
            if len(set(names)) < len(names):
                raise ValueError(f"a name occurs twice among {listed(names)}")
        for stack in spec.stacks:
            _check(stack, spec.shards)
    return spec


def _stack(message: Message) -> StackSpec:
    return StackSpec(
        string(message, "stack_name"),
        integer(message, "stack_vocab_size"),
        integer(message, "stack_embedding_dim"),
        integer(message, "num_sparsecores"),
        (
            integer(message, "max_ids_per_partition"),
            integer(message, "max_unique_ids_per_partition"),
        ),
        integer(message, "activation_mem_bytes_limit"),
        tuple(map(_member, message[TABLES])),
        message,
    )


def _member(message: Message) -> Member:
    features = message.get(FEATURES, [])
    return Member(
        string(message, "table_name"),
        integer(message, "vocab_size"),
        integer(message, "embedding_dim"),
        integer(message, "row_offset_in_shard"),
        integer(message, "shard_rotation"),
        string(message, "combiner") or None,
        tuple(
            Feature(
                string(item, "feature_name"),
                integers(item, "input_shape"),
                integers(item, "output_shape"),
            )
            for item in features
        ),
        tuple(integer(item, "row_offset") for item in features),
        message,
    )


def _check(stack: StackSpec, shards: int) -> None:
    if not (shards and stack.shards == shards and stack.rows % shards == 0 and stack.members):
        raise ValueError(f"stack {stack.name!r} has no tables, or num_sparsecores does not fit it")
    members = stack.physical
    ends = [member.offset for member in members[1:]] + [stack.rows // shards]
    for member, end in zip(members, ends, strict=True):
        if member.offset + ceil_div(member.rows, shards) > end or member.dim > stack.width:
            raise ValueError(f"table {member.name!r} does not fit its place in {stack.name!r}")


def feature_ranks(spec: Spec) -> dict[str, list[int]]:
    """For each table, the turn of each of its features when the trainer visits them all.

    The spec keeps that order within a stack only. Across stacks, it is taken to be that of a
    dict keyed by feature or table name if the spec agrees, and else stack after stack.
    """
    Visit = tuple[int, int, Member, int]
    visits: list[Visit] = [
        (number, offset, member, index)
        for number, stack in enumerate(spec.stacks)
        for member in stack.members
        for index, offset in enumerate(member.sample_offsets or (0,))
    ]
    visits.sort(key=lambda visit: visit[:2])
    orders: list[Callable[[Visit], str]] = [
        lambda visit: visit[2].features[visit[3]].name if visit[2].features else "",
        lambda visit: visit[2].name,
    ]
    for guess in (sorted(visits, key=order) for order in orders):
        firsts = list(dict.fromkeys(visit[0] for visit in guess))
        if firsts == sorted(firsts) and sorted(guess, key=lambda visit: visit[0]) == visits:
            visits = guess
            break
    ranks = {member.name: [0] * max(1, len(member.features)) for member in spec.members}
    for rank, (_, _, member, index) in enumerate(visits):
        ranks[member.name][index] = rank
    return ranks
