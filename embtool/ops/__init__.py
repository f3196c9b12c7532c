"""The operations: everything that a command does, a caller can do."""
