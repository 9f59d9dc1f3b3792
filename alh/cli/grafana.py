"""`alh grafana`."""

import os
from typing import Annotated

import typer

from alh.alerts.options import GRAFANA_URL_VARIABLE, GrafanaAccess
from alh.cli.option_groups import option


def commands() -> typer.Typer:
    text = "Set up Grafana.\n\nExample: alh grafana push --url https://grafana.example.com"
    group = typer.Typer(name="grafana", help=text, no_args_is_help=True)
    group.command()(push)
    return group


def push(
    url: Annotated[str, option("Grafana", "--url URL", "Where Grafana is.", GRAFANA_URL_VARIABLE)],
    folder: Annotated[
        str | None, option("Grafana", "--folder UID", "An existing folder. Default: one named alh.")
    ] = None,
) -> None:
    """Upload the dashboard, in place of any earlier upload. The token comes from ALH_GRAFANA_TOKEN.

    Example: alh grafana push --url https://grafana.example.com
    """
    access = GrafanaAccess.parse("--url", url, os.environ)
    from alh.alerts.grafana import Grafana

    print(Grafana(access).push(folder))
