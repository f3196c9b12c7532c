"""Byte counts and numbered names as people write them, and rounding."""

import re
from typing import SupportsIndex

from embtool.errors import BadInput

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
_SIZE = re.compile(r"([0-9]+(?:\.[0-9]+)?)\s*(?:([kmgt])(i?b?)|b?)")


def parse_size(text: str) -> int:
    """`512MiB`, `512M` and `0.5GiB` are the same size; `512MB` counts in thousands."""
    match = _SIZE.fullmatch(text.strip().lower())
    if match:
        number, prefix, ending = match.groups()
        power = "kmgt".index(prefix) + 1 if prefix else 0
        if size := int(float(number[:30]) * (1000 if ending == "b" else 1024) ** power):
            return size
    raise BadInput(f"{text!r} is not a size. Write one like 512MiB or 2GB.")


def whole_number(value: object, flag: str) -> int:
    """A caller's count as a plain `int`, since JSON has no place for one of NumPy's."""
    if isinstance(value, SupportsIndex) or (isinstance(value, float) and value.is_integer()):
        return int(value)
    raise BadInput(f"{flag} must be a whole number, not {value!r}.")


def format_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if size < 1024:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:,.1f} PiB"


def counted(count: int, noun: str) -> str:
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {noun}{'es' if noun.endswith('ch') else 's'}"


def natural_key(name: str) -> list[tuple[str, int]]:
    """A sort key that puts `t2` before `t10`."""
    return [(text, int(digits or -1)) for text, digits in re.findall(r"(\D*)(\d*)", name)]


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple
