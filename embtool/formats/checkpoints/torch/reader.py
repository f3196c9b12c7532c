"""Finding the tables in a checkpoint, with their slots, optimizers and keys."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from embtool.containers.detect import Container
from embtool.containers.kinds import Kind
from embtool.engine.source import Source, SourceTable, by_name
from embtool.errors import listed, log
from embtool.formats.arrays.tables import no_table
from embtool.formats.checkpoints.places import SlotKeys, table_origin, with_named_slots
from embtool.formats.checkpoints.torch import collision, optimizers, plain
from embtool.formats.checkpoints.torch.origin import Origin, Place, pack
from embtool.formats.checkpoints.torch.states import (
    STEP,
    States,
    count_in,
    row_shape,
    slot_rows,
    trainer_counters,
)
from embtool.formats.checkpoints.torch.tensors import Tensor, item_type
from embtool.formats.checkpoints.torch.ties import tied_copies
from embtool.formats.checkpoints.torch.trees import Checkpoint, nodes_of, tensors_of
from embtool.formats.checkpoints.trainers import with_momentum_buffer
from embtool.formats.interface import Hints
from embtool.formats.metadata import parsing
from embtool.kernels.optimizers import UNRECORDED
from embtool.tables.bounds import MAX_DIM
from embtool.tables.dtypes import is_number
from embtool.tables.table import PARAMETERS, Optimizer

_TORCHREC = re.compile(r"(?:.*\.)?(?:embedding_bags|embeddings)\.(?![0-9]+\.)([^.]+)\.weight")
_EMBEDDING = re.compile(r"((?:.*\.)?[^.]*(?<![a-z])emb[^.]*(?:\.[^.]+)?)\.weight", re.IGNORECASE)


@dataclass(frozen=True)
class _Matrix:
    key: str
    name: str
    implied: bool


def read(checkpoint: Checkpoint, format: str, container: Container, hints: Hints) -> Source:
    name = container.name
    paths = tuple(container.parts) if container.kind is Kind.GLOB else (container.location,)
    with parsing(name):
        if own := plain.tables_in(checkpoint, name):
            return Source(name, format, paths, by_name(own))
        model = _Model(checkpoint, format, name)
        if checkpoint.items and (copies := model.copies(checkpoint.items, hints.tables)):
            tied = {key: checkpoint.tree[table] for key, table in copies.items()}
            checkpoint = replace(checkpoint, tree=checkpoint.tree | tied)
            model = _Model(checkpoint, format, name)
        named = {model.tensors.get(key) for key in hints.slots}
        matrices = [
            item
            for item in model.matrices(container.stem, hints.tables)
            if model.tensors[item.key] not in named or item.name in hints.tables
        ]
        wanted = hints.tables or [item.name for item in matrices if item.implied]
        picked = [item for item in matrices if item.name in wanted]
        slots = model.slots(matrices, picked, hints.slots)
        tables, places = [], {}
        for item in matrices:
            table, places[item.name] = model.table(item, slots[item.key], item in picked)
            tables.append(table)
        if "" in model.tensors:  # The file is one bare tensor.
            lone = tables[0].with_spec(origin={})
            return Source(name, format, paths, by_name([lone]), unnamed=True)
        taken = {model.tensors[key] for it in picked for key in places[it.name].keys.values()}
        extras = pack(format, Origin(checkpoint, places), taken)
    return Source(name, format, paths, by_name(tables), extras=(extras,))


class _Model:
    def __init__(self, checkpoint: Checkpoint, format: str, name: str) -> None:
        self._format, self._name = format, name
        self._nodes = nodes_of(checkpoint.tree)
        self.tensors = tensors_of(self._nodes)
        self._states = States(self._nodes)
        self._counters = trainer_counters(self._nodes)
        self._tied: dict[Tensor, list[str]] = {}
        for key, tensor in self.tensors.items():
            self._tied.setdefault(tensor, []).append(key)

    def copies(self, keys: Collection[str], wanted: Sequence[str]) -> dict[str, str]:
        """Those of these keys that hold a copy of a table. TorchRec's tables are never tied."""
        weights = {
            key: tensor
            for key, tensor in self.tensors.items()
            if key in keys and tensor.is_matrix
            if key.endswith(".weight") and not _TORCHREC.fullmatch(key)
        }
        copies = tied_copies(
            weights, self._states, lambda key: self._matrix(key, "", wanted).implied
        )
        for key, table in copies.items():
            log.warning(
                f"{self._name}: {key} has the same bits as {table}, so the two are taken to be "
                "tied, and are written with the same rows"
            )
        return copies

    def matrices(self, stem: str, wanted: Sequence[str]) -> list[_Matrix]:
        """One for each tensor that may be a table, however many keys it has."""
        found = []
        for tensor, keys in self._tied.items():
            if tensor.is_matrix and tensor.shape[1] <= MAX_DIM and keys[0] not in self._states.keys:
                named = [self._matrix(key, stem, wanted) for key in keys]
                found.append(max(named, key=lambda item: (item.name in wanted, item.implied)))
        if not found:
            raise no_table(self._name, self.tensors)
        counts = Counter(item.name for item in found)
        found = [it if counts[it.name] == 1 else replace(it, name=it.key) for it in found]
        if any(item.implied for item in found):
            return [item for item in found if item.implied or item.name in wanted]
        return [replace(item, implied=len(found) == 1) for item in found]

    def _matrix(self, key: str, stem: str, wanted: Sequence[str]) -> _Matrix:
        """Nothing says which modules are embeddings, but those have no bias."""
        match = _TORCHREC.fullmatch(key)
        name = match[1] if match and key not in wanted else key or stem
        has_bias = key.removesuffix("weight") + "bias" in self.tensors
        return _Matrix(key, name, bool(match or _EMBEDDING.fullmatch(key)) and not has_bias)

    def _fits(self, key: str, table: str, is_fused: bool = False) -> bool:
        state, shape = self.tensors.get(key), self.tensors[table].shape
        if state is None or key == table or not is_number(item_type(state.dtype)):
            return False
        return row_shape(state.shape, shape, is_fused) is not None

    def _rule_and_slots(self, matrix: _Matrix) -> tuple[str | None, dict[str, str]]:
        state = self._states.of(self.tensors[matrix.key])
        keys = {name: key for name, key in state.keys.items() if name not in (STEP, PARAMETERS)}
        keys = {
            name: key for name, key in keys.items() if self._fits(key, matrix.key, state.is_fused)
        }
        rule, slots = optimizers.slot_names(keys)
        return rule, {slot: keys[name] for name, slot in slots.items()}

    def slots(
        self, matrices: Sequence[_Matrix], picked: Sequence[_Matrix], named: Mapping[str, str]
    ) -> SlotKeys:
        """The key of each slot of each matrix, with those that the user named."""
        matched = {item.key: self._rule_and_slots(item)[1] for item in matrices}
        tables = {item.key: item.name for item in picked}
        # A key that is tied to a table stands for that table.
        tied = {key: table for table in tables for key in self._tied[self.tensors[table]]}
        named = {tied.get(key, key): slot for key, slot in named.items()}
        slots = with_named_slots(matched, named, tables, self.tensors, self._fits, self._name)
        for item in picked:
            self._warn_of_unclaimed(item, slots[item.key])
        return slots

    def _warn_of_unclaimed(self, matrix: _Matrix, slots: Mapping[str, str]) -> None:
        keys = [
            key
            for state in self._states.unclaimed
            for key in state.keys.values()
            if not slots and self._fits(key, matrix.key, state.is_fused)
            if state.is_fused or len(self.tensors[key].shape) == 2
        ]
        if keys:
            log.warning(
                f"{self._name} does not say whether {listed(keys)} belong to table "
                f"{matrix.name!r}, so they are carried. Say so with load --slot SLOT=KEY"
            )

    def table(
        self, matrix: _Matrix, slots: Mapping[str, str], is_picked: bool
    ) -> tuple[SourceTable, Place]:
        weight = self.tensors[matrix.key]
        readers = {slot: slot_rows(self.tensors[key], weight.shape) for slot, key in slots.items()}
        readers = with_momentum_buffer(readers)
        table = SourceTable.of(matrix.name, {PARAMETERS: weight.rows(), **readers})
        keys = {PARAMETERS: matrix.key, **slots}
        optimizer = self._optimizer(matrix, table, is_picked)
        own = self._states.of(weight).keys.get(STEP)
        counter = own or next(iter(self._counters), None)
        matched = {matrix.key, *self._rule_and_slots(matrix)[1].values()}
        tied = [
            other
            for key in keys.values()
            if key in matched
            for other in self._tied[self.tensors[key]]
        ]
        table = table.with_spec(
            optimizer=optimizer,
            step=(count_in(self._nodes[counter]) or 0) if counter else 0,
            origin=table_origin(self._format, matrix.name, tied)
            | {UNRECORDED: optimizers.unrecorded(optimizer, has_step=counter is not None)},
        )
        maps = collision.maps_of(matrix.key, self.tensors)
        row_keys = collision.keys_from(maps, self.tensors, table.spec.rows) if maps else None
        place = Place(keys, optimizer.name if optimizer else None, counter, maps)
        return replace(table, keys=row_keys, implied=matrix.implied), place

    def _optimizer(self, matrix: _Matrix, table: SourceTable, is_picked: bool) -> Optimizer | None:
        rule, slots = self._rule_and_slots(matrix)
        if rule is None or not slots.keys() <= table.readers.keys():
            return None
        weight, dim = self.tensors[matrix.key], table.spec.dim
        squares = table.spec.arrays.get("velocities") or table.spec.arrays[next(iter(slots))]
        if squares.shape != (dim,):
            blocks = squares.shape[0] if squares.shape else 1
            starts = tuple(range(0, dim, dim // blocks))
            is_even = blocks == 1 or (dim % blocks == 0 and weight.column_starts in ((0,), starts))
            rule = optimizers.row_wise(rule, is_even)
        optimizer, lacking = optimizers.optimizer_for(rule, self._states.of(weight).group)
        if lacking and is_picked:
            log.warning(
                f"table {matrix.name!r} was trained with {listed(lacking)}, which embtool's {rule} "
                "lacks, so its learning rate is not recorded"
            )
        return optimizer
