"""Imports point down only, and heavy libraries load only on use."""

import ast
import subprocess
import sys

import pytest

from tests.support import ROOT, child_environment

LAYERS = [
    *("version", "errors", "units", "tables", "layout", "kernels", "storage", "rows", "engine"),
    *("containers", "tableset", "formats", "fdo", "cluster", "gradients", "stepping", "ops", "cli"),
]
LEVEL = {package: level for level, package in enumerate(LAYERS)}
PACKAGES = sorted(path.parent.name for path in ROOT.glob("embtool/*/__init__.py"))


def imports_of(package):
    for path in (ROOT / "embtool" / package).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                yield from (
                    (path.name, f"{node.module}.{item.name}".split(".")) for item in node.names
                )
            elif isinstance(node, ast.Import):
                yield from ((path.name, item.name.split(".")) for item in node.names)


@pytest.mark.parametrize("package", PACKAGES)
def test_imports_point_down(package):
    upward = [
        (file, name)
        for file, name in imports_of(package)
        if (name[0] == "embtool" and name[1] != package and LEVEL[name[1]] >= LEVEL[package])
        or (name[0] in ("typer", "rich") and package != "cli")
    ]
    assert upward == []


def test_the_api_the_commands_and_the_formats_import_nothing_heavy():
    script = (
        "import sys, embtool.api; from embtool.cli.app import build_app; build_app();"
        "from embtool.formats.catalog import all_formats; all_formats(); print(*sys.modules)"
    )
    loaded = set(
        subprocess.check_output(
            [sys.executable, "-c", script], env=child_environment(), text=True
        ).split()
    )
    assert "embtool.formats.arrays.npz" in loaded
    assert not loaded & {"jax", "tensorstore", "pyarrow", "matplotlib", "h5py", "google.protobuf"}
