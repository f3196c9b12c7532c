"""Dealing a log out, so that each process counts a run of the batches that one process would.

A sample's batch and sender follow from how many samples come before it. Where every file records
its number of samples, each process reads just the rows of its batches. Otherwise each reads a run
of whole files into scratch. Then all know where their samples start, and those that end an earlier
process's batch are sent to it.
"""

import bisect
import contextlib
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from embtool.containers.detect import open_container
from embtool.engine.group import NO_BYTES, Group
from embtool.engine.run import Run
from embtool.engine.source import Source
from embtool.errors import BadInput, listed, unknown
from embtool.fdo.logs.batches import Batch, Samples, in_batches, without_first
from embtool.fdo.logs.columns import Column
from embtool.fdo.logs.held import HeldSamples, packed, unpacked
from embtool.fdo.logs.opening import Found, Logs, Share, samples_in
from embtool.storage.location import Location
from embtool.units import ceil_div

# Called once by every process, it gives the batches that the process is to count.
Start = Callable[[], Iterator[Batch]]


@dataclass(frozen=True)
class Batching:
    """Batches have `size` samples. No more than `most` of them are read."""

    size: int
    most: int | None = None

    def of(self, chunks: Iterable[Samples], first: int = 0) -> Iterator[Batch]:
        return itertools.islice(in_batches(chunks, self.size, first), self.most)


class _File(NamedTuple):
    """A file of `size` bytes, which is log number `log` or one of its parts."""

    log: int
    location: Location
    size: int


@contextlib.contextmanager
def open_batches(
    logs: Logs, source: Source, batching: Batching, run: Run
) -> Iterator[tuple[list[Column], Start]]:
    """The logs' columns, and this process's batches."""
    logs, group = logs.checked(), run.group
    if group.size == 1 or not logs.can_be_reopened():
        with logs.open(source, run.memory) as (columns, chunks):
            totals = [0, 0]
            yield columns, lambda: _for_chief(batching.of(chunks), totals, group)
        _check_alike(group.collect(totals))
        return
    with replace(logs, position=None).open(source, run.memory) as (columns, _):
        dealer = _Dealer(logs, source, columns, batching, run)
    with contextlib.closing(dealer):
        yield columns, dealer.start
    dealer.check()


def _for_chief(batches: Iterable[Batch], totals: list[int], group: Group) -> Iterator[Batch]:
    """What cannot be dealt, the chief counts. The others only add up their samples and ids."""
    for batch in batches:
        totals[0] += batch.real
        totals[1] += sum(len(bags.ids) for bags in batch.samples)
        if group.is_chief:
            yield batch


def _check_alike(seen: Sequence[object]) -> None:
    if any(other != seen[0] for other in seen):
        raise BadInput("the processes read different logs. Give each the same files, in one order.")


