"""optax's state: trees that mirror the parameters' tree, one for each slot."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from embtool.formats.checkpoints.orbax.checkpoint import Checkpoint, Leaf
from embtool.formats.checkpoints.orbax.zarr import Array
from embtool.tables.table import PARAMETERS, Optimizer, Setting


@dataclass(frozen=True)
class _Kind:
    """One of optax's optimizers: embtool's name for each field of its state, and optax's defaults.

    counts: whether its state has a `count`, where only that tells it from another.
    """

    rule: str
    slots: Mapping[str, str]
    settings: Mapping[str, Setting] = field(default_factory=dict)
    counts: bool | None = None


_RMSPROP: Mapping[str, Setting] = {"initial_ms": 0.0, "epsilon": 1e-8}
_KINDS = (
    _Kind(
        "adam", {"mu": "momenta", "nu": "velocities"}, {"bias_correction": "moments"}, counts=True
    ),
    _Kind(
        "adagrad",
        {"sum_of_squares": "accumulators"},
        {"epsilon": 1e-7, "epsilon_inside_sqrt": True},
    ),
    _Kind("momentum", {"trace": "momenta"}),
    _Kind("adadelta", {"e_g": "accumulators", "e_x": "updates"}, {"rho": 0.9, "epsilon": 1e-6}),
    _Kind("rmsprop", {"nu": "ms"}, {**_RMSPROP, "momentum": 0.0}, counts=False),
    _Kind("rmsprop", {"nu": "ms", "trace": "mom"}, _RMSPROP, counts=False),
    _Kind(
        "centered_rmsprop", {"nu": "ms", "mu": "mg"}, {**_RMSPROP, "momentum": 0.0}, counts=False
    ),
    _Kind("centered_rmsprop", {"nu": "ms", "mu": "mg", "trace": "mom"}, _RMSPROP, counts=False),
)
NEGATED = "mom"  # optax adds this slot to the rows, where embtool subtracts it.
_OF_WRAPPERS = {"acc_grads", "ema"}  # Any optimizer may come with these.
_FIELDS = {name for kind in _KINDS for name in kind.slots} | {"nu_max", "v", "v_row", "v_col"}
_STATE_NAME = re.compile(r"(?:^|_)opt(?:imi[sz]ers?)?(?:_|state|$)", re.IGNORECASE)
_ROOTS = {"params", "model"}
_Node = tuple[str, ...]  # The item, and the names of the keys.


def optax_slots(
    checkpoint: Checkpoint, matrices: Mapping[Leaf, Array], others: Mapping[Leaf, Array]
) -> dict[Leaf, tuple[Optimizer | None, dict[str, Leaf]]]:
    """The optimizer and the slots of each of the `matrices` that has mirrors among the `others`."""
    children: dict[_Node, set[str]] = {}
    for path in map(_node, checkpoint.leaves):
        for depth in range(1, len(path)):
            children.setdefault(path[:depth], set()).add(path[depth])
    states = {node for node, names in children.items() if names <= {*_FIELDS, "count"}}
    depths = {leaf: _field_depths(_node(leaf), states) for leaf in others}
    by_ending: dict[_Node, list[Leaf]] = {}
    for leaf in matrices:
        if not _field_depths(_node(leaf), states):
            for depth in range(len(leaf.keys)):
                by_ending.setdefault(leaf.names[depth:], []).append(leaf)
    mirrors: dict[Leaf, dict[str, Leaf]] = {}
    counting, fields = set(), dict[Leaf, set[str]]()
    for leaf, array in others.items():
        path = _node(leaf)
        for depth in depths[leaf]:
            ending = by_ending.get(path[depth + 1 :], ())
            fitting = [item for item in ending if _may_mirror(array, matrices[item])]
            if owner := _owner(path, depth, fitting):
                own = mirrors.setdefault(owner, {})
                own[path[depth] if path[depth] not in own else f"{path[depth]}_{len(own)}"] = leaf
                if "count" in children[path[:depth]] and path[depth] not in _OF_WRAPPERS:
                    counting.add(owner)
                fields.setdefault(owner, set()).update(children[path[:depth]] & _FIELDS)
                break
    # A field that is no mirror shows another optimizer: SM3's `nu` is a momentum, beside its `mu`.
    return {
        owner: _named(own, owner in counting) if fields[owner] <= own.keys() else (None, own)
        for owner, own in mirrors.items()
    }


def flattened(arrays: Mapping[Leaf, Array], size: int) -> list[Leaf]:
    """The vectors in which `optax.flatten` may keep the state of a table of `size` numbers."""
    return [
        leaf
        for leaf, array in arrays.items()
        if len(array.shape) == 1
        and array.shape[0] >= size
        and _FIELDS.intersection(leaf.names[-1:])
        and any(map(_STATE_NAME.search, _node(leaf)))
    ]


def _node(leaf: Leaf) -> _Node:
    return (leaf.item, *leaf.names)


def _field_depths(path: _Node, states: Collection[_Node]) -> list[int]:
    """Where in this path a mirror of the parameters may be rooted. Nowhere, for a parameter."""
    inner = range(1, len(path) - 1)
    if known := [depth for depth in inner if path[:depth] in states and path[depth] != "count"]:
        return known[:1]
    start = next((depth for depth, name in enumerate(path) if _STATE_NAME.search(name)), len(path))
    return [depth for depth in inner if depth > start and _may_name_a_slot(path[depth])]


def _may_name_a_slot(name: str) -> bool:
    return name.isidentifier() and name != PARAMETERS


def _may_mirror(array: Array, table: Array) -> bool:
    """A factored optimizer keeps a number for each row, and another for each column."""
    rows, dim = table.shape
    return array.shape == table.shape or (array.shape == (rows,) and rows not in (1, dim))


def _owner(mirror: _Node, depth: int, candidates: Iterable[Leaf]) -> Leaf | None:
    """The parameter that a mirror belongs to, unless two have the same claim.

    A second tree with the same names, such as a moving average, is not called `params`.
    """
    claims: dict[tuple[bool, int], list[Leaf]] = {}
    for leaf in candidates:
        root = _node(leaf)[: len(leaf.keys) + 1 - len(mirror[depth + 1 :])]
        is_root = len(root) == 1 or root[-1] in _ROOTS
        if is_root or mirror[depth] in _FIELDS:
            shared = max(n for n in range(len(root) + 1) if root[:n] == mirror[:n])
            claims.setdefault((is_root, shared), []).append(leaf)
    best = claims[max(claims)] if claims else []
    return best[0] if len(best) == 1 else None


def _is_scaled_first(mirrors: Mapping[str, Leaf]) -> bool:
    """`optax.rmsprop` chains the squares, the learning rate and the trace, in that order."""
    pairs = zip(mirrors["nu"].names, mirrors["trace"].names, strict=False)
    first, last = next(pair for pair in pairs if pair[0] != pair[1])
    return first.isdigit() and last == str(int(first) + 2)


def _named(mirrors: Mapping[str, Leaf], counts: bool) -> tuple[Optimizer | None, dict[str, Leaf]]:
    for kind in _KINDS:
        fits = mirrors.keys() - _OF_WRAPPERS == kind.slots.keys() and kind.counts in (None, counts)
        if fits and (NEGATED not in kind.slots.values() or _is_scaled_first(mirrors)):
            slots = {kind.slots.get(name, name): leaf for name, leaf in mirrors.items()}
            return Optimizer(kind.rule, kind.settings), slots
    return None, dict(mirrors)
