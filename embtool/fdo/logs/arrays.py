"""Logs that are arrays: `.npz` and `.npy` files, and batches that a Python caller has in memory."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from embtool.containers.detect import Container
from embtool.containers.spelling import position_of
from embtool.errors import BadInput, listed
from embtool.fdo.logs.batches import Bags, Samples, flattened
from embtool.fdo.logs.columns import Column, Where
from embtool.rows.readers import RowReader
from embtool.storage.blobs import CHUNK_BYTES

_MOST_ROWS = 1 << 13
_VALUES, _OFFSETS = "/values", "/offsets"
_WHOLE_ROW = "all"


def _rows_from(name: str, start: int) -> Where:
    return lambda sample: f"{name}, row {start + sample + 1}"


def _bags(column: Column, values: np.ndarray, lengths: np.ndarray | None, where: Where) -> Bags:
    """Sample i has `lengths[i]` of the values, or without `lengths`, row i of them."""
    in_lists = lengths is not None or values.ndim > 1
    if lengths is None:
        lengths = np.full(len(values), math.prod(values.shape[1:]))
    values = values.reshape(-1)
    if values.dtype.kind in "iuf":
        return column.bags_of_numbers(values, lengths, where, in_lists=in_lists)
    if values.dtype.kind not in "SUTO":
        raise BadInput(f"{column.place(where, 0)} holds {values.dtype.name}, not ids.")
    from embtool.fdo.logs.cells import bags_of_objects

    return bags_of_objects(column, values.tolist(), lengths, where, in_lists=in_lists)


def _check_same_samples(sizes: Mapping[str, int], where: str) -> None:
    if len(set(sizes.values())) > 1:
        found = listed(f"{name} has {size:,}" for name, size in sizes.items())
        raise BadInput(f"{where}: the columns differ in their samples: {found}.")


def _rows_at_once(row_bytes: int) -> int:
    return max(1, min(_MOST_ROWS, CHUNK_BYTES // max(1, row_bytes)))


class NpyLog:
    """One array with a row for each sample. Its columns go by number, or by its fields' names."""

    def __init__(self, container: Container) -> None:
        (array,) = container.arrays().values()
        self.name, self._rows = container.name, array.rows(min(1, len(array.shape)))
        width = array.shape[1] if len(array.shape) > 1 else 1
        self.names = list(array.dtype.names or [_WHOLE_ROW, *map(str, range(width))])
        self.samples = self._rows.rows
        self._own = range(self.samples) if container.rows is None else container.rows

    def read(self, columns: Sequence[Column]) -> Iterator[Samples]:
        names = [self.names[position_of(column.name, self.names, self.name)] for column in columns]
        step = _rows_at_once(self._rows.row_type.nbytes)
        for start in self._own[::step]:
            rows = self._rows.slice(start, min(start + step, self._own.stop))
            where, pairs = _rows_from(self.name, start), zip(columns, names, strict=True)
            yield [_bags(column, _column_of(rows, name), None, where) for column, name in pairs]


def _column_of(rows: np.ndarray, name: str) -> np.ndarray:
    if rows.dtype.names:
        return rows[name]
    return rows if name == _WHOLE_ROW or rows.ndim == 1 else rows[:, int(name)]


