"""`lookup`, with the forms of its ids and results."""
