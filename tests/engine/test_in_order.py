"""Writing front to back, against stores that watch the order of the bytes."""

import itertools
import json
import threading
import weakref
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from embtool import Run
from embtool.engine.group import ALONE
from embtool.engine.in_order import move_in_order
from embtool.engine.ordering import FileOrder, block_memory
from embtool.engine.plan import Transfer
from embtool.errors import SystemFailure
from embtool.formats.checkpoints.stack_transfers import stack_transfer
from embtool.layout.placement import Placement
from embtool.layout.stacking import PaddedStack
from embtool.rows.readers import FileRows, Packing
from embtool.rows.sharded import ShardedRows, write_slabs
from embtool.storage.blobs import Costs, MemoryBlob, Upload
from embtool.storage.interface import Key
from embtool.storage.local import LOCAL, LocalStore
from embtool.storage.location import Location
from embtool.storage.scratch import Scratch, ScratchStore
from embtool.tables.table import RowType
from embtool.units import GIB, KIB, MIB
from tests.support import arrays_of, assert_same_bits, in_group, random_rows
from tests.support.placements import ids_by_shard, placements

ROW = RowType(np.dtype("<i8"), (1,))
BUCKET = Costs(256 * KIB, 8 * MIB, concurrency=16, part_bytes=8 * MIB)


class Front(Upload):
    """Passes bytes on, and counts those that a bucket would have to keep waiting."""

    def __init__(self, write):
        self._write, self._lock = write, threading.Lock()
        self.front, self.early, self.most_early = 0, {}, 0

    def write(self, offset, data):
        self._write(offset, data)
        with self._lock:
            assert offset >= self.front or not len(data)
            self.early[offset] = len(data) or self.early.get(offset, 0)
            while self.front in self.early:
                self.front += self.early.pop(self.front)
            self.most_early = max(self.most_early, sum(self.early.values()))


class MemoryStore(ScratchStore):
    """An object appears at `sync`, and only if it has no gap."""

    costs = Costs(gap_bytes=1, request_bytes=64, concurrency=2, part_bytes=64)

    def __init__(self):
        super().__init__()
        self.uploads, self._data, self._lock = {}, {}, threading.Lock()

    def create(self, key, size, pieces):
        data = self._data[key] = bytearray(size)

        def write(offset, part):
            assert not self.stat(key)
            memoryview(data)[offset : offset + len(part)] = part

        self.uploads[key] = Front(write)
        return self.uploads[key]

    def sync(self, key):
        assert self.uploads[key].front == len(self._data[key])
        with self._lock:
            self.put(key, bytes(self._data[key]), if_absent=True)


def stored(placement, first_value, unpacks=None):
    """A table whose rows count up from `first_value`, stored shard by shard."""
    parts = [
        FileRows(MemoryBlob((np.array(ids, "<i8") + first_value).tobytes(), ""), 0, len(ids), ROW)
        for ids in ids_by_shard(placement)
    ]
    reader = ShardedRows.from_shards(placement, parts)
    reader.unpacks = unpacks
    return reader


