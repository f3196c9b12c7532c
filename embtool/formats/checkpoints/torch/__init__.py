"""PyTorch's checkpoints, read and written without PyTorch. This format is `torch.save`'s."""

from embtool.containers.detect import Container, open_container
from embtool.containers.kinds import Kind
from embtool.engine.sink import Sink
from embtool.engine.source import Source
from embtool.errors import log
from embtool.formats.checkpoints.torch import collision, files, origin, reader, saving, writer
from embtool.formats.interface import Destination, Format, Hints
from embtool.layout.layout import Layout
from embtool.layout.target import Target
from embtool.storage.location import Location

_SUFFIXES = (".pt", ".pth")


def _claims(container: Container) -> bool:
    if container.kind is Kind.ZIP:  # Its pickle is not the first member, as after zipping it anew.
        return any(name.partition("/")[2] == files.PICKLE for name in container.members)
    return container.kind is Kind.TORCH or bool(container.parts and _files_in(container))


def _files_in(container: Container) -> list[Location]:
    """Other files are left out. They are not pinned, since one may be a log that still grows."""
    named = [it for it in container.parts if it.name.endswith((*_SUFFIXES, ".bin", ".ckpt"))]
    return [part for part in named if part.is_file() and _is_torch(part)]


def _is_torch(path: Location) -> bool:
    with open_container(path) as container:
        return container.kind is Kind.TORCH


def _read(container: Container, hints: Hints) -> Source:
    paths = _files_in(container) or [container.file()]
    return reader.read(files.open_files(paths, container.name), origin.TORCH, container, hints)


def _write(source: Source, destination: Destination) -> Sink:
    return saving.save_file(writer.checkpoint_for(source, FORMAT, destination), destination)


def _fit_layout(source: Source, layout: Layout, target: Target) -> Layout:
    if target:
        log.warning(
            "PyTorch holds rows in id order, and loads them on any number of ranks, so the layout "
            "does not apply"
        )
    return Layout()


FORMAT = Format(
    origin.TORCH,
    {Kind.TORCH, Kind.ZIP, Kind.FOLDER, Kind.GLOB},
    _read,
    _write,
    _SUFFIXES,
    claims=_claims,
    fit_layout=_fit_layout,
    carried=origin.carried,
    with_carried=origin.with_carried,
    keys_of=origin.keys_of,
    carries_keys=collision.carries_keys,
    also_carries=origin.FORMAT_NAMES,
    has_layout=True,
)
