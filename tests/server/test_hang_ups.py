"""A kept-alive connection that closes as a request is sent is no error. A request that is dropped is one."""

from aiohttp import web

from alh.model.records import Role
from alh.server import transport
from tests.fake_server import client_of, serving
from tests.load.wiring import PROMPT


def hang_up(request):
    request.transport.abort()
    return web.Response()


async def test_a_server_that_closes_every_used_connection_fails_no_request():
    used, records = set(), []

    async def answer(request, _):
        return hang_up(request) if request.transport in used else used.add(request.transport)

    async with serving(answer=answer) as server, client_of(server, records) as client:
        for _ in range(30):
            await client.send(PROMPT, Role.TRAFFIC)
    assert [record.error for record in records] == [None] * 30
    assert len(server.bodies) <= 30 + 11
    assert "used no connection twice" in client.transport.hang_up_note()


async def test_a_server_that_drops_requests_is_excused_only_a_few(monkeypatch):
    monkeypatch.setattr(transport, "KEEP_ALIVE_S", 0)
    records = []

    async def answer(request, _):
        return None if len(server.bodies) % 2 else hang_up(request)

    async with serving(answer=answer) as server, client_of(server, records) as client:
        for _ in range(31):
            await client.send(PROMPT, Role.TRAFFIC)
    assert [record.error is not None for record in records] == [False] * 11 + [True, False] * 10


async def test_a_stream_that_breaks_off_is_not_sent_again():
    async def answer(request, _):
        await web.StreamResponse().prepare(request)
        request.transport.close()
        return web.Response()

    async with serving(answer=answer) as server, client_of(server, []) as client:
        assert (await client.send(PROMPT, Role.TRAFFIC)).error
    assert (len(server.bodies), client.transport.hang_up_note()) == (1, None)
