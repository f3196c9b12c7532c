"""Bytes between processes, by JAX's `all_to_all` over one CPU device in each."""

import contextlib
import math
import socket
from collections.abc import Iterator, Sequence

import jax
import numpy as np
from jax.experimental.compilation_cache.compilation_cache import reset_cache
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from embtool.cluster.roles import Cluster, split_address
from embtool.errors import SystemFailure, first_line
from embtool.units import KIB, MIB, ceil_div

_AXIS = "processes"
_HEADER_WORDS = 3  # The parcel's size, the sender's largest, and its signal.
_HEADER_BYTES = 8 * _HEADER_WORDS
_FIRST_ROUND_BYTES = KIB  # Small messages fit in the same round as the header.
_ROUND_BYTES = 16 * MIB  # What one process sends in one later round, at most.


def connect(cluster: Cluster) -> None:
    """Join `jax.distributed`. It waits for the other processes for `cluster.timeout` seconds."""
    jax.config.update("jax_enable_preemption_service", val=False)  # It would swallow SIGTERM.
    seconds = math.ceil(cluster.timeout)
    known = not cluster.detect
    try:
        jax.distributed.initialize(
            cluster.coordinator,
            cluster.size if known else None,
            cluster.rank if known else None,
            cluster_detection_method="deactivate" if known else None,
            initialization_timeout=seconds,
            heartbeat_timeout_seconds=seconds,
            shutdown_timeout_seconds=seconds,
            # It has no authentication, and by default would listen on every address.
            coordinator_bind_address=cluster.coordinator,
        )
    except (RuntimeError, ValueError) as error:
        raise SystemFailure(f"cannot join the cluster: {first_line(error)}") from None
    if cluster.coordinator:
        _bind_collectives(cluster.coordinator)


def _bind_collectives(coordinator: str) -> None:
    """Put the collectives on the interface that leads to the coordinator.

    JAX would use whatever the host name resolves to, and has no public way to choose.
    """
    from jax._src import distributed, xla_bridge
    from jaxlib import _jax

    host, port = split_address(coordinator)
    family, kind, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)  # Sends nothing: it only asks the routing table.
        local = probe.getsockname()[0]

    def make_client() -> object:
        client = distributed.global_state.client
        return xla_bridge.make_cpu_client(_jax.make_gloo_tcp_collectives(client, hostname=local))

    xla_bridge.register_backend_factory("cpu", make_client, priority=0, fail_quietly=False)


def disconnect() -> None:
    jax.distributed.shutdown()


@contextlib.contextmanager
def _without_compilation_cache() -> Iterator[None]:
    """Compile afresh, and leave the program's own cache as it was.

    Only process 0 writes to JAX's cache. On JAX 0.12.1, a collective that it loads from there uses
    other Gloo slots than the one that its peers compile, so they wait for each other for ever.
    """
    was_enabled = jax.config.values["jax_enable_compilation_cache"]
    jax.config.update("jax_enable_compilation_cache", val=False)
    reset_cache()  # JAX reads the setting only once after each reset. No file is removed.
    try:
        yield
    finally:
        jax.config.update("jax_enable_compilation_cache", was_enabled)
        reset_cache()


class Transport:
    def __init__(self) -> None:
        by_process = {device.process_index: device for device in reversed(jax.devices("cpu"))}
        self.size, self.rank = len(by_process), jax.process_index("cpu")
        self._device = by_process[self.rank]
        mesh = Mesh(np.array([by_process[rank] for rank in range(self.size)]), (_AXIS,))
        rows = PartitionSpec(_AXIS)
        self._sharding = NamedSharding(mesh, rows)
        self._swap = jax.jit(
            jax.shard_map(
                lambda part: jax.lax.all_to_all(part, _AXIS, 0, 0, tiled=True),
                mesh=mesh,
                in_specs=rows,
                out_specs=rows,
            )
        )
        self._compiled: dict[tuple[int, int], jax.stages.Compiled] = {}

    def exchange(
        self, parcels: Sequence[np.ndarray], signal: int
    ) -> tuple[list[np.ndarray], list[int]]:
        """Send each process its parcel, and all a number. Returns those of each sender."""
        outgoing = [
            parcel[: 0 if rank == self.rank else None] for rank, parcel in enumerate(parcels)
        ]
        largest = max(map(len, outgoing))
        header = np.array([(len(parcel), largest, signal) for parcel in outgoing], np.int64)
        inline = _FIRST_ROUND_BYTES - _HEADER_BYTES
        first = self._round(np.hstack([header.view(np.uint8), _pack(outgoing, 0, inline)]))
        sizes, largests, signals = first[:, :_HEADER_BYTES].copy().view(np.int64).T.tolist()
        incoming = [np.empty(size, np.uint8) for size in sizes]
        _unpack(incoming, 0, first[:, _HEADER_BYTES:])
        width = self._width(max(largests) - inline)
        for start in range(inline, max(largests), width):
            _unpack(incoming, start, self._round(_pack(outgoing, start, width)))
        incoming[self.rank] = parcels[self.rank]
        return incoming, signals

    def _width(self, needed: int) -> int:
        """A power of four, so that few shapes are compiled."""
        width = _FIRST_ROUND_BYTES
        while ceil_div(needed, width) > 2 and 4 * width * self.size <= _ROUND_BYTES:
            width *= 4
        return width

    def _round(self, rows: np.ndarray) -> np.ndarray:
        shape = (self.size * self.size, rows.shape[1])
        if shape not in self._compiled:
            with _without_compilation_cache():
                like = jax.ShapeDtypeStruct(shape, np.uint8, sharding=self._sharding)
                self._compiled[shape] = self._swap.lower(like).compile()
        try:
            local = [jax.device_put(rows, self._device)]
            result = self._compiled[shape](
                jax.make_array_from_single_device_arrays(shape, self._sharding, local)
            )
            return np.asarray(result.addressable_data(0))
        except (RuntimeError, ValueError):
            raise LostProcess from None


class LostProcess(SystemFailure):
    def __init__(self) -> None:
        super().__init__("another process of the cluster was lost. Run the command again on all.")


def _pack(parcels: Sequence[np.ndarray], start: int, width: int) -> np.ndarray:
    rows = np.zeros((len(parcels), width), np.uint8)
    for row, parcel in zip(rows, parcels, strict=True):
        part = parcel[start : start + width]
        row[: len(part)] = part
    return rows


def _unpack(parcels: Sequence[np.ndarray], start: int, rows: np.ndarray) -> None:
    for row, parcel in zip(rows, parcels, strict=True):
        part = parcel[start : start + len(row)]
        part[:] = row[: len(part)]
