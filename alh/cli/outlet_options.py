"""The options for metrics and alerts that `soak` and `watch` share, declared once."""

import os
from functools import partial
from typing import Annotated

from alh.alerts.options import (
    GRAFANA_URL_VARIABLE,
    Address,
    GrafanaAccess,
    OutletOptions,
    parse_label,
    secret_url,
)
from alh.cli.option_groups import option

_option = partial(option, "Metrics and alerts")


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
