"""Clients get what they would have got, whatever happens to the watch."""

import asyncio
import gzip
import hashlib
import threading

import aiohttp
import pytest
from aiohttp import web
from yarl import URL

from alh.alerts.options import Address
from alh.analysis.detector import Detector
from alh.errors import UsageError
from alh.store.rollup import WatchStore
from alh.watch.proxy.answer import MAX_BODY_BYTES
from alh.watch.sources.options import ProxyOptions, SentinelOptions
from tests.waiting import until
from tests.watch.proxy.proxying import CHAT, Engine, chat, column, events, on_disk, post, proxying, upstream
from tests.watch.watching import watching

TOKEN = events({"choices": [{"delta": {"content": "Hi"}}]})
END = events({"choices": [{"finish_reason": "stop"}], "usage": {"completion_tokens": 1}})
STREAMED = chat("Be brief.", "Hello", stream=True)


class Gated:
    """Sends a token, and the rest once it may."""

    def __init__(self):
        self.may_end, self.was_cancelled, self.cuts_off = asyncio.Event(), asyncio.Event(), False

    async def __call__(self, request):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        await response.write(TOKEN)
        try:
            await self.may_end.wait()
        except asyncio.CancelledError:
            self.was_cancelled.set()
            raise
        if self.cuts_off:
            request.transport.close()
        else:
            await response.write(END)
        return response


async def echo(request):
    headers = [
        ("Set-Cookie", "a=1"),
        ("Set-Cookie", "b=2"),
        ("Location", "/moved"),
        ("Content-Encoding", "gzip"),
    ]
    digest = hashlib.sha256(await request.content.read()).hexdigest()
    seen = repr((request.method, request.raw_path, sorted(request.headers.items()), digest))
    status = int(request.query.get("status", 200))
    return web.Response(status=status, headers=headers, body=gzip.compress(seen.encode(), mtime=0))


async def raw(url, request):
    reader, writer = await asyncio.open_connection("127.0.0.1", URL(url).port)
    writer.write(request)
    answer = await reader.read()
    writer.close()
    return answer