def write_files(sources, shape, files, is_stack, memory, processes, store):
    """Returns what the files should hold: the tables in turn, or in a stack the shards in turn."""
    root, per_file = Location(store, Key("out")), shape.shards // files
    tables = [replace(shape, rows=source.rows) for source in sources]
    rooms = [table.longest_shard + 1 for table in tables]  # In a stack, with some padding.
    ids = [ids_by_shard(table) for table in tables]
    expected, starts = [[] for _ in range(files)], {}
    places = itertools.product(range(len(tables)), range(shape.shards))
    for number, shard in sorted(places, key=lambda place: place[::-1] if is_stack else place):
        rows, own = expected[shard // per_file], ids[number][shard]
        starts[number, shard] = len(rows)
        rows += [1000 * number + 1 + id for id in own]
        rows += [0] * (rooms[number] - len(own) if is_stack else 0)
    paths = [root / str(number) for number in range(files)]
    uploads = [path.create(8 * len(rows)) for path, rows in zip(paths, expected, strict=True)]

    def write(file, offset, data):
        uploads[file].write(offset, data)

    def transfer(number):
        source, table, path = sources[number], tables[number], paths.__getitem__
        if is_stack:
            offsets = dict(enumerate(itertools.accumulate([0, *rooms[:-1]])))
            stack = PaddedStack(shape.shards, sum(rooms), 1, offsets, {})
            return stack_transfer(source, table, stack, number, write, files, files, path)

        def write_slab(shard, row, data):
            write(shard // per_file, 8 * (starts[number, shard] + row), data)

        def write_block(block, values):
            assert block.rows.start % 2 == 0
            write_slabs(block, values[0], write_slab)

        return Transfer([source], write_block, table, 2, files, path=path)

    transfers = list(map(transfer, range(len(tables))))

    def work(group):
        order = FileOrder(transfers, memory, store.costs, group, sequential=True)
        move_in_order(order, Run(memory=memory, group=group), root.with_name("temporary"), None)

    in_group(processes, work)
    return expected


@given(
    st.lists(placements(most_rows=120), min_size=1, max_size=2),
    placements(),
    st.data(),
    st.booleans(),
    st.booleans(),
    st.sampled_from([8000, 40_000, 200_000, GIB]),
    st.integers(1, 3),
)
def test_files_fill_in_order_with_the_right_rows(
    sources, shape, data, is_stack, is_packed, memory, processes
):
    divisors = [count for count in range(1, 25) if shape.shards % count == 0]
    files, store = data.draw(st.sampled_from(divisors)), MemoryStore()
    packing = Packing(4, MIB) if is_packed else None
    readers = [stored(item, 1000 * number + 1, packing) for number, item in enumerate(sources)]
    expected = write_files(readers, shape, files, is_stack, memory, processes, store)
    for number, rows in enumerate(expected):
        assert Location(store, Key(f"out/{number}")).get() == np.array(rows, "<i8").tobytes()
    # Only a block of several whole shards of a stack comes out of order, within itself.
    allowed = block_memory(memory) if is_stack else 0
    assert all(upload.most_early <= allowed for upload in store.uploads.values())


@pytest.mark.parametrize("memory", [20 * MIB, 64 * MIB, GIB])
@pytest.mark.parametrize(("times", "files"), [(1, 1), (2, 1), (3, 4), (2, 2)])
def test_a_shard_made_of_whole_shards_is_read_in_slabs(monkeypatch, memory, times, files):
    source = stored(Placement(100_003, 4 * times, interleaved=True, rotation=3), 1)
    shape, store = Placement(1, 4, interleaved=True, rotation=1), MemoryStore()
    steps, read_every = set(), source.read_every

    def watched(start, step, out):
        steps.add(step)
        read_every(start, step, out)

    monkeypatch.setattr(source, "read_every", watched)
    expected = write_files([source], shape, files, False, memory, 1, store)
    for number, rows in enumerate(expected):
        assert Location(store, Key(f"out/{number}")).get() == np.array(rows, "<i8").tobytes()
    assert len(store.uploads) == files  # There was no first pass.
    if files == 1 and memory < GIB:  # Otherwise a block may have several shards.
        assert steps == {4}


def test_a_temporary_object_that_changes_is_noticed():
    class Flipping(MemoryStore):
        def put(self, key, data, *, if_absent):
            super().put(key, data[::-1], if_absent=if_absent)

    source, shape = stored(Placement(500), 1), Placement(500, 16, interleaved=True)
    with pytest.raises(SystemFailure, match=r"temporary object .* has changed"):
        write_files([source], shape, 1, False, 100_000, 1, Flipping())


def plan_between(source_shards, shards, files, size=1 << 36):
    row_type = RowType(np.dtype("f4"), (64,))
    source = Placement(size // 256, source_shards, interleaved=source_shards > 1)
    reader = ShardedRows(source, row_type, lambda shard: (0, 0), None, costs=BUCKET)
    transfer = Transfer([reader], None, Placement(source.rows, shards, interleaved=True), 16, files)
    return FileOrder([transfer], 512 * MIB, BUCKET, ALONE, sequential=False).plan()


@pytest.mark.parametrize(
    ("source_shards", "shards", "files", "passes"),
    [
        (32, 16, 1, 1),
        (32, 64, 4, 1),
        (32, 512, 64, 1),
        (512, 64, 8, 1),
        (1, 16, 16, 1),
        (1, 16, 1, 2),
        (16, 32768, 2048, 2),
        (32768, 16, 1, 2),
    ],
)
def test_ordinary_slices_take_one_pass_and_others_two(source_shards, shards, files, passes):
    plan = plan_between(source_shards, shards, files)
    assert (plan.bytes_read, plan.temporary_bytes) == (passes << 36, passes - 1 << 36)
    assert plan.peak_memory <= 512 * MIB


@pytest.fixture
def fronts(monkeypatch):
    """Makes the disk take files as a bucket does. Gives each file's `Front`."""
    found, create = {}, LocalStore.create

    def watched(store, key, size, pieces):
        upload = create(store, key, size, ())
        front = found[key] = Front(upload.write)
        for offset, data in pieces:
            front.write(offset, data)
        return front

    monkeypatch.setattr(LocalStore, "create", watched)
    monkeypatch.setattr(LOCAL, "costs", Costs(part_bytes=16 * KIB), raising=False)
    return found


@pytest.mark.parametrize(
    "line",
    [
        "reshard t.emb out --topology v6e-8",
        "reshard t.emb out --topology v6e-16",
        "reshard t.emb out --shards 3 --strategy div",
        "store t.emb out --format orbax --topology v6e-4",
        "store t.emb out/ --format tf --shards 4 --strategy div",
        "store t.emb out/ --format tf --shards 4 --hosts 2 --strategy mod",
        "shard t.emb out --shards 4 --strategy mod",
        "store t.emb out.h5",
        "store t.emb out.safetensors",
    ],
)
def test_each_format_is_written_front_to_back(cli, request, line):
    # HDF5 would put the second tiny table into a hole before the large one.
    cli("create t.emb a:3:16 b:40001:16 c:2:16 --optimizer adagrad --topology v5p-8 --stack auto")
    fronts = request.getfixturevalue("fronts")
    cli(f"{line} --memory 4MiB")
    assert sum(front.front for front in fronts.values()) > 40001 * 16 * 4 * 2
    assert max(front.most_early for front in fronts.values()) < 32 * KIB
    out = line.split()[2]
    order = f"--source-layout {line.split()[-1]}" if "--format tf" in line else ""
    cli(f"diff t.emb {out} {order}")
    assert not [path for path in Path().rglob("*") if "regrouped" in path.name]


def test_a_dense_step_is_written_front_to_back(cli, request):
    np.save("g.npy", random_rows(20_000, 16))
    for name in ("plain", "ordered"):
        cli(f"create {name} t:20000:16 --optimizer adagrad --shards 2")
    cli("update plain g.npy --lr 0.1")
    fronts = request.getfixturevalue("fronts")
    cli("update ordered g.npy --lr 0.1")
    assert 0 < max(front.most_early for front in fronts.values()) < 32 * KIB
    assert_same_bits(arrays_of("ordered"), arrays_of("plain"))


def compress(step):
    """Turn the chunks that embtool wrote into zstd chunks, as a trainer saves them."""
    for metadata in step.rglob(".zarray"):
        metadata.write_text(
            json.dumps(json.loads(metadata.read_text()) | {"compressor": {"id": "zstd"}})
        )
        for chunk in metadata.parent.glob("[0-9]*"):
            chunk.write_bytes(zstandard.compress(chunk.read_bytes(), 1))


@pytest.mark.parametrize(
    "line",
    [
        "reshard ckpt out --topology v6e-16",
        "reshard ckpt out --topology v5p-128",
        "load out ckpt --topology v6e-16",
        "store ckpt out.safetensors",
    ],
)
def test_scratch_holds_only_the_compressed_chunks_in_use(cli, request, monkeypatch, line):
    cli("create t.emb a:60001:16 b:30000:16 --topology v5p-64 --stack auto")
    cli("store t.emb ckpt --format orbax")
    compress(next(Path("ckpt").iterdir()))
    alive, sizes, reserve = weakref.WeakSet(), [], Scratch.reserve

    def measured(scratch, size, what):
        offset = reserve(scratch, size, what)
        alive.add(scratch)
        sizes.append((size, sum(item.size for item in alive)))
        return offset

    monkeypatch.setattr(Scratch, "reserve", measured)
    request.getfixturevalue("fronts")
    planned = json.loads(cli(f"{line} --memory 2MiB --dry-run --json").out)["plan"]
    cli(f"{line} --memory 2MiB")
    model = 90001 * 16 * 4
    assert model <= sum(size for size, _ in sizes) < 1.1 * model  # Each was decoded once.
    assert max(held for _, held in sizes) <= planned["scratch_bytes"] <= model / 2
    cli(f"diff t.emb {next(word for word in line.split() if 'out' in word)}")
