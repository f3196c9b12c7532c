"""Real TensorFlow saves and restores checkpoints. Usage: SCRIPT JOBS.json, in the jobs' folder.

A job names a function here. A table is [rows, dim, optimizer]. Each job leaves what TensorFlow
holds in an .npz, with the keys `<table>/<array>` in id order and `other/<variable>`.
"""

import json
import sys

import keras
import numpy as np
import tensorflow as tf
from tensorflow.core.tpu.kernels import sparse_core_layout_pb2
from tensorflow.python.distribute.sharded_variable import ShardedVariable
from tensorflow.python.keras.optimizer_v2 import adam, adamax, gradient_descent
from tensorflow.python.tpu import _pywrap_sparse_core_layout
from tensorflow.python.tpu import tpu_embedding_v3_checkpoint_adapter as adapter
from tensorflow.python.tpu import tpu_embedding_v3_utils as v3

v1, embedding = tf.compat.v1, tf.tpu.experimental.embedding
VALUE = "/.ATTRIBUTES/VARIABLE_VALUE"
# Each optimizer, with the Load ops' name for each of TensorFlow's slots.
V1_OPTIMIZERS = {
    "adagrad": (lambda: v1.train.AdagradOptimizer(0.1), {"accumulator": "accumulators"}),
    "adam": (lambda: v1.train.AdamOptimizer(0.1), {"m": "momenta", "v": "velocities"}),
    "momentum": (lambda: v1.train.MomentumOptimizer(0.1, 0.9), {"momentum": "momenta"}),
    "ftrl": (lambda: v1.train.FtrlOptimizer(0.1), {"accum": "accumulators", "linear": "linears"}),
    "adadelta": (v1.train.AdadeltaOptimizer, {"accum": "accumulators", "accum_update": "updates"}),
    "rmsprop": (lambda: v1.train.RMSPropOptimizer(0.1), {"rms": "ms", "momentum": "mom"}),
    "centered_rmsprop": (
        lambda: v1.train.RMSPropOptimizer(0.1, centered=True),
        {"rms": "ms", "momentum": "mom", "mg": "mg"},
    ),
}
V2_OPTIMIZERS = {
    "sgd": embedding.SGD,
    "adagrad": embedding.Adagrad,
    "adagrad_momentum": embedding.AdagradMomentum,
    "adam": embedding.Adam,
    "ftrl": embedding.FTRL,
}
random = np.random.default_rng(0)


def noise(shape):
    return random.uniform(0.1, 1, shape).astype(np.float32)


def other_values():
    return {
        "kernel": noise((5, 3)),
        "filters": noise((2, 3, 4)).astype(np.float16),
        "words": np.array([b"", b"a", b"b" * 300], object),
        "flag": np.array(True),
        "nothing": np.zeros((0, 4), np.float32),
    }


def blank(values):
    return np.full_like(values, b"?" if values.dtype == object else 0)


def others_as_arrays(values):
    arrays = {f"other/{name}": np.asarray(value) for name, value in values.items()}
    return {key: item.astype("S") if item.dtype == object else item for key, item in arrays.items()}


def run_v1(path, tables, shards, strategy, save, step=7):
    """A graph with partitioned tables, read by id through TensorFlow's own lookup."""
    with tf.Graph().as_default(), v1.Session() as session:
        counter, parts = v1.train.get_or_create_global_step(), {}
        for name, (rows, dim, kind) in tables.items():
            partitioner = v1.fixed_size_partitioner(min(shards, rows))
            table = list(v1.get_variable(name, (rows, dim), partitioner=partitioner))
            make, slots = V1_OPTIMIZERS[kind]
            optimizer = make()
            optimizer.apply_gradients([(tf.ones_like(part), part) for part in table])
            parts[f"{name}/parameters"] = table
            for own, slot in slots.items():
                parts[f"{name}/{slot}"] = [optimizer.get_slot(part, own) for part in table]
        others = {
            name: v1.Variable(value if save else blank(value), name=name)
            for name, value in other_values().items()
        }
        saver = v1.train.Saver()
        if save:
            session.run(v1.global_variables_initializer())
            fills = [part.assign(noise(part.shape)) for some in parts.values() for part in some]
            session.run([*fills, counter.assign(step)])
            saver.save(session, f"{path}/model.ckpt", step, write_meta_graph=False)
        else:
            saver.restore(session, tf.train.latest_checkpoint(path) or path)
        rows = {
            key: v1.nn.embedding_lookup(some, tf.range(sum(p.shape[0] for p in some)), strategy)
            for key, some in parts.items()
        }
        return session.run(rows) | others_as_arrays(session.run({**others, "step": counter}))


