"""Tied weights in a Distributed Checkpoint, which saves a copy under each key and no tie."""

from collections import defaultdict
from collections.abc import Callable, Mapping

import numpy as np

from embtool.formats.checkpoints.torch.states import States
from embtool.formats.checkpoints.torch.tensors import Shape, Tensor
from embtool.tables.dtypes import bits


def tied_copies(
    weights: Mapping[str, Tensor], states: States, is_table: Callable[[str], bool]
) -> dict[str, str]:
    """For each key of a copy, the key of the table whose bits it has.

    Comparing reads rows, so it is done only where a matrix that is no table has a table's shape.
    """
    groups: defaultdict[tuple[str, Shape], list[str]] = defaultdict(list)
    for key, tensor in weights.items():
        groups[tensor.dtype, tensor.shape].append(key)
    copies: dict[str, str] = {}
    for keys in groups.values():
        tables = list(filter(is_table, keys))
        if len(tables) == len(keys):
            continue
        for table in tables:
            for key in keys:
                if key == table or table in copies or key in copies:
                    continue
                one, other = weights[table], weights[key]
                are_trained_apart = states.of(one).keys and states.of(other).keys
                if not are_trained_apart and _are_copies(one, other):
                    copies[key] = table
    return copies


def _are_copies(one: Tensor, other: Tensor) -> bool:
    """Matrices that hold a single value, such as zeros, are equal without being tied."""
    varies = False
    for rows, others in zip(one.rows().chunks(), other.rows().chunks(), strict=True):
        if not np.array_equal(bits(rows), bits(others)):
            return False
        varies = varies or bool((rows != rows.flat[0]).any())
    return varies
