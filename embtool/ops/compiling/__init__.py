"""Asking the real TPU compiler, which needs no TPU, about a model's training step."""
