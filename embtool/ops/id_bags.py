"""Bags of ids from a caller or from a file, and pooling their rows."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from embtool.core.dtypes import arithmetic_dtype
from embtool.core.errors import BadInput, listed
from embtool.core.ids import check_id, starts_of_runs
from embtool.core.tables import Table
from embtool.formats.arrays import array_in_memory
from embtool.formats.catalog import open_arrays
from embtool.formats.interface import StoredArray
from embtool.gradients.bags import Bags, StoredBags
from embtool.gradients.inputs import arrays_in_memory, is_binary, seekable
from embtool.storage.delimited import parse_integer
from embtool.storage.inputs import Input, is_stream, open_input
from embtool.storage.text import lines


def has_offsets(ids: object, table: Table) -> bool:
    """Whether these are bags by their own account. A pipe cannot be asked."""
    if isinstance(ids, str | os.PathLike) and not is_stream(path := Path(ids)):
        with open_input(path) as stream:
            if is_binary(stream):
                with seekable(path, stream) as file:
                    return "offsets" in _for_table(open_arrays(file), table)
    return isinstance(ids, Mapping)


def bag_batches(ids: Any, table: Table, most: int) -> Iterator[Bags]:
    """Whole bags, about `most` ids at a time.

    Without `offsets`, a bag is a line of text, an inner list or the last axis of an array.
    """
    if isinstance(ids, Mapping):
        yield from _from_arrays(arrays_in_memory(ids, "lookup"), table, most, "lookup")
    elif isinstance(ids, np.ndarray):
        yield from _from_arrays({"ids": array_in_memory(ids)}, table, most, "lookup")
    elif isinstance(ids, str | os.PathLike):
        yield from _from_file(Path(ids), table, most)
    else:
        items = list(ids)
        bags = items if all(isinstance(item, Iterable) for item in items) else [items]
        yield from _from_lists((("lookup", list(bag)) for bag in bags), table, most)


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


def _from_file(path: Path, table: Table, most: int) -> Iterator[Bags]:
    with open_input(path) as stream:
        if not stream.head:
            raise BadInput(f"{stream.name} is empty.")
        if is_binary(stream):
            with seekable(path, stream) as file:
                yield from _from_arrays(open_arrays(file), table, most, stream.name)
        else:
            yield from _from_lists(_text_bags(stream, table), table, most)


def _text_bags(stream: Input, table: Table) -> Iterator[tuple[str, list[int]]]:
    for number, line in enumerate(lines(stream), 1):
        where = f"{stream.name}, line {number}"
        what = f"{where}: table {table.name!r}"
        yield where, [parse_integer(cell, what) for cell in line.replace(",", " ").split()]


def _from_lists(bags: Iterable[tuple[str, list]], table: Table, most: int) -> Iterator[Bags]:
    ids: list[int] = []
    edges = [0]
    for where, bag in bags:
        if len(edges) + len(ids) + len(bag) > most and len(edges) > 1:
            yield Bags.checked(np.array(ids), np.array(edges), None, table, where)
            ids, edges = [], [0]
        for value in bag:
            if isinstance(value, int):  # Before NumPy turns a huge one into a float.
                check_id(value, table, where)
        ids += bag
        edges.append(len(ids))
    yield Bags.checked(np.array(ids), np.array(edges), None, table, "lookup")


def _for_table(arrays: Mapping[str, StoredArray], table: Table) -> dict[str, StoredArray]:
    prefix = f"{table.name}/"
    own = {key.removeprefix(prefix): arrays[key] for key in arrays if key.startswith(prefix)}
    return own or dict(arrays)


def _from_arrays(
    arrays: Mapping[str, StoredArray], table: Table, most: int, where: str
) -> Iterator[Bags]:
    group = _for_table(arrays, table)
    if len(arrays) == 1 and not any("/" in key for key in group):
        group = {"ids": next(iter(group.values()))}
    if "ids" not in group or not group["ids"].shape:
        raise BadInput(f"{where} needs an array named 'ids'. It holds: {listed(arrays)}.")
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
