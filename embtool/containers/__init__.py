"""A file as named arrays or as record batches. Nothing here knows of tables."""
