"""The embedding spec: which tables each stack holds, where, and for which features.

A `Message` is opaque to other modules. They keep it so that unknown fields are written back.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from embtool.containers.text import whole_text
from embtool.errors import BadInput, listed
from embtool.formats.checkpoints.orbax import textproto
from embtool.formats.checkpoints.orbax.origin import Origin
from embtool.formats.checkpoints.orbax.steps import Files
from embtool.formats.checkpoints.orbax.textproto import (
    Message,
    children,
    integer,
    integers,
    spelled,
    string,
    updated,
    without,
)
from embtool.formats.metadata import parsing
from embtool.layout.layout import Layout, Limits, Stack
from embtool.layout.stacking import PaddedStack, pad_stack
from embtool.storage.inputs import Input
from embtool.tables.table import Feature, Setting, Table
from embtool.units import ceil_div

STACKS, TABLES, FEATURES = "stacked_table_specs", "table_specs", "feature_specs"
SPEC_FILE = "proto.pbtxt"
DEFAULT_LIMIT = 256  # The library's, for both limits.
_OPTIMIZER_FIELDS = ("type", "learning_rate", "learning_rate_tag", "float_params", "bool_params")


@dataclass(frozen=True)
class OptimizerSpec:
    """A table's optimizer in the library's words. The defaults say that none is recorded."""

    type: str = ""
    learning_rate: float | None = None
    params: Mapping[str, Setting] = field(default_factory=dict)
    message: Message = field(default_factory=dict)

    @classmethod
    def of(cls, table: Message) -> "OptimizerSpec":
        message = (children(table, "optimizer") or [{}])[-1]
        rate = textproto.number(message, "learning_rate") if "learning_rate" in message else None
        params: dict[str, Setting] = {}
        for entry in children(message, "float_params"):
            params[string(entry, "key")] = textproto.number(entry, "value")
        for entry in children(message, "bool_params"):
            params[string(entry, "key")] = textproto.boolean(entry, "value")
        return cls(textproto.scalar(message, "type"), rate, params, message)

    def changed(
        self, type_: str, learning_rate: float | None, params: Mapping[str, Setting]
    ) -> "OptimizerSpec":
        """If the type stays, so does whatever else this one records."""
        kept = self if self.type == type_ else OptimizerSpec()
        params = {**kept.params, **params}
        message: Message = {"type": [type_]}
        if learning_rate is not None:
            message["learning_rate"] = [spelled(learning_rate)]
        elif "learning_rate_tag" in kept.message:
            message["learning_rate_tag"] = kept.message["learning_rate_tag"]
        for key, value in sorted(params.items()):
            group = "bool_params" if isinstance(value, bool) else "float_params"
            entry: Message = {"key": [spelled(key)], "value": [spelled(value)]}
            message.setdefault(group, []).append(entry)
        message |= without(kept.message, *_OPTIMIZER_FIELDS)
        return OptimizerSpec.of({"optimizer": [message]})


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
    optimizer: OptimizerSpec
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
    samples: int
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


def read_spec(stream: Input) -> Spec:
    return parse_spec(whole_text(stream), stream.name)


def parse_spec(text: str, where: str) -> Spec:
    with parsing(f"the spec {where}"):
        message = textproto.parse(text.split("\n"))
        if not message.get(STACKS):
            raise BadInput(f"{where} is not an embedding spec: it has no {STACKS}.")
        spec = Spec(tuple(map(_stack, children(message, STACKS))), without(message, STACKS))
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
        integer(message, "total_sample_count"),
        tuple(map(_member, children(message, TABLES))),
        without(message, TABLES),
    )


def _member(message: Message) -> Member:
    features = children(message, FEATURES)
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
        OptimizerSpec.of(message),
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


def mismatch(spec: Spec, shapes: Mapping[str, Sequence[int]]) -> str | None:
    """Why arrays of these names and shapes are not the stacks that the spec describes."""
    for stack in spec.stacks:
        if (shape := shapes.get(stack.name)) is None:
            return f"it has no stack {stack.name!r}, but {listed(shapes) or 'none at all'}"
        rows = math.prod(shape[:-1])
        if len(shape) not in (2, 3) or (rows, shape[-1]) != (stack.rows, stack.width):
            return f"stack {stack.name!r} is {list(shape)}, not [{stack.rows}, {stack.width}]"
    others = shapes.keys() - {stack.name for stack in spec.stacks}
    return f"the spec does not describe {listed(sorted(others))}" if others else None


class _Visit(NamedTuple):
    """The trainer's look at one feature. `offset` is where its samples start in its stack's."""

    stack: int
    offset: int
    table: str
    number: int
    feature: str


def feature_ranks(spec: Spec) -> dict[str, list[int]]:
    """For each table, the turn of each of its features when the trainer visits them all.

    The spec keeps that order within a stack only. Across stacks, it is taken to be that of a
    dict keyed by feature or table name if the spec agrees, and else stack after stack.
    """
    visits = [
        _Visit(place, offset, item.name, index, item.features[index].name if item.features else "")
        for place, stack in enumerate(spec.stacks)
        for item in stack.members
        for index, offset in enumerate(item.sample_offsets or (0,))
    ]
    visits.sort(key=attrgetter("stack", "offset"))
    for name in ("feature", "table"):
        guess = sorted(visits, key=attrgetter(name))
        firsts = list(dict.fromkeys(visit.stack for visit in guess))
        if firsts == sorted(firsts) and sorted(guess, key=attrgetter("stack")) == visits:
            visits = guess
            break
    ranks = {member.name: [0] * max(1, len(member.features)) for member in spec.members}
    for rank, visit in enumerate(visits):
        ranks[visit.table][visit.number] = rank
    return ranks


def spec_text(
    old: Message, layout: Layout, tables: Mapping[str, tuple[Table, OptimizerSpec]]
) -> str:
    """The spec of these tables. Like the library's, it has them in the order of their features."""
    stacks = [
        _stack_message(stack, layout, [tables[name] for name in tables if name in stack.tables])
        for stack in layout.stacks_of(tables)
    ]
    return "".join(textproto.render(updated(old, stacked_table_specs=stacks)))


