"""Sets hold each table's origin as JSON, whose form is part of their format."""

import json

import pytest

import embtool
from embtool.formats.checkpoints.orbax.origin import Origin as OrbaxOrigin
from embtool.formats.checkpoints.tensorflow.origin import Origin as TensorFlowOrigin
from tests.support import FIXTURES

COMMON = ["format", "flavour", "name", "keys", "optimizer", "sliced", "layout"]
STACKED = [
    *("format", "home", "slots", "no_slots", "leading_axis"),
    *("spec", "stack_spec", "feature_ranks"),
]


@pytest.mark.parametrize(
    ("path", "kind", "other", "keys"),
    [
        ("tensorflow/ckpt_v2", TensorFlowOrigin, OrbaxOrigin, [*COMMON, "order"]),
        ("tensorflow/ckpt_v3", TensorFlowOrigin, OrbaxOrigin, [*COMMON, "member", "sparsecore"]),
        ("orbax/mixed.tgz", OrbaxOrigin, TensorFlowOrigin, STACKED),
    ],
)
def test_an_origin_keeps_its_keys_and_comes_back_from_a_set(path, kind, other, keys):
    embtool.load("t.emb", FIXTURES / path)
    before = embtool.inspect(FIXTURES / path).tables
    for name, table in embtool.inspect("t.emb").tables.items():
        assert sorted(table.origin) == sorted(keys)
        assert kind.of(table) == kind.of(before[name]) != kind()
        assert kind.of(table).to_json() == json.loads(json.dumps(table.origin))
        assert other.of(table) == other()
