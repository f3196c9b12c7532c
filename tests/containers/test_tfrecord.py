"""TFRecords of `tf.Example`, against files that TensorFlow wrote and what it read from them."""

import gzip
import json
import shutil
import struct
import subprocess
from pathlib import Path

import pytest

from embtool.containers.detect import open_container
from embtool.containers.dialect import Expected
from embtool.errors import BadInput
from tests.support import FIXTURES, ROOT, peer_python
from tests.support.tf_examples import example, field, framed

WRITTEN = FIXTURES / "tfrecord"


def batches(path, names):
    with open_container(path) as container:
        records = container.records(Expected())
        positions = [records.position(name) for name in names]
        return [[batch[at].to_pylist() for at in positions] for batch in records.batches(positions)]


def read(path, *names):
    columns = zip(*batches(path, names), strict=True)
    return [[cell for part in column for cell in part] for column in columns]


def written(*records):
    Path("log").write_bytes(b"".join(map(framed, records)))
    return "log"


def assert_reads_as_tensorflow_does(folder):
    parsed = json.loads((folder / "parsed.json").read_text())
    for name in ("log.tfrecord", "log.tfrecord.gz"):
        ads, wide, query, price = read(folder / name, "ads", "wide", "query", "price")
        assert None in ads
        assert [ids or [] for ids in ads] == parsed["ads"]
        assert (wide, price) == (parsed["wide"], parsed["price"])
        assert [[item.hex() for item in items] for items in query] == parsed["query"]
    with pytest.raises(BadInput, match=r"record 2 is a tf\.SequenceExample"):
        read(folder / "sequence.tfrecord", "ads")


def test_files_that_tensorflow_wrote():
    assert_reads_as_tensorflow_does(WRITTEN)


@pytest.mark.oracle
def test_files_that_tensorflow_writes_now(tmp_path):
    script = ROOT / "tests" / "oracles" / "tensorflow_logs.py"
    subprocess.run([peer_python("tensorflow"), script, tmp_path, "10000"], check=True)
    assert_reads_as_tensorflow_does(tmp_path)


def record_ends(data):
    ends = [0]
    while ends[-1] < len(data):
        ends.append(ends[-1] + 16 + struct.unpack_from("<Q", data, ends[-1])[0])
    return ends[1:]


def test_a_flipped_bit_or_a_cut_anywhere_names_its_record():
    data = (WRITTEN / "log.tfrecord").read_bytes()
    ends = record_ends(data)
    for place in range(12, ends[2]):
        number = 1 + sum(end <= place for end in ends)
        flipped = bytearray(data)
        flipped[place] ^= 1 << place % 8
        Path("flipped").write_bytes(flipped)
        with pytest.raises(BadInput, match=f"record {number}: .* fails its checksum"):
            read("flipped", "wide")
        if place not in ends:
            Path("cut").write_bytes(data[:place])
            with pytest.raises(BadInput, match=f"record {number}: it is cut short"):
                read("cut", "wide")


def test_a_cut_gzip_file_is_refused():
    Path("cut.gz").write_bytes(gzip.compress((WRITTEN / "log.tfrecord").read_bytes())[:-20])
    with pytest.raises(BadInput, match="cut short"):
        read("cut.gz", "wide")


@pytest.mark.parametrize(
    "other", [b"plain text", b"\x08\x07", field(1, b"\x10\x01"), field(9, b"")]
)
def test_another_message_is_refused(other):
    with pytest.raises(BadInput, match=r"record 2 is another kind of data, not a tf\.Example"):
        read(written(example(a=[1]), other), "a")


def test_a_feature_may_come_late_but_not_never():
    written(*[example(a=[1])] * 5000, b"", example(b=[b"x"]))
    assert read("log", "b") == [[None] * 5001 + [[b"x"]]]
    with pytest.raises(BadInput, match="unknown column 'c'"):
        read("log", "c")


def test_a_feature_keeps_its_kind():
    written(example(a=[], b=[1]), *[example(a=[b"x"], b=[2])] * 5000, example(a=[7], b=[3]))
    assert read("log", "b") == [[[1], *[[2]] * 5000, [3]]]
    with pytest.raises(BadInput, match=r"record 5002: feature 'a' .* int64_list, .* bytes_list"):
        read("log", "a")


def test_long_records_come_a_few_at_a_time():
    sizes = [len(cells) for (cells,) in batches(written(*[example(a=[1] * 100_000)] * 9), ["a"])]
    assert sum(sizes) == 9
    assert max(sizes) <= 3


def test_parts_are_one_input():
    Path("parts").mkdir()
    shutil.move(written(example(a=[2])), "parts/part-10")
    shutil.move(written(example(b=[5]), example(a=[1])), "parts/part-9")
    shutil.move(written(), "parts/part-0")
    assert read("parts", "a") == [[None, [1], [2]]]
