"""Whatever a server sends, or this machine runs out of, a request ends and is counted for what it was."""

import asyncio
import resource

import pytest
from aiohttp import web

from alh.model.records import Role
from alh.server import completion, metrics
from alh.soak.scrapes import scrape
from tests.fake_server import client_of, serving
from tests.load.wiring import DONE, FINISH, PROMPT, TOKEN, record_of


def for_ever(piece, pause_s=0):
    async def write(response):
        while True:
            await response.write(piece)
            await asyncio.sleep(pause_s)

    return write


@pytest.mark.parametrize("drip", [b": ping\n\n", b'data: {"choices": [{"text": ""}]}\n\n', b"x"])
async def test_keep_alives_do_not_put_off_the_time_out(drip):
    assert (await record_of(TOKEN, then=for_ever(drip, 0.005), timeout_s=0.1)).error == "timed out"


async def test_tokens_do_put_it_off():
    async def go_slowly(response):
        for piece in [TOKEN] * 30 + [FINISH]:
            await asyncio.sleep(0.05)
            await response.write(piece)

    record = await record_of(then=go_slowly, timeout_s=1.2)
    assert record.error is None
    assert record.latency_s > 1.2


async def test_tokens_that_never_end_are_a_failure():
    assert "far past max_tokens" in (await record_of(then=for_ever(TOKEN * 1000))).error


async def test_a_stream_past_the_limit_is_a_failure(monkeypatch):
    monkeypatch.setattr(completion, "MAX_STREAM_BYTES", 2**20)
    record = await record_of(then=for_ever(b": " + b"x" * 9999 + b"\n\n"))
    assert record.error == "the stream is longer than the limit of 1 MiB"


async def test_a_whole_answer_succeeds_though_its_connection_stays_open():
    record = await record_of(TOKEN, FINISH, DONE, then=lambda _: asyncio.Future(), timeout_s=3600)
    assert record.error is None


async def test_an_endless_error_body_is_cut_short():
    async def answer(request, _):
        response = web.StreamResponse(status=502)
        await response.prepare(request)
        await for_ever(b"no " * 9999)(response)

    async with serving(answer=answer) as server, client_of(server, []) as client:
        assert (await client.send(PROMPT, Role.TRAFFIC)).error == "HTTP 502: " + "no " * 100


@pytest.mark.parametrize(
    ("page", "error"),
    [
        (lambda: "#" * (metrics.MAX_BYTES + 1), "it is larger than the limit of 32 MiB"),
        (
            lambda: "vllm:num_requests_running 1\n" * 50_001,
            "it has more than the limit of 50,000 samples of an engine",
        ),
    ],
)
async def test_a_huge_metrics_page_is_a_failed_scrape(page, error):
    records = []
    async with serving(metrics=page) as server, client_of(server, []) as client:
        await scrape(client, records.append)
    assert [record.error for record in records] == [error]


async def test_a_request_with_no_socket_left_is_unsent_and_no_error_of_the_servers():
    records = []
    async with serving() as server, client_of(server, records) as client:
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
        try:
            await client.send(PROMPT, Role.TRAFFIC)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        await client.send(PROMPT, Role.TRAFFIC)
    assert [(record.role, record.error) for record in records] == [(Role.UNSENT, None), (Role.TRAFFIC, None)]
