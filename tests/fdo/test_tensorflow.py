"""The `tf` flavor against recorded results of TensorFlow's own minibatch ops."""

import json

import numpy as np
import pytest

from embtool.fdo.counting.batches import Subject, count_batches
from embtool.fdo.counting.partitions import Lookup, Router
from embtool.fdo.counting.splits import BUCKETS, TensorFlow
from embtool.fdo.counting.tally import most_places
from embtool.fdo.counting.trials import aligned, try_limits
from embtool.fdo.logs.batches import Bags, in_batches
from embtool.fdo.statistics.scans import Trial
from embtool.layout.layout import Layout
from embtool.layout.target import Target, resolve_layout
from embtool.tables.table import parse_shape
from tests.support import FIXTURES
from tests.support.fdo_cases import Case

RECORDED = json.loads((FIXTURES / "minibatch.json").read_text())
PADDING = 2**31 - 1


def sorted_chip(case):
    attrs = case["attrs"]
    per_chip, samples = attrs["num_sc_per_chip"], attrs["sample_count"]
    shards, rows = attrs["num_replica"] * per_chip, attrs["table_vocab_size"]
    lengths = np.bincount(np.array(case["row_ids"], int), minlength=samples)
    router = Router(shards, per_chip, samples // per_chip, rows, [Lookup(0)])
    return router.sort([Bags.of(np.array(case["col_ids"], np.int64), lengths)], range(per_chip))


def tried(case):
    limits = Trial(case["limit_ids"], case["limit_uniques"])
    return try_limits(sorted_chip(case), limits, TensorFlow())


@pytest.mark.parametrize("case", [case for case in RECORDED["splits"] if "error" in case])
def test_buckets_that_tensorflow_refuses(case):
    assert tried(case).dropped_with_minibatching > 0


@pytest.mark.parametrize("case", [case for case in RECORDED["splits"] if "error" not in case])
def test_splits(case):
    ids, expected = sorted_chip(case), case["expected"]
    router, outcome = ids.router, tried(case)
    assert outcome.dropped_with_minibatching == 0
    assert outcome.splits == expected["splits"]
    assert outcome.splits.bit_count() + 1 == expected["num_minibatches"]
    assert ids.ids.max(initial=0) == expected["max_ids"]
    assert ids.uniques.max(initial=0) == expected["max_uniques"]

    entries = np.flatnonzero(ids.starts_entry)
    columns, senders = ids.columns(entries), np.repeat(ids.senders, ids.ids)
    samples = ids.keys[entries].astype(np.int64) % (1 << router.place_shift)
    order = np.argsort(senders, kind="stable")
    assert (columns[order] // router.shards).tolist() == expected["sorted_col_ids"]
    assert samples[order].tolist() == expected["sorted_row_ids"]
    buckets = TensorFlow().buckets(columns, router.rows)
    cells = (senders * router.shards + columns % router.shards) * BUCKETS + buckets
    counts = np.bincount(cells, minlength=router.per_device * router.shards * BUCKETS)
    assert [0, *counts.cumsum()] == expected["id_counts"]

    if "csr" in case:
        tokens = np.array(case["csr"]["sorted_token_ids"])
        minibatches = np.searchsorted(expected["cuts"], buckets, side="right")
        order = np.lexsort((minibatches, senders))
        assert (columns[order] // router.shards).tolist() == tokens[tokens != PADDING].tolist()
        assert samples[order].tolist() == [
            sample for sample in case["csr"]["sorted_sample_ids"] if sample != PADDING
        ]
        pieces = (senders * BUCKETS + minibatches) * router.shards + columns % router.shards
        sizes = np.unique(pieces, return_counts=True)[1]
        ends = aligned(sizes).cumsum() - aligned(sizes) + sizes
        assert set(ends) <= set(case["csr"]["row_pointers"])
        assert len(tokens) == aligned(sizes).sum() <= most_places(ids.ids, ids.uniques).sum()


@pytest.mark.parametrize("recorded", RECORDED["stats"])
def test_stacked_statistics(recorded):
    per_chip, features = recorded["num_sc_per_chip"], recorded["features"]
    shards, samples = recorded["num_chips"] * per_chip, len(features["f0"])
    tables = {
        name: parse_shape(f"{name}:{rows}:{recorded['dim']}")
        for name, rows in recorded["table_rows"].items()
    }
    size = samples * recorded["num_chips"]
    current = Layout("sparsecore", shards, sparsecores_per_device=per_chip)
    layout = resolve_layout(Target(stack="auto", batch_size=size), current, list(tables.values()))
    looked_up = [recorded["feature_table"][name] for name in features]
    subject = Subject(layout, layout.stacks[0], tables, looked_up)
    # The recorded samples are the first chip's, so the other chips get empty ones.
    chip = [
        Bags.of(np.concatenate(lists).astype(np.int64), np.array(list(map(len, lists))))
        for lists in features.values()
    ]
    (scan,) = count_batches(in_batches([chip], size), [subject], flavor="tf").values()
    assert scan.setup.stack == recorded["stack"]
    assert scan.max_ids.tolist() == [recorded["max_ids"]]
    assert scan.max_uniques.tolist() == [recorded["max_uniques"]]
    assert scan.peak_ids.max(axis=1)[:per_chip].tolist() == recorded["max_ids_by_sender"]
    assert scan.peak_uniques.max(axis=1)[:per_chip].tolist() == recorded["max_uniques_by_sender"]


def test_the_command_reports_a_recorded_mask(cli):
    case = next(
        case
        for case in RECORDED["splits"]
        if (case["attrs"]["num_replica"], case["attrs"]["num_sc_per_chip"]) == (1, 2)
        and case.get("expected", {}).get("splits")
        and case["attrs"]["table_vocab_size"] in (1000, 40)  # Padding leaves their buckets alone.
    )
    lists = [[] for _ in range(case["attrs"]["sample_count"])]
    for sample, id in zip(case["row_ids"], case["col_ids"], strict=True):
        lists[sample].append(id)
    tables = {"t": (case["attrs"]["table_vocab_size"], 8)}
    scan = Case("tf", "v6e-1", "none", tables, [("f", "t")], [[lists]]).write()
    limits = f"--max-ids {case['limit_ids']} --max-uniques {case['limit_uniques']}"
    (result,) = cli.json(f"{scan} --flavor tf {limits} --per-batch")["results"]
    assert result["per_batch"]["splits"] == [case["expected"]["splits"]]
    assert result["max_minibatches"] == case["expected"]["num_minibatches"]
