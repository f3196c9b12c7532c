"""Publishing a checkpoint under a prefix, where it is several files among others."""

from collections.abc import Iterable
from pathlib import Path

from embtool.core.errors import BadInput
from embtool.formats.tensorflow.prefixes import files_by_prefix
from embtool.storage import fs
from embtool.storage.outputs import Output, check_local


class PrefixOutput(Output):
    """`staging` is a directory, whose files move beside `path`.

    An index makes a checkpoint. The old one leaves first and the new one comes last, so no index
    ever stands beside another checkpoint's data.
    """

    def _old_files(self) -> list[Path]:
        return files_by_prefix(self.path.parent).get(self.path.name, [])

    def check(self, inputs: Iterable[Path] = ()) -> None:
        check_local(self.path)
        sources = list(inputs)
        for file in (self.path.with_name(f"{self.path.name}.index"), *self._old_files()):
            Output(file, self.force).check(sources)
        if self.path.exists():
            raise BadInput(f"{self.path} is a file, so it cannot be a checkpoint's prefix too.")

    def publish(self) -> None:
        old, folder = self._old_files(), self.path.parent
        if old and not self.force:
            raise self._exists()
        # By name, the index comes after the data files.
        moves = [(file, self._aside / file.name) for file in reversed(old)]
        moves += [(file, folder / file.name) for file in sorted(self.staging.iterdir())]
        done: list[tuple[Path, Path]] = []
        try:
            fs.mkdir(self._aside)
            for move in moves:
                if len(done) in (1, len(moves) - 1):
                    fs.sync(folder)
                fs.rename(*move)
                done.append(move)
        except BaseException:
            for before, after in reversed(done):
                fs.rename(after, before)
            fs.discard(self._aside)
            raise
        fs.sync(folder)
        fs.discard(self._aside)
