"""A scripted OpenAI-compatible server, for the ways that real ones misbehave."""

import asyncio
import json
from collections.abc import Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from os.path import commonprefix

from aiohttp import web

from alh.load.client import Client
from alh.server.clock import Clock
from alh.server.endpoint import Endpoint, open_session
from alh.server.transport import Transport

STEP_TOKENS = 3


def event(**chunk):
    return f"data: {json.dumps(chunk)}\n\n".encode()


def streaming(*pieces, then=None):
    """An `answer` that writes these bytes, a piece at a time, and then awaits `then(response)`."""

    async def answer(request, _):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for piece in pieces:
            await response.write(piece)
            for _ in range(3):  # turns of the loop, in which the client reads it
                await asyncio.sleep(0)
        if then:
            await then(response)
        return response

    return answer


def prefix_cache(honours_salt=True, prompts=20, sends=1):
    """A `cached_tokens` that remembers the last so many prompts, and hits what so many of them had."""
    seen = []

    def cached_tokens(body, text):
        salt = body.get("cache_salt") if honours_salt else None
        prefixes = [commonprefix([text, old]) for its, old in seen if its == salt]  # noqa: RUF071
        shared = sorted([""] * sends + prefixes, key=len)[-sends]
        seen.append((salt, text))
        del seen[:-prompts]
        return 2 * shared.count(" ")

    return cached_tokens


@dataclass
class FakeServer:
    """Counts two tokens for each word and takes three tokens a step."""

    key: str | None = None
    context: int = 4096
    exact_counts: bool = True
    cached_tokens: Callable | None = None  # from a request's body and its text
    healthy_requests: float = float("inf")
    then: str = "hang"  # or "refuse", "reject" as a bad request, or "die" in mid-stream
    metrics: Callable | None = None  # gives the page, or a whole response
    word: Callable = lambda body: " word"
    answer: Callable | None = None  # an async handler, from the request and its body; None goes on as usual
    refuses: tuple = ()  # fields that it does not know
    card: dict = field(default_factory=dict)  # more of its entry in /v1/models
    url: str = ""
    paths: list = field(default_factory=list)
    bodies: list = field(default_factory=list)
    headers: list = field(default_factory=list)
    arrived: asyncio.Condition = field(default_factory=asyncio.Condition)

    async def wait_for(self, requests):
        async with self.arrived:
            await self.arrived.wait_for(lambda: len(self.bodies) >= requests)

    @web.middleware
    async def check_key(self, request, handler):
        self.headers.append(request.headers)
        self.paths.append(request.path)
        if self.key and request.headers.get("Authorization") != f"Bearer {self.key}":
            return web.json_response({"error": "Unauthorized"}, status=401)
        return await handler(request)

    async def models(self, _):
        return web.json_response({"data": [{"id": "fake", "max_model_len": self.context, **self.card}]})

    async def scrape(self, _):
        page = self.metrics() if self.metrics else web.Response(status=404)
        return web.Response(text=page) if isinstance(page, str) else page

    async def complete(self, request):
        body = await request.json()
        async with self.arrived:
            self.bodies.append(body)
            self.arrived.notify_all()
        if {*body, *body["stream_options"]} & {*self.refuses}:
            return web.json_response({"error": {"message": "unknown field"}}, status=400)
        if self.answer and (response := await self.answer(request, body)) is not None:
            return response
        trouble = self.then if len(self.bodies) > self.healthy_requests else None
        if trouble == "hang":
            await asyncio.Future()
        if trouble == "refuse":
            echo = request.headers.get("Authorization")
            return web.json_response({"error": {"message": f"no capacity for {echo}"}}, status=503)
        if trouble == "reject":
            return web.json_response({"error": {"message": "the prompt is too long"}}, status=400)
        events = list(self.stream(str(body.get("prompt") or body["messages"][0]["content"]), body))
        if trouble == "die":
            events[1:] = [event(error={"message": "EngineCore encountered an issue"})]
        return web.Response(body=b"".join(events) + b"data: [DONE]\n\n", content_type="text/event-stream")

    def stream(self, text, body):
        prompt_tokens = 2 * text.count(" ") + 7
        wanted = body["max_tokens"]
        totals = [*range(1, wanted, STEP_TOKENS), wanted]
        for total in totals:
            usage = {"prompt_tokens": prompt_tokens, "completion_tokens": total}
            choice = {"text": self.word(body), "finish_reason": "length" if total == wanted else None}
            per_chunk = body["stream_options"].get("continuous_usage_stats")
            yield event(choices=[choice], usage=usage if per_chunk else None)
        if self.cached_tokens:
            usage["prompt_tokens_details"] = {"cached_tokens": self.cached_tokens(body, text)}
        steps = len(totals) - 1
        counts = {"num_spec_steps": steps, "num_accepted_draft_tokens": steps * (STEP_TOKENS - 1)}
        yield event(
            choices=[], usage=usage, metrics={"speculative_decoding": counts} if self.exact_counts else None
        )


@asynccontextmanager
async def serving(tls=None, **settings):
    server = FakeServer(**settings)
    app = web.Application(middlewares=[server.check_key])
    app.router.add_get("/v1/models", server.models)
    app.router.add_get("/metrics", server.scrape)
    app.router.add_get("/prometheus/metrics", server.scrape)
    app.router.add_post("/v1/completions", server.complete)
    app.router.add_post("/v1/chat/completions", server.complete)
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls).start()
    server.url = f"{'https' if tls else 'http'}://127.0.0.1:{runner.addresses[0][1]}"
    try:
        yield server
    finally:
        await runner.cleanup()


@asynccontextmanager
async def client_of(server, records, key=None, timeout_s=60, estimator=None):
    async with open_session() as session:
        transport = Transport(session, replace(Endpoint.parse(server.url), api_key=key), Clock())
        yield Client(
            transport,
            records.append,
            model="fake",
            api="completions",
            timeout_s=timeout_s,
            estimator=estimator,
            reports_cached_tokens=False,
            caching=True,
        )
