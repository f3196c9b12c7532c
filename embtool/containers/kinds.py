"""The kinds of input that embtool knows, and the evidence for each in a file's first bytes."""

import enum
import itertools
import re

from embtool.containers import hdf5, spaced
from embtool.containers.options import RecordOptions
from embtool.containers.text import preview
from embtool.containers.tfrecord import is_tfrecord
from embtool.storage.inputs import HEAD_BYTES


class Kind(enum.Enum):
    """What a location holds. Each value is how a message names it."""

    NOTHING = "not there"
    EMPTY = "empty"
    FOLDER = "a directory"
    GLOB = "a pattern of file names"

    HDF5 = "an HDF5 file"
    NPY = "a .npy file"
    ZIP = "a zip archive"
    SAFETENSORS = "a safetensors file"
    TAR = "a tar archive"

    PARQUET = "a Parquet file"
    ARROW_FILE = "an Arrow file"
    ARROW_STREAM = "an Arrow stream"
    TFRECORD = "a TFRecord file"
    JSON_LINES = "JSON Lines"
    JSON = "a JSON document"
    WORD2VEC_BINARY = "binary word2vec"
    WORD2VEC = "word2vec text"
    SPACED = "text with spaces between its values"
    DELIMITED = "CSV"
    TEXT = "text without rows of numbers"

    LFS_POINTER = "a Git LFS pointer"
    HTML = "an HTML page"
    TORCH = "a PyTorch file"
    TORCH_DCP = "a PyTorch distributed checkpoint"
    FASTTEXT_MODEL = "a fastText model"
    MSGPACK = "a Flax msgpack checkpoint"
    KERAS_SHARDED = "the index of sharded Keras weights"
    PICKLE = "a Python pickle"
    SPREADSHEET = "an Excel or OpenDocument file"
    ZSTD = "compressed with zstd"
    BZIP2 = "compressed with bzip2"
    XZ = "compressed with xz"
    ZLIB = "compressed with zlib"
    BINARY = "in no format that embtool reads"


# Lines of ids or of a log can look like any of these, so their readers take them all alike.
PLAIN_TEXT = frozenset({Kind.WORD2VEC, Kind.SPACED, Kind.DELIMITED, Kind.TEXT})
JSON_TEXT = frozenset({Kind.JSON_LINES, Kind.JSON})
COLUMNAR = frozenset({Kind.PARQUET, Kind.ARROW_FILE, Kind.ARROW_STREAM})
RECORDS = PLAIN_TEXT | JSON_TEXT | COLUMNAR | {Kind.TFRECORD}

# For the kinds that embtool knows and does not read: what to do instead.
WAYS_OUT = {
    Kind.LFS_POINTER: "The real file was never fetched: run git lfs pull.",
    Kind.HTML: "A download may have given an error or a login page. Fetch the file again.",
    Kind.TORCH: "Save its tensors with safetensors.torch.save_file.",
    Kind.TORCH_DCP: "Load it with PyTorch, and save its tensors with safetensors.torch.save_file.",
    Kind.FASTTEXT_MODEL: "It is no table. Use the .vec file that fastText writes beside it.",
    Kind.MSGPACK: "Restore it with flax.serialization, and save it with Orbax or as .npz.",
    Kind.PICKLE: "embtool never runs pickles. Save its arrays as .npz or .safetensors.",
    Kind.SPREADSHEET: "Save the sheet as CSV.",
    Kind.ZSTD: "Unpack it, or pipe it in: zstd -dc FILE | embtool ... -",
    Kind.BZIP2: "Unpack it, or pipe it in: bzip2 -dc FILE | embtool ... -",
    Kind.XZ: "Unpack it, or pipe it in: xz -dc FILE | embtool ... -",
    Kind.ZLIB: "Write it with GZIP in place of ZLIB.",
}

_USER_BLOCKS = b"|".join(rb".{%d}" % (512 << power) for power in range(7))
_FIRST_MEMBER = rb"PK\x03\x04.{26}"
# In order, since a safetensors file starts with a length that may look like any short signature.
_SIGNATURES = {
    Kind.SAFETENSORS: rb".{6}\0\0\{",
    Kind.NPY: rb"\x93NUMPY",
    Kind.TORCH: _FIRST_MEMBER + rb"[^/\0]{1,255}/data\.pkl|\x80\x02\x8a\nl\xfc\x9cF",
    Kind.SPREADSHEET: (
        _FIRST_MEMBER + rb"(?:\[Content_Types]|_rels/|docProps/|xl/|mimetype)|\xd0\xcf\x11\xe0"
    ),
    Kind.ZIP: rb"PK\x03\x04|PK\x05\x06",
    Kind.TAR: rb"(?=.{0,256}\0).{257}ustar",
    Kind.HDF5: rb"(?:|%s)%s" % (_USER_BLOCKS, re.escape(hdf5.MAGIC)),
    Kind.PARQUET: rb"PAR1(?:[\0-\x08\x0e-\x1f]|[^\r\n0-9]*\Z)",  # A key may start so too.
    Kind.ARROW_FILE: rb"ARROW1\0",
    Kind.ARROW_STREAM: rb"\xff{4}",
    Kind.FASTTEXT_MODEL: rb"\xba\x16\x4f\x2f",
    Kind.ZSTD: rb"\x28\xb5\x2f\xfd",
    Kind.BZIP2: rb"BZh[1-9]1AY&SY",
    Kind.XZ: rb"\xfd7zXZ\0",
    Kind.ZLIB: rb"x[\x01\x9c\xda](?=.{0,256}[\0-\x08])",  # A key may start with x too.
    Kind.PICKLE: rb"\x80[\x02-\x05]",
    Kind.MSGPACK: rb"[\x81-\x8f][\xa1-\xbf]\w",
    Kind.LFS_POINTER: rb"version https://git-lfs\.github\.com/spec/",
}
_HEAD_LINES = 20
_SURELY_TEXT = 4096  # Characters.
_JSON_OBJECT = re.compile(r'\s*\{\s*(?:"[^"\n]*"\s*:|\}[ \t]*(?:\n|$))')
_JSON_LIST = re.compile(r"\s*\[\s*[{\[]")
_HTML = re.compile(r"\s*<(?:!doctype html|html[\s>])", re.I)
_NUMBER_CELL = re.compile(r'(?:[,;|\t]|::)[ "\[]*[-+−]?(?:\.?[0-9]|nan|inf)', re.I)
_ARRAY_CELL = re.compile(r'(?:^|[,;|\t])("?)\[ *-?[0-9]+\.[0-9e+-]*\s+-?[0-9]', re.M)
_NOT_TEXT = re.compile("[\0-\x08\x0e-\x1f\ufffd]")


