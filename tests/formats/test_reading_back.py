"""Nothing is published that embtool cannot read back, whatever numbers a set holds."""

import os
from dataclasses import replace

import numpy as np
import pytest

import embtool
from embtool.engine.run import DEFAULT_RUN
from embtool.formats.checkpoints.tensorflow.bundle import DTYPE_CODES
from embtool.formats.checkpoints.tensorflow.origin import Carried
from embtool.layout.layout import Limits, Stack
from embtool.storage.inputs import locate
from embtool.tables.table import Feature
from embtool.tableset import TableSet
from tests.support import arrays_of, assert_same_bits

HUGE = 10**30
OUTPUTS = {
    "orbax": "--format orbax",
    "tf": "--format tf",
    "shards": "--format shards",
    "h5": "--format h5",
    "safetensors": "--format safetensors",
    "increment": "--format safetensors --since 1",
}


def features(*shape):
    return (Feature("f", (*shape, 1), (*shape, 4)),)


# The changes to the layout and to the table, and the outputs that cannot hold them.
CASES = {
    "batch": ({"batch_size": HUGE}, {}, {"orbax"}),
    "limit": ({"stacks": (Stack("t", ("t",), (0,), Limits(HUGE, 1, 16)),)}, {}, {"orbax"}),
    "shape past int32": ({}, {"features": features(2**31)}, set()),
    "shape past int64": ({}, {"features": features(2**63)}, {"orbax"}),
    "samples past int64": ({}, {"features": features(2**32, 2**32)}, {"orbax"}),
    "step of 19 digits": ({}, {"step": 10**18}, {"orbax"}),
    "step past int64": ({}, {"step": 2**63}, {"orbax", "tf"}),
    "step": ({}, {"step": HUGE}, {"orbax", "tf", "shards", "h5"}),
    "table_id": ({}, {"table_id": HUGE}, {"shards"}),
}


def make_set(layout=(), **table):
    """Commands refuse such numbers, but sets that an earlier version stored may hold them."""
    embtool.create("t.emb", "t:10:4", target=embtool.Target(topology="v5p-8"))

    def edit(draft):
        draft.relayout(replace(draft.layout, **dict(layout)))
        draft.describe(replace(draft.specs["t"], **table))
        return {}

    TableSet(locate("t.emb")).commit(DEFAULT_RUN, "configure", edit)


@pytest.mark.parametrize("case", CASES)
def test_absurd_numbers_are_read_back_or_refused_before_writing(cli, case):
    layout, table, refused = CASES[case]
    make_set(layout, **table)
    for name, flags in OUTPUTS.items():
        if name in refused:
            before = sorted(os.listdir())
            cli.fails(f"store t.emb {name} {flags}", name, "could not read it back")
            cli.fails(f"store t.emb {name} {flags} --dry-run", "could not read it back")
            assert sorted(os.listdir()) == before
            continue
        cli(f"store t.emb {name} {flags}")
        if name == "increment":
            cli("load t.emb increment --dry-run")
        else:
            assert_same_bits(arrays_of(name), arrays_of("t.emb"))
            assert embtool.inspect(name).tables["t"].step == table.get("step", 0)


@pytest.mark.parametrize(
    ("module", "flags"),
    [
        ("containers.safetensors", "--format safetensors"),
        ("formats.arrays.increment", "--format npz --since 1"),
    ],
)
def test_a_header_beyond_the_readers_limit_is_not_written(cli, monkeypatch, module, flags):
    cli("create t.emb t:10:4")
    monkeypatch.setattr(f"embtool.{module}.MAX_HEADER_BYTES", 100)
    cli.fails(f"store t.emb out {flags}", "could not read it back")
    assert os.listdir() == ["t.emb"]


def test_a_step_does_not_wrap_around_in_a_narrow_tensorflow_counter():
    (blob,) = Carried.counter("step", 2**31 - 1, DTYPE_CODES["int32"]).blobs
    assert blob.slice(0, 4).view(np.int32) == 2**31 - 1
    with pytest.raises(embtool.BadInput, match="does not fit"):
        Carried.counter("step", 2**31, DTYPE_CODES["int32"])
