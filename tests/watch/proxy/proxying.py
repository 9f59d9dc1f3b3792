"""A watch with a proxy in front of a scripted server, inside the test's own process."""

import json
import re
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from random import Random

import aiohttp
from aiohttp import web

from alh.alerts.options import Address
from alh.watch.sources.options import ProxyOptions
from tests.watch.watching import stored, watching

CHAT = "/v1/chat/completions"


def prose(seed, words):
    rng = Random(seed)
    return " ".join(f"zq{rng.randrange(10**5)}{'.' * (n % 9 == 8)}" for n in range(words))


def chat(system, question, **fields):
    messages = [{"role": "system", "content": system}, {"role": "user", "content": question}]
    return {"model": "fake", "messages": messages, **fields}


def events(*chunks):
    return b"".join(b"data: %s\n\n" % json.dumps(chunk, separators=(",", ":")).encode() for chunk in chunks)


@dataclass
class Engine:
    """Words its answers as vLLM 0.32 does, and takes three tokens a step."""

    damaged: str | None = None  # prompts that hold this take 1.2, except under a salt
    bodies: list = field(default_factory=list)
    resets: int = 0

    async def __call__(self, request):
        if request.path == "/v1/models":
            return web.json_response({"data": [{"id": "fake", "max_model_len": 8192}]})
        if request.path == "/reset_prefix_cache":
            self.damaged, self.resets = None, self.resets + 1
            return web.json_response({"success": True})
        if request.path != CHAT:
            return web.Response(status=404)
        self.bodies.append(body := json.loads(text := await request.text()))
        tokens = body.get("max_tokens", 40)
        is_damaged = self.damaged and self.damaged in text and "cache_salt" not in body
        steps, prompt_tokens = round(tokens / (1.2 if is_damaged else 3)), text.count(" ")
        cached = 0 if "cache_salt" in body else prompt_tokens // 16 * 16
        usage = {"prompt_tokens": prompt_tokens, "completion_tokens": tokens}
        stamp = {"system_fingerprint": "vllm-0.32.0"}
        counts = {"num_spec_steps": steps, "num_accepted_draft_tokens": tokens - steps}
        totals = {
            "usage": usage | {"prompt_tokens_details": {"cached_tokens": cached}},
            **stamp,
            "metrics": {"speculative_decoding": counts},
        }
        said = "a" * 50 if "stutter" in text else prose(0, 12)
        if not body.get("stream"):
            choice = {"message": {"content": said}, "finish_reason": "length"}
            return web.json_response({"choices": [choice], **totals})
        first = {"choices": [{"delta": {"content": said}, "finish_reason": None}]}
        last = {"choices": [{"delta": {}, "finish_reason": "length"}]}
        wants_usage = (body.get("stream_options") or {}).get("include_usage")
        chunks = (first, last, {"choices": [], **totals}) if wants_usage else (first, last | stamp)
        return web.Response(body=events(*chunks) + b"data: [DONE]\n\n", content_type="text/event-stream")


@asynccontextmanager
async def upstream(handler):
    runner = web.ServerRunner(
        web.Server(handler, handler_cancellation=True, auto_decompress=False), shutdown_timeout=0.01
    )
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    try:
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()


@asynccontextmanager
async def proxying(folder, handler, base="", **options):
    """The watch, with the proxy's `url`, the `direct` one, and a `client` that adds nothing of its own."""

    async def all_but_metrics(request):
        return web.Response(status=404) if request.path.endswith("/metrics") else await handler(request)

    proxy = ProxyOptions(listen=Address.parse("0"), drain_s=30)
    async with (
        upstream(all_but_metrics) as direct,
        aiohttp.ClientSession(
            skip_auto_headers=("Accept", "Accept-Encoding", "User-Agent"), auto_decompress=False
        ) as client,
        watching(folder, urls=(direct + base,), proxy=proxy, **options) as watch,
    ):
        watch.url = re.search(r"the proxy is at (\S+),", watch.said)[1]
        watch.direct, watch.client = direct, client
        yield watch


async def post(watch, body, url=None, **options):
    async with watch.client.post((url or watch.url) + CHAT, json=body, **options) as response:
        return response.status, await response.read()


def column(folder, name, role="traffic"):
    return stored(folder, f"SELECT {name} FROM requests WHERE role = '{role}' ORDER BY rowid")


def on_disk(folder):
    return b"".join(path.read_bytes() for path in folder.iterdir())
