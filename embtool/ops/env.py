"""`env`: what this installation runs with."""

import importlib.metadata
import os
import platform
from typing import NotRequired, TypedDict

from embtool.cluster.roles import Cluster
from embtool.errors import log
from embtool.tableset import FORMAT_VERSION
from embtool.version import __version__

_LIBRARIES = ("numpy", "jax", "jaxlib", "h5py", "tensorstore", "pyarrow", "typer")


class ClusterRole(TypedDict):
    role: str
    is_chief: NotRequired[bool]
    process_id: NotRequired[int | None]
    num_processes: NotRequired[int]
    coordinator: NotRequired[str | None]


class Environment(TypedDict):
    versions: dict[str, str]
    cluster: ClusterRole | None
    set_format: int
    devices: list[dict[str, str]]


def env(cluster: Cluster | None = None) -> Environment:
    """Report versions, the newest set format that this release reads, JAX's devices and the role.

    Without `cluster`, the role is the one in `TF_CONFIG`, if that is set. It opens no socket.
    """
    import jax

    if cluster is None and os.environ.get("TF_CONFIG"):
        cluster = Cluster.from_tf_config(os.environ["TF_CONFIG"])
    try:
        devices = jax.local_devices()
    except RuntimeError as error:
        log.warning(f"JAX cannot start: {error}")
        devices = []
    return {
        "versions": {
            "embtool": __version__,
            "python": platform.python_version(),
            **{name: importlib.metadata.version(name) for name in _LIBRARIES},
        },
        "cluster": _role(cluster) if cluster else None,
        "set_format": FORMAT_VERSION,
        "devices": [
            {"platform": device.platform, "kind": device.device_kind} for device in devices
        ],
    }


def _role(cluster: Cluster) -> ClusterRole:
    if cluster.detect:
        return {"role": "detected when a command starts"}
    return {
        "role": cluster.role,
        "is_chief": cluster.rank == 0,
        "process_id": cluster.rank,
        "num_processes": cluster.size,
        "coordinator": cluster.coordinator,
    }
