"""GloVe's text: a key and its values on each line, with no header. Or just the values."""

from collections.abc import Mapping, Sequence

import numpy as np

from embtool.containers import spaced
from embtool.containers.dialect import SAMPLE_ROWS
from embtool.containers.kinds import Kind, kind_of_file
from embtool.containers.options import NO_OPTIONS
from embtool.formats.records import record_format
from embtool.formats.records.encoding import SpacedWriter


class _Writer(SpacedWriter):
    format = "glove"

    def write_rows(
        self, ids: range, keys: Sequence[str] | None, arrays: Mapping[str, np.ndarray]
    ) -> None:
        if keys and ids.start == 0 and not _reads_back(keys, min(self.spec.dim, 2)):
            raise self.refuse_key(keys[0], "at its start, where it would be read as something else")
        super().write_rows(ids, keys, arrays)


def _reads_back(keys: Sequence[str], dim: int) -> bool:
    """With no header, only the first lines tell a reader where the keys end."""
    sample = [key + " 0.5" * dim for key in keys[:SAMPLE_ROWS]]
    kind = kind_of_file("\n".join(sample).encode(), "", NO_OPTIONS)
    if keys[0].startswith("\ufeff") or kind is not Kind.SPACED:
        return False
    return not spaced.has_no_keys(sample) and spaced.common_dim(sample) == dim


FORMAT = record_format("glove", {Kind.SPACED}, _Writer, [".glove"])
