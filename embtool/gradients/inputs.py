"""Opening gradients, whatever holds them. A file's form is told by its content."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import xxhash
from numpy.typing import ArrayLike

from embtool.containers.arrays import arrays_in_memory
from embtool.containers.detect import Container, check_exists, open_container
from embtool.containers.kinds import RECORDS, Kind
from embtool.containers.options import RecordOptions
from embtool.containers.part_names import glob_for
from embtool.engine.group import ALONE
from embtool.errors import log
from embtool.gradients.arrays import array_steps
from embtool.gradients.steps import GradientTargets, InputStep, Step
from embtool.storage.inputs import locate
from embtool.storage.location import Location
from embtool.tables.dtypes import is_number, raw_bytes

Gradients = str | os.PathLike[str] | Mapping[str, ArrayLike]


def read_inputs(
    inputs: Iterable[Gradients],
    targets: GradientTargets,
    options: RecordOptions,
    note_inputs: Callable[[Iterable[Location]], None],
) -> Iterator[Iterator[InputStep]]:
    """The steps of each file, or of each mapping with a file's keys, in the order given.

    note_inputs: is told of the pinned files that are read.
    """
    if isinstance(inputs, Sequence):
        _check_files([locate(item) for item in inputs if not isinstance(item, Mapping)])

    def steps_of(number: int, item: Gradients) -> Iterator[InputStep]:
        if isinstance(item, Mapping):
            where = f"gradients {number}"
            fingerprint = _digest(item) if targets.group.size > 1 else where
            steps = array_steps(arrays_in_memory(item, where), where, targets, closes=True)
            yield from (InputStep(step, fingerprint) for step in steps)
        elif targets.group.is_chief or not locate(item).is_stream():
            with open_container(item, options) as container:
                note_inputs(container.inputs)
                yield from _file_steps(container, targets)

    return itertools.starmap(steps_of, enumerate(inputs, 1))


def _check_files(files: Sequence[Location]) -> None:
    for file in files:
        check_exists(file)
    if glob := glob_for(files):
        log.warning(
            f"the files {glob} are applied one after another, each as its own steps. "
            "If they are parts of one step, quote the glob"
        )


def _file_steps(container: Container, targets: GradientTargets) -> Iterator[InputStep]:
    """Every worker reads its share of a file of arrays. The chief alone reads anything else."""
    info = container.location.stat()
    if container.has_arrays and info and not container.location.is_stream():
        fingerprint = f"{info.size} {info.modified}"
        yield from (InputStep(step, fingerprint) for step in _array_steps(container, targets))
    elif targets.group.is_chief:
        read = _array_steps if container.has_arrays else _record_steps
        yield from map(InputStep, read(container, replace(targets, group=ALONE)))


def _array_steps(container: Container, targets: GradientTargets) -> Iterator[Step]:
    arrays = container.arrays()
    if container.kind is Kind.NPY:  # A lone array is a dense gradient.
        arrays = {"grads": next(iter(arrays.values()))}
    is_copy = container.file() != container.location
    return array_steps(arrays, container.name, targets, closes=is_copy)


def _record_steps(container: Container, targets: GradientTargets) -> Iterator[Step]:
    from embtool.gradients.records import EXPECTED, steps_of_parts

    if container.content not in RECORDS:
        raise container.refusal("gradients: arrays, CSV, JSON Lines, Parquet or Arrow")
    records = container.records(EXPECTED)
    # Arrow streams that follow one another are as many files, and so at least as many steps.
    parts = records.each() if container.kind is Kind.ARROW_STREAM else [records]
    yield from steps_of_parts(parts, targets)


def _digest(arrays: Mapping[str, ArrayLike]) -> str:
    digest = xxhash.xxh3_64()
    for key, item in arrays.items():
        values = np.ascontiguousarray(item)
        digest.update(repr((key, values.shape, values.dtype)).encode())
        if is_number(values.dtype):  # Any other is refused when it is read.
            digest.update(raw_bytes(values))
    return digest.hexdigest()
