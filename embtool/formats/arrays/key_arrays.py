"""Keys in a format that holds only numbers: their UTF-8 text, and the offset at which each ends."""

import numpy as np

from embtool.containers.arrays import StoredArray
from embtool.errors import BrokenSource
from embtool.rows.sorting.key_lists import KeyList, decode_batches
from embtool.tables.table import BYTE, ID


def checked_keys(ends: StoredArray, text: StoredArray, rows: int, where: str) -> KeyList:
    """The `rows` distinct keys that two arrays of a file hold."""

    def damage(cause: str) -> BrokenSource:
        return BrokenSource(f"{where} is damaged: its keys {cause}.")

    if (ends.shape, ends.dtype, len(text.shape), text.dtype) != ((rows,), ID.dtype, 1, BYTE.dtype):
        raise damage(f"need {rows:,} int64 offsets and uint8 text, but have {ends} and {text}")
    last = 0
    for chunk in ends.rows(1).chunks():
        if (chunk < np.append(last, chunk[:-1])).any():
            raise damage("have offsets that fall")
        last = int(chunk[-1])
    if last != text.shape[0]:
        raise damage("do not end where their text does")
    try:
        keys = KeyList(decode_batches(ends.rows(1), text.rows(1)))
    except UnicodeDecodeError:
        raise damage("are not UTF-8") from None
    if repeat := keys.first_repeat():
        raise damage(f"give rows {repeat[1]} and {repeat[2]} the same one, {repeat[0][:60]!r}")
    return keys
