"""`alh analyze`."""

from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from alh.cli.next_steps import after_analyze
from alh.cli.option_groups import JsonFlag
from alh.cli.output import finish
from alh.cli.shared_options import ColumnOption, SloOption


def analyze(
    inputs: Annotated[
        list[Path],
        typer.Argument(
            metavar="RUN|LOG...",
            help="Run folders, a soak's shards, vLLM's log, request logs or a benchmark's results, merged by time.",
        ),
    ],
    baseline: Annotated[
        Path | None,
        typer.Option(metavar="RUN", help="An earlier run or log that this one must be no worse than."),
    ] = None,
    policy: Annotated[
        str | None,
        typer.Option(metavar="WORKLOAD", help="Judge by this workload's policy, instead of the run's own."),
    ] = None,
    slos: SloOption = None,
    columns: ColumnOption = None,
    as_json: JsonFlag = False,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the report with charts.")] = None,
    junit: Annotated[Path | None, typer.Option(metavar="FILE", help="Write JUnit XML.")] = None,
    markdown: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a summary, as for GITHUB_STEP_SUMMARY.")
    ] = None,
) -> None:
    """Judge stored runs or request logs: exit 0 on a pass, 1 on a regression, 3 when inconclusive.

    Example: alh analyze requests.csv --html report.html
    """
    from alh.report.files import ReportFiles
    from alh.run.analyze import analyze

    files = ReportFiles(html, junit, markdown)
    console = Console(stderr=True)
    with console.status("reading and judging") if console.is_interactive else nullcontext():
        verdict = analyze(inputs, baseline, policy, files, slos or (), columns or ())
    finish(verdict, as_json, after_analyze(inputs, html))
