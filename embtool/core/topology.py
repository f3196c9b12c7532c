"""TPU slices by name: how many hosts, devices and SparseCores each has."""

import math
import re
from dataclasses import dataclass

from embtool.core.errors import BadInput, listed, unknown

CHIPS_PER_HOST = 4
_FLAT_SLICES = (1, 4, 8, 16, 32, 64, 128, 256)


@dataclass(frozen=True)
class Generation:
    """A TPU generation. `units_per_chip` is what the N in `type-N` counts for each chip."""

    name: str
    devices_per_chip: int
    sparsecores_per_device: int
    units_per_chip: int
    chip_counts: tuple[int, ...] = ()  # Empty: any whole number of hosts.
    single_host_chips: int = CHIPS_PER_HOST


GENERATIONS = {
    generation.name: generation
    for generation in (
        Generation("v2", 2, 0, 2),
        Generation("v3", 2, 0, 2),
        Generation("v4", 1, 0, 2),  # The chip has SparseCores, but JAX cannot program them.
        Generation("v5e", 1, 0, 1, _FLAT_SLICES, 8),
        Generation("v5p", 1, 4, 2),
        Generation("v6e", 1, 2, 1, _FLAT_SLICES, 8),
        Generation("tpu7x", 2, 2, 2),
    )
}
_ALIASES = {"v5litepod": "v5e", "7x": "tpu7x", "v7x": "tpu7x"}
_NAME = re.compile(r"([a-z0-9]+)(?:-([0-9]{1,9})|[:-]([0-9]{1,5}(?:x[0-9]{1,5}){1,2}))")


@dataclass(frozen=True)
class Topology:
    """A TPU slice. A host is a VM, which runs one JAX process."""

    generation: Generation
    chips: int

    @property
    def name(self) -> str:
        return f"{self.generation.name}-{self.chips * self.generation.units_per_chip}"

    @property
    def hosts(self) -> int:
        single = self.chips <= self.generation.single_host_chips
        return 1 if single else self.chips // CHIPS_PER_HOST

    @property
    def devices(self) -> int:
        return self.chips * self.generation.devices_per_chip

    @property
    def sparsecores(self) -> int:
        return self.devices * self.generation.sparsecores_per_device


def parse_topology(text: str) -> Topology:
    """Read `v5p-16`, or a shape in chips such as `v5p:2x2x2`."""
    match = _NAME.fullmatch(text.strip().lower())
    if not match:
        raise BadInput(f"{text!r} is not a topology. Write one like v5p-16, v6e-8 or v5p:2x2x2.")
    kind, count, shape = match.groups()
    generation = GENERATIONS.get(_ALIASES.get(kind, kind))
    if generation is None:
        raise unknown("TPU generation", kind, GENERATIONS, f"topology {text!r}")
    units = generation.units_per_chip
    chips, spare = (
        divmod(int(count), units) if count else (math.prod(map(int, shape.split("x"))), 0)
    )
    if generation.chip_counts:
        exists, sizes = chips in generation.chip_counts, listed(generation.chip_counts)
    else:
        exists = chips > 0 and chips % CHIPS_PER_HOST == 0
        sizes = f"multiples of {CHIPS_PER_HOST * units}, at {units} a chip"
    if spare or not exists:
        raise BadInput(f"there is no slice {text!r}: the sizes of {generation.name} are {sizes}.")
    return Topology(generation, chips)
