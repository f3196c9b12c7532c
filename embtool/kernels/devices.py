"""Choosing the device that a process steps on."""

import jax

from embtool.errors import BadInput, unknown

DEVICE_KINDS = ("auto", "cpu", "gpu", "tpu")


def pick_device(kind: str) -> jax.Device:
    """`auto` is JAX's default device. Asking for one that is absent is an error."""
    if kind not in DEVICE_KINDS:
        raise unknown("device", kind, DEVICE_KINDS)
    try:
        return jax.local_devices(backend=None if kind == "auto" else kind)[0]
    except RuntimeError as error:
        raise BadInput(
            f"JAX finds no {kind} device here ({str(error).splitlines()[0]}). "
            "Install JAX's plug-in for it, or pass --device cpu."
        ) from None
