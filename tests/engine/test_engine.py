"""The planner and the streaming loop, on arrays in memory."""

import threading
import time
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from embtool import Run
from embtool.engine.move import move
from embtool.engine.plan import Transfer, plan_transfers, tile
from embtool.layout.placement import Placement
from embtool.rows.readers import ConstantRows, MemoryRows
from embtool.rows.sharded import ShardedRows
from embtool.rows.sorting.sorted_ids import FENCE_ROWS, SortedIds, union
from embtool.tables.table import RowType
from tests.support import in_group
from tests.support.placements import ids_by_shard, placements


def sharded(placement):
    """A table whose rows hold their own ids, stored shard by shard."""
    parts = [MemoryRows(np.array(ids, np.int64)[:, None]) for ids in ids_by_shard(placement)]
    return ShardedRows.from_shards(placement, parts)


@given(
    placements(),
    placements(),
    st.integers(1, 4),
    st.sampled_from([1, 2000, 1 << 20]),
    st.integers(1, 3),
)
def test_each_row_reaches_its_place_once_from_its_owner(source, shape, align, memory, processes):
    placement = Placement(source.rows, shape.shards, shape.interleaved, shape.rotation)
    written, writers, lock = {}, {}, threading.Lock()

    def work(group):
        def write(block, values):
            assert block.rows.start % align == 0
            assert values[0][:, 0].tolist() == block.ids().tolist()
            for shard, slab in block.slabs(values[0]):
                for row, value in enumerate(slab[:, 0].tolist(), block.rows.start):
                    with lock:
                        assert (shard, row) not in written
                        assert writers.setdefault(shard, group.rank) == group.rank
                        written[shard, row] = value

        transfer = Transfer([sharded(source)], write, placement, align, files=placement.shards)
        move([transfer], Run(memory=memory, group=group), "moving")

    in_group(processes, work)
    expected = ids_by_shard(placement)
    assert written == {
        (shard, row): id for shard, ids in enumerate(expected) for row, id in enumerate(ids)
    }


@pytest.mark.parametrize(
    ("source_shards", "source_rotation", "shards", "rotation"),
    [(2, 0, 2, 1), (6, 5, 3, 0), (8, 3, 2, 1), (128, 7, 2, 0)],
)
@pytest.mark.parametrize("processes", [1, 2])
def test_large_shards_that_are_made_of_whole_shards_move_one_at_a_time(
    source_shards, source_rotation, shards, rotation, processes
):
    rows = 400_003
    source = sharded(Placement(rows, source_shards, True, source_rotation))
    placement = Placement(rows, shards, True, rotation)
    expected = ids_by_shard(placement)
    written = [np.full(len(ids), -1) for ids in expected]

    def write(block, values):
        ((shard, slab),) = block.slabs(values[0])
        written[shard][block.rows.start :][: len(slab)] = slab[:, 0]

    transfer = Transfer([source], write, placement, align=7, files=shards)
    in_group(processes, lambda group: move([transfer], Run(memory="32MiB", group=group), "moving"))
    assert [ids.tolist() for ids in written] == expected


