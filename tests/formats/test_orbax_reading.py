"""Reading Orbax checkpoints, whole and broken."""

import io
import json
import shutil
import tarfile
import weakref
from pathlib import Path

import numpy as np
import pytest
import zstandard

import embtool
from embtool.containers import zstd
from embtool.ops.sources import open_source
from tests.oracles.orbax_models import FIXTURE_MODELS, values
from tests.support import arrays_of, assert_same_bits, peak_memory, random_rows
from tests.support.orbax import (
    AUTO,
    MIXED,
    NNX,
    assert_holds,
    edit,
    save_plain,
    stored_arrays,
    unpack,
)


@pytest.mark.parametrize(("archive", "model"), [(MIXED, "mixed"), (AUTO, "auto")])
def test_an_archive_a_manager_and_a_step_hold_the_same_rows(archive, model):
    step = unpack(archive)
    for source in (archive, "ckpt", "ckpt@70", step):
        assert_holds(source, model)


def test_scattered_ids_cross_chunks():
    ids = np.array([89, 0, 41, 41, 7])
    found = embtool.lookup(AUTO, ids, pick=embtool.Pick(tables=["b"]))
    assert_same_bits(found.arrays["parameters"], values(FIXTURE_MODELS["auto"], "b", 0)[ids])


def test_the_slice_and_the_optimizers_are_those_of_the_trainer(cli):
    found = embtool.inspect(MIXED)
    assert (found.layout.shards, found.layout.sparsecores_per_device, found.layout.batch_size) == (
        16,
        4,
        64,
    )
    assert embtool.inspect(AUTO).layout.sparsecores_per_device == 2
    adam = {"lr": 0.004, "beta1": 0.7, "beta2": 0.999, "epsilon": 1e-8}
    assert found.tables["word"].optimizer.settings == adam | {
        "sum_inside_sqrt": False,
        "bias_correction": "moments",
    }
    assert found.tables["user"].optimizer.settings["initial_accumulators"] == 0.3
    assert [feature.name for feature in found.tables["user"].features] == ["viewer", "friends"]
    assert cli.json(f"verify {MIXED}")["ok"]  # The padding is NaN.


def test_the_newest_complete_step_is_read(cli):
    step = unpack(MIXED)
    for name in ("9", "80", "90.orbax-checkpoint-tmp"):
        shutil.copytree(step, f"ckpt/{name}")
    Path("ckpt/80/_CHECKPOINT_METADATA").write_text('{"commit_timestamp_nsecs": null}')
    outcome = cli("inspect ckpt --json")
    assert outcome.json["version"] == 70
    assert "unfinished" in outcome.err
    assert cli.json("inspect ckpt@9")["tables"][0]["step"] == 70  # The counter's.
    for source in ("ckpt@80", "ckpt@90", "ckpt/80", "ckpt/90.orbax-checkpoint-tmp"):
        cli.fails(f"inspect {source}", "unfinished save")
    cli.fails("inspect ckpt@5", "no step 5", "70, 9")


def test_a_spec_that_lies_elsewhere_is_asked_for(cli):
    step = unpack(MIXED)
    shutil.move(step / "embedding_spec", "spec")
    cli.fails("inspect ckpt", "--spec")
    assert_holds("ckpt", "mixed", spec="spec/proto.pbtxt")
    assert_holds(step / "model", "mixed", spec="spec")
    cli("reshard ckpt new --spec spec --topology v6e-4")
    assert_holds("new", "mixed")
    assert "holds over --spec" in cli(f"inspect {AUTO} --spec spec").err
    shutil.rmtree(unpack(AUTO, "auto") / "embedding_spec")
    cli.fails("inspect auto --spec spec", "no stack 'a_sgd'")


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("stack_vocab_size: 640", "stack_vocab_size: 1280", "not [1280, 16]"),
        ("row_offset_in_shard: 16", "row_offset_in_shard: 2", "does not fit"),
        ("num_sparsecores: 16", "", "num_sparsecores"),
        ("vocab_size: 300", "vocab_size: -300", "negative"),
        ("vocab_size: 300", "vocab_size: many", "damaged"),
        ('table_name: "user"', 'table_name: "item"', "twice"),
        ('table_name: "user"', "table_name: user", "quotes"),
        ('combiner: "sum"', "combiner: {", "line"),
    ],
)
def test_a_wrong_spec_is_refused(cli, old, new, words):
    edit(unpack(MIXED) / "embedding_spec/proto.pbtxt", old, new)
    cli.fails("inspect ckpt", words)


