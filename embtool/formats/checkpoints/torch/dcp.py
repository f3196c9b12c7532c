"""The format of `torch.distributed.checkpoint`."""

import re
from dataclasses import replace

from embtool.containers.detect import Container
from embtool.containers.kinds import Kind
from embtool.engine.sink import Sink
from embtool.engine.source import Source
from embtool.errors import BadInput
from embtool.formats.checkpoints import torch
from embtool.formats.checkpoints.torch import distributed, reader, saving, writer
from embtool.formats.checkpoints.torch.origin import DCP
from embtool.formats.interface import Destination, Hints
from embtool.storage.location import Location

_DATA_SUFFIX = ".distcp"
_HUGGING_FACE = re.compile(r"shard-[0-9]{5}-model-[0-9]{5}-of-[0-9]{5}\.safetensors")


def _hugging_face_files(container: Container) -> list[Location]:
    return [part for part in container.parts if _HUGGING_FACE.fullmatch(part.name)]


def _is_one_file(container: Container) -> bool:
    name = container.location.name
    is_own = name.endswith(_DATA_SUFFIX) or _HUGGING_FACE.fullmatch(name) is not None
    is_metadata = name.endswith(distributed.METADATA) and container.kind is Kind.PICKLE
    return bool(container.head) and (is_own or is_metadata)


def _claims(container: Container) -> bool:
    names = container.names
    if "model" in names and (container.location / "model" / distributed.METADATA).is_file():
        return True
    has_data = any(name.endswith(_DATA_SUFFIX) for name in names)
    return has_data or _is_one_file(container) or bool(_hugging_face_files(container))


def _read(container: Container, hints: Hints) -> Source:
    if _is_one_file(container):
        raise BadInput(
            f"{container.name} is one file of a PyTorch distributed checkpoint, and may hold only "
            f"some rows of a table. Give its directory: {container.location.parent}."
        )
    if paths := _hugging_face_files(container):
        checkpoint = distributed.open_hugging_face(paths, container.name)
    else:
        checkpoint = distributed.open_folder(container.location)
    return reader.read(checkpoint, DCP, container, hints)


def _write(source: Source, destination: Destination) -> Sink:
    return saving.save_distributed(writer.checkpoint_for(source, FORMAT, destination), destination)


FORMAT = replace(
    torch.FORMAT, name=DCP, kinds=set(Kind), read=_read, write=_write, suffixes=(), claims=_claims
)