def run_mixed(path, shards, save):
    """A partitioned table, a table that is not, and a dense layer with a partitioned kernel."""
    with tf.Graph().as_default(), v1.Session() as session:
        ads = v1.get_variable("ads", (13, 2), partitioner=v1.fixed_size_partitioner(shards))
        day = v1.get_variable("day/embeddings", (7, 2))
        kernel = v1.get_variable("top/kernel", (9, 2), partitioner=v1.fixed_size_partitioner(2))
        if save:
            session.run(v1.global_variables_initializer())
            v1.train.Saver(sharded=True).save(session, f"./{path}")
        else:
            v1.train.Saver().restore(session, tf.train.latest_checkpoint(path) or path)
        rows = v1.nn.embedding_lookup(ads, tf.range(13), "mod")
        held = {"ads/parameters": rows, "day/embeddings/parameters": day}
        return session.run(held | {"other/kernel": tf.convert_to_tensor(kernel)})


def restore_by_key(path, keys):
    reader = tf.train.load_checkpoint(path)
    assert sorted(reader.get_variable_to_shape_map()) == sorted(keys.values())
    return {name: reader.get_tensor(key) for name, key in keys.items()}


def serving_layer(tables):
    configs = {
        name: embedding.TableConfig(rows, dim, optimizer=V2_OPTIMIZERS[kind](), name=name)
        for name, (rows, dim, kind) in tables.items()
    }
    features = [embedding.FeatureConfig(table) for table in configs.values()]
    return embedding.TPUEmbeddingForServing(features, embedding.SGD())


def slots_of(kind):
    return V2_OPTIMIZERS[kind]()._slot_names()


def track(parent, name, values, slices):
    parts = [tf.Variable(part) for part in np.array_split(values, min(slices, len(values)))]
    parent._track_trackable(ShardedVariable(parts), name)


def dense_model(save):
    model = tf.Module()
    for name, value in other_values().items():
        setattr(model, name, tf.Variable(value if save else blank(value)))
    return model


def dense_arrays(model):
    return others_as_arrays({name: getattr(model, name).numpy() for name in other_values()})


def save_v2(path, tables, shards):
    """Sliced as TPUEmbedding slices its tables, which needs no TPU."""
    layer, model, held = tf.Module(), dense_model(True), {}
    for name, (rows, dim, kind) in tables.items():
        for array in ("parameters", *slots_of(kind)):
            held[f"{name}/{array}"] = values = noise((rows, dim))
            track(layer, name if array == "parameters" else f"{name}/{array}", values, shards)
    checkpoint = tf.train.Checkpoint(embedding=layer, model=model)
    tf.train.CheckpointManager(checkpoint, path, 2).save()
    return held | dense_arrays(model)


def run_serving(path, tables, save=None):
    """TensorFlow's own layer for CPUs, which restores v2 and v3 checkpoints."""
    layer, model = serving_layer(tables), dense_model(save)
    checkpoint = tf.train.Checkpoint(embedding=layer, model=model)
    if not save:
        status = checkpoint.restore(tf.train.latest_checkpoint(path) or path).expect_partial()
    layer.build()
    held = {
        f"{name}/{array}": variable
        for name, arrays in layer._variables.items()
        for array, variable in arrays.items()
    }
    if save:
        for variable in held.values():
            variable.assign(noise(variable.shape))
        tf.saved_model.save(checkpoint, path)
    else:
        status.assert_nontrivial_match()
    return {key: variable.numpy() for key, variable in held.items()} | dense_arrays(model)


def stack_layouts(tables, chips, cores_per_chip):
    stacker = _pywrap_sparse_core_layout.SparseCoreLayoutStacker(chips, False, cores_per_chip)
    for name, (rows, dim, kind) in sorted(tables.items()):
        stacker.AddTable(name, rows, dim, kind, 0, 0)
    return stacker.GetLayouts()


def by_stack(layouts):
    stacks = {}
    for layout in sorted(layouts.tables, key=lambda item: item.sparse_core_shard_row_offset):
        stacks.setdefault(layout.stacked_table_name, []).append(layout)
    return stacks


def save_v3(path, tables, chips, cores_per_chip):
    """Put together by TensorFlow's stacker and resharder."""
    layouts = stack_layouts(tables, chips, cores_per_chip)
    layer, model, held = tf.Module(), dense_model(True), {}
    for stack, members in by_stack(layouts).items():
        rows = members[0].total_rows_per_sparse_core_shard * members[0].num_sparse_cores
        width = members[0].unsharded_padded_shape[1]
        for array in ("parameters", *slots_of(tables[members[0].table_name][2])):
            values = {f"{m.table_name}/{array}": noise(m.unsharded_shape) for m in members}
            whole = f"{rows} {width} 0,{rows}:0,{width}"
            stacked = adapter._shard_from_cpu_to_sc(list(values.values()), whole, members).numpy()
            track(layer, stack if array == "parameters" else f"{stack}/{array}", stacked, chips)
            held |= values
    record = v3.SparseCoreLayoutsTrackable(tf.constant(layouts.SerializeToString()))
    layer._track_trackable(record, v3.SPARSECORE_LAYOUTS_CHECKPOINT_KEY)
    tf.train.Checkpoint(embedding=layer, model=model).write(path)
    return held | dense_arrays(model)


