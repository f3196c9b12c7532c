"""The library-written checkpoints in fixtures/orbax/, and reading checkpoints without embtool."""

import json
import re
import tarfile
from pathlib import Path

import tensorstore

from tests.oracles.orbax_models import FIXTURE_MODELS, expected_arrays
from tests.support import FIXTURES, arrays_of, assert_same_bits

MIXED, AUTO = FIXTURES / "orbax" / "mixed.tgz", FIXTURES / "orbax" / "auto.tgz"
NNX = "embedding_layer.embedding_table.value"


def unpack(archive, folder="ckpt"):
    """Returns the directory of its one step."""
    with tarfile.open(archive) as file:
        file.extractall(folder, filter="data")
    return next(Path(folder).iterdir())


def assert_holds(source, model, **pick):
    for spec in FIXTURE_MODELS[model]["tables"]:
        expected = expected_arrays(FIXTURE_MODELS[model], spec)
        assert_same_bits(arrays_of(source, spec["name"], **pick), expected)


def stored_arrays(item):
    """Every array of an item, as tensorstore reads it."""
    item = Path(item).resolve()
    metadata, arrays = json.loads((item / "_METADATA").read_text()), {}
    for entry in metadata["tree_metadata"].values():
        if not entry["value_metadata"]["skip_deserialize"]:
            name = ".".join(key["key"] for key in entry["key_metadata"])
            database = {"driver": "ocdbt", "base": f"file://{item}/", "path": name}
            spec = {
                "driver": "zarr3" if metadata["use_zarr3"] else "zarr",
                "kvstore": database if metadata["use_ocdbt"] else f"file://{item}/{name}",
                "fill_missing_data_reads": False,
            }
            arrays[name] = tensorstore.open(spec).result().read().result()
    return arrays


def spec_text(step):
    return Path(step, "embedding_spec", "proto.pbtxt").read_text()


def spec_values(step, field):
    return re.findall(rf'^ *{field}: "?(.*?)"?$', spec_text(step), re.MULTILINE)


def edit(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new))


def save_plain(item, arrays, chunks, **options):
    """An ordinary Orbax item in OCDBT, written by tensorstore. `options` go into `_METADATA`."""
    item, tree = Path(item).resolve(), {}
    for name, values in arrays.items():
        # Tiny nodes make the index a tree of several levels.
        config = {"max_decoded_node_bytes": 200, "max_inline_value_bytes": 60}
        spec = {
            "driver": "zarr",
            "kvstore": {
                "driver": "ocdbt",
                "base": f"file://{item}/",
                "path": name,
                "config": config,
            },
            "metadata": {
                "chunks": chunks[: values.ndim],
                "compressor": {"id": "zstd"},
                "dtype": values.dtype.str,
                "fill_value": False if values.dtype == bool else 0,
            },
        }
        array = tensorstore.open(spec, create=True, shape=values.shape, dtype=values.dtype)
        array.result().write(values).result()
        tree[name] = {
            "key_metadata": [{"key": key, "key_type": 2} for key in name.split(".")],
            "value_metadata": {"value_type": "jax.Array", "skip_deserialize": False},
        }
    metadata = {"tree_metadata": tree, "use_ocdbt": True, "use_zarr3": False, **options}
    (item / "_METADATA").write_text(json.dumps(metadata))
