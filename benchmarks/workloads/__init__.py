"""One module for each workload, with `run(scratch)`, which yields its results."""
