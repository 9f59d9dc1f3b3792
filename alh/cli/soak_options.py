"""The options that `soak` and `ablate` share, declared once."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from alh.cli.option_groups import option, takes
from alh.cli.outlet_options import read_outlet_options
from alh.durations import parse_duration
from alh.engine.options import parse_faults
from alh.errors import UsageError
from alh.launch.target import Target
from alh.outlets.options import OutletOptions
from alh.soak.options import SoakOptions, new_run_folder

_LOAD, _SERVER, _PLUGIN, _RESULT = "Load", "Server", "Inside a launched vLLM", "Result"
_DEFAULT_DURATION = "10m"


@takes("outlets", read_outlet_options)
def read_soak_options(
    *,
    engine_args: Annotated[
        list[str] | None,
        Argument(metavar="[-- ENGINE ARGS]", help="Passed on to the engine that is launched."),
    ] = None,
    hours: Annotated[float | None, option(_LOAD, "--hours H", "Hours of traffic.")] = None,
    duration: Annotated[
        str | None, option(_LOAD, "--duration TIME", f"Like 90s or 1h30m. Default: {_DEFAULT_DURATION}.")
    ] = None,
    workload: Annotated[
        str | None, option(_LOAD, "--workload NAME|FILE", "Default: canary for the canary, else skewed-30k.")
    ] = None,
    rate: Annotated[float | None, option(_LOAD, "--rate RPS", "An open loop at this mean rate.")] = None,
    clients: Annotated[int | None, option(_LOAD, "--clients N", "A closed loop with no pause.")] = None,
    seed: Annotated[int, option(_LOAD, "--seed N", "Fixes every prompt and arrival time. Default: 0.")] = 0,
    url: Annotated[str | None, option(_SERVER, "--url URL", "A server that is already up.")] = None,
    metrics_url: Annotated[
        str | None, option(_SERVER, "--metrics-url URL", "Its /metrics, if that is elsewhere.")
    ] = None,
    engine: Annotated[
        str | None, option(_SERVER, "--engine KIND", "Launch embedded (the default), vllm or a YAML file.")
    ] = None,
    vllm: Annotated[
        Path | None, option(_SERVER, "--vllm PATH", "The vllm program, or its virtual environment.")
    ] = None,
    model: Annotated[str | None, option(_SERVER, "--model NAME", "The model to launch or ask for.")] = None,
    faults: Annotated[
        list[str] | None, option(_SERVER, "--fault NAME", "Switch on a bug that `alh serve --help` lists.")
    ] = None,
    patches: Annotated[
        list[str] | None, option(_PLUGIN, "--patch NAME", "Fix a known bug; auto: all that the release has.")
    ] = None,
    request_log: Annotated[
        bool, option(_PLUGIN, "--request-log", "Log exact counts for each request.")
    ] = False,
    kv_audit: Annotated[bool, option(_PLUGIN, "--kv-audit", "Report cached blocks that change.")] = False,
    baseline: Annotated[
        Path | None, option(_RESULT, "--baseline RUN", "An earlier run to compare with.")
    ] = None,
    out: Annotated[Path | None, option(_RESULT, "--out DIR", "Default: a new folder under runs/.")] = None,
    outlets: OutletOptions,
) -> SoakOptions:
    if hours is not None and duration is not None:
        raise UsageError("give --hours or --duration, not both")
    target = Target(
        url=url,
        metrics_url=metrics_url,
        engine=engine,
        vllm=vllm,
        model=model,
        engine_args=tuple(engine_args or ()),
        patches=tuple(patches or ()),
        faults=tuple(sorted(parse_faults(faults or []))),
        request_log=request_log,
        kv_audit=kv_audit,
    )
    return SoakOptions(
        target=target,
        duration_s=parse_duration(duration or _DEFAULT_DURATION) if hours is None else hours * 3600,
        workload=workload,
        rate=rate,
        clients=clients,
        seed=seed,
        baseline=baseline,
        out=out or new_run_folder(),
        outlets=outlets,
    )
