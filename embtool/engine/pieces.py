"""A block of a transfer: its buffer, reading it, and writing it just once."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from embtool.engine.plan import Transfer
from embtool.layout.placement import Block
from embtool.storage.journal import Journal
from embtool.units import round_up

Piece = tuple[Transfer, Block]
_BUFFER_ALIGNMENT = 64
_MOST_PIECES = 256


def read_block(
    transfer: Transfer, block: Block, buffer: np.ndarray | None = None
) -> list[np.ndarray]:
    """The block's rows from each reader, in `buffer` if there is one."""
    values = carve(_new_buffer(transfer, block) if buffer is None else buffer, transfer, block)
    if (run := block.id_range) is not None:
        for reader, out in zip(transfer.readers, values, strict=True):
            reader.read(run.start, out)
    else:
        ids = block.ids()
        for reader, out in zip(transfer.readers, values, strict=True):
            reader.gather(ids, out)
    return values


def buffer_bytes(transfer: Transfer, block: Block) -> int:
    rows = len(block)
    return sum(
        round_up(rows * item.row_type.nbytes, _BUFFER_ALIGNMENT) for item in transfer.readers
    )


def _new_buffer(transfer: Transfer, block: Block) -> np.ndarray:
    return np.empty(buffer_bytes(transfer, block), np.uint8)


def carve(buffer: np.ndarray, transfer: Transfer, block: Block) -> list[np.ndarray]:
    values, start, rows = [], 0, len(block)
    for reader in transfer.readers:
        size = rows * reader.row_type.nbytes
        flat = buffer[start : start + size].view(reader.row_type.dtype)
        values.append(flat.reshape(rows, *reader.row_type.shape))
        start += round_up(size, _BUFFER_ALIGNMENT)
    return values


def bundled(pieces: Iterable[Piece], most_bytes: int) -> Iterator[list[Piece]]:
    bundle: list[Piece] = []
    size = 0
    for piece in pieces:
        piece_size = buffer_bytes(*piece)
        if bundle and (size + piece_size > most_bytes or len(bundle) == _MOST_PIECES):
            yield bundle
            bundle, size = [], 0
        bundle.append(piece)
        size += piece_size
    if bundle:
        yield bundle


class Ledger:
    """Writes blocks, keeping the journal if there is one."""

    def __init__(self, transfers: Sequence[Transfer], journal: Journal | None) -> None:
        self._numbers = {id(transfer): number for number, transfer in enumerate(transfers)}
        self.journal = journal

    def _name(self, transfer: Transfer, block: Block) -> str:
        return f"{self._numbers[id(transfer)]} {block.shards} {block.rows}"

    def is_written(self, transfer: Transfer, block: Block) -> bool:
        return self.journal is not None and self.journal.has_finished(self._name(transfer, block))

    def write(self, transfer: Transfer, block: Block, values: list[np.ndarray]) -> None:
        journal = self.journal
        with journal.doing(self._name(transfer, block)) if journal else contextlib.nullcontext():
            transfer.write(block, values)
