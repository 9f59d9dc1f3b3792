"""Outlets as a run opens them, a finding to send through them, and a receiver that keeps what it gets."""

import asyncio
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from aiohttp import web
from aiohttp.test_utils import TestServer

from alh.alerts.options import OutletOptions
from alh.model.verdict import Finding, Shape, Signal
from alh.run.outlets import Outlets

SECRET = "T0-hunter2"
AWKWARD = '<!channel> *a* & "b" \\ <img src=x> `c` {{.}} (d|e)+ 日本'


def finding(prompt_type="chat", **fields):
    usual = {
        "signal": Signal.ACCEPTANCE_LENGTH,
        "shape": Shape.DRIFT,
        "alerted_at_s": 95.0,
        "baseline": 3.5,
        "current": 3.0,
        "message": f"{prompt_type} fell.",
    }
    return Finding(prompt_type=prompt_type, **usual | fields)


def outlets_for(notices=None, **options):
    notices = [] if notices is None else notices
    return Outlets(OutletOptions(**options), command="watch", run="prod", notice=notices.append)


@dataclass
class Inbox:
    statuses: list  # of its first answers; None never answers
    url: str = ""
    attempts: list = field(default_factory=list)
    authorization: str | None = None
    bodies: list = field(default_factory=list)  # those that it took

    async def take(self, request):
        assert request.content_type == "application/json"
        self.attempts.append(body := await request.json())
        self.authorization = request.headers.get("Authorization")
        status = self.statuses.pop(0) if self.statuses else 200
        if status is None:
            await asyncio.Future()
        if status == 200:
            self.bodies.append(body)
        return web.Response(status=status, text=request.path, headers={"Location": "/login"})


@asynccontextmanager
async def open_inbox(*statuses):
    inbox, app = Inbox(list(statuses)), web.Application()
    app.router.add_post("/{path:.*}", inbox.take)
    async with TestServer(app) as server:
        inbox.url = str(server.make_url(f"/{SECRET}"))
        yield inbox
