"""The part of Grafana's HTTP API that alh uses, written from its documentation, and served under a sub-path."""

from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from aiohttp import web
from aiohttp.test_utils import TestServer

from tests.alerts.harness import SECRET


def refusal(status, message):
    return web.json_response({"message": message}, status=status)


@dataclass
class FakeGrafana:
    authorization: str = f"Bearer {SECRET}"
    instead: web.Response | None = None  # the next answer, from a proxy in front of it
    url: str = ""
    organizations: set = field(default_factory=set)
    folders: dict = field(default_factory=dict)
    dashboards: dict = field(default_factory=dict)
    annotations: list = field(default_factory=list)

    @web.middleware
    async def guard(self, request, handler):
        if self.instead is not None:
            answer, self.instead = self.instead, None
            return answer
        if (given := request.headers.get("Authorization")) != self.authorization:
            return refusal(401, f"Invalid API key {given}")
        self.organizations.add(request.headers.get("X-Grafana-Org-Id"))
        return await handler(request)

    async def get_folder(self, request):
        folder = self.folders.get(request.match_info["uid"])
        return web.json_response(folder) if folder else refusal(404, "folder not found")

    async def create_folder(self, request):
        body = await request.json()
        if body["uid"] in self.folders or body["title"] in (f["title"] for f in self.folders.values()):
            return refusal(409, "a folder with the same name already exists")
        self.folders[body["uid"]] = {"id": 1, "uid": body["uid"], "title": body["title"]}
        return web.json_response(self.folders[body["uid"]])

    async def save_dashboard(self, request):
        body = await request.json()
        uid = body["dashboard"]["uid"]
        if body["dashboard"].get("id") or body["folderUid"] not in self.folders:
            return refusal(400, "folder or dashboard not found")
        if uid in self.dashboards and not body.get("overwrite"):
            return refusal(412, "The dashboard has been changed by someone else")
        self.dashboards[uid] = body
        return web.json_response({"id": 2, "uid": uid, "url": f"/sub/d/{uid}/slug", "status": "success"})

    async def annotate(self, request):
        body = await request.json()
        if not (body["text"] and isinstance(body["time"], int)):
            return refusal(400, "Failed to save annotation")
        self.annotations.append(body)
        return web.json_response({"message": "Annotation added", "id": len(self.annotations)})


@asynccontextmanager
async def open_grafana(**settings):
    grafana = FakeGrafana(**settings)
    app = web.Application(middlewares=[grafana.guard])
    app.router.add_get("/sub/api/folders/{uid}", grafana.get_folder)
    app.router.add_post("/sub/api/folders", grafana.create_folder)
    app.router.add_post("/sub/api/dashboards/db", grafana.save_dashboard)
    app.router.add_post("/sub/api/annotations", grafana.annotate)
    async with TestServer(app) as server:
        grafana.url = str(server.make_url("/sub"))
        yield grafana
