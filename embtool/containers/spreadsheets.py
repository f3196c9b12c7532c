"""Keeping a spreadsheet from running a CSV file's text as a formula."""

import re

# Text that already has apostrophes before a formula gets one more, so that the guard can be undone.
_FORMULA = re.compile(r"'*(?:\s*[=+@-]|\t)")


def guard(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run."""
    return "'" + text if _FORMULA.match(text) else text


def unguard(cell: str) -> str:
    """Return the text that `guard` was given."""
    return cell.removeprefix("'") if _FORMULA.match(cell) else cell
