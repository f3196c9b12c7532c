"""Tables that were trained in hash maps. The format is the loose files of Recommenders Addons."""

from embtool.containers.detect import Container
from embtool.containers.kinds import Kind
from embtool.engine.source import Source
from embtool.formats.interface import Format, Hints


def _claims(container: Container) -> bool:
    return any("_mht_" in name and name.endswith("-keys") for name in container.names)


def _read(container: Container, hints: Hints) -> Source:
    from embtool.formats.checkpoints.hashed.files import read

    return read(container, hints)


FORMAT = Format("tfra", {Kind.FOLDER}, _read, claims=_claims, has_keys=True)
