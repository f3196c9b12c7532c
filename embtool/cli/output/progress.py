"""Progress bars on stderr, for a terminal only, and only once work has lasted a moment."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import rich.progress

Progress = Callable[[str, int, int], None]
_QUIET_SECONDS = 0.5


class _Bar:
    def __init__(self) -> None:
        self._start = time.monotonic()
        self._shown: tuple[rich.progress.Progress, rich.progress.TaskID] | None = None

    def report(self, work: str, done: int, total: int) -> None:
        if self._shown is None:
            if time.monotonic() - self._start < _QUIET_SECONDS:
                return
            progress = _new_progress()
            progress.start()
            self._shown = progress, progress.add_task(work, total=None, completed=done)
        progress, task = self._shown
        if done == 0:
            progress.reset(task)
        progress.update(task, description=work, completed=done, total=total or None)

    def close(self) -> None:
        if self._shown:
            self._shown[0].stop()


def _new_progress() -> "rich.progress.Progress":
    from rich import progress
    from rich.console import Console

    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(bar_width=24),
        progress.DownloadColumn(binary_units=True),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )


@contextlib.contextmanager
def progress_bar() -> Iterator[Progress | None]:
    bar = _Bar()
    with contextlib.closing(bar):
        yield bar.report if sys.stderr.isatty() else None
