"""`store --like`: a trainer's own checkpoint, with the rows of another source in it."""
