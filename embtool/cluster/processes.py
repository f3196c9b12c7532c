"""The group of several processes. An error in any of them becomes the same error in all."""

import contextlib
import json
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from embtool import errors
from embtool.cluster.roles import Cluster, warn_if_loopback
from embtool.engine.group import ALONE, NO_BYTES, Group
from embtool.errors import BadInput, Damaged, EmbtoolError, Problem, SystemFailure
from embtool.version import __version__

if TYPE_CHECKING:
    from embtool.cluster.transport import Transport

_DATA, _BUSY, _FAILED = range(3)
_BUSY_SECONDS = 5.0


class Processes(Group):
    """Each exchange carries a signal: data, a busy process's keepalive, or a failure."""

    def __init__(self, transport: "Transport", servers: int) -> None:
        self.rank, self.size, self.servers = transport.rank, transport.size, servers
        self._transport = transport
        self._broken: BaseException | None = None
        self._known_to_all: list[BaseException] = []
        self._first_failed = 0  # The lowest rank that reported the latest failure.
        # Set on a worker that, on reporting an error, found that the chief had failed or was lost.
        self.chiefs_failure: EmbtoolError | None = None

    def exchange(self, parcels: Sequence[np.ndarray]) -> list[np.ndarray]:
        self.chiefs_failure = None  # The caller has dealt with it and goes on.
        while True:
            received, signals = self._send(parcels, _DATA)
            if _BUSY not in signals:
                return received

    def _send(
        self, parcels: Sequence[np.ndarray], signal: int
    ) -> tuple[list[np.ndarray], list[int]]:
        if self._broken:
            raise self._broken
        try:
            received, signals = self._transport.exchange(parcels, signal)
            if _FAILED in signals:
                # An exchange can complete behind the back of a process that was interrupted in
                # it. Only a second one shows that all have heard of the failure.
                self._transport.exchange([NO_BYTES] * self.size, _FAILED)
        except BaseException as error:  # After half an exchange, no other can follow.
            self._broken = error
            raise
        if _FAILED in signals:
            rank = self._first_failed = signals.index(_FAILED)
            self._known_to_all.append(_error_from(received[rank], rank))
            raise self._known_to_all[-1]
        return received, signals

    @contextlib.contextmanager
    def working(self) -> Iterator[Callable[[], None]]:
        # A collective times out, so a process with long work sends keepalives from a thread.
        done, heard = threading.Event(), list[EmbtoolError]()

        def send_keepalives() -> None:
            try:
                while not done.wait(_BUSY_SECONDS):
                    self._send([NO_BYTES] * self.size, _BUSY)
            except EmbtoolError as error:
                heard.append(error)

        def check() -> None:
            if heard:
                raise heard[0]

        thread = threading.Thread(target=send_keepalives, daemon=True)
        thread.start()
        try:
            yield check
        finally:
            done.set()
            thread.join()
            check()

    def fail(self, error: BaseException) -> bool:
        cause: BaseException | None = error
        while cause is not None and cause not in self._known_to_all:
            cause = cause.__context__
        if cause is None and not self._broken:
            try:
                self._send([_error_parcel(error)] * self.size, _FAILED)
            except EmbtoolError as heard:
                is_chiefs = self._broken or self._first_failed == 0
                self.chiefs_failure = heard if is_chiefs and not self.is_chief else None
            self._known_to_all.append(error)
        return not self._broken


def _error_parcel(error: BaseException) -> np.ndarray:
    if isinstance(error, Damaged):
        record: dict[str, object] = {"problem": vars(error.problem)}
    elif isinstance(error, EmbtoolError):
        kind = next(item for item in type(error).__mro__ if item.__module__ == errors.__name__)
        record = {"kind": kind.__name__, "message": str(error)}
    else:
        cause = "it was interrupted" if isinstance(error, KeyboardInterrupt) else str(error)
        record = {"kind": SystemFailure.__name__, "message": f"{cause}."}
    return np.frombuffer(json.dumps(record).encode(), np.uint8)


def _error_from(parcel: np.ndarray, rank: int) -> EmbtoolError:
    record = json.loads(parcel.tobytes())
    if "problem" in record:
        return Damaged(Problem.from_json(record["problem"]))
    return getattr(errors, record["kind"])(f"process {rank}: {record['message']}")


@contextlib.contextmanager
def join_cluster(cluster: Cluster, agreed_on: object = None) -> Iterator[Group]:
    """Connect to the other processes, and give the group to pass as `Run(group=...)`.

    Call it before any other use of JAX, once in a process. `agreed_on` is JSON, such as the
    command, that must be the same in all.
    """
    if cluster.rank is None:
        raise BadInput("an evaluator stands outside the cluster, and cannot join it.")
    if cluster.size == 1 and not cluster.detect:
        yield ALONE
        return
    from embtool.cluster import transport

    if cluster.coordinator:
        warn_if_loopback(cluster.coordinator)
    transport.connect(cluster)
    group = Processes(transport.Transport(), cluster.servers)
    try:
        group.agree("version of embtool", __version__)
        group.agree("count of ps", cluster.servers)
        group.agree("command", agreed_on)
        yield group
        group.barrier()
    except BaseException as error:
        if group.fail(error):
            transport.disconnect()
        # A chief that fails removes the new files, so a worker's own error may be just a symptom.
        if group.chiefs_failure and isinstance(error, OSError | EmbtoolError):
            raise group.chiefs_failure from error
        raise
    transport.disconnect()
