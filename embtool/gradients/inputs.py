"""Opening gradients, whatever holds them."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from embtool.formats.arrays import array_in_memory
from embtool.formats.catalog import open_arrays
from embtool.gradients.arrays import array_steps
from embtool.gradients.steps import Addressees, Step
from embtool.storage.files import spooled
from embtool.storage.inputs import is_stream, open_input

Gradients = str | os.PathLike[str] | Mapping[str, ArrayLike]


def read_steps(inputs: Iterable[Gradients], to: Addressees) -> Iterator[Step]:
    """The steps of each file, or of each mapping with a file's keys, in the order given."""
    for number, item in enumerate(inputs, 1):
        if isinstance(item, Mapping):
            arrays = {key: array_in_memory(np.asarray(values)) for key, values in item.items()}
            yield from array_steps(arrays, f"gradients {number}", to)
        elif is_stream(path := Path(item)):
            with open_input(path) as stream, spooled(stream.buffered()) as copy:
                yield from array_steps(open_arrays(copy), stream.name, to)
        else:
            arrays = dict(open_arrays(path))
            if list(arrays) == [path.stem]:  # A lone .npy array is a dense gradient.
                arrays = {"grads": arrays[path.stem]}
            yield from array_steps(arrays, str(path), to)
