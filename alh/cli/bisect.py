"""`alh bisect`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from alh.cli.option_groups import JsonFlag
from alh.cli.output import exit_code, print_json
from alh.durations import parse_duration
from alh.run.folder import new_run_folder


def bisect(
    context: typer.Context,
    good: Annotated[str, Option(metavar="REV", help="Where the command passes. It may be the newer.")],
    bad: Annotated[str, Option(metavar="REV", help="Where it exits 1.")],
    command: Annotated[
        list[str] | None,
        Argument(metavar="-- COMMAND", help="The test. {rev} is the revision, and {out} a new folder."),
    ] = None,
    releases: Annotated[
        str | None, Option(metavar="LIST|DIR", help="Like 0.22.1,0.23.0, or a folder with an entry for each.")
    ] = None,
    repo: Annotated[
        Path | None, Option(metavar="DIR", help="The checkout whose commits are tried. Default: this one.")
    ] = None,
    setup: Annotated[
        str | None, Option(metavar="SCRIPT", help="Installs or builds {rev}. If it fails, that is skipped.")
    ] = None,
    timeout: Annotated[str | None, Option(metavar="TIME", help="Skip a revision that takes longer.")] = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="The same one resumes. Default: a new folder under runs/.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Find the release or the commit that broke something, or that fixed it.

    Example: alh bisect --bad 0.22.1 --good 0.32.0 --releases v -- ./test {rev}
    """
    from alh.experiments.bisect.run import BisectOptions, bisect
    from alh.report.live import LiveDisplay

    words = tuple(command or ())
    is_subcommand = words and words[0] in getattr(context.find_root().command, "commands", ())
    options = BisectOptions(
        good=good,
        bad=bad,
        command=("alh", *words) if is_subcommand else words,
        releases=releases,
        repository=repo,
        setup=setup,
        timeout_s=None if timeout is None else parse_duration(timeout),
        out=out or new_run_folder(),
    )
    bisection = bisect(options, LiveDisplay().phase)
    if as_json:
        print_json(bisection)
    else:
        typer.echo(f"{bisection.verdict.upper()}: {bisection.summary}")
    raise typer.Exit(exit_code(bisection.verdict))
