"""The detector names what a location holds, and joins the parts of a folder or a glob."""

import bz2
import gzip
import io
import lzma
import pickle
import struct
import tarfile
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard
from safetensors.numpy import save

from embtool.containers.detect import open_container
from embtool.containers.dialect import Expected
from embtool.containers.kinds import Kind
from embtool.errors import BadInput

ROWS = np.ones((2, 3), np.float32)
TABLE = pa.table({"id": [0, 1]})


def saved(write):
    write(file := io.BytesIO())
    return file.getvalue()


def zipped(*names):
    def write(file):
        with zipfile.ZipFile(file, "w") as archive:
            for name in names:
                archive.writestr(name, "")

    return saved(write)


def write_h5(file, **options):
    with h5py.File(file, "w", **options) as opened:
        opened["rows"] = ROWS


def write_tar(file):
    with tarfile.open(fileobj=file, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("a"))


def write_arrow(file, new):
    with new(file, TABLE.schema) as writer:
        writer.write_table(TABLE)


FILES = [
    (Kind.EMPTY, b""),
    (Kind.NPY, saved(lambda file: np.save(file, ROWS))),
    (Kind.ZIP, saved(lambda file: np.savez(file, ROWS))),
    (Kind.SAFETENSORS, save({"rows": ROWS})),
    (Kind.SAFETENSORS, (0x0280).to_bytes(8, "little") + b"{}"),  # Its length starts like a pickle.
    (Kind.HDF5, saved(write_h5)),
    (Kind.HDF5, saved(lambda file: write_h5(file, userblock_size=1024))),
    (Kind.TAR, saved(write_tar)),
    (Kind.PARQUET, saved(lambda file: pq.write_table(TABLE, file))),
    (Kind.ARROW_FILE, saved(lambda file: write_arrow(file, pa.ipc.new_file))),
    (Kind.ARROW_STREAM, saved(lambda file: write_arrow(file, pa.ipc.new_stream))),
    (Kind.TFRECORD, bytes(8) + b"\x29\x03\x98\x07\xd8\xea\x82\xa2"),  # One empty record.
    (Kind.JSON_LINES, b'{"id": 1}\n{"id": 2}\n'),
    (Kind.JSON, b'{\n  "id": 1\n}\n'),
    (Kind.JSON, b'[{"id": 1}]'),
    (Kind.WORD2VEC, b"1 2\na 0.5 1.5\n"),
    (Kind.WORD2VEC_BINARY, b"1 3\na " + ROWS[0].tobytes()),
    (Kind.SPACED, b"{ 0.5 1.5\n<html> 2.5 3.5\n"),
    (Kind.SPACED, b"PAR1 0.5 1.5\nuser:7 2.5 3.5\n"),
    (Kind.SPACED, b"a 0.5 1.5\n[1.5 2.5 3.5\n"),
    (Kind.DELIMITED, b"u7,1 0 2\nu8,0 3 1\n"),
    (Kind.DELIMITED, "a;0,5\n".encode("utf-16")),
    (Kind.TEXT, b"u7:0.5 1.5 2.5\nu8:3.5 4.5 5.5\n"),
    (Kind.TEXT, b"," * 60_000),
    (Kind.LFS_POINTER, b"version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 40\n"),
    (Kind.HTML, b"<!DOCTYPE html>\n<title>Error 404</title>\n"),
    (Kind.TORCH, zipped("model/data.pkl", "model/data/0")),
    (Kind.SPREADSHEET, zipped("[Content_Types].xml", "xl/workbook.xml")),
    (Kind.FASTTEXT_MODEL, struct.pack("<ii", 793712314, 12) + bytes(200)),
    (Kind.MSGPACK, b"\x81\xa6params\x80"),
    (Kind.PICKLE, pickle.dumps(ROWS)),
    (Kind.ZSTD, zstandard.compress(b"a 0.5")),
    (Kind.BZIP2, bz2.compress(b"a 0.5")),
    (Kind.XZ, lzma.compress(b"a 0.5")),
    (Kind.BINARY, ROWS.tobytes()),
]


