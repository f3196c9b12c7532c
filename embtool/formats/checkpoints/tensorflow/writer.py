"""Writing a checkpoint: a data file for each host, filled in any order, and then the index."""

import functools
import operator
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from embtool.engine.group import Group
from embtool.engine.plan import Transfer
from embtool.engine.sink import Sink
from embtool.engine.source import Extras, Source, SourceTable
from embtool.errors import BadInput, listed, log
from embtool.formats.checkpoints.stack_transfers import stack_transfer
from embtool.formats.checkpoints.stacked_rows import into_slices, widened
from embtool.formats.checkpoints.tensorflow import flavours, graph, names, protos, stacks
from embtool.formats.checkpoints.tensorflow.bundle import (
    DTYPE_CODES,
    Slice,
    Variable,
    bundle_index,
    parse_index,
    read_string,
)
from embtool.formats.checkpoints.tensorflow.crc import ScatteredChecksum
from embtool.formats.checkpoints.tensorflow.hash_tables import with_hash_tables_apart
from embtool.formats.checkpoints.tensorflow.names import FORMAT_NAME, GRAPH_KEY, V3, VALUE
from embtool.formats.checkpoints.tensorflow.optimizers import for_tensorflow
from embtool.formats.checkpoints.tensorflow.origin import (
    GLOBAL_STEP,
    Carried,
    Origin,
    counters_in,
    unpack,
)
from embtool.formats.checkpoints.tensorflow.prefixes import (
    STATE_FILE,
    data_path,
    files_by_prefix,
    index_path,
    newest_in_state,
    split_number,
)
from embtool.formats.checkpoints.tpu_slots import (
    stack_arrays,
    without_zero_accumulators,
)
from embtool.formats.checkpoints.trainers import warn_of_foreign_extras
from embtool.formats.interface import Destination
from embtool.formats.metadata import reading_back
from embtool.layout.layout import Stack
from embtool.layout.placement import Block, Placement
from embtool.layout.stacking import pad_stack
from embtool.rows.readers import RowReader
from embtool.storage.blobs import MemoryBlob, Upload
from embtool.storage.interface import Key
from embtool.storage.location import Location
from embtool.storage.publishing import Output
from embtool.tables.dtypes import raw_bytes
from embtool.tables.table import RowType

_USUAL_PREFIX = "model.ckpt"
_ADAM_POWER = re.compile(r"(^|/)beta[12]_power")


@dataclass(frozen=True)
class _SliceWriter:
    """A slice that is being written."""

    files: Mapping[int, Upload]  # By number, once they are made.
    part: Slice
    checksum: ScatteredChecksum

    def write(self, offset: int, data: memoryview) -> None:
        self.checksum.add(offset, data)
        self.files[self.part.file].write(self.part.offset + offset, data)


@dataclass(frozen=True)
class _Staging:
    """Where to write the files. `folder` holds them, if they have one to themselves."""

    outputs: list[Output]
    index: Location
    data: list[Location]
    folder: Location | None = None


