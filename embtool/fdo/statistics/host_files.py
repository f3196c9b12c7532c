"""jax-tpu-embedding's FDO files: one for each host, with four statistics for each stack."""

import csv
import io
import re
from collections.abc import Mapping, Sequence

import numpy as np

from embtool.containers.detect import Container
from embtool.containers.dialect import Expected
from embtool.containers.kinds import PLAIN_TEXT, Kind
from embtool.containers.spelling import column_name, guard, unguard
from embtool.errors import BadInput, listed
from embtool.fdo.counting.splits import BUCKETS
from embtool.fdo.statistics.scans import Scan, Setup, grid_step
from embtool.layout.stacking import ALIGNMENT
from embtool.tables.bounds import INT32_MAX
from embtool.units import ceil_div

FORMATS = ("npz", "csv")
FILE_NAME = re.compile(r"fdo_stats_([0-9]{1,9})_([0-9]{1,30})\.(?:npz|csv)(?:\.gz)?")
IDS, UNIQUES, BUFFER, DROPS = _SUFFIXES = (
    "_max_ids",
    "_max_unique_ids",
    "_required_buffer_size",
    "_id_drop_counters",
)
_HEADER = ("key", "values")
Statistics = Mapping[str, np.ndarray]  # By suffix, each `[steps, n]`.


def read_host_file(file: Container) -> dict[str, dict[str, np.ndarray]]:
    """The statistics of each stack in a host's file."""
    if file.kind in PLAIN_TEXT:
        return _by_stack(_read_csv(file), file.name)
    if file.kind is not Kind.ZIP or not file.has_arrays:
        raise file.refusal("an FDO file: .npz or CSV")
    readers = {key: array.rows(min(1, len(array.shape))) for key, array in file.arrays().items()}
    return _by_stack({key: rows.slice(0, rows.rows) for key, rows in readers.items()}, file.name)


def _read_csv(file: Container) -> dict[str, np.ndarray]:
    records = file.records(Expected(_HEADER))
    if not set(_HEADER) <= set(map(column_name, records.names)):
        raise BadInput(f"{file.name} is not an FDO file: its header is not key,values.")
    steps: dict[str, list[np.ndarray]] = {}
    keys, values = map(records.position, _HEADER)
    for batch in records.batches([keys, values]):
        counts, lengths = batch.cells(values, "count").lists()
        rows = np.split(counts.integers(), lengths.cumsum()[:-1])
        names = batch.cells(keys, "key").strings()
        for index, (key, row) in enumerate(zip(names, rows, strict=True)):
            where, earlier = batch.where(index), steps.setdefault(unguard(key.strip()), [])
            if not key or not _are_counts(row):
                raise BadInput(f"{where}: expected a key, and counts from 0 to {INT32_MAX}.")
            if earlier and len(earlier[0]) != len(row):
                raise BadInput(f"{where}: {len(row)} values, but {key!r} had {len(earlier[0])}.")
            earlier.append(row.astype(np.int32))
    return {key: np.stack(rows) for key, rows in steps.items()}


def _are_counts(values: np.ndarray) -> bool:
    is_integers = values.dtype.kind in "iu" and values.size > 0
    return is_integers and 0 <= values.min() <= values.max() <= INT32_MAX


def _by_stack(arrays: Mapping[str, np.ndarray], where: str) -> dict[str, dict[str, np.ndarray]]:
    stacks: dict[str, dict[str, np.ndarray]] = {}
    for key, values in arrays.items():
        suffix = next((suffix for suffix in _SUFFIXES if key.endswith(suffix)), None)
        if suffix is None:
            raise BadInput(
                f"{where}: {key!r} is no FDO statistic: those end in {listed(_SUFFIXES)}."
            )
        if values.ndim > 2 or not _are_counts(values):
            raise BadInput(
                f"{where}: {key!r} must hold counts from 0 to {INT32_MAX}, a row a step."
            )
        stacks.setdefault(key.removesuffix(suffix), {})[suffix] = np.atleast_2d(values)
    if not stacks:
        raise BadInput(f"{where} holds no statistics.")
    for name, found in stacks.items():
        if missing := [name + suffix for suffix in (IDS, UNIQUES, BUFFER) if suffix not in found]:
            raise BadInput(f"{where} lacks {listed(missing)}. Is it cut short?")
        if len({len(found[suffix]) for suffix in (IDS, UNIQUES, BUFFER)}) > 1:
            raise BadInput(f"{where}: the statistics of {name!r} differ in steps. Is it cut short?")
    return stacks


