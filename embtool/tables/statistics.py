"""The shape in which statistics are kept, whatever they count."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True, eq=False)
class Sheet:
    """Stored statistics: named arrays of numbers or text (dtype object), and JSON about them."""

    kind: str
    about: Mapping[str, Any]
    columns: Mapping[str, np.ndarray]

    def same_as(self, other: "Sheet") -> bool:
        return (
            (self.kind, self.about) == (other.kind, other.about)
            and self.columns.keys() == other.columns.keys()
            and all(np.array_equal(self.columns[key], other.columns[key]) for key in self.columns)
        )
