"""What `alh watch --proxy` costs, beside the least that an aiohttp proxy can do.

python -m benchmarks.proxy cost      CPU a request, and the time that each proxy adds to a first token
python -m benchmarks.proxy memory    over 400,000 requests
python -m benchmarks.proxy readers   with 1,000 clients that hardly read a stream that has no end

A prompt is one of 60 prefixes of 30K tokens (135 kB) and a question. Its client streams and asks for no usage, which is
the most work for alh. The mock gives 200 tokens in about 67 events, one write for each. CPU is the whole process's,
with alh's storing and judging. The proxies take turns, and so do the requests that are timed, one at a time.
"""

import asyncio
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from itertools import count

import aiohttp
import msgspec
import psutil
import uvloop
from aiohttp import web

from alh.launch.command import free_port
from alh.server.open_files import allow_many_connections
from benchmarks.load.meter import own_mb
from benchmarks.load.mock import Mock

_ROUTE = "/v1/chat/completions"
_PROMPT_BYTES, _TYPES = 135_000, 60
_SENTENCE = "The records blame a late frost, although nobody has been able to confirm this. "
_TURNS, _REQUESTS_A_TURN, _TIMED, _CLIENTS = 4, 150, 300, 16
_READERS = 1000
_numbers = count()


class StreamingMock(Mock):
    async def complete(self, request: web.Request) -> web.StreamResponse:
        whole = await super().complete(request)
        *events, usage, done, _ = bytes(whole.body).split(b"\n\n")
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        while "endless" in request.query:
            await response.write((events[0] + b"\n\n") * 100)
            await asyncio.sleep(0)
        for event in (*events, *[usage] * (b"include_usage" in await request.read()), done):
            await response.write(event + b"\n\n")
            await asyncio.sleep(float(request.query.get("step_s", 0)))
        return response


async def _bare_app(upstream: str) -> web.Application:
    session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), auto_decompress=False)

    async def forward(request: web.Request) -> web.StreamResponse:
        url, body = upstream + request.raw_path, await request.read()
        async with session.request(request.method, url, headers=request.headers, data=body) as answer:
            response = web.StreamResponse(status=answer.status, headers={"Content-Type": answer.content_type})
            await response.prepare(request)
            async for piece in answer.content.iter_any():
                await response.write(piece)
            return response

    app = web.Application(client_max_size=2**24)
    app.router.add_route("*", "/{path:.*}", forward)
    return app


def _serve(role: str, port: str, upstream: str = "") -> None:
    allow_many_connections()
    mock = web.Application(client_max_size=2**24)
    mock.add_routes(StreamingMock().routes())
    web.run_app(
        _bare_app(upstream) if role == "bare" else mock,
        host="127.0.0.1", port=int(port), print=None, access_log=None, backlog=2048,
        handler_cancellation=True, shutdown_timeout=0.1, loop=uvloop.new_event_loop(),
    )  # fmt: skip


@contextmanager
def _running(role: str, upstream: str = "") -> Iterator[tuple[str, psutil.Process]]:
    port = str(free_port())
    with tempfile.TemporaryDirectory() as folder:
        command = ["benchmarks.proxy", role, port, upstream]
        if role == "alh":
            command = [
                "alh",
                "watch",
                "--url",
                upstream,
                "--proxy",
                port,
                "--proxy-drain=1s",
                "--out",
                folder,
            ]
        with subprocess.Popen(
            [sys.executable, "-m", *command], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        ) as process:
            try:
                while process.poll() is None and not _listens(int(port)):
                    time.sleep(0.2)
                yield f"http://127.0.0.1:{port}", psutil.Process(process.pid)
            finally:
                process.terminate()


def _listens(port: int) -> bool:
    with socket.socket() as attempt:
        return attempt.connect_ex(("127.0.0.1", port)) == 0


