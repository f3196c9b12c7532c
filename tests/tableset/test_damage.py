"""Flip, cut, remove or swap any file of a set: never other values, and never a traceback."""

import contextlib
import itertools
import random
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

import embtool
from embtool.ops.history import log, rollback
from embtool.storage.inputs import locate
from embtool.tableset import TableSet
from tests.support import FIXTURES, files_under

SET = FIXTURES / "format-1.emb"


def contents(name):
    """Everything in one version, through each way of reading."""
    source = TableSet(locate("t.emb")).snapshot(name).source()
    found = [source.version, source.specs]
    for table in source.tables.values():
        for reader in table.readers.values():
            found += [reader.slice(0, reader.rows).tobytes()]
            found += [reader.take(np.arange(0, reader.rows, 3)).tobytes()]
        found += [list(table.keys())] if table.keys else []
    found += [[column.tolist() for column in sheet.columns.values()] for sheet in source.sheets()]
    blobs = (blob for extras in source.extras for blob in extras.blobs.values())
    return found + [blob.slice(0, blob.rows).tobytes() for blob in blobs]


class Victim:
    def __init__(self):
        shutil.copytree(SET, "t.emb")
        self.files = dict(sorted(files_under("t.emb").items()))
        self.versions = [None, *(entry.version for entry in log("t.emb"))]
        self.expected = {version: contents(version) for version in self.versions}

    def check(self, changes, what, noticed=True):
        """`changes` gives files new bytes, or none."""
        for path, data in changes.items():
            path.unlink() if data is None else path.write_bytes(data)
        for version in self.versions:
            with contextlib.suppress(embtool.Damaged):
                assert contents(version) == self.expected[version], what
        names = ("t.emb", *(f"t.emb@{version}" for version in self.versions[2:]))
        assert any(not embtool.verify(name).ok for name in names) == noticed, what
        assert len(log("t.emb")) == len(self.versions) - 1, what
        for path in changes:
            path.write_bytes(self.files[path])


def flipped(data, position, bit=0):
    return data[:position] + bytes([data[position] ^ 1 << bit]) + data[position + 1 :]


@pytest.mark.parametrize("flips", [1, pytest.param(8, marks=pytest.mark.slow)])
def test_any_file_flipped_cut_grown_or_removed(flips):
    victim, chance = Victim(), random.Random(flips)
    for path, data in victim.files.items():
        if not data:  # The marker of a pruned version says nothing but its name.
            victim.check({path: None}, f"{path} removed", noticed=False)
            continue
        for position in chance.sample(range(len(data)), flips):
            victim.check({path: flipped(data, position, chance.randrange(8))}, (path, position))
        victim.check({path: data[: chance.randrange(len(data))]}, f"{path} cut")
        if flips > 1:
            victim.check({path: b""}, f"{path} emptied")
            victim.check({path: data + b"\0"}, f"{path} grown")
            victim.check({path: bytes(len(data))}, f"{path} zeroed")
        victim.check({path: None}, f"{path} removed", noticed=path.name != "newest")


@pytest.mark.slow
def test_any_two_files_swapped():
    victim = Victim()
    for (one, first), (other, second) in itertools.combinations(victim.files.items(), 2):
        if first != second:
            victim.check({one: second, other: first}, f"{one} swapped with {other}")


@pytest.mark.slow
def test_any_bit_of_an_index_flipped():
    """The index is the one part of a file that a reader acts on before it has checked it."""
    victim = Victim()
    path = next(path for path in victim.files if path.parent.name == "deltas")
    with h5py.File(path) as file:
        start, size = file["index"].id.get_offset(), file["index"].nbytes
    for position in range(start, start + size, 3):
        victim.check({path: flipped(victim.files[path], position, position % 7)}, position)


def test_sound_tables_stay_readable_and_a_damaged_one_can_be_loaded_again(cli):
    cli("create t.emb ads:10:2")
    (path,) = Path("t.emb/data").iterdir()
    cli("create t.emb users:10:2")
    cli("store t.emb copy.h5")
    path.unlink()
    cli("store t.emb users.h5 --table users")
    cli("load t.emb copy.h5 --table ads --replace")
    cli("verify t.emb")
    cli("diff t.emb copy.h5")


def test_the_manifest_of_another_set_costs_no_file(cli):
    for name, seed in (("t.emb", 1), ("other.emb", 2)):
        cli(f"create {name} ads:10:2 --seed {seed}")
    fingerprint, data = embtool.verify("t.emb").fingerprint, files_under("t.emb/data")
    shutil.copy("other.emb/versions/00000001.json", "t.emb/versions")
    cli.fails("lookup t.emb 0", "missing", code=4)
    shutil.copytree("t.emb", "careless.emb")
    assert "stay for now" in cli("create careless.emb more:3:2").err
    assert len(files_under("careless.emb/data")) == len(data) + 1
    rollback("t.emb", 1)
    assert embtool.verify("t.emb@2").fingerprint == fingerprint
