"""An OpenAI-compatible server that answers at once, so that a client's own cost is all there is to measure.

Its acceptance length differs from prompt to prompt, which gives alh's detector real work.
"""

import re
import sys
import time
import zlib
from functools import cache

import msgspec
import uvloop
from aiohttp import web

from benchmarks.watch_replicas import Page, Replica

MODEL = "mock"
_BYTES_PER_TOKEN = 4.5
_CACHED_SHARE = 0.9
_CACHE_TOKENS = 4_000_000
_DRAFT_TOKENS = 5
_VARIANTS = 16


class _Limits(msgspec.Struct):
    max_tokens: int | None = None
    max_completion_tokens: int | None = None


def _event(**chunk: object) -> bytes:
    head = {"id": "cmpl-0123456789abcdef", "created": 1_800_000_000, "model": MODEL}
    return b"data: " + msgspec.json.encode(head | chunk) + b"\n\n"


@cache
def _steps(chat: bool, tokens: int, variant: int, longest: int) -> tuple[bytes, dict[str, object]]:
    """An event for each verify step, and the counts of speculation."""
    sizes = [1]
    while left := tokens - sum(sizes):
        sizes.append(min(left, 1 + zlib.crc32(bytes([variant, len(sizes) % 256])) % longest))
    kind, events = "chat.completion.chunk" if chat else "text_completion", []
    for step, size in enumerate(sizes, 1):
        text = "".join(f" w{step:02}{place}" for place in range(size))  # one word again and again would alert
        choice = {"delta": {"content": text}} if chat else {"text": text}
        choice |= {"index": 0, "logprobs": None, "finish_reason": "length" if step == len(sizes) else None}
        events.append(_event(object=kind, choices=[choice]))
    return b"".join(events), {
        "num_spec_steps": len(sizes) - 1,
        "num_accepted_draft_tokens": tokens - len(sizes),
        "acceptance_histogram": [sizes[1:].count(size) for size in range(1, _DRAFT_TOKENS + 2)],
    }


class Mock:
    def __init__(self) -> None:
        self._requests = self._bytes = 0
        self._first_at: float | None = None
        self._page, self._replica = Page(), Replica(MODEL, time.time())

    def longest_step(self, body: bytes) -> int:
        return _DRAFT_TOKENS

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/v1/completions", self.complete),
            web.post("/v1/chat/completions", self.complete),
            web.get("/v1/models", self.models),
            web.get("/metrics", self.metrics),
            web.get("/tally", self.tally),
        ]

    async def complete(self, request: web.Request) -> web.StreamResponse:
        return web.Response(body=await self.answer(request), content_type="text/event-stream")

    async def answer(self, request: web.Request) -> bytes:
        self._first_at = self._first_at or time.time()
        body = await request.read()
        self._requests += 1
        self._bytes += len(body)
        limits = msgspec.json.decode(body, type=_Limits)
        tokens = limits.max_tokens or limits.max_completion_tokens or 16
        prompt_tokens = int(len(body) / _BYTES_PER_TOKEN)
        chat = "chat" in request.path
        # By the question, near the end of the text, so that a prompt always gets the same answer.
        question = body[body.rfind(b"Question") :].partition(b'"')[0]
        events, counts = _steps(chat, tokens, zlib.crc32(question) % _VARIANTS, self.longest_step(body))
        usage = {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": tokens,
            "total_tokens": prompt_tokens + tokens,
            "prompt_tokens_details": {"cached_tokens": int(prompt_tokens * _CACHED_SHARE)},
        }
        kind = "chat.completion.chunk" if chat else "text_completion"
        last = _event(object=kind, choices=[], usage=usage, metrics={"speculative_decoding": counts})
        return events + last + b"data: [DONE]\n\n"

    async def models(self, _: web.Request) -> web.Response:
        return web.json_response({"data": [{"id": MODEL, "root": MODEL, "max_model_len": 131_072}]})

    async def metrics(self, _: web.Request) -> web.Response:
        """A whole vLLM page, which costs as much to read as a real one."""
        page = self._page.of(self._replica.scrape(time.time()))
        return web.Response(text=re.sub(r'(?<=kv_cache_size_tokens=")\d+', str(_CACHE_TOKENS), page))

    async def tally(self, _: web.Request) -> web.Response:
        return web.json_response(
            {"requests": self._requests, "bytes": self._bytes, "first_at": self._first_at}
        )


def serve(port: int, mock: Mock) -> None:
    app = web.Application(client_max_size=2**24)
    app.add_routes(mock.routes())
    web.run_app(app, host="127.0.0.1", port=port, print=None, access_log=None, loop=uvloop.new_event_loop())


if __name__ == "__main__":
    serve(int(sys.argv[1]), Mock())
