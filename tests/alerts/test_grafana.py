import asyncio
import json
import socket
import time

import pytest
from aiohttp import web

from alh.alerts.grafana import Grafana, dashboard_path
from alh.alerts.options import GRAFANA_TOKEN_VARIABLE, GrafanaAccess
from alh.errors import UsageError
from alh.model.batch import Batch
from alh.model.records import Event, EventKind
from tests.alerts.fake_grafana import open_grafana
from tests.alerts.harness import AWKWARD, SECRET, finding, outlets_for
from tests.command import alh

DASHBOARD = json.loads(dashboard_path().read_text())


def access(url, token=SECRET):
    return GrafanaAccess.parse("--url", url, {GRAFANA_TOKEN_VARIABLE: token})


async def push(url, token=SECRET, folder=None):
    return await asyncio.to_thread(Grafana(access(url, token)).push, folder)


async def test_the_command_uploads_the_dashboard_and_can_be_repeated(monkeypatch, tmp_path):
    monkeypatch.setenv(GRAFANA_TOKEN_VARIABLE, f"{SECRET}\n")
    async with open_grafana() as grafana:
        await push(grafana.url)
        done = await asyncio.to_thread(alh, "grafana", "push", "--url", grafana.url, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (0, f"{grafana.url}/d/alh\n")
    [upload] = grafana.dashboards.values()
    assert (upload["dashboard"], upload["folderUid"]) == (DASHBOARD, "alh")


async def test_a_password_an_organization_and_a_folder_of_the_users():
    folders = {"llm": {"uid": "llm", "title": "LLM"}}
    async with open_grafana(authorization="Basic bWU6cEBzcw==", folders=folders) as grafana:
        link = await push(grafana.url.replace("//", "//me:p%40ss@") + "/?orgId=2", token="", folder="llm")
    assert (link, grafana.organizations, list(folders)) == (f"{grafana.url}/d/alh", {"2"}, ["llm"])
    assert grafana.dashboards["alh"]["folderUid"] == "llm"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"authorization": "Bearer other"}, "HTTP 401; put a service account's token in ALH_GRAFANA_TOKEN"),
        ({"folders": {"x": {"title": "alh"}}}, "HTTP 409; .* --folder"),
        (
            {"instead": web.Response(text="<h1>Log in</h1>", content_type="text/html")},
            "not come from Grafana",
        ),
        ({"instead": web.Response(body=b"{", content_type="application/json")}, "not come from Grafana"),
        ({"instead": web.Response(status=502, text=SECRET)}, "HTTP 502"),
    ],
)
async def test_a_failed_push_says_why_without_the_token(settings, message):
    async with open_grafana(**settings) as grafana:
        with pytest.raises(UsageError, match=message) as raised:
            await push(grafana.url)
    assert SECRET not in str(raised.value)


async def test_a_grafana_that_is_down():
    with socket.socket() as closed, pytest.raises(UsageError, match=r"Grafana: connection refused$"):
        closed.bind(("127.0.0.1", 0))
        await push(f"http://127.0.0.1:{closed.getsockname()[1]}")


async def test_alerts_and_restarts_become_the_annotations_that_the_dashboard_asks_for():
    began_ms = int(time.time() * 1000)
    async with (
        open_grafana(instead=web.Response(status=503)) as grafana,
        outlets_for(grafana=access(grafana.url)) as outlets,
    ):
        outlets.follow([finding(AWKWARD)])
        outlets.follow([])
        outlets.observe(Batch.of([Event(observed_at=1234.5, kind=EventKind.CACHE_RESET)]))
    asked = [query["target"]["tags"] for query in DASHBOARD["annotations"]["list"]]
    assert [each["tags"] for each in grafana.annotations] == [
        [tag.replace("$run", "prod") for tag in tags] for tags in asked
    ]
    alert, _, reset = grafana.annotations
    assert began_ms <= alert["time"] <= time.time() * 1000
    assert "&lt;img src=x&gt;" in alert["text"]
    assert "<" not in alert["text"].replace("<br>", "")
    assert (reset["time"], reset["text"]) == (1_234_500, "The prefix cache was reset.")