def kind_of_file(head: bytes, name: str, options: RecordOptions) -> Kind:
    """What a file holds, by its first bytes after gunzipping. Its name only breaks ties."""
    if len(head) < HEAD_BYTES and not head.strip():
        return Kind.EMPTY
    if is_tfrecord(head):
        return Kind.TFRECORD
    for kind, signature in _SIGNATURES.items():
        if re.match(signature, head, re.DOTALL):
            return kind
    name = name.lower().removesuffix(".gz")
    if _is_binary_word2vec(head, name):
        return Kind.WORD2VEC_BINARY
    text = preview(head, options)
    return Kind.BINARY if _is_binary(text[:_SURELY_TEXT]) else _kind_of_text(text, name, options)


def kind_of_folder(names: list[str]) -> Kind:
    is_dcp = ".metadata" in names and any(name.endswith(".distcp") for name in names)
    return Kind.TORCH_DCP if is_dcp else Kind.FOLDER


def _is_binary(text: str) -> bool:
    """Whether it has a NUL. One among lines of text is left for the reader to report by line."""
    before, nul, _ = text.partition("\0")
    return bool(nul) and (
        "\n" not in before or _NOT_TEXT.search(text.replace("\0", "")) is not None
    )


def _is_binary_word2vec(head: bytes, name: str) -> bool:
    """The text form has the same header, so the first row tells them apart."""
    if not (header := spaced.BINARY_HEADER.match(head)):
        return False
    body = head[header.end() :].lstrip().decode(errors="replace")
    if spaced.value_count(body.partition("\n")[0].rstrip()) >= min(2, int(header[2])):
        return False
    return _NOT_TEXT.search(body.partition(" ")[2][:-3]) is not None or name.endswith(".bin")


def _kind_of_text(text: str, name: str, options: RecordOptions) -> Kind:
    lines = _first_lines(text)
    if name.endswith((".jsonl", ".ndjson")) and not _JSON_LIST.match(text):
        return Kind.JSON_LINES
    if _JSON_OBJECT.match(text) or _JSON_LIST.match(text):
        return _kind_of_json(lines, name)
    if options.separator is not None:
        return Kind.DELIMITED
    titles = len(list(itertools.takewhile(spaced.is_title, lines)))
    if titles < len(lines) and spaced.HEADER.fullmatch(lines[titles]):
        # Under the names of two columns, two whole numbers are a row, and not `ROWS DIM`.
        is_tsv = titles and all(line.count("\t") == 1 for line in lines[titles - 1 :])
        return Kind.DELIMITED if is_tsv else Kind.WORD2VEC
    array = _ARRAY_CELL.search(text)
    # pandas wraps a quoted array over lines, which then look like rows of values.
    if spaced.are_rows(lines) and not (array and array[1]):
        return Kind.SPACED
    if _HTML.match(text) and "</" in text:
        return Kind.HTML
    rows = sum(_NUMBER_CELL.search(line) is not None for line in lines)
    if array or name.endswith((".csv", ".tsv")) or 2 * rows >= max(1, len(lines)):
        return Kind.DELIMITED
    return Kind.TEXT


def _kind_of_json(lines: list[str], name: str) -> Kind:
    if name.endswith(".weights.json"):
        return Kind.KERAS_SHARDED
    if len(lines) == 1:
        is_lines = lines[0].lstrip().startswith("{") and not name.endswith(".json")
    else:
        is_lines = lines[0].lstrip().startswith("{") and lines[0].endswith("}")
    return Kind.JSON_LINES if is_lines else Kind.JSON


def _first_lines(text: str) -> list[str]:
    """The first lines that are not blank, without the space at their ends."""
    *whole, last = re.split(r"\n+", text, maxsplit=_HEAD_LINES)
    if len(whole) < _HEAD_LINES:  # The head may end within a number, as in `1e-`.
        whole.append(last.rstrip("+-.eE ") if len(text) > _SURELY_TEXT else last)
    return [line.rstrip(" \t") for line in whole if line.strip(" \t")]
