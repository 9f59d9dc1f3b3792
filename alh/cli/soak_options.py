"""The options that `soak` and `ablate` share, declared once."""

from pathlib import Path
from typing import Annotated

from alh.alerts.options import OutletOptions
from alh.cli.option_groups import option, takes
from alh.cli.outlet_options import read_outlet_options
from alh.cli.server_options import read_target
from alh.durations import parse_duration
from alh.errors import UsageError
from alh.launch.target import Target
from alh.run.folder import new_run_folder
from alh.soak.options import SoakOptions

_LOAD, _RESULT = "Load", "Result"
_DEFAULT_DURATION = "10m"


@takes("target", read_target)
@takes("outlets", read_outlet_options)
def read_soak_options(
    *,
    hours: Annotated[float | None, option(_LOAD, "--hours H", "Hours of traffic.")] = None,
    duration: Annotated[
        str | None, option(_LOAD, "--duration TIME", f"Like 90s or 1h30m. Default: {_DEFAULT_DURATION}.")
    ] = None,
    workload: Annotated[
        str | None, option(_LOAD, "--workload NAME|FILE", "Default: canary for the canary, else skewed-30k.")
    ] = None,
    rate: Annotated[float | None, option(_LOAD, "--rate RPS", "An open loop at this mean rate.")] = None,
    clients: Annotated[int | None, option(_LOAD, "--clients N", "A closed loop with no pause.")] = None,
    seed: Annotated[
        int | None, option(_LOAD, "--seed N", "Fixes every prompt and arrival time. Default: 0.")
    ] = None,
    target: Target,
    max_restarts: Annotated[
        int, option("Server", "--max-restarts N", "Launch a crashed engine again, up to N times. Default: 0.")
    ] = 0,
    baseline: Annotated[
        Path | None, option(_RESULT, "--baseline RUN", "An earlier run to compare with.")
    ] = None,
    out: Annotated[Path | None, option(_RESULT, "--out DIR", "Default: a new folder under runs/.")] = None,
    outlets: OutletOptions,
) -> SoakOptions:
    if hours is not None and duration is not None:
        raise UsageError("give --hours or --duration, not both")
    return SoakOptions(
        target=target,
        duration_s=parse_duration(duration or _DEFAULT_DURATION) if hours is None else hours * 3600,
        workload=workload,
        rate=rate,
        clients=clients,
        seed=seed or 0,
        max_restarts=max_restarts,
        baseline=baseline,
        out=out or new_run_folder(),
        outlets=outlets,
    )
