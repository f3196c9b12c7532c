"""Turning the modules under `commands` into a Typer app, loading only those that are needed."""

import importlib
import inspect
import pkgutil
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Annotated, Any, TypeVar

import typer

from embtool.cli import commands
from embtool.cli.declarations import Declaration, Section, Sharing
from embtool.cli.flags import CLUSTER_FLAGS, FLAGS, JSON_FLAG, ClusterFlags, Flags
from embtool.cli.help import Command, CommandGroup, with_examples
from embtool.cli.output.progress import Progress
from embtool.cli.output.replies import Reply
from embtool.engine.group import ALONE, Group
from embtool.engine.run import Run
from embtool.version import __version__

T = TypeVar("T")
_ALIASES = {"export": "store"}
_HELP = """Load, shard, inspect, update, reshard and store TPU embedding tables.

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
    declaration: Declaration
    arguments: Mapping[str, object]
    option_classes: Mapping[str, tuple[type, Flags]]
    as_json: bool
    cluster_flags: ClusterFlags

    @property
    def sharing(self) -> Sharing:
        declared = self.declaration.sharing
        return self.evaluate(declared) if declared else Sharing.CHIEF_ALONE

    def evaluate(self, declared: Callable[..., T]) -> T:
        """Call one of the declaration's functions with the arguments that it names."""
        names = inspect.signature(declared).parameters
        return declared(**{name: self.arguments[name] for name in names})

    def call(self, progress: Progress | None = None, group: Group = ALONE) -> Reply:
        """Gather the flags into their option classes, and run the command."""
        arguments = dict(self.arguments)
        for name, (kind, flags) in self.option_classes.items():
            given = {field: arguments.pop(field) for field in flags.fields}
            fields = {
                key: FLAGS[key].convert(value) for key, value in given.items() if value is not None
            }
            if kind is Run:
                fields |= {"progress": progress, "group": group}
            arguments[name] = kind(**fields)
        return self.function(**arguments)


def takes_cluster(function: Callable[..., Reply]) -> bool:
    """Whether the command only describes the cluster, which it is given and does not join."""
    return "cluster" in inspect.signature(function).parameters


def _expanded(
    title: str, function: Callable[..., Reply], declaration: Declaration
) -> Callable[..., Invocation]:
    """Wrap a command for Typer, with flags in place of its option classes."""
    own, shared, option_classes = [], [], {}
    signature = inspect.signature(function)
    for name, parameter in signature.parameters.items():
        match typing.get_args(parameter.annotation):
            case (kind, Flags() as flags):
                option_classes[name] = kind, flags
                shared += flags.parameters()
            case _ if name not in ("as_json", "cluster"):
                own.append(parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY))

    def parse(as_json: bool, **arguments: Any) -> Invocation:
        if "as_json" in signature.parameters:
            arguments["as_json"] = as_json
        cluster = ClusterFlags(**{name: arguments.pop(name) for name in CLUSTER_FLAGS})
        return Invocation(title, function, declaration, arguments, option_classes, as_json, cluster)

    hidden = not (declaration.sharing or takes_cluster(function))
    parameters = [*own, *shared, JSON_FLAG.parameter("as_json")]
    parameters += [flag.parameter(name, hidden=hidden) for name, flag in CLUSTER_FLAGS.items()]
    parse.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    parse.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    parse.__doc__ = with_examples(inspect.getdoc(function) or "")
    return parse


def _add_commands(app: typer.Typer, package: ModuleType, words: Sequence[str]) -> None:
    """Add the command that `words` name, or all of them for help and completion."""
    names = [item.name for item in pkgutil.iter_modules(package.__path__)]
    word = words[0] if words else ""
    named = [name for name in names if name.rstrip("_") == _ALIASES.get(word, word)]
    modules = [importlib.import_module(f"{package.__name__}.{name}") for name in named or names]
    sections = [None, *Section]
    for module in sorted(modules, key=lambda module: sections.index(module.DECLARATION.section)):
        declaration: Declaration = module.DECLARATION
        path = module.__name__.removeprefix(f"{commands.__name__}.").rstrip("_").split(".")
        title, panel = path[-1], declaration.section.value if declaration.section else None
        if hasattr(module, "__path__"):
            group = typer.Typer(cls=CommandGroup, help=module.__doc__)
            _add_commands(group, module, words[1:] if named else ())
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
            )(_expanded(" ".join(path), module.command, declaration))


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"embtool {__version__}")
        raise typer.Exit


_VERSION = typer.Option(
    "--version", help="Print the version.", callback=_print_version, is_eager=True
)


def _root(version: Annotated[bool, _VERSION] = False) -> None:
    """Typer takes the options of `embtool` itself from this signature."""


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

    app.callback(help=with_examples(_HELP))(_root)
    _add_commands(app, commands, words)
    return app