@cache
def _opening(type_index: int, size: int, tokens: int) -> bytes:
    system = {"role": "system", "content": f"{type_index}. " + _SENTENCE * (size // len(_SENTENCE))}
    body = {"model": "mock", "stream": True, "max_tokens": tokens, "messages": [system]}
    return msgspec.json.encode(body)[:-2] + b',{"role":"user","content":"Question '


def _body(size: int = _PROMPT_BYTES, tokens: int = 200) -> bytes:
    number = next(_numbers)
    return _opening(number % _TYPES, size, tokens) + b'%d"}]}' % number


async def _ask(session: aiohttp.ClientSession, url: str, body: bytes) -> float:
    """The time to the first token."""
    sent_at = time.perf_counter()
    async with session.post(url, data=body, raise_for_status=True) as response:
        first = await response.content.readany()
        first_s = time.perf_counter() - sent_at
        assert (first + await response.content.read()).endswith(b"[DONE]\n\n")
    return first_s


async def _send(session: aiohttp.ClientSession, url: str, requests: int, *shape: int) -> None:
    async def client(turns: Iterator[int]) -> None:
        for _ in turns:
            await _ask(session, url, _body(*shape))

    await asyncio.gather(*map(client, [iter(range(requests))] * _CLIENTS))


async def _cost(session: aiohttp.ClientSession, stack: ExitStack, mock: str) -> None:
    proxies = {role: stack.enter_context(_running(role, mock)) for role in ("bare", "alh")}
    for url, _ in proxies.values():
        await _send(session, url + _ROUTE, 6 * _TYPES, _PROMPT_BYTES, 8)  # so that they are known
    for title, query, tokens in (
        ("200 tokens, 2 ms a step", "?step_s=0.002", 200),
        ("40 tokens at once", "", 40),
    ):
        before = {role: sum(process.cpu_times()[:2]) for role, (_, process) in proxies.items()}
        for _ in range(_TURNS):
            for url, _ in proxies.values():
                await _send(session, url + _ROUTE + query, _REQUESTS_A_TURN, _PROMPT_BYTES, tokens)
        await asyncio.sleep(1)  # for the last records
        bare, alh = (
            1000 * (sum(process.cpu_times()[:2]) - before[role]) / (_TURNS * _REQUESTS_A_TURN)
            for role, (_, process) in proxies.items()
        )
        print(
            f"{title}: bare {bare:.2f} ms of CPU a request, alh {alh:.2f}: {alh / bare:.2f} times", flush=True
        )
    urls = {"direct": mock} | {role: url for role, (url, _) in proxies.items()}
    times: dict[str, list[float]] = {role: [] for role in urls}
    for _ in range(_TIMED):
        for role, url in urls.items():
            times[role].append(await _ask(session, f"{url}{_ROUTE}?step_s=0.002", _body(tokens=8)))
    direct, bare, alh = (1000 * statistics.median(each) for each in times.values())
    print(
        f"median first token: direct {direct:.2f} ms; bare adds {bare - direct:.2f}, alh {alh - direct:.2f}"
    )


async def _memory(session: aiohttp.ClientSession, stack: ExitStack, mock: str) -> None:
    url, process = stack.enter_context(_running("alh", mock))
    for step in range(1, 21):
        await _send(session, url + _ROUTE, 20_000, 2000, 2)
        print(f"{20_000 * step:,} requests of 2 kB: {own_mb(process):.1f} MB", flush=True)


async def _readers(session: aiohttp.ClientSession, stack: ExitStack, mock: str) -> None:
    url, process = stack.enter_context(_running("alh", mock))
    await _send(session, url + _ROUTE, _REQUESTS_A_TURN)
    print(f"before: {own_mb(process):.1f} MB", flush=True)
    readers = []
    for _ in range(_READERS):
        reader, body = stack.enter_context(socket.socket()), _body()
        reader.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        reader.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1400)  # loopback's would buffer megabytes
        reader.connect(("127.0.0.1", int(url.rpartition(":")[2])))
        head = f"POST {_ROUTE}?endless HTTP/1.1\r\nHost: mock\r\nContent-Length: {len(body)}\r\n\r\n"
        reader.sendall(head.encode() + body)
        readers.append(reader)
    for step in range(1, 7):
        for _ in range(15):
            assert all(reader.recv(1024) for reader in readers)
            await asyncio.sleep(1)
        print(f"{_READERS:,} readers of 1 kB a second, round {step}: {own_mb(process):.1f} MB", flush=True)


async def main(name: str) -> None:
    allow_many_connections()
    with ExitStack() as stack:
        mock, _ = stack.enter_context(_running("mock"))
        async with aiohttp.ClientSession() as session:
            await {"cost": _cost, "memory": _memory, "readers": _readers}[name](session, stack, mock)


if __name__ == "__main__":
    if sys.argv[1] in ("mock", "bare"):
        _serve(*sys.argv[1:])
    else:
        uvloop.run(main(sys.argv[1]))
