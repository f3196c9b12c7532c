"""One module for each command, named after it, with a function `command`. A package is a group.

The function's docstring is the help. A paragraph of it that starts with `embtool` is an example.
"""