@pytest.mark.parametrize(("kind", "data"), FILES, ids=[kind.name for kind, _ in FILES])
def test_a_file_is_told_by_its_content_gzipped_or_not(kind, data):
    for content in (data, gzip.compress(data)):
        Path("file").write_bytes(content)
        with open_container("file") as container:
            assert container.kind is kind
            copy = container.file()
        assert copy.open().whole() == data


def test_a_refusal_says_what_is_there_and_what_to_do():
    Path("vectors.zip").write_bytes(zipped("vectors.txt"))
    Path("m.weights.json").write_text('{"weight_map": {}}')
    write_parts({".metadata": "x", "__0_0.distcp": "x"})
    for name, message in [
        ("vectors.zip", "a zip archive.*vectors.txt.*Unzip"),
        ("m.weights.json", "sharded Keras weights.*Expected a table"),
        ("parts", "PyTorch distributed checkpoint.*safetensors"),
        ("absent", "absent does not exist"),
        ("parts/*.csv", "matches no file"),
    ]:
        with open_container(name) as container:
            assert container.refusal("a table").args[0].startswith(name)
            with pytest.raises(BadInput, match=message):
                raise container.refusal("a table")


def write_parts(parts):
    for name, content in parts.items():
        (path := Path("parts", name)).parent.mkdir(exist_ok=True, parents=True)
        if isinstance(content, str):
            path.write_text(content)
        else:
            pq.write_table(pa.table(content), path)


def places_and_rows(name):
    with open_container(name) as container:
        records = container.records(Expected(["id"]))
        return [
            (batch.where(at), int(batch[0][at].as_py()), int(batch[1][at].as_py()))
            for batch in records.batches()
            for at in range(len(batch))
        ]


@pytest.mark.parametrize(
    ("unit", "parts"),
    [
        ("line 2", ["id,v\n", "id,v\n1,5\n", "", "V,ID\n6,2\n"]),
        ("line 2", ["\n", '\n{"id": 1, "v": 5}\n', "", '\n{"v": 6, "id": 2}\n']),
        ("row 1", ["", {"id": [1], "v": [5]}, {"id": [], "v": []}, {"v": [6], "id": [2]}]),
    ],
)
@pytest.mark.parametrize("name", ["parts", "par*/part-*"])
def test_parts_are_one_input_in_natural_order(unit, parts, name):
    names = ["part-1", "part-2", "part-3", "part-10"]
    write_parts({"_SUCCESS": "x", ".part-1.crc": "x", **dict(zip(names, parts, strict=True))})
    assert places_and_rows(name) == [
        (f"parts/part-2, {unit}", 1, 5),
        (f"parts/part-10, {unit}", 2, 6),
    ]


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"id": [2], "v": [6]}, "mixes kinds.*parts/b is a Parquet file"),
        ("id,v,w\n2,6,7\n", "parts/b has the columns id, v, w, but parts/a has id, v"),
        ("version https://git-lfs.github.com/spec/v1\n", "parts/b is a Git LFS pointer"),
    ],
)
def test_unlike_parts_are_refused(second, message):
    write_parts({"a": "id,v\n1,5\n", "b": second})
    with pytest.raises(BadInput, match=message):
        places_and_rows("parts")


def test_wide_parquet_is_read_in_bands_and_put_together_again(monkeypatch):
    monkeypatch.setattr("embtool.containers.columnar.CHUNK_BYTES", 1 << 14)
    values = np.random.default_rng(0).random((700, 110), np.float32)
    columns = {f"e{number}": column for number, column in enumerate(values.T)}
    keys = pa.array(map(str, range(700))).dictionary_encode()
    pq.write_table(pa.table({**columns, "key": keys}), "wide", row_group_size=400)
    with open_container("wide") as container:
        batches = list(container.records(Expected()).batches())
    assert max(batch.data.nbytes for batch in batches) < 1 << 15
    found = np.concatenate([batch.matrix(range(110), "a value") for batch in batches])
    np.testing.assert_array_equal(found, values)
    assert [key for batch in batches for key in batch.cells(110, "").strings()] == keys.to_pylist()
