"""Shard files: for each shard, the operands of the `LoadTPUEmbedding...Parameters` ops."""

from embtool.containers.kinds import Kind
from embtool.formats.interface import Format
from embtool.formats.shards.shard_files.reader import read_files, recognises
from embtool.formats.shards.shard_files.writer import ShardWriter

FORMAT = Format(
    "shards",
    {Kind.HDF5, Kind.FOLDER},
    lambda container, hints: read_files([container.file()], hints),
    ShardWriter,
    claims=lambda container: recognises(container.file()),
    specificity=2,
    read_together=read_files,
    has_layout=True,
)