class Writer(Sink):
    divisible = True

    def __init__(self, source: Source, destination: Destination) -> None:
        self._layout = destination.layout
        given, source = source, flavours.with_inherited_origins(source)
        old = given.specs
        replacing = {name for name, spec in source.specs.items() if spec.origin != old[name].origin}
        self._replacing = replacing  # The tables from elsewhere that take a saved one's keys.
        self._source = source.with_tables(
            for_tensorflow(table, flavours.flavour_of(table.spec, self._layout), name in replacing)
            for name, table in with_hash_tables_apart(source).tables.items()
        )
        for name, spec in self._source.specs.items():
            if name in given.tables:
                flavours.warn_of_slots(spec, name in replacing)
        flavours.warn_of_unpicked(source)
        flavours.warn_of_new_tables(source)
        warn_of_foreign_extras(source, FORMAT_NAME)
        self._extras = source.extras_of(FORMAT_NAME)
        steps = [spec.step for spec in source.specs.values()]
        self._step = max(steps) if destination.step is None else destination.step
        self._staging = _staging(destination, self._extras, self._step)
        self.outputs = self._staging.outputs
        self._files: dict[int, Upload] = {}
        self._sizes = [0] * len(self._staging.data)
        self._variables: dict[str, Variable] = {}
        self._slices: dict[str, list[_SliceWriter]] = {}
        self.transfers: list[Transfer] = []
        records = self._add_tables(destination)
        self._table_keys = list(self._slices)
        with reading_back(destination.path):
            carried = self._carried(destination)
        self._add_others([*carried, *records])
        self._state = protos.state_text(os.fsencode(self._staging.index.key.stem))
        with reading_back(destination.path):
            self._read_back()
        self.nbytes = sum(self._sizes)
        self.files = len(self._sizes) + (2 if self._staging.folder else 1)

    def _read_back(self) -> None:
        tables = {key: _abridged(self._variables[key]) for key in self._table_keys}
        index = bundle_index((self._variables | tables).values(), len(self._sizes))
        parse_index(MemoryBlob(index, "its index"))
        if self._staging.folder:
            newest_in_state(self._state, "its state file")

    def _add_tables(self, destination: Destination) -> list[Carried]:
        """Returns the records of the SparseCore layouts."""
        layout, tables = self._layout, self._source.tables
        stacked = {
            name: name for name in tables if flavours.flavour_of(tables[name].spec, layout) == V3
        }
        placements = {
            name: flavours.placement_of(table.spec, destination)
            for name, table in tables.items()
            if name not in stacked
        }
        flavours.warn_of_orders(placements, self._source, asked=bool(destination.target.strategy))
        for name, placement in placements.items():
            self._add_table(tables[name], placement)
        records: dict[str, list[protos.TableLayout]] = {}
        for stack in layout.keeping(stacked).stacks_of(stacked):
            owner = flavours.owner_of(tables[stack.tables[0]].spec)
            records.setdefault(owner, []).extend(self._add_stack(stack, destination.is_like))
        return [
            Carried.string(
                names.object_key(owner, names.LAYOUTS_NAME),
                protos.new("TableLayouts", tables=members).SerializeToString(),
            )
            for owner, members in records.items()
        ]

    def _add_table(self, table: SourceTable, placement: Placement) -> None:
        spec = table.spec
        if not Origin.of(spec).under_optimizer:  # An optimizer object has its own epsilon.
            table = without_zero_accumulators(table, is_new=spec.name in self._replacing)
        counts = [placement.shard_rows(shard) for shard in range(placement.shards)]
        # Even one shard is a slice, unless it came whole: that marks the matrix as a table.
        sliced = placement.shards > 1 or Origin.of(spec).sliced
        files = self._files_for(placement.shards)
        for array, key in flavours.keys_of(spec).items():
            row_type = spec.arrays[array]
            write = into_slices(self._add_variable(key, row_type, counts, sliced=sliced))
            readers = [table.readers[array]]
            self.transfers.append(Transfer(readers, write, placement, files=files, path=self._path))

    def _add_stack(self, stack: Stack, is_like: bool) -> list[protos.TableLayout]:
        layout = self._layout
        members = [
            without_zero_accumulators(self._source.tables[name], is_new=name in self._replacing)
            for name in stack.tables
        ]
        first, per_chip = members[0].spec, stacks.cores_per_chip(layout)
        _check_one_layer(stack, members)
        if stack.tables == (stack.name,):
            stack = replace(stack, name=flavours.member_name(first))
        if is_like:
            padded = stacks.padded_as_saved([table.spec for table in members])
        else:
            padded = pad_stack(stack, self._source.specs, layout.shards)
        chips = layout.shards // per_chip
        row_types = stack_arrays(stack, self._source.specs, padded)
        for array, key in flavours.object_keys(first, stack.name).items():
            row_type = row_types[array]
            put = self._add_variable(key, row_type, [padded.rows // chips] * chips, sliced=True)
            for table in members:
                placement, files = layout.placement(table.spec), self._files_for(chips)
                reader = widened(table.readers[array], row_type, 0)  # As TensorFlow pads.
                self.transfers.append(
                    stack_transfer(
                        reader, placement, padded, table.spec.name, put, chips, files, self._path
                    )
                )
        return [
            stacks.describe(table.spec, flavours.member_name(table.spec), stack, padded, chips)
            for table in members
        ]

    def _path(self, number: int) -> Location:
        return self._staging.data[number]

    def _files_for(self, slices: int) -> int:
        """Over how many files a variable's slices spread: all, if each gets an equal share."""
        return 1 if slices % len(self._sizes) else len(self._sizes)

    def _place(self, part: Slice) -> Slice:
        placed = replace(part, offset=self._sizes[part.file])
        self._sizes[part.file] += part.size
        return placed

    def _add_variable(
        self, key: str, row_type: RowType, counts: Sequence[int], *, sliced: bool
    ) -> Callable[[int, int, memoryview], None]:
        """A variable with a slice of each of these row counts. Empty ones come last, unsaved."""
        if key in self._variables:
            raise BadInput(f"two arrays would have the key {key!r}. Use --rename OLD=NEW.")
        per_file, start, slices = len(counts) // self._files_for(len(counts)), 0, []
        for number, rows in enumerate(filter(None, counts)):
            extents = ((start, rows), *((0, size) for size in row_type.shape)) if sliced else None
            part = self._place(Slice(extents, number // per_file, 0, rows * row_type.nbytes, 0))
            slices.append(_SliceWriter(self._files, part, ScatteredChecksum(part.size)))
            start += rows
        dtype = DTYPE_CODES[row_type.dtype.name]
        parts = tuple(item.part for item in slices)
        self._variables[key] = Variable(key, dtype, (start, *row_type.shape), parts)
        self._slices[key] = slices
        return lambda number, offset, data: slices[number].write(offset, data)

    def _add_others(self, carried: Sequence[Carried]) -> None:
        """Add what is no table. A table that took one's key replaces it."""
        others = {item.variable.key: item for item in carried}
        others = {key: item for key, item in others.items() if key not in self._variables}
        keys = dict.fromkeys((*self._variables, *others))
        if any(key.endswith(VALUE) for key in self._variables):
            stored = read_string(others[GRAPH_KEY].blobs[0]) if GRAPH_KEY in others else b""
            others[GRAPH_KEY] = Carried.string(GRAPH_KEY, graph.graph_for(stored, keys))
        for key, item in others.items():
            parts = tuple(map(self._place, item.variable.slices))
            self._variables[key] = replace(item.variable, slices=parts)
            for blob, part in zip(item.blobs, parts, strict=True):
                self.transfers.append(self._copy(key, blob, part))

    def _carried(self, destination: Destination) -> list[Carried]:
        """The other variables, with the step counters at the tables' step."""
        specs, extras, step = self._source.specs.values(), self._extras, self._step
        if destination.step is None and len({spec.step for spec in specs}) > 1:
            log.warning(f"the tables' steps differ, but a checkpoint has one: {step:,}")
        carried = {item.variable.key: item for item in unpack(extras)} if extras else {}
        counters = counters_in(extras) if extras else {}
        old_step = extras.about["step"] if extras else 0
        for key, value in counters.items():
            # Updates leave alone a counter that counted something else than the tables' steps.
            if value != step and (destination.step is not None or value == old_step):
                carried[key] = Carried.counter(key, step, carried[key].variable.dtype)
        if step != old_step and (powers := [key for key in carried if _ADAM_POWER.search(key)]):
            log.warning(f"Adam's bias correction stays at step {old_step:,}: {listed(powers)}")
        if not counters and (extras is None or step):
            has_v1 = any(flavours.flavour_of(spec, self._layout) == names.V1 for spec in specs)
            if has_v1 and not destination.is_like:
                return [Carried.counter(GLOBAL_STEP, step), *carried.values()]
            if step:
                log.warning(f"the checkpoint has no step counter to hold step {step:,}")
        return list(carried.values())

    def _copy(self, key: str, blob: RowReader, part: Slice) -> Transfer:
        """A carried slice keeps its checksum. One with new values gets it as it is written."""
        writer = _SliceWriter(self._files, part, ScatteredChecksum(part.size))
        if part.checksum is None:
            self._slices.setdefault(key, []).append(writer)

        def write(block: Block, values: list[np.ndarray]) -> None:
            if part.checksum is None:
                writer.write(block.start, raw_bytes(values[0]))
            else:
                self._files[part.file].write(part.offset + block.start, raw_bytes(values[0]))

        return Transfer([blob], write, Placement(blob.rows), files=1, path=self._path)

    def begin(self, group: Group) -> None:
        mine = group.share(len(self._sizes))
        for number in mine:
            self._files[number] = self._staging.data[number].create(self._sizes[number])
        self.written_here = [self._staging.data[number] for number in mine]

    def finish(self, group: Group) -> None:
        slices = [item for some in self._slices.values() for item in some]
        by_process = group.collect([item.checksum.terms for item in slices])
        if not group.is_chief:
            return
        terms = (functools.reduce(operator.xor, some) for some in zip(*by_process, strict=True))
        for key, some in self._slices.items():
            parts = (replace(it.part, checksum=it.checksum.result(next(terms))) for it in some)
            self._variables[key] = replace(self._variables[key], slices=tuple(parts))
        self._staging.index.write(bundle_index(self._variables.values(), len(self._sizes)))
        if folder := self._staging.folder:
            (folder / STATE_FILE).write(self._state.encode())


def _abridged(variable: Variable) -> Variable:
    """A table's variable with all slices but the last as one, since a pod has very many."""
    *most, last = variable.slices
    if not most or last.extents is None:
        return variable
    (start, _), *columns = last.extents
    first = replace(most[0], extents=((0, start), *columns), size=sum(part.size for part in most))
    return replace(variable, slices=(first, last))


def _check_one_layer(stack: Stack, members: Sequence[SourceTable]) -> None:
    if len({flavours.owner_of(table.spec) for table in members}) > 1:
        raise BadInput(
            f"stack {stack.name!r}: {listed(stack.tables)} belong to different layers, so they "
            "cannot share it. Pass --stack auto or --stack none."
        )


def _staging(destination: Destination, extras: Extras | None, step: int) -> _Staging:
    """DEST is a prefix, as it is to TensorFlow, unless it is plainly a directory."""
    path, hosts = destination.path, destination.layout.hosts
    if destination.is_folder or path.is_folder():
        output = destination.folder()
        prefix = output.staging / _name_in_folder(extras, step, destination.step is not None)
        data = [data_path(prefix, host, hosts) for host in range(hosts)]
        output.marks = [index_path(prefix), prefix.parent / STATE_FILE]
        return _Staging([output], index_path(prefix), data, prefix.parent)
    prefix = path.with_name(path.name.removesuffix(".index") or path.name)
    if prefix.exists():
        raise BadInput(f"{prefix} already exists, so it cannot be a checkpoint's prefix too.")
    # The index comes first: it is the first to go and the last to come, and vouches for the rest.
    paths = [index_path(prefix), *(data_path(prefix, host, hosts) for host in range(hosts))]
    stale = set(files_by_prefix(prefix.parent).get(prefix.name, ())).difference(paths)
    if stale:
        unused = listed(sorted(map(str, stale)), 2)
        log.warning(f"the new checkpoint does not use {unused}: delete by hand")
    outputs = list(map(destination.file, paths))
    index, *data = (output.staging for output in outputs)
    return _Staging(outputs, index, data)


def _name_in_folder(extras: Extras | None, step: int, is_asked: bool) -> str:
    """The source's own name. Its number is the step if that was asked for, or was so before."""
    if extras is None:
        return f"{_USUAL_PREFIX}-{step}"
    name = Key(extras.about["prefix"]).name
    stem, number = split_number(name)
    follows_step = extras.about["counter"] and number == extras.about["step"]
    return f"{stem}-{step}" if is_asked or follows_step else name
