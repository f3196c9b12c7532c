"""Formats that are named arrays in one file."""
