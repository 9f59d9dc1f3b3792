"""`alh probe`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from alh.cli.next_steps import after_probe
from alh.cli.option_groups import JsonFlag, takes
from alh.cli.output import exit_code, print_json, print_next
from alh.cli.shared_options import read_access
from alh.errors import UsageError
from alh.launch.target import Target
from alh.probes.result import SAFE_IN_PRODUCTION, CheckName
from alh.server.access import Access


@takes("access", read_access)
def probe(
    urls: Annotated[list[str], Option("--url", metavar="URL", help="A server that is already up.")],
    access: Access,
    check: Annotated[
        list[CheckName] | None,
        Option(
            metavar="NAME",
            help=f"Repeatable: {', '.join(CheckName)}.",
            show_default=", ".join(SAFE_IN_PRODUCTION),
        ),
    ] = None,
    workload: Annotated[
        str | None, Option(metavar="NAME|FILE", help="Whose hot prompts cache-rot looks at.")
    ] = None,
    seed: Annotated[int, Option(metavar="N", help="The seed that the workload was soaked with.")] = 0,
    model: Annotated[str | None, Option(metavar="NAME", help="The model to ask for.")] = None,
    metrics_url: Annotated[
        str | None, Option(metavar="URL", help="Its /metrics, if that is elsewhere.")
    ] = None,
    baseline: Annotated[
        Path | None, Option(metavar="FILE", help="The --json of an earlier step-time.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Check a running server with a few short experiments, and no baseline.

    Example: alh probe --url http://127.0.0.1:8000
    """
    from alh.probes.conclusion import print_checks
    from alh.probes.run import ProbeOptions, probe
    from alh.report.live import LiveDisplay

    if len(urls) > 1:
        raise UsageError("probe checks one server at a time; run it once for each --url")
    metrics_urls = (metrics_url,) if metrics_url else ()
    target = Target(urls=tuple(urls), metrics_urls=metrics_urls, access=access, model=model)
    options = ProbeOptions(
        target=target, checks=tuple(check or ()), workload=workload, seed=seed, baseline=baseline
    )
    verdict = probe(options, LiveDisplay().phase)
    if as_json:
        print_json(verdict)
    else:
        print_checks(verdict)
        print_next(after_probe(verdict, target))
    raise typer.Exit(exit_code(verdict.verdict))
