"""Samples as bytes, to keep in scratch or to send to another process."""

import array
import struct
from collections.abc import Iterator

import numpy as np

from embtool.fdo.logs.batches import Bags, Samples
from embtool.storage.scratch import Scratch

# How many features and samples there are, and the bytes of a length and of an id.
_HEADER = struct.Struct("<4Q")


def packed(samples: Samples) -> bytes:
    """The lengths of all features and then their ids, each in the narrowest type that fits."""
    lengths = _narrowed(np.stack([bags.lengths for bags in samples]))
    ids = _narrowed(np.concatenate([bags.ids for bags in samples]))
    header = _HEADER.pack(*lengths.shape, lengths.itemsize, ids.itemsize)
    return b"".join([header, lengths.tobytes(), ids.tobytes()])


def _narrowed(values: np.ndarray) -> np.ndarray:
    return values.astype(np.min_scalar_type(values.max(initial=0)))


def unpacked(data: bytes | bytearray) -> Samples:
    features, samples, length_bytes, id_bytes = _HEADER.unpack_from(data)
    stored = np.frombuffer(data, f"u{length_bytes}", features * samples, _HEADER.size)
    lengths = stored.reshape(features, samples).astype(np.int64)
    ids = np.frombuffer(data, f"u{id_bytes}", offset=_HEADER.size + stored.nbytes).astype(np.int64)
    return list(map(Bags.of, np.split(ids, lengths.sum(axis=1).cumsum()[:-1]), lengths))


class HeldSamples:
    """A list of chunks of samples, in scratch. `count` is the number of samples in all."""

    def __init__(self) -> None:
        self.count = 0
        self._scratch = Scratch()
        self._edges = array.array("q", [0])

    def append(self, samples: Samples) -> None:
        data = packed(samples)
        self._edges.append(self._scratch.append(data) + len(data))
        self.count += len(samples[0])

    def __getitem__(self, index: int) -> Samples:
        start, stop = self._edges[index : index + 2]
        return unpacked(self._scratch.read(start, stop - start))

    def __iter__(self) -> Iterator[Samples]:
        return map(self.__getitem__, range(len(self._edges) - 1))
