"""Passes on a WebSocket, such as vLLM's `/v1/realtime`, a message at a time and unread."""

from contextlib import suppress
from http import HTTPStatus

import aiohttp
from aiohttp import WSCloseCode, WSMsgType, web
from multidict import CIMultiDict
from yarl import URL

from alh.run.tasks import first_to_end

_Socket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse
_MESSAGE_BYTES = 64 * 2**20


async def relay_websocket(
    request: web.BaseRequest, session: aiohttp.ClientSession, url: URL, headers: CIMultiDict[str]
) -> web.StreamResponse:
    protocols = [name.strip() for name in headers.get("Sec-WebSocket-Protocol", "").split(",") if name]
    own = [(name, value) for name, value in headers.items() if not name.lower().startswith("sec-websocket-")]
    try:
        upstream = await session.ws_connect(
            url, headers=own, protocols=protocols, max_msg_size=_MESSAGE_BYTES
        )
    except aiohttp.WSServerHandshakeError as refusal:
        return web.Response(status=refusal.status if refusal.status >= 400 else HTTPStatus.BAD_GATEWAY)
    except (aiohttp.ClientError, OSError):
        return web.Response(status=HTTPStatus.BAD_GATEWAY)
    async with upstream:
        chosen = [upstream.protocol] if upstream.protocol else []
        client = web.WebSocketResponse(protocols=chosen, max_msg_size=_MESSAGE_BYTES)
        await client.prepare(request)
        await first_to_end(_copy(client, upstream), _copy(upstream, client))
    return client


async def _copy(source: _Socket, sink: _Socket) -> None:
    with suppress(ConnectionError):
        while (message := await source.receive()).type in (WSMsgType.TEXT, WSMsgType.BINARY):
            await (sink.send_str if message.type is WSMsgType.TEXT else sink.send_bytes)(message.data)
        if message.type is WSMsgType.CLOSE:
            await sink.close(code=message.data or WSCloseCode.OK, message=(message.extra or "").encode())
        elif message.type is not WSMsgType.CLOSING:
            await sink.close(code=WSCloseCode.GOING_AWAY)
