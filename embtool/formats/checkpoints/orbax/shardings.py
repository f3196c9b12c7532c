"""An item's `_sharding` file, which places the arrays of a restore that names no shardings."""

import base64
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

from embtool.formats.checkpoints.orbax.zarr import Shape

SHARDING_FILE = "_sharding"
_NAMED = "NamedSharding"
_LIBRARY_AXIS = "sparsecore_sharding"  # The default of jax-tpu-embedding's Flax layers.
_ALL_OTHERS = -1


@dataclass(frozen=True)
class Sharding:
    """A mesh with no devices named, which Orbax fills from `jax.devices()`, and an array on it.

    mesh: the size of each axis. One may be -1, which takes whatever devices the others leave.
    spec: the axes of the mesh that cut each axis of the array.
    """

    mesh: Mapping[str, int]
    spec: tuple[tuple[str, ...], ...] = ()
    axis_types: tuple[str, ...] = ()

    @classmethod
    def parse(cls, text: str | None) -> Self | None:
        """None for an array that had no record, or lay on one device."""
        record = json.loads(text) if text else {}
        if record.get("sharding_type") != _NAMED:
            return None
        spec = tuple(
            (axes,) if isinstance(axes, str) else tuple(axes or ())
            for axes in record["partition_spec"]
        )
        mesh = dict(zip(record["axis_names"], record["shape"], strict=True))
        return cls(mesh, spec, tuple(record.get("axis_types") or ()))

    def text(self) -> str:
        spec = [axes[0] if len(axes) == 1 else axes or None for axes in self.spec]
        record = {"shape": list(self.mesh.values()), "axis_names": list(self.mesh)}
        types = {"axis_types": self.axis_types} if self.axis_types else {}
        return json.dumps({"sharding_type": _NAMED, **record, **types, "partition_spec": spec})

    @property
    def row_axes(self) -> tuple[str, ...]:
        return self.spec[0] if self.spec else ()

    def parts(self, axes: tuple[str, ...], devices: int) -> int:
        """Into how many parts these axes of the mesh cut an array, on so many devices."""
        fixed = math.prod(size for size in self.mesh.values() if size != _ALL_OTHERS)
        sizes = (self.mesh[axis] for axis in axes)
        return math.prod(max(1, devices // fixed) if n == _ALL_OTHERS else n for n in sizes)

    def stretched(self, preferred: tuple[str, ...], devices: int) -> Self:
        """The mesh for another slice, where the largest of the `preferred` axes adapts."""
        candidates = [axis for axis in preferred if axis in self.mesh] or list(self.mesh)
        if not candidates:
            return replace(self, mesh={_LIBRARY_AXIS: _ALL_OTHERS}, axis_types=())
        grown = max(candidates, key=lambda axis: (self.mesh[axis] == _ALL_OTHERS, self.mesh[axis]))
        others = math.prod(size for axis, size in self.mesh.items() if axis != grown)
        mesh = self.mesh if others > 0 and devices % others == 0 else dict.fromkeys(self.mesh, 1)
        return replace(self, mesh={**mesh, grown: _ALL_OTHERS})

    def fitting(self, shape: Shape, devices: int) -> Self:
        """JAX cannot cut an axis unevenly, so such an axis is replicated."""
        pairs = zip(self.spec, shape, strict=False)
        spec = tuple(() if size % self.parts(axes, devices) else axes for axes, size in pairs)
        return replace(self, spec=spec)


def by_row(text: str | None) -> Sharding | None:
    """The record, if it cuts an array by row."""
    found = Sharding.parse(text)
    return found if found and found.row_axes else None


def for_stack(text: str | None) -> Sharding:
    """How a stack was sharded. Failing that, how the library shards one."""
    return by_row(text) or Sharding({_LIBRARY_AXIS: _ALL_OTHERS}, ((_LIBRARY_AXIS,),))


def fitted(text: str, shape: Shape) -> str:
    """A record for an array of another shape on the same devices."""
    if (old := Sharding.parse(text)) is None:
        return text
    new = old.fitting(shape, abs(math.prod(old.mesh.values())))
    if new == old:
        return text
    return json.dumps(json.loads(text) | json.loads(new.text()))


def key_of(name: str) -> str:
    """What the file calls the array of this name."""
    return base64.urlsafe_b64encode(name.encode()).decode()
