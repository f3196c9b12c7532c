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


@contextlib.contextmanager
def progress_bar() -> Iterator[Progress | None]:
    start = time.monotonic()
    bar: rich.progress.Progress | None = None

    def report(work: str, done: int, total: int) -> None:
        nonlocal bar
        if bar is None:
            if time.monotonic() - start < _QUIET_SECONDS:
                return
            bar = shown.enter_context(_new_progress())
            bar.add_task(work, total=None, completed=done)
        if done == 0:
            bar.reset(bar.task_ids[0])
        bar.update(bar.task_ids[0], description=work, completed=done, total=total or None)

    with contextlib.ExitStack() as shown:
        yield report if sys.stderr.isatty() else None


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
