"""TPU slices by name: how many hosts, devices and SparseCores each has."""

import math
import re
from dataclasses import dataclass

from embtool.errors import BadInput, listed, unknown
from embtool.units import GIB

CHIPS_PER_HOST = 4
_FLAT_SLICES = (1, 4, 8, 16, 32, 64, 128, 256)


@dataclass(frozen=True)
class Generation:
    """A TPU generation. `units_per_chip` is what the N in `type-N` counts for each chip.

    `device_kinds` are JAX's names for it. `most_chips` is the largest slice on offer.
    `usable_gib` is what the TPU compiler says that a program may take of a device.
    """

    name: str
    devices_per_chip: int
    sparsecores_per_device: int
    units_per_chip: int
    hbm_gib_per_chip: int
    usable_gib: float
    most_chips: int
    device_kinds: tuple[str, ...]
    chip_counts: tuple[int, ...] = ()  # Empty: any whole number of hosts.
    single_host_chips: int = CHIPS_PER_HOST
    not_offered: tuple[int, ...] = ()  # Chip counts that Cloud TPU skips.
    has_lone_chip: bool = False  # A VM with one chip is on offer too.

    @property
    def hbm_per_device(self) -> int:
        return self.hbm_gib_per_chip * GIB // self.devices_per_chip

    @property
    def usable_per_device(self) -> int:
        return int((self.usable_gib - 0.005) * GIB)  # The compiler's figure is rounded.

    def usual_slices(self) -> list["Topology"]:
        """From small to large, those whose chips are a power of two, as SparseCore input needs."""
        doubling = (1 << power for power in range(self.most_chips.bit_length()))
        counts = self.chip_counts or [chips for chips in doubling if chips >= CHIPS_PER_HOST]
        return [Topology(self, chips) for chips in counts if chips not in self.not_offered]


GENERATIONS = {
    generation.name: generation
    for generation in (
        Generation("v2", 2, 0, 2, 16, 7.48, 256, ("TPU v2",), not_offered=(8, 32)),
        Generation("v3", 2, 0, 2, 32, 15.48, 1024, ("TPU v3",), not_offered=(8,)),
        # A v4 chip has SparseCores, but JAX cannot program them.
        Generation("v4", 1, 0, 2, 32, 30.75, 4096, ("TPU v4",)),
        Generation("v5e", 1, 0, 1, 16, 15.75, 256, ("TPU v5 lite", "TPU v5e"), _FLAT_SLICES, 8),
        Generation("v5p", 1, 4, 2, 95, 95.73, 6144, ("TPU v5", "TPU v5p")),
        Generation("v6e", 1, 2, 1, 32, 31.24, 256, ("TPU v6 lite", "TPU v6e"), _FLAT_SLICES, 8),
        Generation("tpu7x", 2, 2, 2, 192, 94.74, 9216, ("TPU7x",), has_lone_chip=True),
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

    @property
    def shape(self) -> list[int]:
        """The usual arrangement of a power of two of chips: nearly a square or a cube."""
        sides = [1] * (2 if self.generation.chip_counts else 3)
        for doubling in range(self.chips.bit_length() - 1):
            sides[doubling % len(sides)] *= 2
        return sides if self.chips == CHIPS_PER_HOST else sorted(sides)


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
        if generation.has_lone_chip:
            exists, sizes = exists or chips == 1, f"{units} and {sizes}"
    if spare or not exists:
        raise BadInput(f"there is no slice {text!r}: the sizes of {generation.name} are {sizes}.")
    return Topology(generation, chips)
