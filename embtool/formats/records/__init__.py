"""Formats with a record for each row."""
