"""JAX trainers save and restore checkpoints. Usage: SCRIPT JOBS.json, in the jobs' folder.

Jobs and their results are as in tensorflow_checkpoints.py. A table is [rows, dim, optimizer].
"""

import json
import sys
from pathlib import Path
from unittest import mock

import orbax_library as library  # First, since it sets the number of devices.

# isort: split
import flax.linen as nn
import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from jax_tpu_embedding.sparsecore.lib.flax.linen import embed, embed_optimizer
from jax_tpu_embedding.sparsecore.lib.nn import embedding, table_stacking
from jax_tpu_embedding.sparsecore.utils import utils
from keras_rs_layers import DistributedEmbedding, Model, feature, keras, sparsecores, tables_in
from orbax_models import SLOTS, table

random = np.random.default_rng(1)


class Ranker(nn.Module):
    features: list
    mesh: jax.sharding.Mesh

    @nn.compact
    def __call__(self):
        tables = embed.SparseCoreEmbed(self.features, "device", self.mesh, name="embed")
        tables._try_setup()  # As a lookup would, which cannot run on a CPU.
        return nn.Dense(3, name="top")(np.ones((1, 5), "f4"))


def placed(shapes, mesh, save):
    """Noise to save, or NaN to restore over. A stack's rows are spread over the devices."""

    def make(path, shape):
        is_stack = any(getattr(key, "name", None) in ("table", "slot") for key in path)
        values = random.uniform(0.1, 1, shape.shape) if save else np.full(shape.shape, np.nan)
        spec = jax.P("device") if is_stack else jax.P()
        return jax.device_put(values.astype(shape.dtype), jax.NamedSharding(mesh, spec))

    return jax.tree.map_with_path(make, shapes)


