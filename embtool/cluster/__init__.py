"""Several processes as one `Group`, over `jax.distributed`, and the roles that they play."""
