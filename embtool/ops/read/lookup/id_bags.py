"""Bags of ids from a caller or from a file, and pooling their rows."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np

from embtool.containers.arrays import StoredArray, array_in_memory
from embtool.containers.detect import Container
from embtool.errors import BadInput, unknown
from embtool.gradients.bags import Bags, StoredBags
from embtool.ops.read.lookup.id_lists import IdArrays, OpenedIds
from embtool.tables.dtypes import arithmetic_dtype
from embtool.tables.ids import check_id, starts_of_runs
from embtool.tables.table import PARAMETERS, Table

# The last two are passed over: they are in files of gradients, and in those that `lookup` writes.
_BAG_ARRAYS = ("ids", "offsets", "weights", "grads", PARAMETERS)


def has_offsets(ids: OpenedIds) -> bool:
    """Whether these are bags by their own account."""
    return isinstance(ids, IdArrays) and "offsets" in ids.arrays


def bag_batches(ids: OpenedIds, table: Table, most: int) -> Iterator[Bags]:
    """Whole bags, about `most` ids at a time.

    Without `offsets`, a bag is a line of text, a record, an inner list or an array's last axis.
    """
    if isinstance(ids, IdArrays):
        yield from _from_arrays(ids.arrays, table, most, ids.where)
    elif isinstance(ids, np.ndarray):
        yield from _from_arrays({"ids": array_in_memory(ids)}, table, most, "lookup")
    elif isinstance(ids, Container):
        from embtool.ops.read.lookup.id_files import file_bags

        for some in file_bags(ids, table):
            yield from some.split(most)
    else:
        items: list = list(ids)
        bags = items if all(isinstance(item, Iterable) for item in items) else [items]
        yield from _from_lists(map(list, bags), table, most)


def pooled(
    bags: Bags, combiner: str, rows: Callable[[np.ndarray], np.ndarray], table: Table, most: int
) -> np.ndarray:
    """A row for each bag, summed in float64. `rows` gives the rows of any ids."""
    sums = np.zeros((len(bags), table.dim))
    with np.errstate(over="ignore", invalid="ignore"):
        for ids, owners, gains in bags.entries(combiner, most):
            if len(starts := np.flatnonzero(starts_of_runs(owners))):
                weighted = rows(ids).astype(np.float64)
                weighted *= gains[:, None]
                sums[owners[starts]] += np.add.reduceat(weighted, starts)
        return sums.astype(arithmetic_dtype(table.dtype))


def _from_lists(bags: Iterable[list[int]], table: Table, most: int) -> Iterator[Bags]:
    where = "lookup"
    ids: list[int] = []
    edges = [0]
    for bag in bags:
        if len(edges) + len(ids) + len(bag) > most and len(edges) > 1:
            yield Bags.checked(np.array(ids), np.array(edges), None, table, where)
            ids, edges = [], [0]
        for value in bag:
            if isinstance(value, int):  # Before NumPy turns a huge one into a float.
                check_id(value, table, where)
            elif np.ndim(value):
                raise BadInput(f"{where}: a bag holds ids, not lists of them.")
        ids += bag
        edges.append(len(ids))
    yield Bags.checked(np.array(ids), np.array(edges), None, table, where)


def _from_arrays(
    group: Mapping[str, StoredArray], table: Table, most: int, where: str
) -> Iterator[Bags]:
    for key in group:  # Such as `offset` or `lengths`, without which the bags would be others.
        if key not in _BAG_ARRAYS and "/" not in key:
            raise unknown("array", key, _BAG_ARRAYS, where)
    if not group["ids"].shape:
        raise BadInput(f"{where}: ids is one number, but bags need a list.")
    if "offsets" not in group:
        group = _bags_along_last_axis(group)
    stored = StoredBags(group, _bag_count(group, where), table, where)
    for step in range(math.prod(group["ids"].shape[:-1])):
        yield from (bags for _, bags in stored.batches(step, most, where))


def _bags_along_last_axis(group: Mapping[str, StoredArray]) -> dict[str, StoredArray]:
    def flat(array: StoredArray) -> StoredArray:
        rows = array.rows(len(array.shape))
        return StoredArray((rows.rows,), array.dtype, lambda _: rows)

    *lead, length = group["ids"].shape
    edges = array_in_memory(np.arange(math.prod(lead) + 1) * length)
    flattened = {key: flat(group[key]) for key in ("ids", "weights") if key in group}
    return {**flattened, "offsets": edges}


def _bag_count(group: Mapping[str, StoredArray], where: str) -> int:
    """A file of gradients says. Otherwise a last offset at the end of the ids starts no bag."""
    ids, offsets, grads = group["ids"], group["offsets"], group.get("grads")
    if grads and len(grads.shape) == len(ids.shape) + 1:
        return grads.shape[-2]
    if len(ids.shape) != 1 or len(offsets.shape) != 1 or not offsets.shape[0]:
        raise BadInput(f"{where}: ids is {ids} and offsets {offsets}, but both must be lists.")
    (width,) = offsets.shape
    return width - int(offsets.rows(1).slice(width - 1, width)[0] == ids.shape[0])
