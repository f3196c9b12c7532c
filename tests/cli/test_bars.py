import io
import math

import pytest

from embtool.cli.output.bars import bar


@pytest.mark.parametrize(
    ("value", "largest", "expected"),
    [
        (8, 8, "████"),
        (3, 8, "█▌"),
        (1, 10**9, "▏"),
        (99, 8, "████"),
        (0, 8, ""),
        (0, 0, ""),
        (math.nan, 8, ""),
    ],
)
def test_length_is_in_proportion(capsys, value, largest, expected):
    assert bar(value, largest, 4) == expected


def test_an_ascii_terminal_gets_hashes(monkeypatch):
    monkeypatch.setattr("sys.stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert bar(1, 2) == "#" * 12
