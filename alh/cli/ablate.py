"""`alh ablate`."""

from pathlib import Path
from typing import Annotated

import typer

from alh.cli.option_groups import JsonFlag, takes
from alh.cli.output import exit_code, print_json
from alh.cli.shared_options import read_soak_options
from alh.soak.options import SoakOptions


@takes("options", read_soak_options)
def ablate(
    options: SoakOptions,
    arms: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Your own arms, in place of the usual ones.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Run the same soak with one thing changed at a time, to see what a drift depends on.

    Example: alh ablate --duration 90s --fault stale-lookahead
    """
    from alh.experiments.ablate.result import print_ablation
    from alh.experiments.ablate.run import ablate
    from alh.report.live import LiveDisplay

    ablation = ablate(options, arms, LiveDisplay())
    (print_json if as_json else print_ablation)(ablation)
    raise typer.Exit(exit_code(ablation.verdict))
