"""Tables that were trained in hash maps."""
