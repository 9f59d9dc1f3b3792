"""The HTTP routes. A client that hangs up cancels its handler, which aborts its requests."""

import asyncio
import secrets
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_LATEST

from alh.engine.api.bodies import ChatBody, CompletionBody, Generation, TokenizeBody, parse_body
from alh.engine.api.errors import ApiError, engine_dead
from alh.engine.api.intake import Intake
from alh.engine.api.metrics import Metrics, Stopwatch
from alh.engine.api.reply import VERSION, Json, Reply
from alh.engine.loop import EngineDeadError, EngineLoop
from alh.engine.options import Limits
from alh.engine.request import Request

MAX_BODY_BYTES = 8 * 1024 * 1024


class Routes:
    def __init__(self, engine: EngineLoop, intake: Intake, limits: Limits) -> None:
        self._engine = engine
        self._intake = intake
        self._limits = limits
        self._metrics = Metrics(engine.scheduler, limits, intake.model_name)
        self._started_at = int(time.time())

    def application(self) -> web.Application:
        app = web.Application(middlewares=[_errors_as_json], client_max_size=MAX_BODY_BYTES)
        app.router.add_post("/v1/completions", self._completions)
        app.router.add_post("/v1/chat/completions", self._chat)
        app.router.add_get("/v1/models", self._models)
        app.router.add_post("/tokenize", self._tokenize)
        app.router.add_post("/reset_prefix_cache", self._reset_prefix_cache)
        app.router.add_get("/health", self._health)
        app.router.add_get("/version", self._version)
        app.router.add_get("/metrics", self._scrape)
        return app

    async def _completions(self, http: web.Request) -> web.StreamResponse:
        body = parse_body(await http.read(), CompletionBody)
        return await self._answer(http, body, self._intake.completion(body))

    async def _chat(self, http: web.Request) -> web.StreamResponse:
        body = parse_body(await http.read(), ChatBody)
        return await self._answer(http, body, self._intake.chat(body))

    async def _models(self, _: web.Request) -> web.Response:
        model = {
            "id": self._intake.model_name,
            "object": "model",
            "created": self._started_at,
            "owned_by": "alh",
            "max_model_len": self._limits.max_model_len,
        }
        return _json({"object": "list", "data": [model]})

    async def _tokenize(self, http: web.Request) -> web.Response:
        # In a thread: unlike a prompt, this text may be far longer than the context.
        tokens = await asyncio.to_thread(self._intake.tokenize, parse_body(await http.read(), TokenizeBody))
        return _json(
            {
                "count": len(tokens),
                "max_model_len": self._limits.max_model_len,
                "tokens": tokens,
                "token_strs": None,
            }
        )

    async def _reset_prefix_cache(self, http: web.Request) -> web.Response:
        if http.query.get("reset_running_requests", "").lower() in ("true", "1", "yes", "on"):
            self._engine.scheduler.preempt_all()
        return _json({"success": self._engine.scheduler.cache.reset()})

    async def _health(self, _: web.Request) -> web.Response:
        return web.Response(status=503 if self._engine.dead else 200)

    async def _version(self, _: web.Request) -> web.Response:
        return _json({"version": VERSION})

    async def _scrape(self, _: web.Request) -> web.Response:
        return web.Response(body=self._metrics.render(), headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def _answer(
        self, http: web.Request, body: Generation, requests: list[Request]
    ) -> web.StreamResponse:
        if self._engine.dead:
            raise engine_dead()
        # A header may hold bytes that are not UTF-8, which JSON cannot carry.
        request_id = http.headers.get("X-Request-Id", "").encode(
            errors="replace"
        ).decode() or secrets.token_hex(8)
        reply = Reply(request_id, body, requests, self._intake, self._limits.draft_tokens)
        async with aclosing(self._generate(reply, requests)) as chunks:
            if body.stream:
                return await _stream(http, chunks)
            async for _ in chunks:
                pass
        return _json(reply.whole())

    async def _generate(self, reply: Reply, requests: Sequence[Request]) -> AsyncGenerator[Json]:
        stopwatches = {request: Stopwatch(self._metrics, time.monotonic()) for request in requests}
        try:
            with self._engine.submit(requests) as subscription:
                for chunk in reply.opening_chunks():
                    yield chunk
                while not reply.finished:
                    progress = await subscription.next()
                    request, choice = progress.request, reply.choices[progress.request]
                    if choice.finish_reason:  # a stop text ended it, and this step was already queued
                        continue
                    chunk = reply.add(progress)
                    stopwatches[request].on_tokens(
                        time.monotonic(), len(choice.tokens), bool(choice.finish_reason)
                    )
                    if choice.finish_reason:
                        self._engine.scheduler.finish(request, choice.finish_reason)
                    yield chunk
        except EngineDeadError:
            raise engine_dead() from None
        finally:
            for choice in reply.choices.values():
                self._metrics.finished[choice.finish_reason or "abort"].inc()
        for chunk in reply.closing_chunks():
            yield chunk


async def _stream(http: web.Request, chunks: AsyncGenerator[Json]) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream; charset=utf-8"})
    with suppress(ConnectionError):
        await response.prepare(http)
        try:
            async for chunk in chunks:
                await response.write(_event(chunk))
        except ApiError as error:
            await response.write(_event(error.body))
        await response.write_eof(b"data: [DONE]\n\n")
    return response


def _event(value: Json) -> bytes:
    return b"data: " + msgspec.json.encode(value) + b"\n\n"


def _json(value: Json, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(value), status=status, content_type="application/json")


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except ApiError as error:
        return _json(error.body, error.status)
    except web.HTTPClientError as error:
        return _json(ApiError(error.text or error.reason, status=error.status).body, error.status)
