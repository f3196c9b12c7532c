"""keras-rs layers on CPU devices that are said to have SparseCores."""

import contextlib
import os
from unittest import mock

os.environ |= {"KERAS_BACKEND": "jax", "JAX_PLATFORMS": "cpu"}
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")

import jax
import keras
import numpy as np
from keras_rs.layers import DistributedEmbedding, FeatureConfig, TableConfig
from keras_rs.src.layers.embedding.jax import distributed_embedding as backend

SLOTS = {
    "accumulator": "accumulators",
    "linear": "linears",
    "momentum": "momenta",
    "velocity": "velocities",
}
STEP = 12


class Untiled:
    """A CPU cannot tile an array as a SparseCore does, which changes no value."""

    def __new__(cls, layout, sharding):
        return sharding


@contextlib.contextmanager
def sparsecores(per_device):
    """Four devices are a v6e-4 with two each, and a v5p-8 with four."""
    with (
        mock.patch.object(DistributedEmbedding, "_has_sparsecore", return_value=True),
        mock.patch.object(backend.jte_utils, "num_sparsecores_per_device", return_value=per_device),
        mock.patch.object(backend, "jax_layout", mock.Mock(Format=Untiled)),
    ):
        yield


class Model(keras.Model):
    def __init__(self, embedding):
        super().__init__()
        self.embedding = embedding
        embedding.sparsecore_build()
        for layer in getattr(embedding, "_default_device_embedding_layers", {}).values():
            layer.build((16, 1))
        embedding.built = self.built = True

    def get_config(self):
        return {"embedding": keras.saving.serialize_keras_object(self.embedding)}

    @classmethod
    def from_config(cls, config):
        return cls(keras.saving.deserialize_keras_object(config["embedding"]))


def feature(name, rows, dim, optimizer, placement="sparsecore", batch=16):
    table = TableConfig(name, rows, dim, "zeros", optimizer=optimizer, placement=placement)
    return FeatureConfig(f"{name}_id", table, (batch, 1), (batch, dim))


def mixed_model(stacking):
    adagrad, adam = keras.optimizers.Adagrad(0.25), keras.optimizers.Adam(0.5, beta_1=0.75)
    # The features' order is neither that of their paths nor that of the tables' names.
    features = {
        "c": feature("geo", 70, 5, adagrad),
        "a": feature("user", 13, 8, adagrad),
        "b": [feature("item", 20, 6, adagrad), feature("brand", 9, 12, adam)],
        "d": feature("day", 7, 3, "sgd", "default_device"),
        "e": feature("zone", 11, 2, keras.optimizers.Ftrl(0.125)),
    }
    return Model(DistributedEmbedding(features, table_stacking=stacking, name="tables"))


def fill(model):
    random = np.random.default_rng(0)
    for variable in model.embedding.weights:
        variable.assign(random.integers(1, 999, variable.shape) if variable.shape else STEP)
    return model


def tables_in(model):
    """Each table's arrays, as the library's own unstacking finds them."""
    layer = model.embedding
    shards = jax.device_count() * backend.jte_utils.num_sparsecores_per_device()
    specs = backend.embedding.get_table_specs(layer._config.feature_specs)
    plain = getattr(layer, "_default_device_embedding_layers", {}).values()
    found = {f"{item.name}/parameters": item.embeddings.numpy() for item in plain}
    for stack, (table, slots) in layer._table_and_slot_variables.items():
        members = {k: v for k, v in specs.items() if v.stacked_table_spec.stack_name == stack}
        named = {SLOTS[name]: slot for name, slot in slots._asdict().items()}
        for array, variable in {"parameters": table, **named}.items():
            stacked = {stack: jax.numpy.asarray(variable.numpy())}
            tables = backend.jte_table_stacking.unshard_and_unstack_tables(members, stacked, shards)
            found |= {f"{name}/{array}": np.asarray(rows) for name, rows in tables.items()}
    return found