def restore_v3(path, tables, chips, cores_per_chip):
    """The layouts must be the stacker's. The CPU layer drops slots, so they are unstacked here."""
    reader = tf.train.load_checkpoint(path)
    text = reader.get_tensor(f"embedding/{v3.SPARSECORE_LAYOUTS_CHECKPOINT_KEY}{VALUE}")
    stacks = by_stack(sparse_core_layout_pb2.SparseCoreTableLayouts.FromString(text))
    wanted = by_stack(stack_layouts(tables, chips, cores_per_chip))
    assert stacks == wanted, (stacks, wanted)
    held = run_serving(path, tables)
    for stack, members in stacks.items():
        for slot in slots_of(tables[members[0].table_name][2]):
            stacked = tf.constant(reader.get_tensor(f"embedding/{stack}.S{slot}{VALUE}"))
            parts = adapter._unshard_from_sc_to_cpu(stacked, members)
            held |= {f"{m.table_name}/{slot}": part for m, part in zip(members, parts, strict=True)}
    return held


# Each optimizer, with embtool's name for each of its lists of slots.
KERAS_OPTIMIZERS = {
    "adagrad": (keras.optimizers.Adagrad, {"_accumulators": "accumulators"}),
    "adam": (keras.optimizers.Adam, {"_momentums": "momenta", "_velocities": "velocities"}),
    "centered_rmsprop": (
        lambda: keras.optimizers.RMSprop(momentum=0.9, centered=True),
        {"_velocities": "ms", "_momentums": "mom", "_average_gradients": "mg"},
    ),
    "lion": (keras.optimizers.Lion, {"_momentums": "momentum"}),
}
# Those whose slots an object checkpoint saves under `.OPTIMIZER_SLOT`.
SLOT_OPTIMIZERS = {
    **V1_OPTIMIZERS,
    "keras_adam": (adam.Adam, {"m": "momenta", "v": "velocities"}),
    "keras_adamax": (adamax.Adamax, {"m": "m", "v": "v"}),
    "keras_sgd": (lambda: gradient_descent.SGD(0.1, 0.9), {"momentum": "momentum"}),
}


def save_or_restore(checkpoint, path, held, save):
    if save:
        for key, variable in held.items():
            variable.assign(7 if key == "other/step" else noise(variable.shape))
        tf.train.CheckpointManager(checkpoint, path, 2).save()
    else:
        checkpoint.restore(tf.train.latest_checkpoint(path)).assert_consumed()
    return {key: variable.numpy() for key, variable in held.items()}


def run_keras(path, rows, kind, save, beside=False):
    """Two Embedding layers and a kernel, which have one shape if `rows` is [6, 6]."""
    ids = keras.Input((1,), dtype="int32")
    layers = [keras.layers.Embedding(count, 3) for count in rows]
    joined, top = keras.layers.concatenate([layer(ids) for layer in layers]), keras.layers.Dense(3)
    model = keras.Model(ids, top(joined))
    make, slots = KERAS_OPTIMIZERS[kind]
    model.compile(optimizer := make(), "mse")
    optimizer.build(model.trainable_variables)
    held = {"other/kernel": top.kernel, "other/step": optimizer.iterations}
    for name, weight in (("user", layers[0].embeddings), ("item", layers[1].embeddings)):
        held[f"{name}/parameters"], index = weight, optimizer._get_variable_index(weight)
        held |= {f"{name}/{slot}": getattr(optimizer, own)[index] for own, slot in slots.items()}
    index = optimizer._get_variable_index(top.kernel)
    held |= {f"other/{slot}": getattr(optimizer, own)[index] for own, slot in slots.items()}
    objects = {"optimizer": optimizer} if beside else {}
    return save_or_restore(tf.train.Checkpoint(model=model, **objects), path, held, save)


def run_slots(path, rows, kind, save):
    make, slots = SLOT_OPTIMIZERS[kind]
    optimizer, kernel = make(), tf.Variable(noise((6, 3)))
    tables = {"user": tf.Variable(noise((rows[0], 3))), "item": tf.Variable(noise((rows[1], 3)))}
    optimizer.apply_gradients([(weight * 1, weight) for weight in (*tables.values(), kernel)])
    held, objects = {"other/kernel": kernel}, {}
    for name, table in tables.items():
        held[f"{name}/parameters"], objects[name] = table, tf.train.Checkpoint(embeddings=table)
        held |= {f"{name}/{slot}": optimizer.get_slot(table, own) for own, slot in slots.items()}
    if kind.startswith("keras"):
        held["other/step"] = optimizer.iterations
    checkpoint = tf.train.Checkpoint(trainer=optimizer, kernel=kernel, **objects)
    return save_or_restore(checkpoint, path, held, save)


if __name__ == "__main__":
    with open(sys.argv[1]) as file:
        for out, (function, options) in json.load(file).items():
            np.savez(out, **globals()[function](**options))
