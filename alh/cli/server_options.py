"""The options that say which server to attach to or launch."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from alh.cli.option_groups import option, takes
from alh.engine.options import parse_faults
from alh.launch.target import Target
from alh.server.access import Access

_SERVER, _ACCESS, _PLUGIN = "Server", "Headers and TLS", "Inside a launched vLLM"


def read_access(
    *,
    headers: Annotated[
        list[str] | None, option(_ACCESS, "--header 'NAME: VALUE'", "Sent with every request. Repeatable.")
    ] = None,
    header_variables: Annotated[
        list[str] | None,
        option(_ACCESS, "--header-env NAME=VARIABLE", "The same, with its value in the environment."),
    ] = None,
    ca_bundle: Annotated[
        Path | None, option(_ACCESS, "--ca-bundle FILE", "PEM certificates to trust besides the system's.")
    ] = None,
) -> Access:
    return Access(
        headers=tuple(headers or ()), header_variables=tuple(header_variables or ()), ca_bundle=ca_bundle
    )


@takes("access", read_access)
def read_target(
    *,
    engine_args: Annotated[
        list[str] | None,
        Argument(metavar="[-- ENGINE ARGS]", help="Passed on to the engine that is launched."),
    ] = None,
    urls: Annotated[
        list[str] | None, option(_SERVER, "--url URL", "A server that is already up. Repeat it for replicas.")
    ] = None,
    metrics_urls: Annotated[
        list[str] | None,
        option(
            _SERVER, "--metrics-url URL", "Its /metrics, if that is elsewhere. Repeat it for each worker."
        ),
    ] = None,
    access: Access,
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
        urls=tuple(urls or ()),
        metrics_urls=tuple(metrics_urls or ()),
        access=access,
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
