"""What a command does in each role of a cluster."""

import base64
import io
import itertools
import logging
import os
import sys
from collections.abc import Sequence
from dataclasses import replace

from embtool.cli.app import Invocation, takes_cluster
from embtool.cli.cluster import supervisor
from embtool.cli.commands.verify import one_line_reply
from embtool.cli.declarations import Sharing
from embtool.cli.flags import ClusterFlags
from embtool.cli.output.json_text import to_json
from embtool.cli.output.progress import Progress
from embtool.cli.output.replies import Reply
from embtool.cluster.processes import join_cluster
from embtool.cluster.roles import Cluster
from embtool.engine.group import Group
from embtool.errors import BadInput, log, unknown
from embtool.ops.read.verify.verify import follow
from embtool.storage.inputs import locate, open_input
from embtool.storage.location import STANDARD_STREAM
from embtool.storage.traffic import TRAFFIC
from embtool.tables.bounds import MAX_HEADER_BYTES
from embtool.units import counted, format_size


def cluster_from_flags(flags: ClusterFlags) -> Cluster:
    timeout = Cluster.timeout if flags.cluster_timeout is None else flags.cluster_timeout
    coordinator, size, rank = flags.coordinator, flags.num_processes, flags.process_id
    if flags.cluster is None:
        if coordinator is None or size is None or rank is None:
            raise BadInput(
                "a cluster needs --coordinator, --num-processes and --process-id, or --cluster."
            )
        return Cluster(coordinator=coordinator, size=size, rank=rank, timeout=timeout)
    if flags.cluster not in ("tf-config", "auto"):
        raise unknown("--cluster", flags.cluster, ("tf-config", "auto"))
    if size is not None or rank is not None or (coordinator and flags.cluster != "auto"):
        raise BadInput(
            f"--cluster {flags.cluster} finds the processes itself: leave those flags out."
        )
    if flags.cluster == "auto":
        return Cluster(coordinator=coordinator, detect=True, timeout=timeout)
    return Cluster.from_tf_config(os.environ.get("TF_CONFIG"), timeout)


def run_in_cluster(
    invocation: Invocation, arguments: Sequence[str], progress: Progress | None
) -> Reply | int:
    """Return the reply to show, or just the exit code if another process shows it."""
    cluster, declaration = cluster_from_flags(invocation.cluster_flags), invocation.declaration
    if takes_cluster(invocation.function):
        return invocation.function(cluster=cluster)
    if cluster.rank is None:
        if declaration.evaluator_runs_it:
            return invocation.call(progress)
        return _verify_new_versions(invocation, cluster)
    if not cluster.detect and (cluster.size == 1 or invocation.sharing is Sharing.CHIEF_ALONE):
        return invocation.call(progress) if cluster.rank == 0 else 0
    if not supervisor.is_supervised():
        return supervisor.supervise(arguments, cluster)
    if not (cluster.detect or invocation.evaluate(declaration.uses_accelerator)):
        os.environ["JAX_PLATFORMS"] = "cpu"
    with join_cluster(cluster, f"{invocation.name} {to_json(invocation.arguments)}") as group:
        reply = _run_as_member(invocation, group, progress)
        traffic = group.collect({"rank": group.rank, **TRAFFIC.totals()})
    if reply is None or not group.is_chief:
        return reply.exit_code if reply else 0
    return replace(reply, data={**reply.data, "processes": traffic})


def _run_as_member(invocation: Invocation, group: Group, progress: Progress | None) -> Reply | None:
    if invocation.sharing is Sharing.CHIEF_ALONE:  # JAX has only now detected who the chief is.
        replies: list[Reply] = []
        group.from_chief(lambda: replies.append(invocation.call(progress)))
        return replies[0] if replies else None
    if invocation.sharing is Sharing.TOGETHER_WITH_CHIEFS_STDIN:
        data = base64.b64decode(group.from_chief(lambda: base64.b64encode(_read_stdin()).decode()))
        sys.stdin = io.TextIOWrapper(io.BytesIO(data))
    withheld: dict[str, None] = {}

    def withhold(record: logging.LogRecord) -> bool:
        withheld[record.getMessage()] = None
        return False

    if not group.is_chief:  # Most warnings are the same in all, so the chief prints each once.
        log.addFilter(withhold)
    reply = invocation.call(progress if group.is_chief else None, group)
    for message in itertools.chain(*group.collect(list(withheld))):
        log.warning(message)
    return reply


def _read_stdin() -> bytes:
    with open_input(locate(STANDARD_STREAM)) as stream:
        data = stream.buffered().read(MAX_HEADER_BYTES + 1)
    if len(data) > MAX_HEADER_BYTES:
        raise BadInput(
            f"stdin holds over {format_size(MAX_HEADER_BYTES)}, too much for limits or a spec."
        )
    return data


def _verify_new_versions(invocation: Invocation, cluster: Cluster) -> Reply:
    """The evaluator's work: verify the versions of the command's set, and write nothing."""
    verified = []
    if watched := invocation.evaluate(invocation.declaration.watched_set):
        for found in follow(watched, patience=cluster.timeout):
            verified.append(one_line_reply(str(watched), found))
            if not invocation.as_json:
                verified[-1].show(as_json=False)
    code = max((reply.exit_code for reply in verified), default=0)
    data = {"role": cluster.role, "ok": not code, "verified": [reply.data for reply in verified]}
    return Reply(data, [f"evaluator: verified {counted(len(verified), 'version')}"], code)
