"""`alh soak`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from alh.cli.next_steps import after_resuming, after_soak
from alh.cli.option_groups import JsonFlag, option, takes
from alh.cli.output import finish
from alh.cli.shared_options import read_soak_options
from alh.errors import UsageError
from alh.soak.options import SoakOptions, parse_shard

_LONG = "Long runs"
_FIELDS_WITH_DEFAULTS = {"hours": "duration_s", "duration": "duration_s", "seed": "seed", "shard": "shard"}


@takes("options", read_soak_options)
def soak(
    context: typer.Context,
    options: SoakOptions,
    folder: Annotated[
        Path | None, option(_LONG, "--resume DIR", "Finish a run that was killed or interrupted.")
    ] = None,
    shard: Annotated[
        str | None, option(_LONG, "--shard I/N", "Send one of N slices of the plan. I counts from 0.")
    ] = None,
    wait_for: Annotated[
        Path | None, option(_LONG, "--wait-for DIR", "Start with shard 0, whose --out this is.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Replay skewed traffic at a server, and alert when acceptance length or cache hits slide.

    Example: alh soak --url http://127.0.0.1:8000 --duration 5m --out good

    Example: alh soak --url http://127.0.0.1:8000 --baseline good
    """
    from alh.report.live import LiveDisplay
    from alh.soak.run import resume, soak

    if wait_for and shard is None:
        raise UsageError("--wait-for goes with --shard")
    if shard is not None:
        options = replace(options, shard=parse_shard(shard), wait_for=wait_for)
    if folder is None:
        verdict = soak(options, LiveDisplay()).verdict
        finish(verdict, as_json, after_soak(verdict, options))
    if context.params["out"] is not None:
        raise UsageError("give --out for a new run or --resume for an earlier one, not both")
    chosen = {field for name, field in _FIELDS_WITH_DEFAULTS.items() if context.params[name] is not None}
    verdict = resume(replace(options, out=folder), chosen, LiveDisplay()).verdict
    finish(verdict, as_json, after_resuming(folder))
