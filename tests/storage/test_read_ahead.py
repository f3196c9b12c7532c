"""A stream over a store with latency, whose requests are made ahead on threads."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from embtool.errors import SourceChanged
from embtool.storage.blobs import Costs, MemoryBlob

REQUEST = 128 << 10
DATA = random.Random(0).randbytes(12 * REQUEST + 777)


class Distant(MemoryBlob):
    costs = Costs(0, REQUEST, concurrency=4)

    def __init__(self, fails_from=None):
        super().__init__(DATA, "distant")
        self.requested, self._fails_from = [], fails_from

    def read_extents(self, offsets, sizes, out):
        (offset,), (size,) = offsets, sizes
        self.requested.append(size)
        if self._fails_from is not None and offset + size > self._fails_from:
            raise SourceChanged(self.name)
        super().read_extents([offset], [size], out)


@given(
    st.lists(
        st.tuples(
            st.none() | st.integers(0, len(DATA)),
            st.sampled_from([1, 9000, REQUEST, 3 * REQUEST]),
            st.integers(1, 40),
        ),
        max_size=6,
    )
)
def test_any_seeks_and_reads_give_the_bytes_at_their_place(moves):
    stream, place = Distant().stream(), 0
    for target, size, times in moves:
        if target is not None:
            place = stream.seek(target)
        for _ in range(times):
            assert stream.read(size) == DATA[place : place + size]
            place = min(place + size, len(DATA))


def test_a_whole_stream_is_requested_once():
    blob = Distant()
    stream = blob.stream()
    assert b"".join(iter(lambda: stream.read(5000), b"")) == DATA
    assert sum(blob.requested) == len(DATA)
    assert len(blob.requested) <= 14


def test_a_request_that_failed_ahead_is_raised_only_when_its_bytes_are_wanted():
    stream = Distant(fails_from=6 * REQUEST).stream()
    for place in range(0, 5 * REQUEST, 4096):
        assert stream.read(4096) == DATA[place : place + 4096]
    with pytest.raises(SourceChanged):
        list(iter(lambda: stream.read(4096), b""))
