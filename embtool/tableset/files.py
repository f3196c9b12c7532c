"""The files of one version, by stem: those it was published with, and those being added."""

from collections.abc import Sequence

from embtool.storage.interface import Location
from embtool.storage.publishing import new_token
from embtool.tableset.checksums import Dataset
from embtool.tableset.datafile import Blank, Filler, NewFile, StoredFile
from embtool.tableset.manifest import Batch, Manifest, file_name


class SetFiles:
    def __init__(self, root: Location, base: Manifest) -> None:
        self.root = root
        self._base = base
        self.batches = dict(base.batches)
        self.new_stems: list[str] = []
        self._files: dict[tuple[str, int], StoredFile] = {}

    def file(self, stem: str, number: int = 0) -> StoredFile:
        if (stem, number) not in self._files:
            batch = self.batches[stem]
            self._files[stem, number] = StoredFile(self.root, self._base, stem, batch, number)
        return self._files[stem, number]

    def new_stem(self, folder: str, token: str | None = None) -> str:
        """A name for files of the next version. Clean-up spares them until that is published."""
        stem = f"{folder}/{self._base.version + 1:08d}-{token or new_token()}"
        self.new_stems.append(stem)
        return stem

    def path_for(self, stem: str, number: int = 0) -> Location:
        return self.root / file_name(stem, number)

    def remove(self, stems: Sequence[str]) -> None:
        """Remove files that this process named, and that no version was published with."""
        for stem in stems:
            self.batches.pop(stem, None)
            self._files = {key: file for key, file in self._files.items() if key[0] != stem}
            start = self.root / stem
            for name in start.parent.names():
                if name.startswith(f"{start.name}-"):
                    (start.parent / name).delete()
        self.new_stems = [stem for stem in self.new_stems if stem not in stems]


class SingleFile:
    """A new batch of one file, whose datasets are each filled from front to back."""

    def __init__(self, files: SetFiles, folder: str, datasets: Sequence[Dataset]) -> None:
        files.root.check_space(sum(item.rows * item.row_type.nbytes for item in datasets))
        self.stem = files.new_stem(folder)
        self._files = files
        self._seed = new_token()
        self._file = NewFile(files.path_for(self.stem), self._seed, 0, Blank.of(datasets))
        self.fillers = [Filler(self._file, *entry) for entry in enumerate(datasets)]

    def finish(self) -> str:
        record = self._file.finish()
        self._files.batches[self.stem] = Batch(self._seed, len(self.fillers), (record,))
        return self.stem
