"""Whether a minute of `alh fuzz` finds each fault, and whether its script then tells a faulty engine from a sound one.

python -m benchmarks.fuzz_faults --out DIR [FAULT ...]

A fault is one of the embedded engine's, or a narrow one that a proxy plants in front of a sound engine. Every server
is a fresh one.
"""

import argparse
import asyncio
import json
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import aiohttp
from aiohttp import web
from msgspec.structs import replace

from alh.launch.server import open_server
from alh.launch.target import Target
from alh.workload.spec import EngineSettings, load_spec
from benchmarks.watch_replicas import serving

Json = dict[str, Any]
_ENGINE_FAULTS = {
    "stale-lookahead": "canary",
    "nan-draft": "canary",
    "eagle-drop-spiral": "canary-window",
    "sparse-retention": "canary-window",
}
_PLANTED = (
    "chat-at-a-block-edge",
    "repeats-when-crowded",
    "fails-a-retry",
    "salt-lost-with-token-ids",
    "stop-kept-unstreamed",
    "long-answer-miscounted",
)


class _Proxy:
    def __init__(self, session: aiohttp.ClientSession, url: str, fault: str) -> None:
        self._session, self._url, self._fault = session, url, fault
        self._in_flight = 0
        self._cancelled: Json | None = None

    async def relay(self, request: web.Request) -> web.StreamResponse:
        body = await request.json() if request.can_read_body else {}
        if self._fault == "fails-a-retry" and body == self._cancelled:
            return web.Response(status=500, text="a request of this id is still running")
        if self._fault == "salt-lost-with-token-ids" and isinstance(body.get("prompt"), list):
            body.pop("cache_salt", None)
        self._in_flight += 1
        response = web.StreamResponse()
        try:
            async with self._session.request(
                request.method, self._url + request.path, json=body or None
            ) as answer:
                response.set_status(answer.status)
                await response.prepare(request)
                async for line in answer.content:
                    await response.write(self._spoilt(line, body) if answer.status == 200 else line)
        except (ConnectionError, asyncio.CancelledError):
            self._cancelled = body
        finally:
            self._in_flight -= 1
        return response

    def _spoilt(self, line: bytes, body: Json) -> bytes:
        opening, brace, rest = line.partition(b"{")
        if not (brace and "max_tokens" in body):
            return line
        chunk = json.loads(brace + rest)
        choice, usage = (chunk.get("choices") or [{}])[0], chunk.get("usage") or {}
        words = len(body.get("messages", [{"content": ""}])[0]["content"].split())
        match self._fault:
            case "chat-at-a-block-edge" if words and words % 32 == 0 and choice.get("finish_reason"):
                (choice.get("delta") or choice.get("message") or {})["content"] = " zuru"
            case "repeats-when-crowded" if self._in_flight >= 12 and choice.get("text"):
                choice["text"] *= 2
            case "stop-kept-unstreamed" if body.get("stop") and not body["stream"] and "text" in choice:
                choice["text"] += body["stop"][0]
            case "long-answer-miscounted" if usage.get("completion_tokens", 0) > 128:
                usage["completion_tokens"] -= 1
        return opening + json.dumps(chunk).encode() + b"\n"


@asynccontextmanager
async def _server(fault: str, is_on: bool, folder: Path) -> AsyncIterator[str]:
    faults = (fault,) if is_on and fault in _ENGINE_FAULTS else ()
    spec = replace(load_spec("canary"), engine=EngineSettings())
    async with open_server(Target(model=_ENGINE_FAULTS.get(fault), faults=faults), spec, folder) as server:
        url = server.transport.endpoint.url
        if not is_on or faults:
            yield url
            return
        async with (
            aiohttp.ClientSession() as session,
            serving([web.route("*", "/{path:.*}", _Proxy(session, url, fault).relay)]) as address,
        ):
            yield f"http://{address}"


async def _status(*argv: object, log: Path) -> int:
    with log.open("a") as output:
        process = await asyncio.create_subprocess_exec(
            sys.executable, *map(str, argv), stdout=output, stderr=output
        )
        return await process.wait()


async def is_shown(fault: str, folder: Path) -> bool:
    folder.mkdir(parents=True)
    run, log = folder / "run", folder / "output.log"
    fuzz = "-m", "alh", "fuzz", "--duration", "60s", "--out", run
    if fault in _ENGINE_FAULTS:
        found = await _status(*fuzz, "--model", _ENGINE_FAULTS[fault], "--fault", fault, log=log)
    else:
        async with _server(fault, True, folder) as url:
            found = await _status(*fuzz, "--url", url, log=log)
    if found != 1:
        print(f"{fault}: missed, with exit {found}", flush=True)
        return False
    statuses = []
    for is_on in (True, False):
        async with _server(fault, is_on, folder) as url:
            statuses.append(await _status(run / "repro.py", url, log=log))
    [config] = json.loads((run / "verdict.json").read_text())["configs"]
    print(
        f"{fault}: {config['oracle']} after {config['traffic_s']:.0f} s and {config['requests']:,} requests, "
        f"shrunk to {config['shrunk_to']}; the script exits {statuses[0]}, and {statuses[1]} on a sound engine",
        flush=True,
    )
    return statuses == [1, 0]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("faults", nargs="*", default=[*_ENGINE_FAULTS, *_PLANTED])
    parser.add_argument("--out", type=Path, required=True)
    options = parser.parse_args()
    shown = [asyncio.run(is_shown(fault, options.out / fault)) for fault in options.faults]
    sys.exit(not all(shown))
