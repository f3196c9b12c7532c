"""What a command does in each role of a cluster."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from embtool.cli import supervisor
from embtool.cli.app import Invocation
from embtool.cli.commands.verify import one_line_reply
from embtool.cli.replies import Reply, to_json
from embtool.cluster.processes import join_cluster
from embtool.cluster.roles import Cluster
from embtool.core.errors import BadInput, log, unknown
from embtool.core.sizes import counted
from embtool.engine.group import ALONE, Group
from embtool.ops.sources import split_version
from embtool.ops.verify import follow
from embtool.storage.traffic import TRAFFIC
from embtool.tableset.versions import is_set

_SILENCE = Reply({}, (), write_json=lambda out, warnings: None)
Call = Callable[..., Reply]


def cluster_from_flags(flags: Mapping[str, Any]) -> Cluster:
    timeout = {} if flags["cluster_timeout"] is None else {"timeout": flags["cluster_timeout"]}
    coordinator, size, rank = flags["coordinator"], flags["num_processes"], flags["process_id"]
    if flags["cluster"] is None:
        if None in (coordinator, size, rank):
            raise BadInput(
                "a cluster needs --coordinator, --num-processes and --process-id, or --cluster."
            )
        return Cluster(coordinator=coordinator, size=size, rank=rank, **timeout)
    if flags["cluster"] not in ("tf-config", "auto"):
        raise unknown("--cluster", flags["cluster"], ("tf-config", "auto"))
    if size is not None or rank is not None or (coordinator and flags["cluster"] != "auto"):
        raise BadInput(
            f"--cluster {flags['cluster']} finds the processes itself: leave those flags out."
        )
    if flags["cluster"] == "auto":
        return Cluster(coordinator=coordinator, detect=True, **timeout)
    return Cluster.from_tf_config(os.environ.get("TF_CONFIG"), **timeout)


def run_in_cluster(
    invocation: Invocation,
    arguments: Sequence[str],
    progress: Callable[[str, int, int], None] | None,
) -> Reply | int:
    """The reply to show, or the exit code of the child that has shown its own."""

    def call(group: Group = ALONE) -> Reply:
        log.disabled = not group.is_chief  # The chief gives the same warnings.
        return invocation.call(progress=progress if group.is_chief else None, group=group)

    cluster = cluster_from_flags(invocation.cluster_flags)
    if invocation.name == "env":
        return replace(invocation, arguments={"cluster": cluster}).call()
    if cluster.rank is None:
        return _evaluate(invocation, cluster, call)
    if not cluster.detect and (cluster.size == 1 or not _is_shared(invocation)):
        return call() if cluster.rank == 0 else _SILENCE
    if not supervisor.is_supervised():
        return supervisor.supervise(arguments, cluster)
    if invocation.arguments.get("device", "cpu") == "cpu" and not cluster.detect:
        os.environ["JAX_PLATFORMS"] = "cpu"  # Moving rows needs no accelerator.
    with join_cluster(cluster, f"{invocation.name} {to_json(invocation.arguments)}") as group:
        if _is_shared(invocation):
            reply = call(group=group)
        else:  # Only now is it known who the chief is.
            replies: list[Reply] = []
            group.from_chief(lambda: replies.append(call()))
            reply = replies[0] if replies else _SILENCE
        traffic = group.collect({"rank": group.rank, **TRAFFIC.totals()})
    if not group.is_chief:
        return replace(_SILENCE, exit_code=reply.exit_code)
    return replace(reply, data={**reply.data, "processes": traffic})


def _is_shared(invocation: Invocation) -> bool:
    """Whether all processes take part. Only the chief has the user's stdin and stdout."""
    arguments = invocation.arguments
    values = [
        item
        for value in arguments.values()
        for item in (value if isinstance(value, list) else [value])
    ]
    streams = "-" in values and invocation.name != "update"
    return invocation.is_divisible and not (
        streams or arguments.get("follow") or arguments.get("since") is not None
    )


def _evaluate(invocation: Invocation, cluster: Cluster, call: Call) -> Reply:
    """Verify the versions of the set that the command is about, and write nothing."""
    if invocation.name == "verify":
        return call()
    verified, arguments = [], invocation.arguments
    source, _ = split_version(arguments.get("source") or ".")
    copy = arguments.get("dest") if invocation.name == "reshard" else None
    if watched := (copy or source) if is_set(source) else arguments.get("path"):
        for found in follow(watched, patience=cluster.timeout):
            verified.append(one_line_reply(str(watched), found))
            if not invocation.as_json:
                verified[-1].show(as_json=False)
    code = max((reply.exit_code for reply in verified), default=0)
    data = {"role": cluster.role, "ok": not code, "verified": [reply.data for reply in verified]}
    return Reply(data, [f"evaluator: verified {counted(len(verified), 'version')}"], code)
