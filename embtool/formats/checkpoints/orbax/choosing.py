"""Choosing between the spec that a checkpoint saved and what `--spec` says."""

from collections.abc import Mapping
from dataclasses import dataclass

from embtool.containers.text import parse_json, whole_text
from embtool.errors import BadInput, listed, log
from embtool.formats.checkpoints.orbax.checkpoint import Checkpoint
from embtool.formats.checkpoints.orbax.described import Described, describe, needs_spec
from embtool.formats.checkpoints.orbax.plain import keras_config
from embtool.formats.checkpoints.orbax.spec import (
    SPEC_FILE,
    Spec,
    mismatch,
    parse_spec,
    read_spec,
    spec_paths,
)
from embtool.formats.checkpoints.orbax.stacks import Variables, shapes_of
from embtool.formats.checkpoints.tables_file import TablesFile
from embtool.layout.target import SourceLayout
from embtool.storage.inputs import Input, open_input
from embtool.storage.location import Location


@dataclass(frozen=True)
class Specs:
    """All that describes a checkpoint's stacks. `own` has its readable specs, by their paths."""

    checkpoint: Checkpoint
    own: Mapping[str, Spec]
    given: Spec | TablesFile | None
    path: str | None

    @property
    def _specs(self) -> list[Spec]:
        return [self.given] if isinstance(self.given, Spec) else list(self.own.values())

    @property
    def stack_names(self) -> set[str]:
        return {stack.name for spec in self._specs for stack in spec.stacks}

    @property
    def table_names(self) -> set[str]:
        names = {member.name for spec in self._specs for member in spec.members}
        return names.union(self.given.tables) if isinstance(self.given, TablesFile) else names

    def choose(
        self, found: Mapping[str, Variables], said: SourceLayout | None
    ) -> tuple[Spec, Described | None]:
        """The spec to read by, and its description if it was made from a tables file."""
        checkpoint, given = self.checkpoint, self.given
        fitting = [spec for spec in self.own.values() if not mismatch(spec, shapes_of(found))]
        if isinstance(given, Spec):
            faults = [_contradiction(spec, given) for spec in fitting]
            if not (faults and all(faults)):
                return given, None
            if len(fitting) > 1:
                raise BadInput(
                    f"--spec is none of the specs that {checkpoint.where} has: {listed(self.own)}."
                )
            log.warning(f"{checkpoint.where} has a spec, which holds over --spec: {faults[0]}")
            return fitting[0], None
        if len(self.own) > 1:
            raise BadInput(
                f"{checkpoint.where} has several specs: {listed(self.own)}. Pick with --spec."
            )
        if given and fitting:
            log.warning(f"{checkpoint.where} has a spec, which holds over {given.where}")
        if fitting or (self.own and not given):
            return next(iter(self.own.values())), None
        is_keras = any(variables.keras_prefix for variables in found.values())
        if not given and is_keras and (config := keras_config(checkpoint)):
            given = TablesFile.of(config, f"{checkpoint.where}/model_config")
        if not given:
            raise needs_spec(checkpoint, found)
        described = describe(checkpoint, found, given, said)
        return described.spec, described


def find_specs(checkpoint: Checkpoint, location: Location | None) -> Specs:
    paths, own = spec_paths(checkpoint.files), {}
    for path in paths:
        try:
            stream = Input(checkpoint.files[path].stream(), f"{checkpoint.where}/{path}")
            own[path] = read_spec(stream)
        except BadInput:
            if location is None:  # Otherwise, `--spec` stands in for the damaged one.
                raise
    given = None if location is None else _read_given(location)
    return Specs(checkpoint, own, given, paths[0] if len(paths) == 1 else None)


def _read_given(location: Location) -> Spec | TablesFile:
    with open_input(location / SPEC_FILE if location.is_folder() else location) as stream:
        text = whole_text(stream)
    if location.name.endswith(".json") or text.lstrip().startswith(("{", "[")):
        return TablesFile.of(parse_json(text, stream.name), stream.name)
    return parse_spec(text, stream.name)


def _contradiction(own: Spec, given: Spec) -> str | None:
    """How `own` places a table's rows, if `given` places them otherwise."""
    theirs = _places(given)
    return next((place for name, place in _places(own).items() if theirs.get(name) != place), None)


def _places(spec: Spec) -> dict[str, str]:
    return {
        member.name: f"table {member.name!r} is {member.rows} x {member.dim} and starts at row "
        f"{member.offset} of shard {member.rotation % stack.shards} of {stack.shards} "
        f"in stack {stack.name!r}"
        for stack in spec.stacks
        for member in stack.members
    }
