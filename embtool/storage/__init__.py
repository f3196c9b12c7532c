"""Bytes on disk: file-system changes, open files, HDF5 and text. Nothing here knows of tables."""
