"""Save random Adam tables for v5p-16 with jax-tpu-embedding and Orbax: OUT DIM ROWS...

All tables share one stack, and are saved from one device, so each array is one zstd chunk.
"""

import sys

import jax
import numpy as np
import orbax.checkpoint as ocp
from jax_tpu_embedding.sparsecore.lib.flax.nnx import checkpoint_utils
from jax_tpu_embedding.sparsecore.lib.nn import embedding
from jax_tpu_embedding.sparsecore.lib.nn import embedding_spec as specs

DEVICES, CORES, BATCH = 8, 4, 4096


def feature(name, rows, dim):
    table = specs.TableSpec(
        name=name,
        vocabulary_size=rows,
        embedding_dim=dim,
        initializer=jax.nn.initializers.zeros,
        optimizer=specs.AdamOptimizerSpec(0.01),
        combiner="sum",
    )
    return specs.FeatureSpec(
        name=name, table_spec=table, input_shape=(BATCH, 1), output_shape=(BATCH, dim)
    )


def main(out, dim, rows):
    features = [feature(f"t{number}", count, dim) for number, count in enumerate(rows)]
    embedding.auto_stack_tables(features, DEVICES, CORES)
    stack, rng = features[0].table_spec.stacked_table_spec, np.random.default_rng(0)
    shape = stack.stack_vocab_size, stack.stack_embedding_dim
    table, momentum, velocity = (
        jax.device_put(rng.standard_normal(shape, np.float32)) for _ in range(3)
    )
    variables = embedding.EmbeddingVariables(
        table, specs.AdamSlotVariables(momentum, abs(velocity))
    )
    del velocity
    model = {"embedding_layer": {"embedding_table": {"value": {stack.stack_name: variables}}}}
    items = ocp.args.Composite(
        model=ocp.args.StandardSave(model),
        optimizer=ocp.args.StandardSave({"step": {"value": jax.numpy.uint32(1)}}),
        embedding_spec=ocp.args.ProtoSave(
            embedding.create_proto_from_feature_specs(features, DEVICES, CORES)
        ),
    )
    options = ocp.CheckpointManagerOptions()
    with checkpoint_utils.create_checkpoint_manager(cp_path=out, cp_options=options) as manager:
        manager.save(1, args=items)


main(sys.argv[1], int(sys.argv[2]), map(int, sys.argv[3:]))
