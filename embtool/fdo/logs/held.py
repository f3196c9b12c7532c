"""Samples as bytes, to keep in scratch or to send to another process."""

import array
import io
from collections.abc import Iterator

import numpy as np

from embtool.fdo.logs.batches import Bags, Samples
from embtool.storage.scratch import Scratch


def packed(samples: Samples) -> bytes:
    """The lengths of all features and then their ids, each in the narrowest type that fits."""
    out = io.BytesIO()
    lengths = np.stack([bags.lengths for bags in samples])
    for values in (lengths, np.concatenate([bags.ids for bags in samples])):
        np.save(out, values.astype(np.min_scalar_type(values.max(initial=0))))
    return out.getvalue()


def unpacked(data: bytes | bytearray) -> Samples:
    stream = io.BytesIO(data)
    lengths, ids = (np.lib.format.read_array(stream).astype(np.int64) for _ in range(2))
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
