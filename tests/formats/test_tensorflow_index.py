"""The index parser gives BrokenSource for anything wrong: no other error, and no wrong row."""

import shutil
import tracemalloc
from pathlib import Path

import google_crc32c
import numpy as np
import pyarrow
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from embtool.errors import BadInput, BrokenSource
from embtool.formats.checkpoints.tensorflow import crc, protos
from embtool.formats.checkpoints.tensorflow.bundle import (
    Bundle,
    slice_key,
    string_bytes,
)
from embtool.formats.checkpoints.tensorflow.index import (
    index_bytes,
    read_index,
    take_varints,
    varint,
)
from embtool.formats.checkpoints.tensorflow.reader import read
from embtool.formats.interface import Hints
from embtool.storage.inputs import locate
from tests.support import FIXTURES

INDEX, DATA = Path("ckpt.index"), Path("ckpt.data-00000-of-00001")
LAYOUTS = "embedding/_sparse_core_table_layouts/.ATTRIBUTES/VARIABLE_VALUE"
ABSURD = [-(2**63), -2, -1, 0, 1, 3, 7, 191, 2**31 - 1, 2**40, 2**63 - 1]


def fresh_copy(flavour="v3"):
    shutil.copytree(FIXTURES / "tensorflow" / f"ckpt_{flavour}", ".", dirs_exist_ok=True)


def everything():
    """All that the checkpoint holds, which must take little memory whatever it claims."""
    tracemalloc.start()
    try:
        source = read(locate("ckpt"), Hints())
        readers = [item for table in source.tables.values() for item in table.readers.values()]
        readers += source.extras[0].blobs.values()
        return [reader.slice(0, reader.rows).tobytes() for reader in readers]
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 16 << 20


def sealed(block, compression=b"\0"):
    return block + compression + crc.checksum(block + compression).to_bytes(4, "little")


def index_of(block, compression=b"\0", repeats=1):
    """An index around one block of any bytes, with right checksums."""
    handle = varint(0) + varint(len(block))
    top = (bytes([0, 1, len(handle)]) + b"~" + handle) * repeats + bytes(4) + b"\1\0\0\0"
    footer = bytes(2) + varint(len(block) + 5) + varint(len(top))
    magic = bytes.fromhex("57fb808b247547db")
    return sealed(block, compression) + sealed(top) + footer.ljust(40, b"\0") + magic


def read_or_refused():
    try:
        return everything()
    except BrokenSource:
        return None


