"""The shape in which statistics are kept, whatever they count."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass(frozen=True, eq=False)
class Sheet:
    """Stored statistics: named arrays of numbers or text (dtype object), and JSON about them.

    additions: more JSON, which a reader may ignore. Earlier versions refuse a scan with an
        unknown key in `about` or `columns`.
    """

    kind: str
    about: Mapping[str, Any]
    columns: Mapping[str, np.ndarray]
    additions: Mapping[str, Any] = field(default_factory=dict)

    def same_as(self, other: "Sheet") -> bool:
        return (
            (self.kind, self.about, self.additions) == (other.kind, other.about, other.additions)
            and self.columns.keys() == other.columns.keys()
            and all(np.array_equal(self.columns[key], other.columns[key]) for key in self.columns)
        )
