"""The core's parsers on arbitrary and on damaged input, and the stated limits."""

import contextlib
import json
import shutil
import tracemalloc
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
import xxhash
from hypothesis import example, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from safetensors.numpy import save_file

import embtool
from embtool.layout.target import parse_source_layout
from embtool.layout.topology import parse_topology
from embtool.ops.history import log
from embtool.tables import bounds as limits
from embtool.tables.table import parse_shape
from embtool.tableset import manifest
from embtool.units import parse_size
from tests.support import FIXTURES, arrays_of, assert_same_bits, random_rows

MANIFEST = sorted((FIXTURES / "format-1.emb" / "versions").glob("*.json"))[-1]
JSON = st.sampled_from(
    [None, True, -1, 0, 3, 2**70, 1.5, "", "../x", [], [0], ["x"], [[]], {}, {"x": 1}]
)


def save_h5(values, path):
    with h5py.File(path, "w") as file:
        file["t/parameters"] = values


SAVERS = {
    "npy": lambda values, path: np.save(path, values),
    "npz": lambda values, path: np.savez(path, **{"t/parameters": values}),
    "z.npz": lambda values, path: np.savez_compressed(path, **{"t/parameters": values}),
    "safetensors": lambda values, path: save_file({"t/parameters": values}, path),
    "h5": save_h5,
}


def read_or_refuse(path):
    """The table's arrays, or none after an error that embtool raised on purpose."""
    with contextlib.suppress(embtool.EmbtoolError):
        if all(spec.nbytes < 1 << 20 for spec in embtool.inspect(path).tables.values()):
            embtool.verify(path)
            return arrays_of(path)
    return None


@pytest.mark.parametrize("suffix", SAVERS)
@settings(max_examples=25)
@given(
    values=arrays.arrays(arrays.floating_dtypes(), arrays.array_shapes(min_dims=2, max_dims=2)),
    order=st.sampled_from("CF"),
)
def test_what_the_makers_library_saves_is_read_bit_for_bit(suffix, values, order):
    native = values.astype(values.dtype.newbyteorder("="))
    saved = native if suffix == "safetensors" else np.asarray(values, order=order)
    SAVERS[suffix](saved, f"t.{suffix}")
    assert_same_bits(arrays_of(f"t.{suffix}")["parameters"], native)


@pytest.mark.parametrize("suffix", SAVERS)
@pytest.mark.parametrize("stride", [149, pytest.param(1, marks=pytest.mark.slow)])
def test_a_cut_or_changed_file_is_read_or_refused(suffix, stride):
    values, path = random_rows(3, 2), Path(f"t.{suffix}")
    SAVERS[suffix](values, path)
    data, outcomes = path.read_bytes(), set()
    for position in range(0, len(data), stride * (19 if suffix == "h5" else 1)):
        path.write_bytes(data[:position])
        assert read_or_refuse(path) is None, position
        for byte in (data[position] ^ 1, 0xFF):
            path.write_bytes(data[:position] + bytes([byte]) + data[position + 1 :])
            found = read_or_refuse(path)
            if found and suffix.endswith("npz"):  # The only one of them with checksums.
                assert_same_bits(found["parameters"], values)
            outcomes.add(found is None)
    assert True in outcomes
    path.write_bytes(data)
    assert_same_bits(read_or_refuse(path)["parameters"], values)


def npy_with(header, body=bytes(64)):
    text = repr(header).encode() + b"\n"
    return b"\x93NUMPY\x01\x00" + len(text).to_bytes(2, "little") + text + body


def safetensors_with(header, body=bytes(64)):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + body


def test_any_npy_header_is_read_as_numpy_reads_it_or_refused():
    dtypes = ["<f4", ">f8", "<f16", "O", "V0", "U0", "?", [], [("a", "f4")], "(2,)f4"]
    sizes, compared = st.sampled_from([0, 1, 2, 4, -1, 2**62, 2**70, True]), []

    @settings(max_examples=200)
    @given(
        descr=st.sampled_from(dtypes[:2]) | st.sampled_from(dtypes) | JSON,
        shape=st.just((2, 4)) | st.lists(sizes, max_size=3).map(tuple) | JSON,
        fortran=st.booleans(),
    )
    def check(descr, shape, fortran):
        header = {"descr": descr, "fortran_order": fortran, "shape": shape}
        Path("t.npy").write_bytes(npy_with(header, bytes(range(128))))
        if found := read_or_refuse("t.npy"):
            np.testing.assert_array_equal(found["parameters"], np.load("t.npy"))
            compared.append(fortran)

    check()
    assert set(compared) == {True, False}


