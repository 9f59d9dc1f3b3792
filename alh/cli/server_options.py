"""The options that say which server to attach to or launch."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from alh.cli.option_groups import option
from alh.engine.options import parse_faults
from alh.launch.target import Target

_SERVER, _PLUGIN = "Server", "Inside a launched vLLM"


def read_target(
    *,
    engine_args: Annotated[
        list[str] | None,
        Argument(metavar="[-- ENGINE ARGS]", help="Passed on to the engine that is launched."),
    ] = None,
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
    device: Annotated[str | None, option(_SERVER, "--device cpu|cuda", "For the embedded engine.")] = None,
    patches: Annotated[
        list[str] | None, option(_PLUGIN, "--patch NAME", "Fix a known bug; auto: all that the release has.")
    ] = None,
    request_log: Annotated[
        bool, option(_PLUGIN, "--request-log", "Log exact counts for each request.")
    ] = False,
    kv_audit: Annotated[bool, option(_PLUGIN, "--kv-audit", "Report cached blocks that change.")] = False,
) -> Target:
    return Target(
        url=url,
        metrics_url=metrics_url,
        engine=engine,
        vllm=vllm,
        model=model,
        engine_args=tuple(engine_args or ()),
        patches=tuple(patches or ()),
        faults=tuple(sorted(parse_faults(faults or []))),
        device=device,
        request_log=request_log,
        kv_audit=kv_audit,
    )
