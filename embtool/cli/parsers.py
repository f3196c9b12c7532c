"""Typer's command classes, with plainer help and a quicker start."""

import typing
from typing import Any

import typer
from typer.core import TyperArgument, TyperCommand, TyperGroup


class _Coercion:
    """Typer would import pydantic for this, which takes longer than all the rest of `inspect`."""

    def __init__(self, annotation: Any) -> None:
        while arguments := typing.get_args(annotation):
            annotation = arguments[0]
        self._type = annotation

    def coerce(self, value: Any, param: Any, ctx: Any) -> Any:
        if param.multiple or param.nargs == -1:
            return [self._one(item, param, ctx) for item in value or ()]
        return None if value is None else self._one(value, param, ctx)

    def _one(self, value: Any, param: Any, ctx: Any) -> Any:
        try:
            return self._type(value)
        except ValueError:
            kind = "a whole number" if self._type is int else "a number"
            raise typer.BadParameter(f"{value!r} is not {kind}.", ctx, param) from None


def _with_plain_coercion(params: list[Any]) -> list[Any]:
    """A Typer that does not ask its parameters for `get_runtime_param` just goes its own way."""
    for param in params:
        coercion = _Coercion(getattr(getattr(param, "type_descriptor", None), "annotation", None))
        if coercion._type in (str, int, float, bool):
            param.get_runtime_param = lambda coercion=coercion: coercion
    return params


class Command(TyperCommand):
    def get_params(self, ctx: Any) -> list[Any]:
        return _with_plain_coercion(super().get_params(ctx))

    @property
    def _arguments(self) -> list[TyperArgument]:
        return [param for param in self.params if isinstance(param, TyperArgument)]

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [*(str(argument.metavar) for argument in self._arguments), "[OPTIONS]"]

    def format_options(self, ctx: Any, formatter: Any) -> None:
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
    def get_params(self, ctx: Any) -> list[Any]:
        return _with_plain_coercion(super().get_params(ctx))

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        panels: dict[str, list[tuple[str, str]]] = {}
        for name, command in (item for item in self.commands.items() if not item[1].hidden):
            panel = getattr(command, "rich_help_panel", None)
            title = panel if isinstance(panel, str) else "Commands"
            panels.setdefault(title, []).append((name.ljust(9), command.get_short_help_str(66)))
        for title, rows in panels.items():
            with formatter.section(title):
                formatter.write_dl(rows)
