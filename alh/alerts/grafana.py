"""Grafana's HTTP API, through grafana-client: the dashboard, and annotations on it."""

import asyncio
import json
from collections.abc import Callable
from http import HTTPStatus
from pathlib import Path
from typing import Any

from grafana_client import GrafanaApi
from grafana_client.client import GrafanaException

from alh import __version__
from alh.alerts.bodies import Annotation
from alh.alerts.options import GRAFANA_TOKEN_VARIABLE, GrafanaAccess
from alh.alerts.receiver import TIMEOUT_S, Failure
from alh.errors import UsageError
from alh.files.shipped import shipped_folder

_FOLDER = "alh"  # its title and its uid
_HINTS: dict[int | None, str] = {
    HTTPStatus.UNAUTHORIZED: f"put a service account's token in {GRAFANA_TOKEN_VARIABLE}",
    HTTPStatus.FORBIDDEN: "the account needs the Editor role",
    HTTPStatus.NOT_FOUND: "check that the URL is Grafana's root, and that the folder exists",
    HTTPStatus.BAD_REQUEST: "a dashboard that is provisioned from a file cannot be replaced through the API",
    HTTPStatus.CONFLICT: f"if there is a folder named {_FOLDER} already, give its uid as --folder",
}


class _RefusedError(Exception):
    def __init__(self, failure: Failure, status: int | None = None) -> None:
        self.failure = failure
        self.status = status


def dashboard_path() -> Path:
    return shipped_folder("dashboards") / "alh.json"


class Grafana:
    def __init__(self, access: GrafanaAccess) -> None:
        self._root = access.root
        scheme, _, address = access.root.partition("://")
        # All of the address goes in as the host: `from_url` mangles sub-paths and IPv6 literals.
        self._api = GrafanaApi(
            access.credential,
            host=address,
            protocol=scheme,
            timeout=TIMEOUT_S,
            organization_id=access.organization,
        )

    def push(self, folder_uid: str | None = None) -> str:
        """Creates or replaces the dashboard, and returns its URL."""
        try:
            upload = {
                "dashboard": json.loads(dashboard_path().read_bytes()),
                "folderUid": folder_uid or self._own_folder(),
                "overwrite": True,
                "message": f"Pushed by alh {__version__}",
            }
            uid = _ask("uid", lambda: self._api.dashboard.update_dashboard(upload))
        except _RefusedError as refusal:
            hint = f"; {_HINTS[refusal.status]}" if refusal.status in _HINTS else ""
            raise UsageError(f"could not push to Grafana: {refusal.failure.reason}{hint}") from None
        return f"{self._root}/d/{uid}"

    async def annotate(self, annotation: Annotation) -> Failure | None:
        def add() -> object:
            at_ms = round(annotation.at * 1000)
            return self._api.annotations.add_annotation(
                time_from=at_ms, time_to=at_ms, tags=annotation.tags, text=annotation.html
            )

        try:
            await asyncio.to_thread(_ask, "id", add)
        except _RefusedError as refusal:
            return refusal.failure
        return None

    def _own_folder(self) -> object:
        try:
            return _ask("uid", lambda: self._api.folder.get_folder(_FOLDER))
        except _RefusedError as refusal:
            # An account with no right to a folder is not told whether it exists.
            if refusal.status not in (HTTPStatus.NOT_FOUND, HTTPStatus.FORBIDDEN):
                raise
        return _ask("uid", lambda: self._api.folder.create_folder(_FOLDER, uid=_FOLDER))


def _ask(key: str, request: Callable[[], Any]) -> object:
    """One field of the answer. Without it, what answered was not the API: a login page, say."""
    try:
        answer = request()
    except GrafanaException as error:
        raise _RefusedError(Failure.of_status(error.status_code), error.status_code) from None
    except json.JSONDecodeError:
        answer = None
    except (OSError, ValueError) as error:
        raise _RefusedError(Failure.of_error(error)) from None
    if not isinstance(answer, dict) or key not in answer:
        raise _RefusedError(Failure("the answer did not come from Grafana's API", is_final=True))
    return answer[key]
