"""Turning SIGINT and SIGTERM into a KeyboardInterrupt that always reaches the command.

Python raises it wherever the main thread happens to be, and two places are unsafe. In an import
it can leave an extension module half initialized, which then crashes. In a garbage collector
callback or a `__del__` it is ignored, and the command would go on to commit. From both it is put
off until the main thread is back in ordinary code.
"""

import signal
import sys
from collections.abc import Callable
from types import FrameType


def install(supervised: bool) -> None:
    """Handle both signals. A `supervised` child gets them from its parent, as one SIGTERM."""

    def handle(number: int, frame: FrameType | None) -> None:
        if supervised:  # A second signal would cut the clean-up short.
            ignore()
        _interrupt(frame)

    def handle_ignored_error(ignored: "sys.UnraisableHookArgs") -> None:
        if ignored.exc_type is KeyboardInterrupt:
            _interrupt_when(lambda frame, event: event == "call")
        else:
            sys.__unraisablehook__(ignored)

    sys.unraisablehook = handle_ignored_error
    signal.signal(signal.SIGTERM, handle)
    # A shell starts background jobs with SIGINT ignored, so that Ctrl-C spares them.
    is_ignored = supervised or signal.getsignal(signal.SIGINT) == signal.SIG_IGN
    signal.signal(signal.SIGINT, signal.SIG_IGN if is_ignored else handle)


def ignore() -> None:
    """Let no further signal interrupt this process."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)


def _interrupt(frame: FrameType | None) -> None:
    """Raise KeyboardInterrupt now or, if `frame` is part of an import, when that ends."""
    outermost_import = None
    while frame:
        if frame.f_code.co_filename.startswith("<frozen importlib"):
            outermost_import = frame
        frame = frame.f_back
    if outermost_import is None:
        raise KeyboardInterrupt
    _interrupt_when(lambda frame, event: frame is outermost_import and event == "return")


def _interrupt_when(is_time: Callable[[FrameType, str], bool]) -> None:
    """Unlike a timer, a profile hook lets none of the command's work slip in beforehand."""

    def watch(frame: FrameType, event: str, _: object) -> None:
        if is_time(frame, event):
            _interrupt(frame.f_back)  # Python removes a hook that raises.

    sys.setprofile(watch)