def test_no_missing_or_cut_file_changes_a_row(cli):
    step, refused = unpack(MIXED), 0
    for path in [path for path in step.rglob("*") if path.is_file()]:
        whole = path.read_bytes()
        for damage in (path.unlink, lambda: path.write_bytes(whole[: len(whole) // 2])):  # noqa: B023
            damage()
            try:
                assert embtool.diff("ckpt", MIXED).equal
            except embtool.BadInput:
                refused += 1
        path.write_bytes(whole)
    assert refused >= 20


def test_missing_and_cut_chunks_are_errors(cli):
    cli(f"reshard {MIXED} new --topology v6e-4")
    chunk = Path(f"new/70/model/{NNX}.word.slot.velocity/2.0")
    chunk.write_bytes(chunk.read_bytes()[:-4])
    cli.fails("store new t.npz", "word.slot.velocity", "bytes instead of")
    chunk.unlink()
    cli.fails("inspect new", "word.slot.velocity", "lacks chunk 2.0")
    assert not cli.json("verify new", code=1)["ok"]


def test_chunks_of_zeros_may_be_left_out_unless_the_checkpoint_says_otherwise(cli):
    table = random_rows(30, 7)
    table[8:16] = 0
    save_plain("run/step_0012/state", {"params.embedding": table, "params.bias": table[0]}, [4, 3])
    assert_same_bits(arrays_of("run"), {"parameters": table})
    assert cli.json("inspect run")["tables"][0]["step"] == 12
    edit(
        "run/step_0012/state/_METADATA",
        '"use_ocdbt"',
        '"store_array_data_equal_to_fill_value": true, "use_ocdbt"',
    )
    cli.fails("inspect run", "lacks chunk 2.0")


def test_ordinary_arrays_are_picked_updated_and_put_back(cli):
    arrays = {"embed.w": random_rows(30, 7), "head.w": random_rows(7, 2), "count": np.array(4)}
    save_plain("run/step_0012/state", arrays, [16, 16])
    cli.fails("load t.emb run", "embed.w [30, 7]")
    cli("load t.emb run --table embed.w --optimizer sgd")
    cli("load t.emb run --table head.w")
    np.savez("g.npz", ids=[3], grads=np.ones((1, 7), np.float32))
    cli("update t.emb g.npz --lr 1 --table embed.w")
    cli("store t.emb new --format orbax")
    arrays["embed.w"][3] -= 1
    assert_same_bits(stored_arrays("new/step_0013/state"), arrays)


@pytest.mark.parametrize(
    ("name", "kind"), [("../70/_METADATA", tarfile.REGTYPE), ("70/_METADATA", tarfile.SYMTYPE)]
)
def test_an_archive_holds_plain_files_below_itself(cli, name, kind):
    with tarfile.open("bad.tgz", "w:gz") as archive:
        member = tarfile.TarInfo(name)
        member.type = kind
        archive.addfile(member, io.BytesIO())
    cli.fails("inspect bad.tgz", name)


def test_a_cut_archive_is_refused(cli):
    for keep in (20_000, -3):
        Path("cut.tgz").write_bytes(MIXED.read_bytes()[:keep])
        cli.fails("inspect cut.tgz", "cut short")


def compress_into_one_chunk(step):
    """Make each array one zstd chunk, as Orbax does when it saves from one device."""
    for path in Path(step, "model").glob("*/.zarray"):
        metadata = json.loads(path.read_text())
        parts = sorted(path.parent.glob("*.0"), key=lambda part: float(part.name))
        with zstandard.open(path.parent / "whole", "wb", zstandard.ZstdCompressor(1)) as whole:
            for part in parts:
                with part.open("rb") as file:
                    shutil.copyfileobj(file, whole)
                part.unlink()
        (path.parent / "whole").rename(path.parent / "0.0")
        path.write_text(
            json.dumps(metadata | {"chunks": metadata["shape"], "compressor": {"id": "zstd"}})
        )


def test_a_chunk_is_decoded_once_and_its_scratch_is_freed(cli, monkeypatch):
    cli("create t.emb a:40000:16 b:30000:16 --optimizer adam --topology v5p-16 --stack auto")
    cli("store t.emb ckpt --format orbax")
    compress_into_one_chunk("ckpt/0")
    decode, scratches = zstd.unpacked, []

    def watched(stored, size, scratch, what):
        if size > 8:  # Not the step counter.
            scratches.append(weakref.ref(scratch))
        return decode(stored, size, scratch, what)

    monkeypatch.setattr(zstd, "unpacked", watched)
    source = open_source("ckpt")
    for table in source.tables.values():
        for reader in table.readers.values():
            assert sum(map(len, reader.chunks(1000))) == table.spec.rows
    assert [scratch() for scratch in scratches] == [None] * 3
    cli("reshard ckpt new --topology v6e-8 --memory 2MiB")
    assert len(scratches) == 6
    cli("diff t.emb new")
    chunk = Path(f"ckpt/0/model/{NNX}.a_b.slot.momentum/0.0")
    chunk.write_bytes(b"junk" + chunk.read_bytes())
    cli.fails(
        "reshard ckpt other --topology v6e-8", "a chunk of", "slot.momentum", "is damaged: zstd"
    )
    assert not Path("other").exists()


@pytest.mark.slow
def test_chunks_of_a_gigabyte_stay_under_768_mib(cli):
    cli(
        "create t.emb a:2500000:64 b:1000000:64 c:500000:64 --init uniform "
        "--topology v5p-16 --stack auto"
    )
    cli("store t.emb ckpt --format orbax")
    compress_into_one_chunk("ckpt/0")
    assert peak_memory("reshard", "ckpt", "new", "--topology", "v6e-8") < 768 << 20
    cli("diff t.emb new")
    for folder in ("t.emb", "ckpt", "new"):
        shutil.rmtree(folder)
