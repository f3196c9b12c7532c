"""Running a cluster command in a child process.

JAX aborts the survivors of a lost peer without running any Python, and its libraries write to
stdout and stderr. So the child gets those streams under other numbers and reports its exit code
on a pipe; if it dies without doing so, the parent says why in one line.
"""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, NoReturn

from embtool.errors import SystemFailure

if TYPE_CHECKING:
    from embtool.cluster.roles import Cluster

_CHANNELS = "EMBTOOL_SUPERVISED"
_LOG_TAIL_BYTES = 1 << 16


def is_supervised() -> bool:
    return _CHANNELS in os.environ


def supervise(arguments: Sequence[str], cluster: "Cluster") -> int:
    """Run the command line in a child, and return its exit code."""
    status_in, status_out = os.pipe()
    lifeline_in, lifeline_out = os.pipe()
    channels = (os.dup(1), os.dup(2), status_out, lifeline_in)
    for descriptor in channels:
        os.set_inheritable(descriptor, True)  # noqa: FBT003, RUF100
    with tempfile.TemporaryFile() as log, open(status_in, "rb") as status, open(lifeline_out, "wb"):
        child = subprocess.Popen(
            [sys.executable, "-P", "-m", "embtool", *arguments],
            env={**os.environ, _CHANNELS: ",".join(map(str, channels))},
            stdout=log,
            stderr=log,
            close_fds=False,  # The shell's `<(...)` is a descriptor that the child must have too.
        )
        for descriptor in channels:
            os.close(descriptor)
        try:
            child.wait()
        except KeyboardInterrupt:
            child.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired, KeyboardInterrupt):
                child.wait(cluster.timeout)
            child.kill()
            if reported := status.read():
                return int(reported)
            raise  # The child was still starting, or was blocked in JAX.
        if reported := status.read():
            return int(reported)
        log.seek(max(0, log.tell() - _LOG_TAIL_BYTES))
        text = log.read().decode(errors="replace")
    if os.environ.get("EMBTOOL_TRACEBACK"):
        print(text, file=sys.stderr)
    raise SystemFailure(_cause(text, child.returncode, cluster))


def _cause(log: str, code: int, cluster: "Cluster") -> str:
    where = f" at {cluster.coordinator}" if cluster.coordinator else ""
    if "Failed to add port" in log or "Address already in use" in log:
        return f"cannot listen{where}: the port is in use, or the address is another machine's."
    if code == -signal.SIGKILL:
        return "this process's work was killed, perhaps for lack of memory. Run it again on all."
    if "RegisterTask" in log or "Connect()" in log:
        return (
            f"the cluster{where} was not complete after {cluster.timeout:g} seconds. "
            "Start every process once, with the same count; or raise --cluster-timeout."
        )
    return f"another process of the cluster{where} was lost. Run the command again on all."


def take_over_streams() -> None:
    """In the child: print to the user's streams, and die if the parent does."""
    out, err, _, lifeline = map(int, os.environ[_CHANNELS].split(","))
    sys.stdout = os.fdopen(out, "w", errors="backslashreplace")
    sys.stderr = os.fdopen(err, "w", buffering=1, errors="backslashreplace")

    def exit_with_parent() -> None:
        os.read(lifeline, 1)
        os._exit(SystemFailure.exit_code)

    threading.Thread(target=exit_with_parent, daemon=True).start()


def report_and_exit(code: int) -> NoReturn:
    """In the child: send the exit code, and skip JAX's exit handler, which waits for its peers."""
    os.write(int(os.environ[_CHANNELS].split(",")[2]), b"%d" % code)
    os._exit(code)
