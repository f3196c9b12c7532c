"""The entry point: run one command, and turn whatever happens into an exit code.

Typer and NumPy are imported inside functions, so that signals are handled while they load.
"""

import contextlib
import errno
import gc
import importlib
import logging
import os
import sys
import traceback
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NoReturn

from embtool.cli import interrupts
from embtool.cli.cluster import supervisor
from embtool.cli.output.progress import Progress, progress_bar
from embtool.errors import BadInput, EmbtoolError, SystemFailure, first_line, log

if TYPE_CHECKING:
    from embtool.cli.app import Invocation
    from embtool.cli.output.replies import Reply

INTERRUPTED, PIPE_CLOSED = 130, 141
_BAD_PATH = (errno.ENOENT, errno.EISDIR, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP)


def main() -> NoReturn:
    arguments, is_supervised = sys.argv[1:], supervisor.is_supervised()
    _prepare_streams()
    _cache_compiled_kernels()
    if is_supervised:
        supervisor.take_over_streams()
    try:
        interrupts.install(is_supervised)
        _load_app()
        code = run(arguments)
        interrupts.ignore()  # The outcome is settled.
    except KeyboardInterrupt:  # Just before the command, or while its error was reported.
        interrupts.ignore()
        code = report_failure(INTERRUPTED, "interrupted.", "--json" in arguments)
    if is_supervised:
        supervisor.report_and_exit(code)
    _drop_unwritable_output()
    sys.exit(code)


def _prepare_streams() -> None:
    # With a standard descriptor closed, a data file would get its number, and whatever a library
    # prints would go into that file.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)
    if sys.stderr is None:
        sys.stderr = os.fdopen(2, "w", closefd=False)
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]


def _load_app() -> None:
    """Modules live until the end, so searching them for garbage only slows a short command."""
    gc.disable()
    importlib.import_module("embtool.cli.app")
    gc.freeze()
    gc.enable()


def _drop_unwritable_output() -> None:
    """On exit Python would try again to flush it, complain, and change the exit code."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def run(arguments: Sequence[str]) -> int:
    """Run a command line and return its exit code."""
    as_json = "--json" in arguments
    try:
        if sys.stdout is None:
            raise BadInput("stdout is closed. To discard the output, redirect it to /dev/null.")
        invocation = parse(arguments)
        if isinstance(invocation, int):
            return invocation
        with _warnings() as warnings:
            with progress_bar() as progress:
                reply = _perform(invocation, arguments, progress)
            if isinstance(reply, int):
                return reply
            reply.show(invocation.as_json, warnings)  # A streamed reply can still warn.
        return reply.exit_code
    except BrokenPipeError:
        return PIPE_CLOSED
    except KeyboardInterrupt:
        return report_failure(INTERRUPTED, "interrupted.", as_json)
    except Exception as error:
        if os.environ.get("EMBTOOL_TRACEBACK"):
            traceback.print_exc()
        known = explained(error)
        return report_failure(known.exit_code, str(known), as_json)


def _perform(
    invocation: "Invocation", arguments: Sequence[str], progress: Progress | None
) -> "Reply | int":
    if not invocation.cluster_flags.is_given:
        return invocation.call(progress=progress)
    from embtool.cli.cluster.joining import run_in_cluster

    return run_in_cluster(invocation, arguments, progress)


def parse(arguments: Sequence[str]) -> "Invocation | int":
    """Return the command to run, or the exit code if there was only help to show."""
    import typer

    from embtool.cli.app import build_app

    command = typer.main.get_command(build_app(arguments))
    return command.main(list(arguments) or ["--help"], prog_name="embtool", standalone_mode=False)


def explained(error: Exception) -> EmbtoolError:
    """Turn any error into one with a message for the user and an exit code."""
    import typer

    if isinstance(error, EmbtoolError):
        return error
    if isinstance(error, typer.TyperException):
        path = getattr(getattr(error, "ctx", None), "command_path", "embtool")
        return BadInput(f"{error.format_message()} See: {path} --help")
    if isinstance(error, OSError):
        message = f"{f'{error.filename}: ' if error.filename else ''}{error.strerror or error}."
        return BadInput(message) if error.errno in _BAD_PATH else SystemFailure(message)
    if isinstance(error, MemoryError):
        return SystemFailure("out of memory. Lower --memory.")
    cause = f"{type(error).__name__}: {first_line(error)}"
    return SystemFailure(f"a bug in embtool: {cause}. Set EMBTOOL_TRACEBACK=1 to see where.")


def report_failure(code: int, message: str, as_json: bool) -> int:
    from embtool.cli.output.json_text import to_json
    from embtool.cli.output.replies import print_to_stderr

    print_to_stderr(f"error: {message}")
    if as_json:
        with contextlib.suppress(OSError):
            print(to_json({"error": {"code": code, "message": message}}), flush=True)
    return code


class _WarningPrinter(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.seen: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        from embtool.cli.output.replies import print_to_stderr

        if (message := record.getMessage()) not in self.seen:
            self.seen.append(message)
            print_to_stderr(f"warning: {message}")


@contextlib.contextmanager
def _warnings() -> Iterator[list[str]]:
    printer = _WarningPrinter()
    log.addHandler(printer)
    try:
        yield printer.seen
    finally:
        log.removeHandler(printer)


def _cache_compiled_kernels() -> None:
    """Keep compiled kernels for later runs. JAX reads these variables when it is imported."""
    home = os.path.abspath(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    if os.access(home if os.path.exists(home) else os.path.dirname(home), os.W_OK):
        os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", os.path.join(home, "embtool", "jax"))
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
