"""The table set: the only code that knows its on-disk format, which docs/format.md describes."""
