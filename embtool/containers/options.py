"""What the user says about a file of records, where the file does not say it itself."""

from collections.abc import Sequence
from dataclasses import dataclass

from embtool.errors import BadInput, unknown

_CHOICES = {"encoding_errors": ("strict", "replace"), "repeated_keys": ("error", "first")}


@dataclass(frozen=True, kw_only=True)
class RecordOptions:
    """How to read text and columns. What is left unset is worked out from the file.

    separator: between the cells of a row. One space stands for any run of spaces and tabs.
    header: whether the first row names the columns. Without one they are named 0, 1, 2, ...
    id_column, key_column, value_columns: which columns to read. The others are left out.
    encoding: Python's name for it. A byte-order mark overrules it.
    encoding_errors: `replace` reads a byte that cannot be decoded as U+FFFD.
    repeated_keys: `first` keeps the first row of a key that comes again.
    """

    separator: str | None = None
    header: bool | None = None
    id_column: str | None = None
    key_column: str | None = None
    value_columns: Sequence[str] = ()
    encoding: str = "utf-8"
    encoding_errors: str = "strict"
    repeated_keys: str = "error"

    def __post_init__(self) -> None:
        if isinstance(self.value_columns, str):
            object.__setattr__(self, "value_columns", (self.value_columns,))
        if self.separator == r"\t":  # A tab is hard to type in a shell.
            object.__setattr__(self, "separator", "\t")
        if self.separator == "" or set(self.separator or "") & set('"\r\n\0'):
            raise BadInput("--separator cannot be empty, or hold a quote or a line break.")
        for field, choices in _CHOICES.items():
            if getattr(self, field) not in choices:
                raise unknown(f"--{field.replace('_', '-')}", getattr(self, field), choices)
        try:
            b"a".decode(self.encoding, "replace")
        except (LookupError, ValueError):
            raise BadInput(
                f"unknown --encoding {self.encoding!r}. Use one of Python's names, such as latin-1."
            ) from None

    @property
    def chosen_columns(self) -> list[str]:
        """The names of all the columns that were asked for."""
        labels = [name for name in (self.id_column, self.key_column) if name is not None]
        return [*labels, *self.value_columns]


NO_OPTIONS = RecordOptions()