async def test_every_route_passes_through_with_the_clients_credentials_and_none_of_alhs(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("ALH_API_KEY", "alh-own-key")
    secret = {"Authorization": "Bearer client-secret", "Cookie": "session=client-secret"}
    async with proxying(tmp_path, echo) as watch:
        for method, path, body, headers in (
            ("GET", "/v1/models?a=%2F+b&status=307", None, {}),
            ("HEAD", "/health", None, secret),
            ("DELETE", "//v1/files/a%20b/../c?status=404", None, secret),
            ("POST", "/v1/embeddings", b'{"input":"x"}', secret | {"Accept-Encoding": "br"}),
            ("POST", CHAT, b"\xff{not json", secret),
            ("POST", CHAT, b"[" * 100_000, {}),
            ("POST", CHAT, b'{"prompt":"\\ud800","stream":true,"n":"1"}', {}),
            ("POST", CHAT, gzip.compress(b"{}"), {"Content-Encoding": "gzip"}),
            ("POST", CHAT, b" " * MAX_BODY_BYTES + b"{}", {}),
        ):
            answers = []
            for root in (watch.direct, watch.url):
                url = URL(root + path, encoded=True)
                async with watch.client.request(
                    method, url, data=body, headers=headers, allow_redirects=False
                ) as got:
                    named = [header for header in got.headers.items() if header[0] != "Date"]
                    answers.append((got.status, sorted(named), await got.read()))
            assert answers[0] == answers[1], path
    assert b"client-secret" not in on_disk(tmp_path) + watch.said.encode()


async def test_it_forwards_to_its_upstream_alone(tmp_path, caplog):
    paths, strays = [], []

    async def ours(request):
        if "User-Agent" not in request.headers:  # the watch's own requests have one
            paths.append(request.raw_path)
        return web.Response()

    async def other(request):
        strays.append(request.raw_path)
        return web.Response()

    async with upstream(other) as elsewhere, proxying(tmp_path, ours, base="/base") as watch:
        host = elsewhere.removeprefix("http://")
        lines = (
            f"GET {elsewhere}/a",
            f"GET //{host}/b",
            f"CONNECT {host}",
            "GET /%2e%2e/admin",
            "GET /c d secret",
        )
        statuses = []
        for line in lines:
            answer = await raw(
                watch.url, f"{line} HTTP/1.1\r\nHost: {host}\r\nConnection: close\r\n\r\n".encode()
            )
            statuses.append(int(answer.split()[1]))
    assert (statuses, paths, strays) == ([200, 200, 400, 400, 400], ["/base/a", f"/base//{host}/b"], [])
    assert watch.url.startswith("http://127.0.0.1:")
    assert "secret" not in caplog.text


async def test_a_client_that_hangs_up_cancels_upstream_and_is_no_failure(tmp_path):
    async with proxying(tmp_path, gated := Gated()) as watch:
        async with watch.client.post(watch.url + CHAT, json=STREAMED, expect100=True) as response:
            assert await response.content.readexactly(len(TOKEN)) == TOKEN
        await gated.was_cancelled.wait()
    assert (column(tmp_path, "error", "cancelled"), watch.verdict.requests.sent) == ([None], 0)


async def test_a_stream_that_is_cut_off_reaches_the_client_cut_off(tmp_path):
    async with proxying(tmp_path, gated := Gated()) as watch:
        response = await watch.client.post(watch.url + CHAT, json=STREAMED)
        await response.content.readexactly(len(TOKEN))
        gated.cuts_off = True
        gated.may_end.set()
        with pytest.raises(aiohttp.ClientPayloadError):
            await response.read()
    assert column(tmp_path, "error") == ["the answer ended early"]


async def test_a_server_that_does_not_answer_is_a_502_and_a_failure(tmp_path):
    async def dead(request):
        request.transport.close()
        return web.Response()

    async with proxying(tmp_path, dead) as watch:
        assert (await post(watch, STREAMED))[0] == 502
    assert column(tmp_path, "error") == ["connection failed"]


async def test_streams_finish_after_the_signal_and_are_recorded(tmp_path):
    async with (
        proxying(tmp_path, gated := Gated()) as watch,
        watch.client.post(watch.url + CHAT, json=STREAMED) as response,
    ):
        watch.task.cancel()
        await watch.says("waiting for 1 requests")
        gated.may_end.set()
        assert await response.read() == TOKEN + END
        await watch.task
    assert watch.verdict.requests.ok == 1


async def test_a_websocket_passes_through(tmp_path):
    async def realtime(request):
        await (socket := web.WebSocketResponse(protocols=["audio"])).prepare(request)
        await socket.send_str(request.headers["Authorization"] + await socket.receive_str())
        await socket.close(code=4001)
        return socket

    async with (
        proxying(tmp_path, realtime) as watch,
        watch.client.ws_connect(
            f"{watch.url}/v1/realtime", protocols=["audio"], headers={"Authorization": "a"}
        ) as ws,
    ):
        await ws.send_str("b")
        assert (ws.protocol, await ws.receive_str(), (await ws.receive()).data) == ("audio", "ab", 4001)


async def test_a_full_disk_costs_coverage_and_no_request(tmp_path, monkeypatch):
    is_full, write = threading.Event(), WatchStore.write

    def filling(store, records):
        if any(getattr(record, "role", None) for record in records) and is_full.is_set():
            raise UsageError("the disk is full")
        write(store, records)

    def is_down():
        return watch.said.count("Nothing is being judged") >= watch.said.count("alh: watching")

    monkeypatch.setattr(WatchStore, "write", filling)
    async with proxying(tmp_path, Engine()) as watch:
        is_full.set()
        statuses = [(await post(watch, chat("a", "b")))[0] for _ in range(10)]
        await watch.says("Nothing is being judged (the disk is full)")
        statuses += [(await post(watch, chat("a", "b")))[0] for _ in range(10)]
        is_full.clear()
        while not column(tmp_path, "prompt_type"):
            await watch.says("alh: watching", times=watch.said.count("Nothing is being judged") + 1)
            statuses.append((await post(watch, chat("a", "b")))[0])
            await watch.until(lambda: column(tmp_path, "prompt_type") or is_down())
    lost = len(statuses) - watch.verdict.requests.ok
    assert set(statuses) == {200}
    assert lost > 0
    assert f"{lost} came while the disk or the detector could not keep up" in watch.said


async def test_a_stuck_detector_holds_up_no_request(tmp_path, monkeypatch):
    """It stops the watch's own loop too, so the client and the server run on another thread."""
    is_free, is_stuck, feed = threading.Event(), threading.Event(), Detector.feed
    monkeypatch.setattr("alh.run.recorder._MOST_QUEUED", 0)
    monkeypatch.setattr("alh.watch.proxy.tap.MOST_WAITING", 5)

    def stuck(detector, batch):
        if len(batch.requests):
            is_stuck.set()
            is_free.wait()
        return feed(detector, batch)

    async def traffic():
        async with upstream(Engine()) as direct, aiohttp.ClientSession() as client:
            shared.append(direct)
            await until(lambda: len(shared) == 2)
            try:
                for number in range(30):
                    async with client.post(
                        shared[1] + CHAT, json=chat("a", "b"), raise_for_status=True
                    ) as response:
                        await response.read()
                    await until(lambda number=number: number or is_stuck.is_set())
            finally:
                is_free.set()

    monkeypatch.setattr(Detector, "feed", stuck)
    shared = []  # the server's URL, and then the proxy's
    sending = asyncio.create_task(asyncio.to_thread(asyncio.run, traffic()))
    await until(lambda: shared)
    async with watching(tmp_path, urls=(shared[0],), proxy=ProxyOptions(listen=Address.parse("0"))) as watch:
        shared.append(watch.said.split("is at ")[1].split(",")[0])
        await sending
    assert watch.verdict.requests.ok == 6
    assert "24 came while the disk or the detector could not keep up" in watch.verdict.summary


@pytest.mark.parametrize(
    ("urls", "sentinels", "message"),
    [
        (("127.0.0.1:1", "127.0.0.1:2"), {}, "goes with one --url"),
        (("localhost:8080",), {}, "the address of --url itself"),
        (("127.0.0.1:1",), {"hot_prefixes": 0}, "must be from 1 to"),
        (("127.0.0.1:1",), {"hot_prefixes": 1, "workload": "canary"}, "not both"),
    ],
)
async def test_wrong_options_are_refused(tmp_path, urls, sentinels, message):
    proxy = ProxyOptions(listen=Address.parse("8080"))
    with pytest.raises(UsageError, match=message):
        async with watching(
            tmp_path, urls=urls, proxy=proxy, sentinels=sentinels and SentinelOptions(**sentinels)
        ):
            pass
