"""zarr v2 and v3 arrays as Orbax configures them: their metadata and their stored chunks."""

import functools
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import google_crc32c
import numpy as np

from embtool.errors import BadInput, BrokenSource
from embtool.formats.checkpoints.orbax.steps import Files
from embtool.formats.metadata import parsing
from embtool.storage.blobs import Blob
from embtool.tables.dtypes import FLOATS, INTEGERS, dtype_named
from embtool.units import ceil_div

V2_METADATA, V3_METADATA = ".zarray", "zarr.json"
Shape = tuple[int, ...]
_ABSENT = 2**64 - 1
_RAW = {"name": "bytes", "configuration": {"endian": "little"}}


@dataclass(frozen=True)
class Grid:
    """An array cut into files of `file_shape`. `key` starts each file's path."""

    key: str
    shape: Shape
    file_shape: Shape
    separator: str = "."
    v3: bool = False

    @property
    def metadata_path(self) -> str:
        return f"{self.key}/{V3_METADATA if self.v3 else V2_METADATA}"

    @functools.cached_property
    def counts(self) -> Shape:
        return tuple(map(ceil_div, self.shape, self.file_shape))

    def path(self, position: Shape) -> str:
        parts = [*(["c"] if self.v3 else []), *map(str, position)]
        return f"{self.key}/{self.separator.join(parts) or 0}"

    @property
    def file_count(self) -> int:
        return math.prod(self.counts)

    def nth_path(self, number: int) -> str:
        return self.path(tuple(map(int, np.unravel_index(number, self.counts))))


@dataclass(frozen=True)
class Array:
    """A stored array. In zarr v3, a file may hold several chunks and an index of them."""

    grid: Grid
    metadata: dict[str, Any]
    files: Files
    where: str
    complete: bool  # The checkpoint says that it stored every chunk, even those all zero.
    _indexes: dict[str, np.ndarray] = field(default_factory=dict)

    @classmethod
    def open(cls, files: Files, key: str, where: str, complete: bool) -> "Array":
        v3 = f"{key}/{V3_METADATA}" in files
        if not v3 and f"{key}/{V2_METADATA}" not in files:
            raise BrokenSource(f"{where} is missing. Was it copied or saved completely?")
        with parsing(where):
            metadata = json.loads(files[f"{key}/{V3_METADATA if v3 else V2_METADATA}"].whole())
            array = cls(_grid(key, metadata, v3), metadata, files, where, complete)
            if not complete:
                return array
            for path in map(array.grid.nth_path, range(array.grid.file_count)):
                if path not in files:
                    raise array.lacks(f"chunk {path[len(key) + 1 :]}")
        return array

    def lacks(self, what: str) -> BrokenSource:
        return BrokenSource(f"{self.where} lacks {what}. Was it copied or saved completely?")

    @property
    def shape(self) -> Shape:
        return self.grid.shape

    @property
    def stored_dtype(self) -> str:
        name = str(self.metadata.get("data_type" if self.grid.v3 else "dtype"))
        return "bool" if name == "|b1" else name

    @property
    def dtype(self) -> np.dtype | None:
        """None unless it holds plain little-endian numbers."""
        name = self.stored_dtype
        return next(
            (dtype_named(own) for own in FLOATS + INTEGERS if name in (own, _v2_dtype(own))), None
        )

    @property
    def readable_dtype(self) -> np.dtype | None:
        """`dtype`, or bool, which no table holds."""
        return np.dtype(bool) if self.stored_dtype == "bool" else self.dtype

    @property
    def fill_value(self) -> float:
        with parsing(self.where):
            return float(self.metadata.get("fill_value") or 0)

    def coding(self) -> tuple[Shape, bool]:
        """The shape of a chunk, and whether it is compressed."""
        metadata, shape = self.metadata, self.grid.file_shape
        with parsing(self.where):
            if self.grid.v3:
                codecs = (self._sharding or metadata)["codecs"]
                names = ["big-endian bytes" if _is_big(item) else item["name"] for item in codecs]
            else:
                codecs = [*(metadata["filters"] or ()), metadata["compressor"]]
                names = ["bytes" if metadata["order"] == "C" else "Fortran order"]
                names += [item["id"] for item in codecs if item]
            if self._sharding:
                shape = _shape(self._sharding["chunk_shape"], 1)
                sizes = zip(self.grid.file_shape, shape, strict=True)
                if any(outer % inner for outer, inner in sizes):
                    raise ValueError("its chunks do not divide its files")
        if names not in (["bytes"], ["bytes", "zstd"]):
            raise BadInput(
                f"{self.where} is encoded as {', '.join(map(str, names))}, "
                "but embtool reads only plain or zstd chunks, as Orbax writes them."
            )
        return shape, "zstd" in names

    @property
    def _sharding(self) -> dict[str, Any]:
        codecs = self.metadata["codecs"] if self.grid.v3 else []
        sharded = len(codecs) == 1 and codecs[0]["name"] == "sharding_indexed"
        return codecs[0]["configuration"] if sharded else {}

    def chunk(self, position: Shape) -> Blob | None:
        """A chunk's stored bytes. None for one that holds only the fill value."""
        if not self._sharding:
            return self.files.get(self.grid.path(position))
        chunk_shape = np.array(self._sharding["chunk_shape"], int)
        per_file = np.array(self.grid.file_shape, int) // chunk_shape
        outer, inner = np.divmod(np.array(position, int), per_file)
        if (path := self.grid.path(tuple(outer))) not in self.files:
            return None
        with parsing(self.where):
            if path not in self._indexes:
                self._indexes[path] = self._index(self.files[path], per_file.tolist())
            offset, size = self._indexes[path][tuple(inner)].tolist()
            if offset == _ABSENT and self.complete:
                raise self.lacks(f"a part of chunk {path[len(self.grid.key) + 1 :]}")
            return None if offset == _ABSENT else self.files[path].part(offset, size)

    def _index(self, file: Blob, counts: list[int]) -> np.ndarray:
        checked = any(item["name"] == "crc32c" for item in self._sharding["index_codecs"])
        size = 16 * math.prod(counts)
        at_start = self._sharding.get("index_location") == "start"
        stored = size + 4 if checked else size
        data = file.part(0 if at_start else file.size - stored, stored).whole()
        if checked and google_crc32c.value(data[:size]) != int.from_bytes(data[size:], "little"):
            raise ValueError("a chunk index fails its checksum")
        return np.frombuffer(data[:size], "<u8").reshape(*counts, 2)


