"""Records that each name their own fields, so that a column may first come in any of them."""

import itertools
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from embtool.containers.columns import ColumnType
from embtool.containers.detect import Container
from embtool.containers.records import Batch, Records
from embtool.containers.spelling import column_name
from embtool.errors import unknown

Field = TypeVar("Field")


class Chunk(NamedTuple, Generic[Field]):
    """Some records of a file, with the number of each."""

    file: str
    numbers: np.ndarray
    records: Sequence[Mapping[str, Field]]


class NamedFields(Records, Generic[Field]):
    """The first chunk of all the `files` gives the first names, even if only a `share` is read."""

    def __init__(
        self, container: Container, files: Iterable[Container], share: Iterable[Container] | None
    ) -> None:
        self.name, self.options, self.names, self.types = container.name, container.options, [], []
        self._seen: set[str] = set()
        self._kinds: dict[str, str] = {}
        self._is_whole = share is None
        chunks = itertools.chain.from_iterable(map(self._chunks, files))
        first = list(itertools.islice(chunks, 1))
        self._learn_names(first[0].records if first else [])
        self._rest: Iterator[Chunk[Field]] = itertools.chain(first, chunks)
        if share is not None:
            self._rest = itertools.chain.from_iterable(map(self._chunks, share))

    @abstractmethod
    def _chunks(self, file: Container) -> Iterator[Chunk[Field]]: ...

    @abstractmethod
    def _learn_names(self, records: Sequence[Mapping[str, Field]]) -> None:
        """Add the names that these records bring, with their types."""

    @abstractmethod
    def _batch(self, chunk: Chunk[Field], positions: Sequence[int] | None) -> Batch: ...

    def found(self) -> dict[str, str | None]:
        seen = {name: self._kinds.get(name, "") for name in self._seen}
        return {name: seen.get(name) for name in self.names}

    def position(self, name: str) -> int:
        """Any name may yet come, so one that never does is refused only after the last batch."""
        if column_name(name) not in map(column_name, self.names):
            self.names.append(name)
            self.types.append(ColumnType.OTHER)
        return super().position(name)

    def batches(self, positions: Sequence[int] | None = None) -> Iterator[Batch]:
        for chunk in self._rest:
            yield self._batch(chunk, positions)
        unseen = [name for name in self.names if name not in self._seen]
        if unseen and self._is_whole:
            raise unknown("column", unseen[0], sorted(self._seen), self.name)
