"""The options that several commands share, declared once: outlets, the server, and a soak's load."""

import os
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument

from alh.alerts.options import (
    GRAFANA_URL_VARIABLE,
    Address,
    GrafanaAccess,
    OutletOptions,
    parse_label,
    secret_url,
)
from alh.cli.option_groups import option, takes
from alh.durations import parse_duration
from alh.engine.options import parse_faults
from alh.errors import UsageError
from alh.launch.target import Target
from alh.run.folder import new_run_folder
from alh.server.access import Access
from alh.soak.options import SoakOptions

_option = partial(option, "Metrics and alerts")
_SERVER, _ACCESS, _PLUGIN = "Server", "Headers and TLS", "Inside a launched vLLM"
_LOAD, _RESULT = "Load", "Result"
_DEFAULT_DURATION = "10m"

SloOption = Annotated[
    list[str] | None, option(_RESULT, "--slo FIGURE=TIME", "A limit, like ttft_p99=500ms. Repeatable.")
]
ColumnOption = Annotated[
    list[str] | None,
    option("Logs", "--column NAME=PATH", "Where a log has a column, like cached_tokens=kv.hit. Repeatable."),
]


def read_outlet_options(
    listen: Annotated[
        str | None, _option("--listen HOST:PORT", "Serve Prometheus metrics. A bare port is on loopback.")
    ] = None,
    alertmanager: Annotated[
        list[str] | None,
        _option("--alertmanager URL", "Send alerts here; repeat for a cluster.", "ALH_ALERTMANAGER_URL"),
    ] = None,
    webhook: Annotated[
        str | None, _option("--webhook URL", "Post alerts as JSON.", "ALH_WEBHOOK_URL")
    ] = None,
    slack: Annotated[
        str | None, _option("--slack URL", "Post alerts to a Slack webhook.", "ALH_SLACK_URL")
    ] = None,
    grafana: Annotated[
        str | None, _option("--grafana URL", "Annotate alerts and restarts.", GRAFANA_URL_VARIABLE)
    ] = None,
    run_name: Annotated[
        str | None, _option("--run-name NAME", "The `run` label. Default: the name of the run's folder.")
    ] = None,
    alert_labels: Annotated[
        list[str] | None, _option("--alert-label NAME=VALUE", "Added to each alert, for routing.")
    ] = None,
) -> OutletOptions:
    return OutletOptions(
        listen=None if listen is None else Address.parse(listen),
        alertmanager_urls=tuple(secret_url("--alertmanager", url) for url in alertmanager or ()),
        webhook_url=None if webhook is None else secret_url("--webhook", webhook),
        slack_url=None if slack is None else secret_url("--slack", slack),
        grafana=None if grafana is None else GrafanaAccess.parse("--grafana", grafana, os.environ),
        run_name=run_name,
        alert_labels=tuple(map(parse_label, alert_labels or ())),
    )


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
    allowed_workers: Annotated[
        list[str] | None,
        option(
            _ACCESS, "--allow-workers NET|HOST", "Read a front's workers here, like 10.2.0.0/16. Repeatable."
        ),
    ] = None,
) -> Access:
    return Access(
        headers=tuple(headers or ()),
        header_variables=tuple(header_variables or ()),
        ca_bundle=ca_bundle,
        allowed_workers=tuple(allowed_workers or ()),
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
    slos: SloOption = None,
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
        slos=tuple(slos or ()),
        baseline=baseline,
        out=out or new_run_folder(),
        outlets=outlets,
    )
