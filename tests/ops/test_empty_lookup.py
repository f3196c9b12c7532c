"""A lookup of no ids, as after a `find` that found nothing."""

import io
from pathlib import Path

import numpy as np
import pytest


@pytest.mark.parametrize("ids", ["-", "- --combiner sum"])
def test_no_ids_give_no_rows(cli, monkeypatch, ids):
    cli("create s t:4:2")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO()))
    assert cli(f"lookup s --ids {ids}").out == ""
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO()))
    assert cli.json(f"lookup s --ids {ids}") == {"table": "t", "ids": [], "parameters": []}
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO()))
    cli(f"lookup s --ids {ids} --output rows.npy")
    assert np.load("rows.npy").shape == (0, 2)


def test_a_file_without_bytes_is_refused(cli):
    cli("create s t:4:2")
    Path("ids.txt").touch()
    cli.fails("lookup s --ids ids.txt", "ids.txt is empty")
