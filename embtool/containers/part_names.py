"""What the names of part files tell about the whole that they belong to."""

import re
from collections import Counter
from collections.abc import Iterable

from embtool.errors import BadInput
from embtool.storage.location import Location

_SPARK = re.compile(r"(.*\bpart-)([0-9]{5,9})(?:[-.][^/]*)?")
_COUNTED = re.compile(r"(.*[-_])[0-9]+(-of-([0-9]{1,9})[^/]*)")


def glob_for(files: Iterable[Location]) -> str | None:
    """A glob for those of the files that are named as parts of one whole, if several are."""
    globs: Counter[str] = Counter()
    for name in set(map(str, files)):
        if counted := _COUNTED.fullmatch(name):
            globs[f"{counted[1]}*{counted[2]}"] += 1
        elif spark := _SPARK.fullmatch(name):
            globs[f"{spark[1]}*"] += 1
    return next((glob for glob, count in sorted(globs.items()) if count > 1), None)


def check_all_there(parts: Iterable[Location]) -> None:
    """Refuse parts named like `data-00001-of-00003` unless they are as many as that says."""
    matches = filter(None, map(_COUNTED.fullmatch, map(str, parts)))
    for (start, total), count in Counter(match.group(1, 3) for match in matches).items():
        if count < int(total):
            raise BadInput(
                f"{start}*-of-{total}: only {count} of its {int(total)} parts are there, so rows "
                "are missing. Fetch the others."
            )


def first_gap(parts: Iterable[Location]) -> int | None:
    """The first number that Spark's parts skip. It writes no file for an empty partition."""
    numbers = {int(match[2]) for match in map(_SPARK.fullmatch, map(str, parts)) if match}
    return min(set(range(len(numbers))) - numbers, default=None)
