"""Optimizer rules, and the step around them. `step`, `working_set` and `devices` import JAX."""
