"""Tables as arrays on a JAX mesh."""
