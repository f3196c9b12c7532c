"""Optimizer rules, and the JAX step around them. Only `step` and `devices` import JAX."""
