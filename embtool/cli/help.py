"""Typer's command classes, with plainer help and a quicker start."""

import sys
import textwrap
import typing
from typing import TYPE_CHECKING

import typer
from typer.core import TyperArgument, TyperCommand, TyperGroup

if TYPE_CHECKING:
    from typer._click import Context, HelpFormatter, Parameter
    from typer.core import _TyperParameter


def with_examples(help: str) -> str:
    """Indent each paragraph of command lines, and mark it so that Typer keeps its line breaks."""
    return "\n\n".join(
        f"\b\n{textwrap.indent(paragraph, '  ')}" if paragraph.startswith("embtool ") else paragraph
        for paragraph in help.split("\n\n")
    )


class _Coercion:
    """Converts a parameter's text. Typer's way imports pydantic, and `inspect` takes 50% longer."""

    def __init__(self, kind: type) -> None:
        self._kind = kind

    def coerce(self, value: object, param: "_TyperParameter", ctx: "Context") -> object:
        if param.multiple or param.nargs == -1:
            items = value if isinstance(value, list | tuple) else ()
            return [self._convert(item, param, ctx) for item in items]
        return None if value is None else self._convert(value, param, ctx)

    def _convert(self, value: object, param: "_TyperParameter", ctx: "Context") -> object:
        try:
            return self._kind(value)
        except ValueError:
            kind = "a whole number" if self._kind is int else "a number"
            raise typer.BadParameter(f"{value!r} is not {kind}.", ctx, param) from None


def _with_plain_coercion(params: list["Parameter"]) -> list["Parameter"]:
    """This overrides a private method. Should Typer drop it, only the start becomes slower."""
    for param in params:
        kind = getattr(getattr(param, "type_descriptor", None), "annotation", None)
        while arguments := typing.get_args(kind):
            kind = arguments[0]
        if kind in (str, int, float, bool):
            param.get_runtime_param = lambda kind=kind: _Coercion(kind)  # type: ignore[attr-defined]
    return params


class Command(TyperCommand):
    def get_params(self, ctx: "Context") -> list["Parameter"]:
        return _with_plain_coercion(super().get_params(ctx))

    @property
    def _arguments(self) -> list[TyperArgument]:
        return [param for param in self.params if isinstance(param, TyperArgument)]

    def collect_usage_pieces(self, ctx: "Context") -> list[str]:
        return [*(str(argument.metavar) for argument in self._arguments), "[OPTIONS]"]

    def format_options(self, ctx: "Context", formatter: "HelpFormatter") -> None:
        options = (item for item in self.get_params(ctx) if not isinstance(item, TyperArgument))
        sections = {
            "Arguments": [(str(item.metavar), item.help or "") for item in self._arguments],
            "Options": [record for item in options if (record := item.get_help_record(ctx))],
        }
        for title, rows in sections.items():
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows)


class CommandGroup(TyperGroup):
    def get_params(self, ctx: "Context") -> list["Parameter"]:
        return _with_plain_coercion(super().get_params(ctx))

    def format_commands(self, ctx: "Context", formatter: "HelpFormatter") -> None:
        panels: dict[str, list[tuple[str, str]]] = {}
        for name, command in self.commands.items():
            if command.hidden:
                continue
            panel = getattr(command, "rich_help_panel", None)
            title = panel if isinstance(panel, str) else "Commands"
            summary = command.get_short_help_str(sys.maxsize)  # A long one wraps, and is not cut.
            panels.setdefault(title, []).append((name.ljust(9), summary))
        for title, rows in panels.items():
            with formatter.section(title):
                formatter.write_dl(rows)
