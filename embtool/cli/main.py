"""The entry point: run one command, and turn whatever happens into an exit code."""

import contextlib
import errno
import logging
import os
import signal
import sys
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

import typer

from embtool.cli import supervisor
from embtool.cli.app import Invocation, build_app
from embtool.cli.progress import progress_bar
from embtool.cli.replies import Reply, harmless, to_json
from embtool.core.errors import BadInput, EmbtoolError, SystemFailure, log
from embtool.engine.group import ALONE, Group

INTERRUPTED, PIPE_CLOSED = 130, 141
_BAD_PATH = (errno.ENOENT, errno.EISDIR, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP)


def main() -> NoReturn:
    # Stopped by a scheduler, a command cleans up as it does after Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    _cache_compiled_kernels()
    if supervisor.is_supervised():
        supervisor.take_over_streams()
        supervisor.report_and_exit(run(sys.argv[1:]))
    code = run(sys.argv[1:])
    if code == PIPE_CLOSED:  # Or Python would try to flush into the pipe again, and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    sys.exit(code)


def run(arguments: Sequence[str]) -> int:
    """Run a command line and return its exit code."""
    as_json = "--json" in arguments
    try:
        invocation = parse(arguments)
        if not isinstance(invocation, Invocation):
            return invocation
        with _warnings() as warnings, progress_bar() as progress:
            reply = _perform(invocation, arguments, progress)
        if isinstance(reply, int):
            return reply
        reply.show(invocation.as_json, warnings)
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


def _perform(invocation: Invocation, arguments: Sequence[str], progress: Any) -> Reply | int:
    if all(value is None for value in invocation.cluster_flags.values()):
        return invocation.call(progress=progress)
    from embtool.cli.cluster import run_in_cluster

    def call(group: Group = ALONE) -> Reply:
        log.disabled = not group.is_chief  # The chief has the same to say.
        return invocation.call(progress=progress if group.is_chief else None, group=group)

    return run_in_cluster(invocation, arguments, call)


def parse(arguments: Sequence[str]) -> Invocation | int:
    """The command to run, or the exit code if there was only help to show."""
    command = typer.main.get_command(build_app(arguments))
    return command.main(list(arguments) or ["--help"], prog_name="embtool", standalone_mode=False)


def explained(error: Exception) -> EmbtoolError:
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
    cause = f"{type(error).__name__}: {(str(error).splitlines() or [''])[0]}"
    return SystemFailure(f"a bug in embtool: {cause}. Set EMBTOOL_TRACEBACK=1 to see where.")


def report_failure(code: int, message: str, as_json: bool) -> int:
    with contextlib.suppress(OSError):
        print(harmless(f"embtool: error: {message}"), file=sys.stderr)
        if as_json:
            print(to_json({"error": {"code": code, "message": message}}), flush=True)
    return code


class _WarningPrinter(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.seen: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        if (message := record.getMessage()) not in self.seen:
            self.seen.append(message)
            print(harmless(f"embtool: warning: {message}"), file=sys.stderr)


@contextlib.contextmanager
def _warnings() -> Iterator[list[str]]:
    printer = _WarningPrinter()
    log.addHandler(printer)
    try:
        yield printer.seen
    finally:
        log.removeHandler(printer)


def _cache_compiled_kernels() -> None:
    """So that only the first run of a kernel compiles it. JAX reads these when it is imported."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    if os.access(home if home.exists() else home.parent, os.W_OK):
        os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(home / "embtool" / "jax"))
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
