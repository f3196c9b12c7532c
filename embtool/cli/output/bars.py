"""Load bars for the terminal."""

import math
import sys

_EIGHTHS = "▏▎▍▌▋▊▉█"


def bar(value: float, largest: float, width: int = 24) -> str:
    """Draw `value` as a bar, which is `width` columns long at `largest`. Only 0 has no bar."""
    if not (value > 0 and 0 < largest < math.inf):
        return ""
    length = min(value / largest, 1) * width
    if not (sys.stdout.encoding or "").lower().startswith("utf"):
        return "#" * max(1, round(length))
    whole, eighths = divmod(max(1, round(length * 8)), 8)
    return _EIGHTHS[-1] * whole + (_EIGHTHS[eighths - 1] if eighths else "")
