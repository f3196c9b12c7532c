"""Who a process is in its cluster: from flags, or from `TF_CONFIG`."""

import ipaddress
import json
import re
import socket
from collections.abc import Mapping
from dataclasses import dataclass

from embtool.errors import BadInput, listed, log, unknown

CHIEF, MASTER, WORKER, PS, EVALUATOR = TASK_TYPES = ("chief", "master", "worker", "ps", "evaluator")
_ADDRESS = re.compile(r"(\[[0-9A-Fa-f:.]+\]|[\w.-]+):([0-9]{1,5})", re.A)
_MOST_PROCESSES = 1 << 16  # Far beyond any slice. The coordinator sets up each one's state at once.


@dataclass(frozen=True, kw_only=True)
class Cluster:
    """One process's place among `size`. Rank 0 is the chief, and the last `servers` are `ps`.

    coordinator: the chief's `HOST:PORT`. With none and `detect`, JAX finds the cluster itself.
    rank: none for an evaluator, which stands outside.
    timeout: seconds to wait for a process that is absent or silent.
    """

    coordinator: str | None = None
    size: int = 1
    rank: int | None = 0
    servers: int = 0
    timeout: float = 60.0
    detect: bool = False

    def __post_init__(self) -> None:
        if not 1 <= self.size <= _MOST_PROCESSES:
            raise BadInput(f"--num-processes must be 1 to {_MOST_PROCESSES}, not {self.size}.")
        if self.rank is not None and not 0 <= self.rank < self.size:
            raise BadInput(f"--process-id {self.rank} is out of range: use 0 to {self.size - 1}.")
        if self.coordinator is not None:
            _check_address(self.coordinator, "the coordinator")
        if not 1 <= self.timeout <= 86_400:
            raise BadInput(f"--cluster-timeout must be 1 to 86400 seconds, not {self.timeout}.")

    @property
    def role(self) -> str:
        if self.rank is None:
            return EVALUATOR
        if self.rank == 0:
            return CHIEF
        return PS if self.rank >= self.size - self.servers else WORKER

    @classmethod
    def from_tf_config(cls, text: str | None, timeout: float = 60.0) -> "Cluster":
        """Ranks run chief, workers, then `ps`. Without a chief or master, worker 0 is the chief."""
        jobs, task_type, index = _parse(text)
        order = [job for job in (CHIEF, MASTER, WORKER, PS) if jobs.get(job)]
        if task_type == EVALUATOR:
            rank = None
        elif not order:
            rank = 0
        else:
            rank = index + sum(len(jobs[job]) for job in order[: order.index(task_type)])
        return cls(
            coordinator=jobs[order[0]][0] if order else None,
            size=max(1, sum(len(jobs[job]) for job in order)),
            rank=rank,
            servers=len(jobs.get(PS, ())),
            timeout=timeout,
        )


def _check_address(address: object, what: str) -> None:
    match = _ADDRESS.fullmatch(address) if isinstance(address, str) else None
    if not match or not 0 < int(match[2]) < 1 << 16:
        raise BadInput(f"{what} must be HOST:PORT, not {address!r}.")


def split_address(address: str) -> tuple[str, str]:
    """The host, without the brackets of IPv6, and the port."""
    host, _, port = address.rpartition(":")
    return host.strip("[]"), port


def warn_if_loopback(coordinator: str) -> None:
    """Many systems map their own name to loopback, where other machines cannot reach them.

    It is no error, since all of the processes may be on this machine.
    """
    host, port = split_address(coordinator)
    try:
        addresses = [str(found[4][0]) for found in socket.getaddrinfo(host, port)]
    except (OSError, UnicodeError):  # A scheduler may publish the name only once the chief is up.
        return
    is_deliberate = host.lower() in ("localhost", *addresses)
    if not is_deliberate and ipaddress.ip_address(addresses[0]).is_loopback:
        log.warning(
            f"the coordinator {host} resolves here to the loopback address {addresses[0]}, so "
            "no process on another machine can join. Give its network address instead, or "
            "correct /etc/hosts"
        )


def _parse(text: str | None) -> tuple[Mapping[str, list[str]], str, int]:
    if not text:
        raise BadInput("--cluster tf-config needs the variable TF_CONFIG, which is not set.")
    try:
        config = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise BadInput(f"TF_CONFIG is not valid JSON: {error}.") from None
    if not isinstance(config, dict) or not all(
        isinstance(config.get(key, {}), dict) for key in ("cluster", "task")
    ):
        raise BadInput('TF_CONFIG must be an object with the objects "cluster" and "task".')
    jobs = _checked_jobs(config.get("cluster", {}))
    task = config.get("task") or ({} if jobs else {"type": WORKER, "index": 0})
    if "type" not in task or "index" not in task:
        raise BadInput('TF_CONFIG: "task" needs a "type" and an "index".')
    task_type, index = str(task["type"]), str(task["index"])
    if task_type not in TASK_TYPES:
        raise unknown("task type", task_type, TASK_TYPES, "TF_CONFIG")
    # An evaluator need not be listed, and a lone worker needs no cluster.
    implicit = task_type == EVALUATOR or (task_type == WORKER and not jobs)
    count = 1 if implicit else len(jobs.get(task_type, ()))
    if not (index.isascii() and index.isdigit() and int(index[:12]) < count):
        raise BadInput(
            f"TF_CONFIG: task index {index} is out of range: the cluster has {count} {task_type}."
        )
    return jobs, task_type, int(index)


def _by_index(job: str, tasks: Mapping[str, object]) -> list[object]:
    """TensorFlow lets such a job leave tasks out, but here every process counts the others."""
    indices = [str(index) for index in range(len(tasks))]
    if tasks.keys() != set(indices):
        raise BadInput(
            f"TF_CONFIG: {job!r} must list all of its tasks, numbered from 0, "
            f"but has {listed(tasks)}."
        )
    return [tasks[index] for index in indices]


def _checked_jobs(jobs: Mapping[str, object]) -> dict[str, list[str]]:
    checked = {}
    for job, addresses in jobs.items():
        if job not in TASK_TYPES:
            raise unknown("job", job, TASK_TYPES, "TF_CONFIG")
        if isinstance(addresses, dict):
            addresses = _by_index(job, addresses)
        if not isinstance(addresses, list):
            raise BadInput(f"TF_CONFIG: {job!r} must be a list of HOST:PORT.")
        for address in addresses:
            _check_address(address, f"TF_CONFIG: each {job}")
        if addresses:
            checked[job] = addresses
    if (chiefs := len(checked.get(CHIEF, []) + checked.get(MASTER, []))) > 1:
        raise BadInput(f"TF_CONFIG has {chiefs} chiefs, counting any master, but may have one.")
    if len(checked.get(EVALUATOR, ())) > 1:
        raise BadInput("TF_CONFIG may have one evaluator at most.")
    if MASTER in checked and EVALUATOR in checked:
        raise BadInput("TF_CONFIG: the legacy master takes no evaluator. Call it chief.")
    if checked and not checked.keys() & {CHIEF, MASTER, WORKER}:
        raise BadInput("TF_CONFIG needs a chief or a worker: a ps is never the chief.")
    return checked
