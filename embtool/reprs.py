"""A `repr` for results that stays short, however many tables and arrays they hold."""

import dataclasses
import reprlib

_MOST_CHARACTERS = 1000


class _Brief(reprlib.Repr):
    def __init__(self) -> None:
        super().__init__()
        self.maxstring = self.maxother = 200

    def repr_instance(self, value: object, level: int) -> str:
        if dataclasses.is_dataclass(value):
            shown = (
                f"{field.name}={self.repr1(getattr(value, field.name), level - 1)}"
                for field in dataclasses.fields(value)
                if field.repr
            )
            return f"{type(value).__name__}({', '.join(shown) if level > 0 else '...'})"
        if hasattr(value, "dtype") and (shape := getattr(value, "shape", ())):
            return f"<{value.dtype} array of shape {shape}>"
        return super().repr_instance(value, level)


def brief_repr(result: object) -> str:
    """Show every field of a dataclass, and as many levels within them as fit a few lines."""
    for levels in (4, 3, 2, 1):
        text = _Brief().repr1(result, levels)
        if len(text) <= _MOST_CHARACTERS:
            break
    return text
