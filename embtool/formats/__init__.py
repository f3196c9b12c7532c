"""Outside formats. Each public module here that defines `FORMAT` is one: see `interface`."""