@given(
    st.integers(1, 10**11),
    st.sampled_from([1, 64, 4096]),
    st.sampled_from([1, 7, 32, 32768]),
    st.booleans(),
    st.integers(20, 32),
)
def test_the_blocks_in_flight_fit_the_budget_at_any_size(
    rows, dim, shards, interleaved, memory_bits
):
    reader = ConstantRows(rows, RowType(np.dtype("f4"), (dim,)), 0)
    transfer = Transfer([reader], None, Placement(rows, shards, interleaved), max(1, 1024 // dim))
    first = next(tile(transfer, 1 << memory_bits).blocks(range(shards)))
    threads, copies = 4, 2
    assert 0 < len(first) * 4 * dim * threads * copies <= 1 << memory_bits


@pytest.mark.parametrize("dim", [1, 64])
@pytest.mark.parametrize("shards", [1, 7, 512])
def test_a_move_allocates_no_more_than_its_plan_says(dim, shards):
    rows, memory = (4 << 20) // dim, 2 << 20
    parts = [ConstantRows(rows // 4, RowType(np.dtype("f4"), (dim,)), 0)] * 4
    source = ShardedRows.from_shards(Placement(rows, 4, interleaved=True), parts)
    transfer = Transfer([source], lambda *_: None, Placement(rows, shards, interleaved=True))
    tracemalloc.start()
    try:
        move([transfer], Run(memory=memory), "moving")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    planned = plan_transfers([transfer], memory).peak_memory
    assert planned / 4 < peak <= planned <= memory


def test_an_ordered_move_writes_in_order_and_reports_progress():
    seen, reports = [], []
    transfer = Transfer.in_id_order(
        [MemoryRows(np.arange(5000))], lambda _, values: seen.extend(values[0])
    )
    move(
        [transfer],
        Run(memory=9000, progress=lambda *report: reports.append(report)),
        "work",
        ordered=True,
    )
    assert seen == list(range(5000))
    assert len(reports) > 10
    assert reports[-1] == ("work", 40000, 40000)


def test_no_thread_writes_after_a_failure():
    other_began, began, ended = threading.Event(), [], []

    def write(block, values):
        if block.start == 0:
            assert other_began.wait(60)
            raise OSError("full")
        began.append(block.start)
        other_began.set()
        time.sleep(0.1)  # So that this write is under way when the first one fails.
        ended.append(block.start)

    with pytest.raises(OSError, match="full"):
        move([Transfer.in_id_order([MemoryRows(np.arange(5000))], write)], Run(memory=9000), "work")
    assert sorted(ended) == sorted(began)
    assert 1 <= len(began) < 4  # Only those in flight, of more than a hundred.


def test_a_slow_block_holds_up_no_other_but_its_fault_is_the_one_reported():
    last_failed = threading.Event()

    def write(block, values):
        if block.start == 0:
            assert last_failed.wait(60)
            raise OSError("first")
        if values[0][-1] == 4999:
            last_failed.set()
            raise OSError("last")

    with pytest.raises(OSError, match="first"):
        move([Transfer.in_id_order([MemoryRows(np.arange(5000))], write)], Run(memory=9000), "work")


@pytest.mark.parametrize("most", [1, 700, 10**6])
def test_sorted_lists_are_searched_and_merged(most):
    random = np.random.default_rng(0)
    lists = [np.sort(random.integers(0, 2000, size)) for size in (0, 3, 1500, 4000)]
    stored = [SortedIds(MemoryRows(ids), ids[::FENCE_ROWS]) for ids in lists]
    assert np.concatenate(list(union(stored, most))).tolist() == sorted(set(np.concatenate(lists)))
    assert [stored[3].position(value) for value in range(0, 2002, 7)] == [
        (lists[3] < value).sum() for value in range(0, 2002, 7)
    ]
    ids, asked = np.unique(lists[3]), np.arange(0, 2100, 3)
    found, positions = SortedIds(MemoryRows(ids), ids[::FENCE_ROWS]).find(asked)
    assert asked[found].tolist() == ids[positions].tolist() == np.intersect1d(ids, asked).tolist()


@pytest.mark.parametrize(("shards", "files"), [(4, 2), (512, 8)])
def test_no_owner_is_sent_more_than_its_budget(shards, files):
    rows, memory, largest = MemoryRows(np.zeros((32768, 64), np.float32)), 1 << 20, []

    def work(group):
        exchange = group.exchange

        def measured(parcels):
            received = exchange(parcels)
            largest.append(sum(map(len, received)))
            return received

        group.exchange = measured
        transfer = Transfer(
            [rows], lambda *_: None, Placement(rows.rows, shards, interleaved=True), 16, files
        )
        move([transfer], Run(memory=memory, group=group), "moving")

    in_group(16, work)
    assert memory / 50 < max(largest) <= memory / 2