class _Dealer:
    """One process's part in reading files together."""

    def __init__(
        self, logs: Logs, source: Source, columns: list[Column], batching: Batching, run: Run
    ) -> None:
        self._logs, self._source, self._columns = logs, source, columns
        self._batching, self._run, self._group = batching, run, run.group
        self._stack = contextlib.ExitStack()
        self._found: list[tuple[str, Found]] = []
        self._samples = 0  # That this process has read.

    def close(self) -> None:
        self._stack.close()

    def start(self) -> Iterator[Batch]:
        files = list(self._files())
        _check_alike(self._group.collect([file.size for file in files]))
        if (counts := self._counts(files)) is not None:
            return self._by_rows(files, counts)
        if len(files) > 1 and self._batching.most is None:
            return self._by_files(files)
        # There is one file, or nobody knows how many files the first batches fill.
        whole = [Share(path) for path in self._logs.paths] if self._group.is_chief else []
        if self._logs.position:
            self._logs.position.measure(self._logs.paths, self._logs.records)
        return self._batching.of(self._read(whole))

    def _files(self) -> Iterator[_File]:
        for number, path in enumerate(self._logs.paths):
            parts: Sequence[Location] = ()
            if (info := path.stat()) is None or info.kind == "folder":
                with open_container(path) as container:
                    parts = container.parts
            for location in parts or [path]:
                if (info := location.stat()) and info.kind == "file":
                    location.open()  # This pins it, so that it is read as it was counted.
                yield _File(number, location, info.size if info else 0)

    def _counts(self, files: Sequence[_File]) -> list[int] | None:
        """The samples in each file, if all of them record that."""
        group, own = self._group, []
        with group.working():
            for index in group.share(len(files)):
                own.append(samples_in(files[index].location, self._columns, self._logs.records))
                if own[-1] is None:
                    break
        counts = list(itertools.chain.from_iterable(group.collect(own)))
        return None if None in counts else counts

    def _by_rows(self, files: Sequence[_File], counts: Sequence[int]) -> Iterator[Batch]:
        size, most = self._batching.size, self._batching.most
        batches = ceil_div(sum(counts), size)
        own = self._group.share(min(batches, most or batches))
        start, stop = own.start * size, own.stop * size
        taken: list[tuple[_File, range | None]] = []
        befores = itertools.accumulate(counts, initial=0)
        for file, count, before in zip(files, counts, befores, strict=False):
            rows = range(max(0, start - before), min(count, stop - before))
            if rows or (not count and self._group.is_chief):  # An empty file may be refused.
                taken.append((file, rows))
        return self._batching.of(self._read(self._shares(taken)), own.start)

    def _by_files(self, files: Sequence[_File]) -> Iterator[Batch]:
        """A file goes to the process whose share of the bytes holds its middle."""
        group, position = self._group, self._logs.position
        edges = [0, *itertools.accumulate(file.size for file in files)]
        own = [
            (file, None)
            for file, before in zip(files, edges, strict=False)
            if (before + file.size // 2) * group.size // (edges[-1] + 1) == group.rank
        ]
        held, total = HeldSamples(), sum(file.size for file, _ in own)
        with group.working() as check_others:
            for chunk in self._read(self._shares(own)):
                check_others()
                held.append(chunk)
                if position:
                    self._run.report("reading ids", position.done, total)
        return self._in_whole_batches(held)

    def _in_whole_batches(self, held: HeldSamples) -> Iterator[Batch]:
        """A batch belongs to the process that has its first sample."""
        group, size = self._group, self._batching.size
        ends = list(itertools.accumulate(group.collect(held.count)))
        start = ends[group.rank] - held.count
        spare = min(held.count, -start % size)
        parcels = [NO_BYTES] * group.size
        if spare:
            owner = bisect.bisect_right(ends, start - start % size)
            parcels[owner] = np.frombuffer(packed(next(in_batches(held, spare)).samples), np.uint8)
        received = [unpacked(got.tobytes()) for got in group.exchange(parcels) if len(got)]
        chunks = itertools.chain(without_first(held, spare), received)
        return self._batching.of(chunks, ceil_div(start, size))

    def _shares(self, taken: Sequence[tuple[_File, range | None]]) -> list[Share]:
        return [
            Share(self._logs.paths[log], {file.location.key: rows for file, rows in of_log})
            for log, of_log in itertools.groupby(taken, lambda item: item[0].log)
        ]

    def _read(self, shares: Sequence[Share]) -> Iterator[Samples]:
        def chunks() -> Generator[Samples, None, None]:
            for chunk in self._logs.read(self._source, self._columns, shares, self._found):
                self._samples += len(chunk[0])
                yield chunk

        return self._stack.enter_context(contextlib.closing(chunks()))

    def check(self) -> None:
        """Refuse and warn as one process would after reading everything."""
        missing = [column.missing for column in self._columns]
        reports = self._group.collect([self._samples, self._found, missing])
        samples, found, missing_by_process = zip(*reports, strict=True)
        by_log: dict[str, list[Found]] = {}
        for name, of_share in itertools.chain.from_iterable(found):
            by_log.setdefault(name, []).append(of_share)
        for name, shares in by_log.items():
            _check_columns(name, shares)
        if not any(samples):
            raise BadInput(f"there are no samples in {listed(map(str, self._logs.paths))}.")
        for column, *each in zip(self._columns, *missing_by_process, strict=True):
            firsts = (first for count, first in each if count)
            column.missing = sum(count for count, _ in each), next(firsts, "")
            column.warn_of_missing()


def _check_columns(log: str, shares: Sequence[Found]) -> None:
    """A column must come up in some share of a log, and hold the same kind of values in all."""
    seen = {name for share in shares for name, kind in share.items() if kind is not None}
    for name in dict.fromkeys(itertools.chain.from_iterable(shares)):
        if name not in seen:
            raise unknown("column", name, sorted(seen), log)
        first, *others = {kind: None for share in shares if (kind := share.get(name))} or [""]
        if others:
            raise BadInput(
                f"{log}: feature {name!r} has its values in {others[0]}, "
                f"but earlier records have them in {first}."
            )
