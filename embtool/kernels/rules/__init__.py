"""One module for each optimizer, named after it. Each defines `RULE`."""
