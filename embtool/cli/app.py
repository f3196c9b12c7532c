"""Turning the modules under `commands` into a Typer app, loading only those that are needed."""

import importlib
import inspect
import pkgutil
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import typer

from embtool.cli.flags import CLUSTER_FLAGS, FLAGS, JSON_FLAG, Flags
from embtool.cli.parsers import Command, CommandGroup
from embtool.cli.replies import Reply
from embtool.core.version import __version__
from embtool.engine.run import Run

_COMMANDS = "embtool.cli.commands"
_ALIASES = {"export": "store"}
_PANELS = {
    "Move tables": ("create", "load", "store", "shard", "reshard"),
    "Look at them": ("inspect", "lookup", "diff", "verify", "report"),
    "Change them": ("update", "axpy", "configure", "resize", "remap", "rename", "drop"),
    "History": ("log", "rollback", "compact", "prune"),
    "Plan a slice": ("plan", "fdo"),
    "Other": ("demo", "env"),
}
_PANEL_OF = {name: panel for panel, names in _PANELS.items() for name in names}
# What several processes can share. The chief runs any other command alone.
_DIVISIBLE = (
    "create",
    "load",
    "store",
    "shard",
    "reshard",
    "compact",
    "verify",
    "diff",
    "update",
    "fdo scan",
)
_HELP = """Load, shard, inspect, update, reshard and store TPU embedding tables.

\b
  embtool load ads.emb weights.npy --optimizer rmsprop --topology v5p-16
  embtool update ads.emb grads.npz --lr 0.01
  embtool reshard ads.emb --topology v6e-8
  embtool store ads.emb ads.h5
"""


@dataclass(frozen=True)
class Invocation:
    """A parsed command line. It is run outside Typer, which would swallow some errors."""

    name: str
    function: Callable[..., Reply]
    arguments: Mapping[str, Any]
    groups: Mapping[str, tuple[Any, Flags]]
    as_json: bool
    cluster_flags: Mapping[str, Any]

    @property
    def is_divisible(self) -> bool:
        return self.name in _DIVISIBLE

    def call(self, **run_fields: Any) -> Reply:
        arguments = dict(self.arguments)
        for name, (kind, flags) in self.groups.items():
            given = {field: arguments.pop(field) for field in flags.fields}
            fields = {
                key: FLAGS[key].convert(value) for key, value in given.items() if value is not None
            }
            arguments[name] = kind(**fields, **(run_fields if kind is Run else {}))
        return self.function(**arguments)


def _expanded(title: str, function: Callable[..., Reply]) -> Callable[..., Invocation]:
    """The function as Typer should see it: with flags in place of its option classes."""
    own, shared, groups = [], [], {}
    for name, parameter in inspect.signature(function).parameters.items():
        kind, mark = (*typing.get_args(parameter.annotation), None, None)[:2]
        if isinstance(mark, Flags):
            groups[name] = kind, mark
            shared += [FLAGS[field].parameter(field) for field in mark.fields]
        elif name not in ("as_json", "cluster"):
            own.append(parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY))
    wants_json = "as_json" in inspect.signature(function).parameters

    def parse(as_json: bool, **arguments: Any) -> Invocation:
        arguments |= {"as_json": as_json} if wants_json else {}
        cluster_flags = {name: arguments.pop(name) for name in CLUSTER_FLAGS}
        return Invocation(title, function, arguments, groups, as_json, cluster_flags)

    hidden = title not in (*_DIVISIBLE, "env")
    parameters = [*own, *shared, JSON_FLAG.parameter("as_json")]
    parameters += [flag.parameter(name, hidden) for name, flag in CLUSTER_FLAGS.items()]
    parse.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    parse.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    parse.__doc__ = function.__doc__
    return parse


def _add_commands(app: typer.Typer, package: str, words: Sequence[str]) -> None:
    """Add the command that `words` name, or all of them for help and completion."""
    found = {
        item.name: item for item in pkgutil.iter_modules(importlib.import_module(package).__path__)
    }
    word = words[0] if words else ""
    named = [name for name in found if name.rstrip("_") == _ALIASES.get(word, word)]
    order = list(_PANEL_OF)
    for name in named or sorted(found, key=lambda name: order.index(name) if name in order else 0):
        module, title = importlib.import_module(f"{package}.{name}"), name.rstrip("_")
        panel = _PANEL_OF.get(title) if package == _COMMANDS else None
        if found[name].ispkg:
            group = typer.Typer(cls=CommandGroup, help=module.__doc__)
            _add_commands(group, module.__name__, words[1:] if named else ())
            app.add_typer(group, name=title, rich_help_panel=panel)
            continue
        aliases = [alias for alias, meant in _ALIASES.items() if meant == title]
        for spelling in (title, *aliases):
            app.command(
                spelling,
                cls=Command,
                hidden=spelling != title,
                rich_help_panel=panel,
                context_settings=getattr(module, "CONTEXT", None),
            )(_expanded(" ".join([*package.split(".")[3:], title]), module.command))


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"embtool {__version__}")
        raise typer.Exit


def build_app(words: Sequence[str] = ()) -> typer.Typer:
    is_bare = not words or words[0].startswith("-")
    app = typer.Typer(
        name="embtool",
        cls=CommandGroup,
        add_completion=is_bare,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 80},
    )

    @app.callback(help=_HELP)
    def root(
        version: Annotated[
            bool,
            typer.Option(
                "--version", help="Print the version.", callback=_print_version, is_eager=True
            ),
        ] = False,
    ) -> None:
        pass

    _add_commands(app, _COMMANDS, words)
    return app
