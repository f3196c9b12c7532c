"""Hugging Face models: a directory, its index or its shards are one source."""

import json
import os
import shutil
from pathlib import Path

import pytest
from safetensors.numpy import save_file

import embtool
from tests.support import arrays_of, assert_same_bits, random_rows

EMBED, HEAD = "model.embed.weight", "head.weight"
FIRST, SECOND = (f"m/model-0000{number}-of-00002.safetensors" for number in (1, 2))
INDEX = "m/model.safetensors.index.json"
ROWS = {EMBED: random_rows(5, 3, 1), HEAD: random_rows(5, 3, 2)}
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 60\n"


def write_index(indent=2, **changes):
    files = {EMBED: Path(FIRST).name, HEAD: Path(SECOND).name, **changes}
    files = {key: name for key, name in files.items() if name is not None}
    Path(INDEX).write_text(json.dumps({"metadata": {}, "weight_map": files}, indent=indent))


@pytest.fixture(autouse=True)
def model(in_scratch_directory):
    os.mkdir("m")
    Path("m/config.json").write_text('{"model_type": "bert"}')
    Path("m/vocab.txt").write_text("a\nb\n")
    save_file({EMBED: ROWS[EMBED]}, FIRST, {"format": "pt"})
    save_file({HEAD: ROWS[HEAD]}, SECOND, {"format": "pt"})
    write_index()


def assert_holds_model(source):
    for key, rows in ROWS.items():
        assert_same_bits(arrays_of(source, key), {"parameters": rows})


@pytest.mark.parametrize("source", ["m", INDEX, f"{SECOND} {FIRST}", "m/*.safetensors"])
def test_a_tensor_is_found_by_name_though_alone_in_its_shard(cli, source):
    cli.fails(f"load t.emb {source}", "Pick with --table", EMBED, HEAD)
    cli(f"load t.emb {source} --table {EMBED} --table {HEAD}")
    assert_holds_model("t.emb")


def test_one_shard_does_not_pass_its_tensor_off_as_another(cli):
    assert_same_bits(arrays_of(FIRST, EMBED), {"parameters": ROWS[EMBED]})
    cli.fails(f"load t.emb {FIRST} --table {HEAD}", "unknown table")


def test_numbered_files_of_other_programs_stay_tables_of_their_own(cli):
    for number, rows in enumerate(ROWS.values()):
        save_file({"weight": rows}, f"ads-0000{number}-of-00002.safetensors")
    cli("load t.emb ads-00000-of-00002.safetensors ads-00001-of-00002.safetensors")
    assert_same_bits(arrays_of("t.emb", "ads-00001-of-00002"), {"parameters": ROWS[HEAD]})


def test_an_index_may_be_one_line_or_absent():
    write_index(indent=None)
    assert_holds_model(INDEX)
    os.remove(INDEX)
    assert_holds_model("m")


def test_a_directory_with_one_file_keeps_its_tensors_names(cli):
    os.mkdir("one")
    save_file({EMBED: ROWS[EMBED]}, "one/model.safetensors")
    save_file({HEAD: ROWS[HEAD]}, "one/consolidated.safetensors")
    assert list(embtool.inspect("one").tables) == [EMBED]
    cli.fails(f"inspect one --table {HEAD}", "unknown table")
    shutil.copy("one/model.safetensors", "m")
    cli.fails("inspect m", "several models", "model.safetensors.index.json")
    os.remove(INDEX)
    cli.fails("inspect m", "several models", Path(FIRST).name)


def test_links_into_a_cache_are_followed_and_never_overwritten(cli):
    os.mkdir("blobs")
    for number, file in enumerate(sorted(Path("m").iterdir())):
        file.rename(f"blobs/{number}")
        file.symlink_to(f"../blobs/{number}")
    assert_holds_model("m")
    assert_holds_model(INDEX)
    cli.fails(f"shard m m --table {HEAD} --force", "overlaps")
    os.remove(Path(SECOND).resolve())
    cli.fails("inspect m", SECOND, "missing")


def test_a_missing_shard_is_named(cli):
    os.remove(SECOND)
    cli.fails(f"load t.emb m --table {EMBED}", SECOND, "missing")
    os.remove(INDEX)
    cli.fails(f"load t.emb m --table {EMBED}", "only 1 of 2 shards")


@pytest.mark.parametrize("file", [SECOND, INDEX])
def test_a_file_that_was_never_fetched_is_named(cli, file):
    Path(file).write_text(POINTER)
    cli.fails(f"load t.emb m --table {EMBED}", file, "git lfs pull")


@pytest.mark.parametrize(
    "changes",
    [{EMBED: Path(SECOND).name, HEAD: Path(FIRST).name}, {"bias": Path(FIRST).name}],
)
def test_an_index_that_disagrees_with_its_shards_is_refused(cli, changes):
    write_index(**changes)
    cli.fails(f"load t.emb m --table {EMBED}", "does not agree", next(iter(changes)))


def test_shards_of_different_saves_are_refused(cli):
    save_file(ROWS, SECOND)
    cli.fails(f"load t.emb {FIRST} {SECOND} --table {EMBED}", "both hold", EMBED)


@pytest.mark.parametrize("name", ["../other.safetensors", "{}/other.safetensors", "", "a\0", 7])
def test_an_index_cannot_name_a_file_outside_its_directory(cli, name):
    save_file({HEAD: ROWS[HEAD]}, "other.safetensors")
    write_index(**{HEAD: name.format(os.getcwd()) if isinstance(name, str) else name})
    cli.fails(f"load t.emb m --table {HEAD}", INDEX, "name")
