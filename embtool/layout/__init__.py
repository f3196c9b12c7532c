"""Where each row lives on a slice: topologies, shards and stacks. Pure and frozen."""
