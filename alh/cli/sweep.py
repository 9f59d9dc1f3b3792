"""`alh sweep`."""

import typer

from alh.cli.load_options import LoadOptions, read_load_options
from alh.cli.option_groups import JsonFlag, takes
from alh.cli.output import exit_code, print_json
from alh.cli.shared_options import read_target
from alh.launch.target import Target


@takes("load", read_load_options)
@takes("target", read_target)
def sweep(load: LoadOptions, target: Target, as_json: JsonFlag = False) -> None:
    """Find the highest load that a server takes within its SLOs. With no rates or clients, it searches.

    Example: alh sweep --url http://localhost:8000 --slo ttft_p99=500ms
    """
    from alh.experiments.sweep.result import page_of
    from alh.experiments.sweep.run import STEP_S, sweep
    from alh.report.live import LiveDisplay
    from alh.report.page_files import print_page

    result = sweep(load.for_target(target, STEP_S), load.rates, load.clients, LiveDisplay())
    print_json(result) if as_json else print_page(page_of(result))
    raise typer.Exit(exit_code(result.verdict))
