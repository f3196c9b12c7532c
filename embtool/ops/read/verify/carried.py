"""Checking the values of a checkpoint's carried arrays."""

from collections.abc import Mapping

import numpy as np
import xxhash

from embtool.engine.group import Group
from embtool.engine.source import CarriedArray
from embtool.errors import Problem
from embtool.tables.dtypes import is_float, raw_bytes
from embtool.units import counted


def check_arrays(
    arrays: Mapping[str, CarriedArray], group: Group, file: str
) -> tuple[list[Problem], dict[str, str]]:
    """The problems of the arrays that hold numbers, and a fingerprint of each."""
    keys = [key for key, array in arrays.items() if array.values]
    own = {keys[index]: _scan(arrays[keys[index]]) for index in group.share(len(keys))}
    found = {key: result for part in group.collect(own) for key, result in part.items()}
    problems = [
        Problem(
            "unhealthy",
            f"carried array {key!r}: NaN or infinity in {counted(count, 'value')}.",
            file,
            array=key,
        )
        for key, (_, count) in found.items()
        if count
    ]
    return problems, {key: fingerprint for key, (fingerprint, _) in found.items()}


def _scan(array: CarriedArray) -> tuple[str, int]:
    """A hash of the array, and how many of its values are not finite."""
    digest, not_finite = xxhash.xxh3_128(f"{array.dtype}/{list(array.shape)}".encode()), 0
    for chunk in array.values().chunks() if array.values and all(array.shape) else ():
        digest.update(raw_bytes(chunk))
        if is_float(chunk.dtype):
            not_finite += chunk.size - int(np.count_nonzero(np.isfinite(chunk)))
    return digest.hexdigest(), not_finite
