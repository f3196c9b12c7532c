"""The pickle reader against Python's own, and against pickles that are damaged or unkind."""

import argparse
import collections
import contextlib
import os
import pickle
import sys
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from embtool.containers import pickles
from embtool.containers.pickles import Call, Global
from embtool.errors import BrokenSource
from embtool.storage.blobs import MemoryBlob

PROTOCOLS = st.integers(0, pickle.HIGHEST_PROTOCOL)
ATOMS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
KEYS = ATOMS | st.tuples(ATOMS, ATOMS)


def containers(inner):
    return st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(KEYS, inner)


def objects(inner):
    fields = st.dictionaries(st.sampled_from("abc"), inner)
    return (
        containers(inner)
        | fields.map(lambda it: argparse.Namespace(**it))
        | fields.map(collections.OrderedDict)
        | st.lists(inner).map(collections.deque)
        | st.sets(st.integers())
        | st.frozensets(st.integers())
    )


PLAIN = st.recursive(ATOMS, containers, max_leaves=12)
OBJECTS = st.recursive(ATOMS | st.binary() | st.binary().map(bytearray), objects, max_leaves=12)


def load(data):
    value, end = pickles.load(MemoryBlob(data, "it"))
    assert end <= len(data)
    return value


@given(PLAIN, PROTOCOLS)
def test_plain_values_are_those_that_python_reads(value, protocol):
    assert repr(load(pickle.dumps(value, protocol))) == repr(value)


@given(OBJECTS, PROTOCOLS)
def test_python_reads_the_same_objects_from_what_is_written_back(value, protocol):
    assert pickle.loads(pickles.dump(load(pickle.dumps(value, protocol)))) == value


@settings(max_examples=300)
@given(OBJECTS, PROTOCOLS, st.data())
def test_damage_gives_a_value_or_says_so(value, protocol, data):
    damaged = bytearray(pickle.dumps(value, protocol))
    for _ in range(data.draw(st.integers(1, 3))):
        at = data.draw(st.integers(0, len(damaged)))
        damaged[at : at + data.draw(st.integers(0, 2))] = data.draw(st.binary(max_size=3))
    with contextlib.suppress(BrokenSource):
        written = pickles.dump(load(bytes(damaged)))
        assert written.endswith(pickle.STOP)


@given(OBJECTS, PROTOCOLS, st.data())
def test_a_pickle_that_is_cut_short_is_refused(value, protocol, data):
    whole = pickle.dumps(value, protocol)
    with pytest.raises(BrokenSource):
        load(whole[: data.draw(st.integers(0, len(whole) - 1))])


def test_what_is_shared_or_holds_itself_stays_so():
    shared = argparse.Namespace()
    shared.all = [shared, shared]
    again = pickle.loads(pickles.dump(load(pickle.dumps(shared))))
    assert [item is again for item in again.all] == [True, True]


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("made",)


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_a_function_that_is_named_is_not_called(protocol):
    data = pickle.dumps(MakesAFolder(), protocol)
    call = load(data)
    assert isinstance(call, Call)
    assert (call.function, call.arguments) == (Global("posix", "mkdir"), ("made",))
    assert not Path("made").exists()
    pickle.loads(data)
    assert Path("made").exists()


def test_a_module_that_is_named_is_not_imported(monkeypatch):
    Path("some_module.py").write_text("value = 1")
    monkeypatch.syspath_prepend(".")
    assert load(b"csome_module\nvalue\n.") == Global("some_module", "value")
    assert "some_module" not in sys.modules


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"\x8e" + (1 << 40).to_bytes(8, "little") + b"abc.", "cut short"),
        (b")" + b"\x85" * 5000 + b".", "nested more than 200 deep"),
        (b"})" + b"\x85" * 5000 + b"Ns.", "a key has more than"),
        (b"})" + b"q\0h\0\x86" * 64 + b"Ns.", "a key has more than"),
        (b"\x82\x01.", "opcode EXT1"),
        (b"\x8c\x03a\nb\x8c\x01c\x93.", "unprintable"),
    ],
    ids=["length", "depth", "deep key", "shared key", "extension", "line break"],
)
def test_bounds(data, words):
    with pytest.raises(BrokenSource, match=words):
        load(data)


def test_a_high_memo_number_takes_no_memory():
    tracemalloc.start()
    try:
        assert load(b"Nr\xff\xff\xff\x7f.") is None
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_size_is_bounded(monkeypatch):
    monkeypatch.setattr(pickles, "MAX_HEADER_BYTES", 1024)
    with pytest.raises(BrokenSource, match="a pickle of more than 1"):
        load(pickle.dumps("x" * 2000))
