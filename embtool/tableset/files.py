"""The files of one version, by stem: those it was published with, and those being added."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from embtool.rows.readers import FileRows, RowReader
from embtool.storage.location import Location
from embtool.storage.publishing import new_token
from embtool.tables.dtypes import raw_bytes
from embtool.tableset.checksums import Dataset
from embtool.tableset.datafile import Blank, Filler, NewFile, StoredFile
from embtool.tableset.history import batch_files, delete_all, folders_of
from embtool.tableset.manifest import Batch, Manifest, file_name
from embtool.tableset.versions import FAILURES

_Piece = tuple[int, np.ndarray]  # A dataset's position in its file, and its next rows.


class SetFiles:
    def __init__(self, root: Location, base: Manifest) -> None:
        self.root = root
        self._base = base
        self.batches = dict(base.batches)
        self.new_stems: list[str] = []
        self._named: dict[Location, str] = {}  # Each path that was given out, and its stem.
        self._files: dict[tuple[str, int], StoredFile] = {}

    def file(self, stem: str, number: int = 0) -> StoredFile:
        if (stem, number) not in self._files:
            file = StoredFile(self.root, self._base, stem, self.batches[stem], number)
            self._files.setdefault((stem, number), file)  # Threads must share what it has read.
        return self._files[stem, number]

    def new_stem(self, folder: str, token: str | None = None) -> str:
        """A name for files of the next version. Clean-up spares them until that is published."""
        stem = f"{folder}/{self._base.version + 1:08d}-{token or new_token()}"
        self.new_stems.append(stem)
        return stem

    def path_for(self, stem: str, number: int = 0) -> Location:
        path = self.root / file_name(stem, number)
        self._named[path] = stem
        return path

    def remove(self, stems: Sequence[str]) -> None:
        """Remove files that this process named, and that no version was published with."""
        if not stems:
            return
        # No listing shows an upload that is still open, and other processes have made files too.
        paths = {path for path, stem in self._named.items() if stem in stems}
        with contextlib.suppress(*FAILURES):  # The next commit removes what stays.
            listed = batch_files(self.root, folders_of(stems))
            paths |= {file.path for file in listed if file.stem in stems}
        delete_all(self.root, sorted(paths, key=str))
        self._named = {path: stem for path, stem in self._named.items() if stem not in stems}
        self._files = {key: file for key, file in self._files.items() if key[0] not in stems}
        for stem in stems:
            self.batches.pop(stem, None)
        self.new_stems = [stem for stem in self.new_stems if stem not in stems]


class SingleFile:
    """A new batch of one file. It is written by one call, which returns its stem."""

    def __init__(self, files: SetFiles, folder: str, datasets: Sequence[Dataset]) -> None:
        files.root.check_space(sum(item.rows * item.row_type.nbytes for item in datasets))
        self._stem = files.new_stem(folder)
        self._files = files
        self._datasets = datasets

    def copy(self, readers: Sequence[RowReader]) -> str:
        """Write each dataset from its reader."""
        pieces = (
            (position, chunk)
            for position, reader in enumerate(readers)
            for chunk in reader.chunks()
        )
        return self._write(pieces)

    def fill(self, batches: Iterable[Sequence[np.ndarray]]) -> str:
        """Write batches that each hold the next rows of every dataset."""
        if self._files.root.store.is_remote:
            return self._write(self._dataset_by_dataset(iter(batches)))
        return self._write(piece for batch in batches for piece in enumerate(batch))

    def _dataset_by_dataset(self, batches: Iterator[Sequence[np.ndarray]]) -> Iterator[_Piece]:
        """An upload goes front to back, so several batches wait in a temporary object beside it."""
        first = next(batches)
        if len(first[0]) == self._datasets[0].rows:
            # Running on to the end lets the batches' maker finish its own checks.
            for batch in itertools.chain([first], batches):
                yield from enumerate(batch)
            return
        path = self._files.path_for(self._stem, 1)
        total = sum(item.rows * item.row_type.nbytes for item in self._datasets)
        stream, places = path.create(total).writer(), []
        for batch in itertools.chain([first], batches):
            for position, values in enumerate(batch):
                places.append((position, stream.tell(), len(values)))
                dtype = self._datasets[position].row_type.dtype
                stream.write(raw_bytes(np.ascontiguousarray(values, dtype)))
        path.sync()
        blob = path.open()
        for position, offset, rows in sorted(places):
            for chunk in FileRows(blob, offset, rows, self._datasets[position].row_type).chunks():
                yield position, chunk
        path.delete_file()

    def _write(self, pieces: Iterable[_Piece]) -> str:
        seed = new_token()
        file = NewFile(self._files.path_for(self._stem), seed, 0, Blank.of(self._datasets))
        fillers = [Filler(file, *entry) for entry in enumerate(self._datasets)]
        for position, values in pieces:
            fillers[position].append(values)
        self._files.batches[self._stem] = Batch(seed, len(fillers), (file.finish(),))
        return self._stem
