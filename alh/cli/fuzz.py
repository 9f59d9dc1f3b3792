"""`alh fuzz`."""

from pathlib import Path
from typing import Annotated

import typer
from msgspec.structs import replace

from alh.cli.option_groups import JsonFlag, option, takes
from alh.cli.output import exit_code, print_json
from alh.cli.shared_options import read_target
from alh.durations import parse_duration
from alh.fuzz.cases import Feature
from alh.launch.target import Target
from alh.run.folder import new_run_folder

_FUZZING = "Fuzzing"


@takes("target", read_target)
def fuzz(
    *,
    duration: Annotated[
        str, option(_FUZZING, "--duration TIME", "Of traffic, on each configuration. Default: 5m.")
    ] = "5m",
    seed: Annotated[int, option(_FUZZING, "--seed N", "Fixes every schedule. Default: 0.")] = 0,
    configs: Annotated[
        Path | None, option(_FUZZING, "--configs FILE", "Sets of engine flags, to fuzz in turn.")
    ] = None,
    without: Annotated[
        list[Feature] | None, option(_FUZZING, "--without FEATURE", f"Repeatable: {', '.join(Feature)}.")
    ] = None,
    shrink_time: Annotated[
        str, option(_FUZZING, "--shrink-time TIME", "How long to shrink a fault for. Default: 90s.")
    ] = "90s",
    out: Annotated[Path | None, option(_FUZZING, "--out DIR", "Default: a new folder under runs/.")] = None,
    target: Target,
    as_json: JsonFlag = False,
) -> None:
    """Provoke a fault with overlapping requests, shrink it, and write a script that shows it.

    Example: alh fuzz --duration 60s --fault stale-lookahead --out fuzz
    """
    from rich.console import Console

    from alh.fuzz.run import FuzzOptions, fuzz
    from alh.report.live import LiveDisplay
    from alh.report.terminal import finding_line, print_conclusion

    options = FuzzOptions(
        target=target,
        duration_s=parse_duration(duration),
        shrink_s=parse_duration(shrink_time),
        seed=seed,
        configs=configs,
        without=tuple(without or ()),
        out=out or new_run_folder(),
    )
    verdict = fuzz(options, LiveDisplay().phase)
    if as_json:
        print_json(verdict)
    else:
        details = dict.fromkeys(f"{entry.state}: {entry.detail}" for entry in verdict.coverage)
        console = Console(highlight=False)
        for finding in verdict.findings:
            console.print(finding_line(finding), soft_wrap=True)
        # Without its findings, since the next step is the report and not a soak's advice.
        print_conclusion(console, replace(verdict, findings=[]), [*details, *verdict.notes])
    raise typer.Exit(exit_code(verdict.verdict))
