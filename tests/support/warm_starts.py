"""The model of `store --like`."""

import numpy as np


def filled(fresh, given):
    """A template's arrays, with the `given` ones as their first rows. Scalars are replaced."""
    assert given.keys() <= fresh.keys()
    arrays = {name: own.copy() for name, own in fresh.items()}
    for name, values in given.items():
        arrays[name][slice(len(values)) if np.ndim(values) else ()] = values
    return arrays
