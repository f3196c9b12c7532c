"""Readers of rows, whatever holds them."""