@pytest.mark.parametrize("flavour", ["v2", "v3", "maxshard"])
def test_a_flipped_bit_is_found_or_changes_nothing(flavour):
    fresh_copy(flavour)
    before, whole, outcomes = everything(), INDEX.read_bytes(), []
    # The footer is the last 48 bytes. Its padding and the empty meta block are unused.
    for position in (*range(0, len(whole), len(whole) // 30), *range(-48, 0, 4)):
        flipped = bytearray(whole)
        flipped[position] ^= 1 << position % 8
        INDEX.write_bytes(flipped)
        outcomes.append(read_or_refused())
    assert 0 < outcomes.count(before) == len(outcomes) - outcomes.count(None) < len(outcomes) // 2


@given(st.data())
def test_a_cut_index_is_refused(data):
    fresh_copy()
    whole = INDEX.read_bytes()
    start = data.draw(st.integers(0, len(whole) - 49))
    INDEX.write_bytes(whole[:start] + whole[data.draw(st.integers(start + 1, len(whole))) :])
    with pytest.raises(BrokenSource):
        everything()


@settings(max_examples=200)
@given(st.binary(max_size=60) | st.binary(max_size=30).map(lambda data: data + bytes(4)))
def test_any_bytes_behind_a_right_checksum_are_refused(block):
    INDEX.write_bytes(index_of(block))
    with pytest.raises(BrokenSource):
        everything()


@pytest.mark.parametrize("flavour", ["v2", "v3", "maxshard"])
def test_absurd_numbers_in_an_entry_are_refused(flavour):
    fresh_copy(flavour)
    before, entries, refusals = everything(), read_index(locate(INDEX).open()), set()

    @settings(max_examples=70)
    @given(st.none() | st.sampled_from(ABSURD), st.sampled_from(sorted(entries)[1:]), st.data())
    def check(number, key, data):
        entry = protos.parse("Entry", entries[key])
        places = [(dim, "size") for dim in entry.shape.dim]
        extents = [extent for item in entry.slices for extent in item.extent]
        places += [(extent, end) for extent in extents for end in ("start", "length")]
        places += [(entry, field) for field in ("offset", "size", "shard_id")]
        message, field = places[data.draw(st.integers(0, len(places) - 1))]
        if number is not None:
            fitting = max(-1, min(number, 2**31 - 1)) if field == "shard_id" else number
            setattr(message, field, fitting)
        INDEX.write_bytes(index_bytes(entries | {key: entry.SerializeToString()}))
        found = read_or_refused()
        assert found == before or (found is None and number is not None)
        refusals.add(found is None)

    check()
    assert refusals == {True, False}


def with_layout_changed(table, field, number):
    """The checkpoint's contents after one number of its SparseCore layouts has changed."""
    fresh_copy()
    entries = read_index(locate(INDEX).open())
    record = protos.parse("TableLayouts", Bundle(locate("ckpt")).string(LAYOUTS))
    if isinstance(field, int):
        record.tables[table].unsharded_shape[field] = number
    else:
        setattr(record.tables[table], field, number)
    stored, checksum = string_bytes(record.SerializeToString())
    place = {"offset": DATA.stat().st_size, "size": len(stored), "crc32c": checksum}
    entries[LAYOUTS.encode()] = protos.new("Entry", dtype=7, **place).SerializeToString()
    DATA.write_bytes(DATA.read_bytes() + stored)
    INDEX.write_bytes(index_bytes(entries))
    return read_or_refused()


@pytest.mark.parametrize(
    "field",
    [
        *(0, 1, "num_sparse_cores", "num_partitions"),
        *("total_rows_per_sparse_core_shard", "sparse_core_shard_row_offset"),
    ],
)
def test_absurd_sparsecore_layouts_are_refused(field):
    assert with_layout_changed(0, "per_sparse_core_batch_size", 3) is not None
    for turn, number in enumerate(ABSURD):
        found = with_layout_changed(turn % 4, field, number)
        assert found is None or (0 <= number < 200 and sum(map(len, found)) < DATA.stat().st_size)


def test_a_few_bytes_cannot_stand_for_gigabytes():
    first = bytes([0]) + varint(50_000) + bytes([0]) + b"k" * 50_000
    longer = b"".join(varint(50_000 + count) + b"\1\0k" for count in range(20_000))
    INDEX.write_bytes(index_of(first + longer + bytes(4)))
    with pytest.raises(BrokenSource, match="does not fit"):
        everything()
    INDEX.write_bytes(index_of(bytes(4), repeats=2))
    with pytest.raises(BrokenSource, match="overlap"):
        everything()


def test_what_embtool_does_not_read_is_named():
    fresh_copy()
    header = protos.new("Header", num_shards=1, endianness=1).SerializeToString()
    INDEX.write_bytes(index_bytes(read_index(locate(INDEX).open()) | {b"": header}))
    with pytest.raises(BadInput, match="big-endian"):
        everything()
    for block, compression, word in [
        (bytes(4), b"\2", "unknown compression"),
        (b"\7abc", b"\1", "Snappy"),
        (varint(1 << 40), b"\1", "claims to hold"),
    ]:
        INDEX.write_bytes(index_of(block, compression))
        with pytest.raises(BadInput, match=word):
            everything()


def test_an_index_may_be_compressed_with_snappy():
    fresh_copy()
    plain, entries = INDEX.read_bytes(), read_index(locate(INDEX).open())
    (after_data,), _ = take_varints(plain, len(plain) - 48, 1)
    block = pyarrow.compress(plain[: after_data - 5], "snappy", asbytes=True)
    INDEX.write_bytes(index_of(block, compression=b"\1"))
    assert read_index(locate(INDEX).open()) == entries


@given(st.dictionaries(st.binary(max_size=12), st.binary(max_size=200), max_size=50))
def test_an_index_reads_back(entries):
    INDEX.write_bytes(index_bytes(entries))
    assert read_index(locate(INDEX).open()) == entries


def test_slice_keys_use_tensorflows_encoding():
    key = slice_key(b"t", ((8192, 64), (0, -1)))
    assert key == b"\0t\0\1\1\2" + bytes.fromhex("e02000 c040 80 7f")


@given(st.binary(max_size=300), st.lists(st.integers(0, 300)), st.integers(0, 70_000))
def test_checksums_of_scattered_parts_combine(data, cuts, zeros):
    edges = sorted({0, len(data), *(min(cut, len(data)) for cut in cuts)})
    processes = [crc.ScatteredChecksum(len(data) + zeros) for _ in range(2)]
    for turn in np.random.default_rng(0).permutation(len(edges) - 1):
        processes[turn % 2].add(edges[turn], data[edges[turn] : edges[turn + 1]])
    combined = processes[0].result(processes[0].terms ^ processes[1].terms)
    assert combined == crc.mask(google_crc32c.value(data + bytes(zeros)))