def saved_spec_text(old: Message, layout: Layout, tables: Mapping[str, Table]) -> str:
    """The spec that these tables were read with, but with the layout's limits."""
    stacks = []
    for stack in layout.stacks:
        origins = [Origin.of(table) for name, table in tables.items() if name in stack.tables]
        own = origins[0].stack_spec
        # The library writes the tables before this field.
        message = without(own, "activation_mem_bytes_limit")
        message |= {TABLES: [origin.spec for origin in origins], **own}
        if stack.limits:
            message["max_ids_per_partition"] = [spelled(stack.limits.max_ids)]
            message["max_unique_ids_per_partition"] = [spelled(stack.limits.max_uniques)]
        stacks.append(message)
    return "".join(textproto.render(updated(old, stacked_table_specs=stacks)))


def saved_padding(tables: Sequence[Table]) -> PaddedStack:
    """The stack that these tables were read from. Its trainer may pad it unlike the library."""
    origins = [Origin.of(table) for table in tables]
    saved = _stack(origins[0].stack_spec | {TABLES: [origin.spec for origin in origins]})
    return PaddedStack(
        saved.shards,
        saved.rows // saved.shards,
        saved.width,
        {member.name: member.offset for member in saved.members},
        {member.name: integer(member.message, "padded_vocab_size") for member in saved.members},
    )


def _stack_message(
    stack: Stack, layout: Layout, members: Sequence[tuple[Table, OptimizerSpec]]
) -> Message:
    tables = [table for table, _ in members]
    padded = pad_stack(stack, {table.name: table for table in tables}, layout.shards)
    starts, samples = _sample_offsets(tables, layout.batch_size)
    old = Origin.of(tables[0]).stack_spec
    limits = stack.limits or Limits(DEFAULT_LIMIT, DEFAULT_LIMIT, layout.shards)
    budget = integer(old, "activation_mem_bytes_limit")
    if string(old, "stack_name") != stack.name:
        budget = stack.auto_budget or budget
    return updated(
        old,
        stack_name=stack.name,
        stack_vocab_size=padded.rows,
        stack_embedding_dim=padded.width,
        total_sample_count=samples or integer(old, "total_sample_count"),
        max_ids_per_partition=limits.max_ids,
        max_unique_ids_per_partition=limits.max_uniques,
        num_sparsecores=layout.shards,
        table_specs=[_table_message(*member, padded, layout, starts) for member in members],
        activation_mem_bytes_limit=budget,
    )


def _features(table: Table, batch_size: int | None) -> Sequence[Feature]:
    """A table that records no feature gets one of its own name, with an id a sample."""
    if table.features or not batch_size:
        return table.features
    return [Feature(table.name, (batch_size, 1), (batch_size, table.dim))]


def _sample_offsets(
    tables: Sequence[Table], batch_size: int | None
) -> tuple[dict[tuple[str, int], int], int]:
    """Where the samples of each table's nth feature start in the stack's, and their total."""
    visits = []
    for table in tables:
        ranks = Origin.of(table).feature_ranks
        for index, feature in enumerate(_features(table, batch_size)):
            rank = ranks[index] if index < len(ranks) else float("inf")
            visits.append((rank, (table.name, index), feature.samples))
    visits.sort(key=lambda visit: visit[0])
    starts = list(itertools.accumulate((visit[2] for visit in visits), initial=0))
    return {visit[1]: start for visit, start in zip(visits, starts, strict=False)}, starts[-1]


def _table_message(
    table: Table,
    optimizer: OptimizerSpec,
    padded: PaddedStack,
    layout: Layout,
    starts: Mapping[tuple[str, int], int],
) -> Message:
    old = Origin.of(table).spec
    offset, rotation = padded.row_offsets[table.name], layout.placement(table).rotation
    old_features = {string(record, "feature_name"): record for record in children(old, FEATURES)}
    features = [
        updated(
            old_features.get(feature.name, {}),
            feature_name=feature.name,
            input_shape=feature.input_shape,
            output_shape=feature.output_shape,
            row_offset=starts[table.name, index],
            col_offset=offset * layout.shards,
            col_shift=rotation,
        )
        for index, feature in enumerate(_features(table, layout.batch_size))
    ]
    return updated(
        old,
        table_name=table.name,
        vocab_size=table.rows,
        embedding_dim=table.dim,
        padded_vocab_size=padded.padded_rows[table.name],
        padded_embedding_dim=padded.width,
        row_offset_in_shard=offset,
        shard_rotation=rotation,
        feature_specs=features,
        combiner=table.combiner,
        optimizer=optimizer.message,
    )
