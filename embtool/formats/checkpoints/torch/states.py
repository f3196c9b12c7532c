"""Which of a checkpoint's values are the optimizer state of which matrix."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from embtool.containers.pickles import Value
from embtool.formats.checkpoints.torch.optimizers import Group
from embtool.formats.checkpoints.torch.tensors import Shape, Tensor, item_type
from embtool.formats.checkpoints.torch.trees import Node, tensors_of
from embtool.rows.readers import OffsetRows, RowReader
from embtool.tables.bounds import INT64_MAX
from embtool.tables.dtypes import is_number
from embtool.tables.table import RowType

# TorchRec's fused optimizers put the table's name before that of each state.
_STATE = re.compile(
    r"(?P<optimizer>(?:.*\.)?)state\."
    r"(?:(?P<fused>(?:.+\.)?(?P<table>[^.]+)\.weight)\.(?P=table)|(?P<plain>.+))\.(?P<name>[^.]+)"
)
_IN_GROUP = re.compile(r"((?:.*\.)?)param_groups\.([0-9]+)\.([^.]+)")
STEP = "step"
_TRAINER_COUNTERS = ("global_step", STEP)


@dataclass
class State:
    """What an optimizer keeps for one parameter: the key of each value, and its settings."""

    keys: dict[str, str] = field(default_factory=dict)
    group: Group = field(default_factory=dict)
    is_fused: bool = False


class States:
    """The optimizers of a checkpoint.

    keys: those of all values that are state.
    unclaimed: the state of which it cannot be told whose it is.
    """

    def __init__(self, nodes: Mapping[str, Node]) -> None:
        self._nodes = nodes
        self._tensors = tensors_of(nodes)
        self._by_ending: defaultdict[str, set[Tensor]] = defaultdict(set)
        for key, tensor in self._tensors.items():
            steps = key.split(".")
            for first in range(len(steps)):
                self._by_ending[".".join(steps[first:])].add(tensor)
        self._groups, self._names = _groups(nodes)
        states = self._find()
        self.keys = {key for state in states.values() for key in state.keys.values()}
        owners = {where: self._owners(*where, state) for where, state in states.items()}
        claims = Counter(tensor for some in owners.values() for tensor in some)
        self._of: dict[Tensor, State] = {}
        self.unclaimed: list[State] = []
        for where, some in owners.items():
            if len(some) == 1 and claims[owner := next(iter(some))] == 1:
                self._of[owner] = states[where]
            else:
                self.unclaimed.append(states[where])

    def of(self, tensor: Tensor) -> State:
        return self._of.get(tensor, State())

    def _find(self) -> dict[tuple[str, str], State]:
        """By the optimizer's prefix and the parameter's name or number."""
        states: dict[tuple[str, str], State] = {}
        for key, node in self._nodes.items():
            match = _STATE.fullmatch(key)
            if match and isinstance(node.value, Tensor | int | float):
                where = match["optimizer"], match["fused"] or match["plain"]
                is_named = where[1] in self._by_ending or where[1].endswith((".weight", ".bias"))
                if is_named or where in self._groups:
                    new = State({}, self._groups.get(where, {}), bool(match["fused"]))
                    states.setdefault(where, new).keys[match["name"]] = key
        return states

    def _owners(self, optimizer: str, parameter: str, state: State) -> set[Tensor]:
        """`state_dict()` numbers the parameters in an order that it does not record."""
        name = self._names.get((optimizer, parameter), parameter)
        if not name.isdecimal() and name in self._by_ending:
            return self._by_ending[name]
        shapes = {self._tensors[key].shape for key in state.keys.values() if key in self._tensors}
        return {
            tensor
            for key, tensor in self._tensors.items()
            if tensor.shape in shapes and tensor.is_matrix and key not in self.keys
            if parameter.isdecimal()
        }


def _groups(
    nodes: Mapping[str, Node],
) -> tuple[dict[tuple[str, str], Group], dict[tuple[str, str], str]]:
    """The group of each parameter, and the names that newer optimizers keep beside numbers."""
    found: defaultdict[tuple[str, str], dict[str, Value]] = defaultdict(dict)
    for key, node in nodes.items():
        if match := _IN_GROUP.fullmatch(key):
            found[match[1], match[2]][match[3]] = node.value
    groups: dict[tuple[str, str], Group] = {}
    names: dict[tuple[str, str], str] = {}
    for (optimizer, _), group in found.items():
        members = [(optimizer, name) for name in _texts(group.get("params"))]
        groups |= dict.fromkeys(members, group)
        names |= dict(zip(members, _texts(group.get("param_names")), strict=False))
    return groups, names


def _texts(items: Value) -> list[str]:
    is_plain = isinstance(items, list) and all(isinstance(item, str | int) for item in items)
    return list(map(str, items)) if is_plain else []


def count_in(node: Node) -> int | None:
    """The value of a counter, which is a number or a tensor of one."""
    value = node.value
    if (
        isinstance(value, Tensor)
        and value.shape in ((), (1,))
        and is_number(item_type(value.dtype))
    ):
        value = value.rows().slice(0, 1)[0].item()
    return int(value) if type(value) in (int, float) and 0 <= value <= INT64_MAX else None


def trainer_counters(nodes: Mapping[str, Node]) -> list[str]:
    return [key for key in _TRAINER_COUNTERS if key in nodes and count_in(nodes[key]) is not None]


def row_shape(state: Shape, table: Shape, is_fused: bool = True) -> Shape | None:
    """What each row of a table has of a state. None if the state does not follow the rows.

    A fused table that is cut into C column blocks has a run of one value a row for each block.
    """
    rows, dim = table
    if state == table:
        return (dim,)
    if state in ((rows,), (rows, 1)):
        return ()
    if is_fused and len(state) == 1 and state[0] % rows == 0 and 1 < state[0] // rows < dim:
        return (state[0] // rows,)
    return None


def slot_rows(state: Tensor, table: Shape) -> RowReader:
    shape = row_shape(state.shape, table)
    if shape and len(state.shape) == 1:
        return _RunsAsColumns(state.rows(), table[0])
    return state.rows(1 if shape else len(state.shape))


def state_tensor(slot: RowReader, saved: Shape) -> Tensor:
    """The inverse of `slot_rows`, for a state that was saved in this shape."""
    if slot.row_type.shape and len(saved) == 1:
        return Tensor.of(_ColumnsAsRuns(slot))
    return Tensor.of(slot, (slot.rows, *(slot.row_type.shape or saved[1:])))


class _RunsAsColumns(RowReader):
    def __init__(self, runs: RowReader, rows: int) -> None:
        self._columns = [OffsetRows(runs, first, rows) for first in range(0, runs.rows, rows)]
        super().__init__(rows, RowType(runs.row_type.dtype, (len(self._columns),)))
        self.costs = runs.costs

    def read(self, start: int, out: np.ndarray) -> None:
        for number, column in enumerate(self._columns):
            out[:, number] = column.slice(start, start + len(out))


class _ColumnsAsRuns(RowReader):
    def __init__(self, slot: RowReader) -> None:
        super().__init__(slot.rows * slot.row_type.shape[0], RowType(slot.row_type.dtype, ()))
        self._slot, self.costs = slot, slot.costs

    def read(self, start: int, out: np.ndarray) -> None:
        done = 0
        while done < len(out):
            column, row = divmod(start + done, self._slot.rows)
            count = min(len(out) - done, self._slot.rows - row, self._slot.chunk_rows)
            out[done : done + count] = self._slot.slice(row, row + count)[:, column]
            done += count
