"""`env`: what this installation runs with."""

import importlib.metadata
import platform
from typing import Any

from embtool.core.errors import log
from embtool.core.version import __version__
from embtool.tableset.manifest import FORMAT

_LIBRARIES = ("numpy", "jax", "jaxlib", "h5py", "tensorstore", "pyarrow", "typer")


def env() -> dict[str, Any]:
    """Versions, the newest set format that this release reads, and JAX's devices."""
    import jax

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
        "set_format": FORMAT,
        "devices": [
            {"platform": device.platform, "kind": device.device_kind} for device in devices
        ],
    }
