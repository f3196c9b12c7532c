"""Counting what each batch asks of each SparseCore."""
