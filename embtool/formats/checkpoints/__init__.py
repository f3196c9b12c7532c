"""Trainers' checkpoints."""