def _is_big(codec: Mapping[str, Mapping[str, object]]) -> bool:
    return codec.get("configuration", {}).get("endian") == "big"


def _shape(sizes: Sequence[int], least: int) -> Shape:
    if not all(type(size) is int and least <= size < 2**63 for size in sizes):
        raise ValueError(f"{sizes} is not a shape")
    return tuple(sizes)


def _grid(key: str, metadata: dict[str, Any], v3: bool) -> Grid:
    if v3:
        chunks = metadata["chunk_grid"]["configuration"]["chunk_shape"]
        separator = metadata["chunk_key_encoding"].get("configuration", {}).get("separator", "/")
    else:
        chunks, separator = metadata["chunks"], metadata.get("dimension_separator", ".")
    if len(chunks) != len(metadata["shape"]):
        raise ValueError("its chunks and its shape differ in rank")
    return Grid(key, _shape(metadata["shape"], 0), _shape(chunks, 1), separator, v3)


def _v2_dtype(name: str) -> str:
    return name if name == "bfloat16" else np.dtype(name).str


def metadata_text(grid: Grid, dtype: np.dtype) -> bytes:
    """The metadata of an uncompressed array, whose rows can be written in place."""
    metadata: dict[str, object] = {"zarr_format": 3 if grid.v3 else 2, "shape": grid.shape}
    if grid.v3:
        metadata |= {
            "node_type": "array",
            "data_type": dtype.name,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": grid.file_shape}},
            "chunk_key_encoding": {"name": "default"},
            "codecs": [_RAW],
            "fill_value": False if dtype.kind == "b" else 0,
        }
    else:
        metadata |= {"dtype": _v2_dtype(dtype.name), "chunks": grid.file_shape, "order": "C"}
        metadata |= {"compressor": None, "filters": None, "fill_value": None}
        metadata |= {"dimension_separator": grid.separator}
    return json.dumps(metadata).encode()
