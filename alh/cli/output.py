"""How a judging command ends: the verdict on standard output, and its exit code."""

from typing import NoReturn

import msgspec
import typer
from rich.console import Console

from alh.model.verdict import Outcome, Verdict
from alh.report.terminal import plain, print_summary

EXIT_PASS = 0
EXIT_REGRESSION = 1
EXIT_USAGE = 2
EXIT_INCONCLUSIVE = 3


def exit_code(outcome: Outcome) -> int:
    return {Outcome.PASS: EXIT_PASS, Outcome.REGRESSION: EXIT_REGRESSION}.get(outcome, EXIT_INCONCLUSIVE)


def print_json(value: object) -> None:
    # As bytes: JSON is UTF-8 whatever the locale.
    typer.echo(msgspec.json.format(msgspec.json.encode(value)))


def print_next(step: str) -> None:
    Console(highlight=False).print(plain(f"Next: {step}"), soft_wrap=True)


def finish(verdict: Verdict, as_json: bool, next_step: str) -> NoReturn:
    if as_json:
        print_json(verdict)
    else:
        print_summary(verdict)
        print_next(next_step)
    raise typer.Exit(exit_code(verdict.verdict))
