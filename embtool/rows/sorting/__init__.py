"""Sorting and joining ids and keys in scratch, in bounded memory."""
