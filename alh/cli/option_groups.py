"""Lets commands share a group of options that is declared once, which typer has no way to do."""

from collections.abc import Callable
from functools import wraps
from inspect import Parameter, Signature, signature
from typing import Annotated, Any, TypeVar

from typer import Option

_Result = TypeVar("_Result")


def option(panel: str, usage: str, text: str, variable: str | None = None) -> object:
    """`usage` is the flag and the name of its value, like `--out DIR`."""
    name, _, metavar = usage.partition(" ")
    return Option(
        name, help=text, metavar=metavar or None, envvar=variable, rich_help_panel=panel, show_default=False
    )


JsonFlag = Annotated[bool, Option("--json", help="Print the result as JSON.")]


def takes(
    name: str, read: Callable[..., object]
) -> Callable[[Callable[..., _Result]], Callable[..., _Result]]:
    """Shows typer the parameters of `read` in place of the parameter `name`, which gets what `read` returns."""
    group = signature(read).parameters

    def decorate(command: Callable[..., _Result]) -> Callable[..., _Result]:
        parameters = [
            parameter.replace(kind=Parameter.KEYWORD_ONLY)
            for own in signature(command).parameters.values()
            for parameter in (group.values() if own.name == name else [own])
        ]

        @wraps(command)
        def parsed(**values: Any) -> _Result:
            grouped = read(**{key: values.pop(key) for key in group})
            return command(**values, **{name: grouped})

        parsed.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
        parsed.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return parsed

    return decorate