class Importer:
    """Joins the hosts' statistics of one stack, step by step."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.hosts = 0  # As the files' widths imply.
        self._peaks = np.zeros((4, 0), np.int64)  # By step: ids, uniques and both buffers.
        self._dropped = np.zeros(0, np.int64)
        side = ceil_div(setup.shards, grid_step(setup.shards))
        self._grids = np.zeros((2, side, side), np.int64)
        self._shards = np.zeros((2, setup.shards), np.int64)
        self._buffers = np.zeros(setup.shards, np.int64)

    def add(self, host: int, found: Statistics, where: str) -> None:
        shards, per_device = self.setup.shards, self.setup.sparsecores_per_device
        senders = self._senders_of(host, found, where)
        steps, buffers = len(found[IDS]), found[BUFFER].astype(np.int64)
        peaks = np.stack([found[IDS], found[UNIQUES]]).reshape(2, steps, -1, shards)
        # Each further minibatch of a partition wastes at most 8 places more.
        further = np.clip(peaks[1].astype(np.int64) - 1, 0, BUCKETS - 1).sum(axis=2) * ALIGNMENT
        split = buffers + np.repeat(further, per_device, axis=1)
        demand = np.stack([*peaks.max(axis=(2, 3)), buffers.max(axis=1), split.max(axis=1)])
        more = max(0, steps - len(self._dropped))
        self._peaks = np.pad(self._peaks, ((0, 0), (0, more)))
        self._dropped = np.pad(self._dropped, (0, more))
        self._peaks[:, :steps] = np.maximum(self._peaks[:, :steps], demand)
        if DROPS in found:
            drops = found[DROPS].reshape(-1)[:steps]
            self._dropped[: len(drops)] += drops.astype(np.int64)
        by_sender = np.repeat(peaks.max(axis=1), per_device, axis=1).astype(np.int64)
        step = grid_step(shards)
        for grid, values in zip(self._grids, by_sender, strict=True):
            np.maximum.at(grid, np.ix_(senders // step, np.arange(shards) // step), values)
        np.maximum(self._shards, by_sender.max(axis=1), out=self._shards)
        self._buffers[senders] = buffers.max(axis=0)

    def _senders_of(self, host: int, found: Statistics, where: str) -> np.ndarray:
        setup, senders = self.setup, found[BUFFER].shape[1]
        devices, spare = divmod(senders, setup.sparsecores_per_device)
        hosts, unshared = divmod(setup.shards, senders)
        widths = {found[IDS].shape[1], found[UNIQUES].shape[1]}
        fits = widths == {devices * setup.shards} and self.hosts in (0, hosts) and host < hosts
        if spare or unshared or not fits:
            raise BadInput(
                f"{where} is not from {setup.slice_name}: it is host {host}, with {senders} "
                f"SparseCores and {min(widths)} partitions. Name its slice with --topology."
            )
        self.hosts = hosts
        return np.arange(host * senders, (host + 1) * senders)

    def scan(self, program_key: str) -> Scan:
        ids, uniques, buffer_size, split_buffer_size = self._peaks
        return Scan(
            setup=self.setup,
            program_key=program_key,
            origin="import",
            max_ids=ids,
            max_uniques=uniques,
            buffer_size=buffer_size,
            split_buffer_size=split_buffer_size,
            dropped=self._dropped,
            shard_ids=self._shards[0],
            shard_uniques=self._shards[1],
            sender_buffers=self._buffers,
            peak_ids=self._grids[0],
            peak_uniques=self._grids[1],
        )


def host_file(scans: Sequence[Scan], host: int, format: str) -> bytes:
    """A host's file, with one step: the worst of each statistic over all batches."""
    arrays: dict[str, np.ndarray] = {}
    for scan in scans:
        for suffix, values in _host_statistics(scan, host, scans[0].setup.hosts).items():
            key = scan.setup.stack + suffix
            arrays[key] = np.maximum(arrays.get(key, 0), values)
    if format == "npz":
        archive = io.BytesIO()
        np.savez(archive, **arrays)  # type: ignore[arg-type]
        return archive.getvalue()
    text = io.StringIO()
    rows = ((guard(key), " ".join(map(str, values.tolist()))) for key, values in arrays.items())
    csv.writer(text).writerows([_HEADER, *rows])
    return text.getvalue().encode()


def _host_statistics(scan: Scan, host: int, hosts: int) -> Statistics:
    shards, step = scan.setup.shards, grid_step(scan.setup.shards)
    senders = np.arange(shards).reshape(hosts, -1, scan.setup.sparsecores_per_device)[host]

    def by_device(grid: np.ndarray, by_batch: np.ndarray) -> np.ndarray:
        if not grid.size:
            return np.full(len(senders) * shards, by_batch.max())
        return grid[senders // step].max(axis=1)[:, np.arange(shards) // step].reshape(-1)

    buffers = scan.sender_buffers
    if not buffers.size:
        buffers = np.full(shards, scan.buffer_size.max())
    return {
        IDS: by_device(scan.peak_ids, scan.max_ids),
        UNIQUES: by_device(scan.peak_uniques, scan.max_uniques),
        BUFFER: buffers[senders.reshape(-1)],
        DROPS: np.array([scan.dropped.max(initial=0) if host == 0 else 0]),
    }
