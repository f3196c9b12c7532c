"""Shard files: for each shard, the operands of the `LoadTPUEmbedding...Parameters` ops."""

from embtool.formats.interface import Format
from embtool.formats.shards.shard_files.reader import read_files, recognises
from embtool.formats.shards.shard_files.writer import ShardWriter

FORMAT = Format(
    "shards",
    recognises,
    lambda path, hints: read_files([path], hints),
    ShardWriter,
    specificity=2,
    read_together=read_files,
    has_layout=True,
)
