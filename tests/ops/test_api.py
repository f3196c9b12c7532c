"""The public names: all that a caller is handed can be named, and none is imported before use."""

import dataclasses
import inspect
import subprocess
import sys
import typing

import jax

import embtool
import embtool.api
from tests.support import ROOT, child_environment

FUNCTIONS = [name for name in embtool.__all__ if inspect.isfunction(getattr(embtool, name))]
# What callers construct themselves, and so no result needs to hold.
OPTIONS = {"Cluster", "Pick", "Run", "Target"}


def hints(owner):
    """The annotations that a caller can read. Some modules import these names only for typing."""
    if inspect.isfunction(owner):
        return [inspect.signature(owner).return_annotation]
    found = typing.get_type_hints(owner, localns={"jax": jax})
    if dataclasses.is_dataclass(owner) or typing.is_typeddict(owner):
        return [hint for name, hint in found.items() if not name.startswith("_")]
    return []


def classes_returned():
    """Each class of embtool's that is in a return annotation, or in a field of such a class."""
    waiting = [hint for name in FUNCTIONS for hint in hints(getattr(embtool, name))]
    found = set()
    for hint in waiting:
        assert hint is not inspect.Signature.empty
        assert not isinstance(hint, str), f"{hint} cannot be checked while it is quoted"
        waiting += typing.get_args(hint)
        kind = typing.get_origin(hint) or hint
        if inspect.isclass(kind) and kind.__module__.startswith("embtool.") and kind not in found:
            found.add(kind)
            waiting += hints(kind)
    return found


def test_the_exported_classes_are_just_those_that_results_hold():
    returned = {kind for kind in classes_returned() if not typing.is_typeddict(kind)}
    public = [getattr(embtool, name) for name in set(embtool.__all__) - OPTIONS]
    exported = {
        kind for kind in public if inspect.isclass(kind) and not issubclass(kind, Exception)
    }
    assert returned == exported


def test_every_key_of_details_is_documented():
    page = (ROOT / "docs" / "reference" / "python.md").read_text()
    rows = page.partition("## The keys of `details`")[2].splitlines()
    checked = set()
    for name in FUNCTIONS:
        (result,) = hints(getattr(embtool, name))
        if typing.get_origin(result) in (embtool.Commit, embtool.Written):
            (details,) = typing.get_args(result)
            documented = " ".join(row for row in rows if f"`{name}`" in row)
            for kind in typing.get_args(details) or [details]:
                assert [key for key in kind.__annotations__ if f"`{key}`" not in documented] == []
            checked.add(name)
    assert checked >= {"create", "configure", "store", "update"}


def test_the_lazy_names_are_the_ones_that_type_checkers_see():
    listed = {name: item for name, item in vars(embtool.api).items() if not name.startswith("_")}
    assert {name: getattr(embtool, name) for name in embtool.__all__} == listed
    assert not hasattr(embtool, "open_source")


def test_a_name_imports_only_its_own_operation():
    script = "import sys; from embtool import inspect; print(*sys.modules)"
    command = [sys.executable, "-c", script]
    loaded = subprocess.check_output(command, env=child_environment(), text=True).split()
    assert "embtool.ops.read.inspect" in loaded
    assert [name for name in loaded if name.startswith(("embtool.ops.move", "embtool.fdo"))] == []


def test_the_api_module_lists_the_same_names_as_the_package():
    assert embtool.api.__all__ == embtool.__all__