def shapes_of(features, mesh, cores, tree):
    """The trainer's state as the library's own Linen layer shapes it, or in another tree."""
    with mock.patch.object(utils, "num_sparsecores_per_device", return_value=cores):
        params = jax.eval_shape(Ranker(features, mesh).init, jax.random.key(0))
    if tree == "linen":
        optimizer = embed_optimizer.create_optimizer_for_sc_model(params, optax.adam(0.1))
        return {"params": params, "opt_state": jax.eval_shape(optimizer.init, params)}
    stacks = params["params"]["embed"][embed.EMBEDDING_PARAM_NAME].value
    if tree == "pmap":
        stacks = jax.tree.map(
            lambda a: jax.ShapeDtypeStruct((mesh.size, len(a) // mesh.size, a.shape[1]), a.dtype),
            stacks,
        )
    for key in reversed(library.TREES[tree]):
        stacks = {key: stacks}
    return {**stacks, "top": params["params"]["top"]}


def held_in(state, features, tables, shards):
    def is_stack(node):
        # The dense optimizer's state has an empty copy of each.
        return isinstance(node, embedding.EmbeddingVariables) and bool(jax.tree.leaves(node))

    held, specs = {}, embedding.get_table_specs(features)
    for path, node in jax.tree.leaves_with_path(state, is_leaf=is_stack):
        if not is_stack(node):
            held[f"other/{jax.tree_util.keystr(path)}"] = np.asarray(node)
            continue
        stack = path[-1].key
        members = {n: t for n, t in specs.items() if t.setting_in_stack.stack_name == stack}
        kind = tables[next(iter(members))][2].replace("as_rmsprop", "adagrad_momentum")
        names = ("parameters", *SLOTS[kind].values())
        for name, array in zip(names, jax.tree.leaves(node), strict=True):
            flat = {stack: np.asarray(array).reshape(-1, array.shape[-1])}
            rows = table_stacking.unshard_and_unstack_tables(members, flat, shards)
            held |= {f"{member}/{name}": np.asarray(item) for member, item in rows.items()}
    return held


def run_sparsecore(path, tables, stacks, slice_, tree, spec_inside, save, step=0, save_again=None):
    """It restores as the library's examples do: the latest step, and with no `restore_args`."""
    devices, cores, _ = slice_
    model = {"tables": [table(name, *item) for name, item in tables.items()], "stacks": stacks}
    features = library.features_of(model, *slice_)
    mesh = jax.sharding.Mesh(jax.devices()[:devices], "device")
    state = {**placed(shapes_of(features, mesh, cores, tree), mesh, save), "step": np.int32(step)}
    proto = embedding.create_proto_from_feature_specs(features, devices, cores)

    def save_to(folder):
        items = {"state": ocp.args.PyTreeSave(state)}
        if spec_inside:
            items["embedding_spec"] = ocp.args.ProtoSave(proto)
        with ocp.CheckpointManager(Path(folder).resolve()) as manager:
            manager.save(int(state["step"]), args=ocp.args.Composite(**items))

    if save:
        save_to(path)
        Path(f"{path}.pbtxt").write_text(str(proto))
    else:
        with ocp.CheckpointManager(Path(path).resolve()) as manager:
            items = ocp.args.Composite(state=ocp.args.PyTreeRestore(state))
            state = manager.restore(manager.latest_step(), args=items)["state"]
            assert manager.latest_step() == state["step"]
    if save_again:
        save_to(save_again)
    rest = {key: item for key, item in state.items() if key != "step"}
    return held_in(rest, features, tables, devices * cores) | {"other/step": int(state["step"])}


# Each optimizer, with embtool's name for each field of its state, and the sign that it has there.
OPTAX = {
    "sgd": (optax.sgd(0.1), {}),
    "momentum": (optax.sgd(0.1, 0.9), {"trace": ("momenta", 1)}),
    "adagrad": (optax.adagrad(0.1), {"sum_of_squares": ("accumulators", 1)}),
    "adam": (optax.adamw(0.1), {"mu": ("momenta", 1), "nu": ("velocities", 1)}),
    "rmsprop": (optax.rmsprop(0.5, momentum=0.25), {"nu": ("ms", 1), "trace": ("mom", -1)}),
}


def run_optax(path, tables, devices, save):
    """Ordinary `nn.Embed` tables under one optimizer."""
    layers = {name: nn.Embed(rows, dim) for name, (rows, dim, _) in tables.items()}
    params = {
        name: jax.eval_shape(layer.init, jax.random.key(0), np.zeros(1, int))["params"]
        for name, layer in layers.items()
    }
    params["top"] = {"kernel": jax.ShapeDtypeStruct((5, 3), "f4")}
    optimizer, fields = OPTAX[next(iter(tables.values()))[2]]
    shapes = {"params": params, "opt_state": jax.eval_shape(optimizer.init, params)}
    state = placed(shapes, jax.sharding.Mesh(jax.devices()[:devices], "device"), save)
    with ocp.CheckpointManager(Path(path).resolve()) as manager:
        if save:
            manager.save(0, args=ocp.args.StandardSave(state))
        else:
            state = manager.restore(manager.latest_step(), args=ocp.args.StandardRestore(state))
    held = {}
    for field, (array, sign) in {"": ("parameters", 1), **fields}.items():
        tree = optax.tree.get(state["opt_state"], field) if field else state["params"]
        held |= {f"{name}/{array}": sign * np.asarray(tree[name]["embedding"]) for name in tables}
        held[f"other/{array}"] = tree["top"]["kernel"]
    return held


# Each optimizer, with embtool's name for each of its lists of slots.
KERAS = {
    "sgd": (keras.optimizers.SGD, {}),
    "adagrad": (keras.optimizers.Adagrad, {"_accumulators": "accumulators"}),
    "adam": (keras.optimizers.Adam, {"_momentums": "momenta", "_velocities": "velocities"}),
    "ftrl": (keras.optimizers.Ftrl, {"_accumulators": "accumulators", "_linears": "linears"}),
    "rmsprop": (
        lambda: keras.optimizers.RMSprop(0.5, momentum=0.25),
        {"_velocities": "ms", "_momentums": "mom"},
    ),
}


def saved_or_loaded(model, variables, path, save):
    if save:
        for variable in variables:
            variable.assign(random.uniform(0.1, 1, variable.shape) if variable.shape else 7)
        (model.save if path.endswith(".keras") else model.save_weights)(path)
    elif path.endswith(".keras"):
        return keras.saving.load_model(path, custom_objects={"Model": Model})
    else:
        model.load_weights(path)
    return model


def run_keras(path, tables, save):
    ids = keras.Input((1,), dtype="int32")
    layers = [keras.layers.Embedding(*item[:2], "zeros", name=n) for n, item in tables.items()]
    joined = keras.layers.concatenate([layer(ids) for layer in layers])
    model = keras.Model(ids, keras.layers.Dense(2, kernel_initializer="zeros", name="top")(joined))
    make, slots = KERAS[next(iter(tables.values()))[2]]
    model.compile(make(), "mse")
    model.optimizer.build(model.trainable_variables)
    state = [*model.weights, model.optimizer.iterations, *model.optimizer.variables[2:]]
    model = saved_or_loaded(model, state, path, save)
    held = {"other/step": model.optimizer.iterations}
    for name in (*tables, "top"):
        weight, prefix = model.get_layer(name).weights[0], name if name in tables else "other"
        held[f"{prefix}/parameters"], index = weight, model.optimizer._get_variable_index(weight)
        held |= {f"{prefix}/{s}": getattr(model.optimizer, own)[index] for own, s in slots.items()}
    return {key: variable.numpy() for key, variable in held.items()}


def run_keras_rs(path, tables, stacking, cores, save):
    optimizers = {kind: make() for kind, (make, _) in KERAS.items()}
    features = {
        name: feature(name, rows, dim, optimizers[kind], batch=64)
        for name, (rows, dim, kind) in tables.items()
    }
    with sparsecores(cores):
        model = Model(DistributedEmbedding(features, table_stacking=stacking, name="tables"))
        if save:
            Path(f"{path}.config").write_text(json.dumps(model.get_config()))
        model = saved_or_loaded(model, model.embedding.weights, path, save)
        return tables_in(model) | {"other/step": model.embedding._iterations.numpy()}


if __name__ == "__main__":
    with open(sys.argv[1]) as file:
        for out, (function, options) in json.load(file).items():
            np.savez(out, **globals()[function](**options))
