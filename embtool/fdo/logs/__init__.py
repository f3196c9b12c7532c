"""Reading logs of ids as batches of samples."""
