"""Formats with a file for each shard."""
