"""The options for metrics and alerts that `soak` and `watch` share, declared once."""

import os
from collections.abc import Callable
from functools import wraps
from inspect import Signature, signature
from typing import Annotated, Any

from typer import Option

from alh.outlets.options import Address, GrafanaAccess, OutletOptions, parse_label, secret_url


def _option(usage: str, text: str, variable: str | None = None) -> object:
    name, metavar = usage.split()
    panel = "Metrics and alerts"
    return Option(
        name, help=text, metavar=metavar, envvar=variable, rich_help_panel=panel, show_default=False
    )


def _read(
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
        str | None, _option("--grafana URL", "Annotate alerts and restarts.", "ALH_GRAFANA_URL")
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


def takes_outlet_options(command: Callable[..., None]) -> Callable[..., None]:
    """Shows typer the options above in place of the command's parameter `outlets`, an `OutletOptions`."""
    shared = signature(_read).parameters
    own = [parameter for parameter in signature(command).parameters.values() if parameter.name != "outlets"]
    parameters = [*own, *(parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in shared.values())]

    @wraps(command)
    def parsed(*leading: Any, **values: Any) -> None:
        outlets = _read(**{name: values.pop(name) for name in shared})
        command(*leading, outlets=outlets, **values)

    parsed.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    parsed.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return parsed
