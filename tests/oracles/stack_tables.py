"""Stack the tables of IN.npz with jax-tpu-embedding, for each `devices,cores,batch` given.

Usage: stack_tables.py IN.npz OUT.npz CASE...   Writes `<case>/<stack>`, padded with zeros.
"""

import sys

import jax
import numpy as np
from jax_tpu_embedding.sparsecore.lib.nn import embedding, embedding_spec, table_stacking

source, out, *cases = sys.argv[1:]
tables = {key.partition("/")[0]: values for key, values in np.load(source).items()}
stacks = {}
for case in cases:
    devices, cores, batch = map(int, case.split(","))
    features = [
        embedding_spec.FeatureSpec(
            name=f"{name}_ids",
            input_shape=(batch, 1),
            output_shape=(batch, values.shape[1]),
            table_spec=embedding_spec.TableSpec(
                name=name,
                vocabulary_size=len(values),
                embedding_dim=values.shape[1],
                optimizer=embedding_spec.SGDOptimizerSpec(),
                initializer=jax.nn.initializers.zeros,
                combiner="sum",
            ),
        )
        for name, values in tables.items()
    ]
    embedding.auto_stack_tables(features, devices, cores)
    specs = embedding.get_table_specs(features)
    sharded = table_stacking.stack_and_shard_tables(specs, tables, devices * cores, 0.0)
    stacks |= {f"{case}/{name}": x.reshape(-1, x.shape[-1]) for name, x in sharded.items()}
np.savez(out, **stacks)
