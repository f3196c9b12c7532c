"""The rules of docs/architecture.md: layers, who touches files, and who knows the set's format."""

import ast
import json
import re
import subprocess
import sys

import pytest

from embtool import tableset
from tests.support import ROOT, child_environment

LAYERS = [
    *("version", "errors", "units", "reprs"),
    *("tables", "layout", "kernels", "storage", "rows", "engine"),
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


def modules_outside(*places):
    source = ROOT / "embtool"
    for path in sorted(source.rglob("*.py")):
        name = path.relative_to(source).as_posix()
        if not name.startswith(places):
            yield name, ast.parse(path.read_text())


FILE_LIBRARIES = {"fcntl", "mmap", "pathlib", "shutil", "tempfile"}
HARMLESS_IN_OS = re.compile(
    r"os\.(PathLike|fspath|fsencode|fsdecode|environ|path(\.commonprefix)?|strerror|_exit|kill"
    r"|cpu_count|sched_getaffinity|getpid|getppid)"
)
OPEN_BY_PATH = {
    "open",
    "glob.glob",
    "glob.iglob",
    "np.load",
    "np.memmap",
    "np.fromfile",
    "pa.OSFile",
    "pa.memory_map",
}
LOCAL_STORE = {"fs", "local", "staging"}


def test_only_storage_names_the_file_system():
    """The CLI has its own process to look after: its streams, its children and JAX's cache."""
    found = []
    for name, tree in modules_outside("storage/", "cli/"):
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                found += [(name, item.name) for item in node.names if item.name in FILE_LIBRARIES]
            elif isinstance(node, ast.ImportFrom):
                parts = {*node.module.split("."), *(item.name for item in node.names)}
                # A result's `path` is a `Path`. The next test sees whether one is ever opened.
                is_for_a_result = node.module == "pathlib" and name.startswith("ops/")
                if (node.module in FILE_LIBRARIES and not is_for_a_result) or (
                    "storage" in parts and parts & LOCAL_STORE
                ):
                    found.append((name, node.module))
            elif isinstance(node, ast.Attribute) and ast.unparse(node.value) in ("os", "os.path"):
                if not HARMLESS_IN_OS.fullmatch(text := ast.unparse(node)):
                    found.append((name, text))
            elif isinstance(node, ast.Call) and ast.unparse(node.func) in OPEN_BY_PATH:
                found.append((name, ast.unparse(node)))
    assert found == []


# Python tells an audit hook of each file that is opened, listed, made, renamed or removed.
WATCHED = """
import json, os, shlex, sys
import embtool
from embtool.cli.main import run

source, here, packages = os.path.dirname(embtool.__file__), os.getcwd(), set()

def watch(event, arguments):
    if event == "open" or event.startswith(("os.", "glob.", "pathlib.", "shutil.")):
        path = arguments[0] if arguments else None
        if isinstance(path, str | os.PathLike) and os.path.abspath(path).startswith(here):
            frame = sys._getframe(1)
            while frame and not frame.f_code.co_filename.startswith(source):
                frame = frame.f_back
            if frame:
                packages.add(os.path.relpath(frame.f_code.co_filename, source).split("/")[0])

sys.addaudithook(watch)
for line in sys.argv[1:]:
    assert run(shlex.split(line)) == 0, line
print(json.dumps(sorted(packages)))
"""
OUTPUTS = ["t.h5", "t.npz", "t.npy", "t.safetensors", "t.csv.gz", "t.parquet", "t.vec", "t.bin"]


def test_only_storage_touches_files_when_commands_run():
    lines = [
        "create t.emb embedding:64:8 --topology v6e-1 --batch-size 8",
        *(f"store t.emb {name}" for name in OUTPUTS),
        "store t.emb orbax --format orbax",
        "store t.emb tf/ --format tf",
        "shard t.emb shards",
        *(f"verify {name}" for name in (*OUTPUTS, "orbax", "tf", "shards")),
        "store t.emb 'p{shard}.npz'",
        "load u.emb 'p{shard}.npz' --source-layout v6e-1",
        "axpy t.emb --add 1:t.parquet",
        "store t.emb changes.npz --since 1",
        "fdo scan t.emb t.csv.gz --feature id=embedding --save",
        "fdo export t.emb fdo",
        "fdo import t.emb fdo",
        "lookup t.emb 1 --output rows.npy",
        "reshard t.emb copy.emb --shards 2",
        "prune t.emb --keep 1",
        "log t.emb",
    ]
    command = [sys.executable, "-P", "-c", WATCHED, *lines]
    printed = subprocess.check_output(command, env=child_environment(), text=True)
    assert json.loads(printed.splitlines()[-1]) == ["storage"]


def test_only_tableset_knows_the_format_of_a_set():
    found = []
    for name, tree in modules_outside("tableset/"):
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("embtool.tableset"):
                inner = [item.name for item in node.names if item.name not in tableset.__all__]
                if inner or node.module != "embtool.tableset":
                    found.append((name, ast.unparse(node)))
            elif isinstance(node, ast.Attribute) and node.attr == "manifest":
                found.append((name, ast.unparse(node)))
            elif isinstance(node, ast.Attribute) and node.attr in ("files", "base"):
                if re.search("draft|snapshot", ast.unparse(node.value)):
                    found.append((name, ast.unparse(node)))
            elif isinstance(node, ast.Constant) and node.value in ("versions/", "data/", "newest"):
                found.append((name, node.value))
    assert found == []


def test_one_function_publishes_outputs():
    users = [
        name
        for name, tree in modules_outside("storage/")
        for node in ast.walk(tree)
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("publishing")
    ]
    assert set(users) == {"ops/outputs.py"}