def places(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from places(value[key], (*path, key))


def with_value(record, path, value):
    copy = inner = json.loads(json.dumps(record))
    for key in path[:-1]:
        inner = inner[key]
    inner[path[-1]] = value
    return copy


def test_any_value_in_a_safetensors_header_is_read_or_refused():
    details = json.loads(MANIFEST.read_bytes())["tables"][0]
    entry = {"dtype": "F32", "shape": [4, 4], "data_offsets": [0, 64]}
    whole = {"t/parameters": entry, "__metadata__": {"embtool/t": details}}
    values, outcomes = random_rows(4, 4), set()

    @settings(max_examples=150)
    @given(place=st.sampled_from(list(places(whole))[1:]), value=JSON)
    def check(place, value):
        header = with_value(whole, place, value)
        with contextlib.suppress(LookupError, TypeError):
            header["__metadata__"]["embtool/t"] = json.dumps(header["__metadata__"]["embtool/t"])
        Path("t.safetensors").write_bytes(safetensors_with(header, values.tobytes()))
        if found := read_or_refuse("t.safetensors"):
            assert_same_bits(found["parameters"], values)
        outcomes.add("compared" if found else "refused")

    check()
    assert outcomes == {"compared", "refused"}


def sealed(body):
    rest = json.dumps({key: item for key, item in body.items() if key != "hash"}).encode()[1:]
    return b'{"hash": "%s",\n' % xxhash.xxh3_64_hexdigest(rest).encode() + rest


@pytest.mark.parametrize("examples", [40, pytest.param(300, marks=pytest.mark.slow)])
def test_any_value_in_a_manifest_gives_the_right_rows_or_an_error(examples):
    shutil.copytree(MANIFEST.parent.parent, "t.emb")
    body, expected = json.loads(MANIFEST.read_bytes()), arrays_of("t.emb", "user/word")
    outcomes = set()

    @settings(max_examples=examples)
    @given(place=st.sampled_from(list(places(body))[2:]), value=JSON)
    @example(place=("extras", 0, "format"), value=[])
    def check(place, value):
        Path("t.emb/versions", MANIFEST.name).write_bytes(sealed(with_value(body, place, value)))
        found = None
        with contextlib.suppress(embtool.EmbtoolError):
            log("t.emb")
            found = arrays_of("t.emb", "user/word") if embtool.verify("t.emb").ok else None
        if found:
            assert_same_bits(found["parameters"], expected["parameters"])
        outcomes.add("compared" if found else "refused")

    check()
    assert outcomes == {"compared", "refused"}


def test_a_manifest_with_any_byte_changed_is_damaged_and_a_newer_format_is_refused():
    data = MANIFEST.read_bytes()
    for position, byte in enumerate(data):
        with pytest.raises(embtool.Damaged):
            manifest.decode(data[:position] + bytes([byte ^ 1]) + data[position + 1 :], MANIFEST)
    with pytest.raises(embtool.BadInput, match="Upgrade"):
        manifest.decode(sealed({"format": manifest.FORMAT + 1}), MANIFEST)


@given(count=st.integers(1, 10**5), power=st.integers(1, 3), space=st.sampled_from(["", " "]))
def test_sizes_mean_what_their_units_say(count, power, space):
    start = f"{count}{space}{'KMG'[power - 1]}"
    assert parse_size(start) == parse_size(f"{start}iB".lower()) == count << 10 * power
    assert parse_size(f"{start}B") == count * 1000**power


WORDS = ["v5p", "v6e", "v3", "tpu7x", "mod", "div", "-", ":", "x", ".", "GiB", " ", "²", "٣", "_"]
NUMBERS = ["0", "1", "2", "8", "16", "9" * 12, "9" * 5000]


@pytest.mark.parametrize(
    ("parse", "valid"),
    [
        (parse_size, "2GiB"),
        (parse_topology, "v5p-8"),
        (parse_source_layout, "mod:8"),
        (parse_shape, "x:8:2"),
    ],
)
def test_any_text_is_parsed_or_refused(parse, valid):
    outcomes = set()

    @example(text=valid)
    @given(
        text=st.lists(st.sampled_from(WORDS + NUMBERS), max_size=7).map("".join)
        | st.text("".join(WORDS) + "019\0\n")
    )
    def check(text):
        try:
            outcomes.add("parsed" if parse(text) else "nothing")
        except embtool.BadInput:
            outcomes.add("refused")

    check()
    assert outcomes == {"parsed", "refused"}


def test_a_header_that_claims_terabytes_allocates_nothing(cli):
    shape = (1 << 32, 256)
    header = npy_with({"descr": "<f4", "fortran_order": False, "shape": shape})
    Path("t.npy").write_bytes(header)
    with zipfile.ZipFile("t.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("parameters.npy", header)
    entry = {"dtype": "F32", "shape": shape, "data_offsets": [0, 1 << 42]}
    Path("t.safetensors").write_bytes(safetensors_with({"parameters": entry}))
    Path("long.safetensors").write_bytes((1 << 42).to_bytes(8, "little") + b"{}")
    with h5py.File("t.h5", "w") as file:
        file.create_dataset("parameters", (1 << 40, 256), "f4")
    cli.fails("load t.emb t.npy", "cut short")  # Imports come before the count.
    tracemalloc.start()
    for name in ("t.npy", "t.npz", "t.safetensors"):
        cli.fails(f"load t.emb {name}", "cut short")
    cli.fails("load t.emb long.safetensors", f"{limits.MAX_HEADER_BYTES:,}")
    cli.fails("load t.emb t.h5", "disk space", code=4)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 32 << 20
    assert not Path("t.emb").exists()


@pytest.mark.parametrize(
    ("arguments", "limit"),
    [
        (lambda n: f"ads:{n}:1", limits.MAX_ROWS),
        (lambda n: f"ads:1:{n}", limits.MAX_DIM),
        (lambda n: f"ads:1:1 --shards {n}", limits.MAX_SHARDS),
        (lambda n: f"{'a' * n}:1:1", limits.MAX_NAME_LENGTH),
    ],
)
def test_a_limit_is_reached_but_not_passed(cli, arguments, limit):
    cli(f"create t.emb {arguments(limit)} --dry-run")
    assert str(limit) in cli.fails(f"create t.emb {arguments(limit + 1)}").replace(",", "")


def test_too_many_tables_are_refused(monkeypatch):
    monkeypatch.setattr("embtool.tableset.draft.MAX_TABLES", 3)
    embtool.create("t.emb", ["a:1:1", "b:1:1", "c:1:1"])
    with pytest.raises(embtool.BadInput, match="at most 3 tables"):
        embtool.create("t.emb", "d:1:1")


def test_a_line_beyond_the_limit_is_refused(cli):
    cli("create t.emb ads:3:2")
    Path("ids.txt").write_text("1" + " " * limits.MAX_LINE_LENGTH + "\n")
    cli.fails("lookup t.emb --ids ids.txt", "line")
