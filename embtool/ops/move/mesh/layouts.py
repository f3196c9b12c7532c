"""The layout that tables get on a mesh."""

from dataclasses import replace
from typing import TYPE_CHECKING

from embtool.engine.source import Source
from embtool.errors import BadInput
from embtool.layout.layout import SPARSECORE, Layout
from embtool.layout.target import Target, adopt_stacks, resolve_layout
from embtool.layout.topology import GENERATIONS, parse_topology

if TYPE_CHECKING:
    import jax


def layout_on(mesh: "jax.sharding.Mesh", source: Source, target: Target) -> Layout:
    if target.strategy not in (None, SPARSECORE) or target.hosts is not None:
        raise BadInput("a mesh has its own hosts and the sparsecore strategy: leave both out.")
    own = source.layout or Layout()
    shards = _shard_count(mesh, own, target, source.name)
    per_device, processes = shards // mesh.size, len({d.process_index for d in mesh.devices.flat})
    # A checkpoint does not record the SparseCores of a device, and its rotations must stay.
    own = replace(own, sparsecores_per_device=own.sparsecores_per_device or per_device)
    layout = Layout(SPARSECORE, shards, processes, None, per_device)
    has_same_cores = (own.shards, own.sparsecores_per_device) == (shards, per_device)
    same = own.strategy == SPARSECORE and has_same_cores
    named = resolve_layout(Target(topology=target.topology), own if same else layout, [])
    if named.hosts % processes == 0:
        layout = replace(layout, hosts=named.hosts, topology=named.topology)
    stacking = Target(stack=target.stack, batch_size=target.batch_size)
    return resolve_layout(stacking, adopt_stacks(layout, own), list(source.specs.values()))


def _shard_count(mesh: "jax.sharding.Mesh", own: Layout, target: Target, name: str) -> int:
    kind, shards = mesh.devices.flat[0].device_kind, target.shards
    if target.topology is not None:
        topology = parse_topology(target.topology)
        if topology.devices != mesh.size or not (shards := topology.sparsecores):
            raise BadInput(
                f"{topology.name} has {topology.devices} devices and {topology.sparsecores} "
                f"SparseCores, but the mesh has {mesh.size} devices, each to hold some shards."
            )
    generation = next((item for item in GENERATIONS.values() if kind in item.device_kinds), None)
    if generation and (real := mesh.size * generation.sparsecores_per_device):
        if shards not in (None, real):
            raise BadInput(f"the mesh has {real} SparseCores, so it cannot take {shards} shards.")
        return real
    if shards is None and own.strategy != SPARSECORE:
        raise BadInput(
            f"neither {kind} devices nor {name} have SparseCores to count. "
            "Pass target=Target(topology=...) or Target(shards=...)."
        )
    shards = own.shards if shards is None else shards
    if shards < 1 or shards % mesh.size:
        raise BadInput(
            f"{mesh.size} devices cannot hold {shards} shards in equal shares. "
            f"Pass target=Target(shards=...) with a multiple of {mesh.size}."
        )
    return shards
