"""`alh grafana`."""

import os
from typing import Annotated

import typer

from alh.alerts.options import GRAFANA_URL_VARIABLE, GrafanaAccess
from alh.cli.option_groups import option


def commands() -> typer.Typer:
    group = typer.Typer(name="grafana", help="Set up Grafana.", no_args_is_help=True)
    group.command()(push)
    return group


def push(
    url: Annotated[str, option("Grafana", "--url URL", "Where Grafana is.", GRAFANA_URL_VARIABLE)],
    folder: Annotated[
        str | None, option("Grafana", "--folder UID", "An existing folder. Default: one named alh.")
    ] = None,
) -> None:
    """Upload the dashboard, in place of any earlier upload. The token comes from ALH_GRAFANA_TOKEN."""
    access = GrafanaAccess.parse("--url", url, os.environ)
    from alh.alerts.grafana import Grafana

    print(Grafana(access).push(folder))