class NpzLog:
    """A column is `[samples]` or `[samples, ids]`, or `NAME/values` with `NAME/offsets`."""

    def __init__(self, container: Container) -> None:
        self.name, self._arrays = container.name, container.arrays()
        keys = (key for key in self._arrays if not key.endswith(_OFFSETS))
        self.names = [key.removesuffix(_VALUES) for key in keys]
        self._own = container.rows

    def samples(self, column: Column) -> int:
        """How many a column has, going by the headers."""
        name = self.names[position_of(column.name, self.names, self.name)]
        if name in self._arrays:
            return self._reader(name).rows
        if name + _OFFSETS not in self._arrays:
            raise self._bad_offsets(name)
        return max(0, self._reader(name + _OFFSETS).rows - 1)

    def read(self, columns: Sequence[Column]) -> Iterator[Samples]:
        names = [self.names[position_of(column.name, self.names, self.name)] for column in columns]
        readers = {name: self._readers(name) for name in names}
        sizes = {
            name: values.rows if offsets is None else offsets.rows - 1
            for name, (values, offsets) in readers.items()
        }
        _check_same_samples(sizes, self.name)
        rows = range(sizes[names[0]]) if self._own is None else self._own
        start = rows.start
        while start < rows.stop:
            stop = min(start + _MOST_ROWS, rows.stop)
            edges = {name: self._edges(name, *readers[name], start, stop) for name in readers}
            # A cell may hold thousands of ids, so a chunk ends where it has enough bytes.
            ends = np.sum([edges[name] * readers[name][0].row_type.nbytes for name in readers], 0)
            count = max(1, int(np.searchsorted(ends, ends[0] + CHUNK_BYTES, "right")) - 1)
            where, chunk = _rows_from(self.name, start), []
            for column, name in zip(columns, names, strict=True):
                (values, offsets), own = readers[name], edges[name][: count + 1]
                lengths = None if offsets is None else np.diff(own)
                chunk.append(_bags(column, values.slice(int(own[0]), int(own[-1])), lengths, where))
            yield chunk
            start += count

    def _reader(self, key: str) -> RowReader:
        return self._arrays[key].rows(min(1, len(self._arrays[key].shape)))

    def _readers(self, name: str) -> tuple[RowReader, RowReader | None]:
        """A column's values, and its offsets if it has any."""
        if name in self._arrays:
            return self._reader(name), None
        if name + _OFFSETS not in self._arrays:
            raise self._bad_offsets(name)
        values, offsets = self._reader(name + _VALUES), self._reader(name + _OFFSETS)
        if (
            not offsets.rows
            or offsets.row_type.dtype.kind not in "iu"
            or offsets.row_type.shape + values.row_type.shape
            or offsets.take(np.unique([0, offsets.rows - 1]))[[0, -1]].tolist() != [0, values.rows]
        ):
            raise self._bad_offsets(name)
        return values, offsets

    def _edges(
        self, name: str, values: RowReader, offsets: RowReader | None, start: int, stop: int
    ) -> np.ndarray:
        """The row of `values` at which each of these samples starts, and where the last ends."""
        if offsets is None:
            return np.arange(start, stop + 1)
        edges = offsets.slice(start, stop + 1).astype(np.int64)
        if np.diff(edges, prepend=0).min() < 0 or edges[-1] > values.rows:
            raise self._bad_offsets(name)
        return edges

    def _bad_offsets(self, name: str) -> BadInput:
        return BadInput(
            f"{self.name}: {name}{_OFFSETS} must be integers that rise from 0 to the length of "
            f"{name}{_VALUES}, one more than there are samples."
        )


class BatchLog:
    """A mapping from feature to ids, as an input pipeline yields it."""

    def __init__(self, batch: object, number: int) -> None:
        self.name = f"batch {number}"
        if not isinstance(batch, Mapping):
            raise BadInput(
                f"{self.name} is of type {type(batch).__name__}, but must be a mapping from "
                "feature to ids. Of a pair of features and labels, pass only the features; "
                "of a DataFrame, pass dict(frame)."
            )
        self.names, self._features = [str(key) for key in batch], list(batch.values())

    def read(self, columns: Sequence[Column]) -> Iterator[Samples]:
        where, samples = _rows_from(self.name, 0), []
        for column in columns:
            feature = self._features[position_of(column.name, self.names, self.name)]
            values, lengths = _values_of(feature, f"{self.name}, column {column.name!r}")
            bags = _bags(column, values, lengths, where)
            # The caller may fill the same array again before these samples are counted.
            samples.append(Bags(bags.ids.copy(), bags.offsets))
        pairs = zip(columns, samples, strict=True)
        _check_same_samples({column.name: len(bags) for column, bags in pairs}, self.name)
        yield samples


def _values_of(feature: object, where: str) -> tuple[np.ndarray, np.ndarray | None]:
    """A feature's values, and if its samples differ in length, how many each has.

    TensorFlow's ragged and sparse tensors are known by their attributes, so it is never imported.
    """
    if hasattr(feature, "nested_row_splits") and hasattr(feature, "flat_values"):
        edges, *inner = map(np.asarray, feature.nested_row_splits)
        for splits in inner:
            edges = splits[edges]
        values = np.asarray(feature.flat_values)
        return values, np.diff(edges) * math.prod(values.shape[1:])
    if hasattr(feature, "dense_shape") and hasattr(feature, "indices"):
        samples = np.asarray(feature.indices)[:, 0]
        values = np.asarray(feature.values)[np.argsort(samples, kind="stable")]  # type: ignore[attr-defined]
        return values, np.bincount(samples, minlength=np.asarray(feature.dense_shape)[0])
    if hasattr(feature, "__array__"):
        array = np.asanyarray(feature)
        if array.ndim and array.dtype != object and not np.ma.isMaskedArray(array):
            return np.asarray(array), None
        feature = array.tolist()
    if not isinstance(feature, list | tuple):
        raise BadInput(
            f"{where} is of type {type(feature).__name__}, but must be an array or a list "
            "with an entry for each sample. Was the dataset batched?"
        )
    items, lengths = flattened(feature)
    return np.fromiter(items, object, len(items)), lengths
