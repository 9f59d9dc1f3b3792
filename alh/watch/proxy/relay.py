"""The HTTP proxy itself: every request goes to the one upstream, and its answer comes back as it arrives."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from http import HTTPStatus
from ssl import SSLContext
from typing import Any
from urllib.parse import unquote, urlsplit

import aiohttp
from aiohttp import web
from aiohttp.http import HttpProcessingError
from multidict import CIMultiDict, CIMultiDictProxy
from yarl import URL

from alh.alerts.options import Address
from alh.server.endpoint import KEEP_ALIVE_S, describe_failure
from alh.server.open_files import allow_many_connections
from alh.server.transport import HangUps
from alh.watch.proxy.answer import MAX_BODY_BYTES
from alh.watch.proxy.tap import Exchange, Tap
from alh.watch.proxy.usage import UsageRemover, asking_usage
from alh.watch.proxy.websocket import relay_websocket

# RFC 9110, section 7.6.1.
_HOP_BY_HOP = (
    "Connection", "Keep-Alive", "Proxy-Authenticate", "Proxy-Authorization", "Proxy-Connection",
    "TE", "Trailer", "Transfer-Encoding", "Upgrade",
)  # fmt: skip
_UNASKED_HEADERS = ("Accept", "Accept-Encoding", "Content-Type", "User-Agent")  # which aiohttp would add
_MAY_BLAME_USAGE = (400, 403, 422)  # a strict server, or a signature that covers the body
_UPSTREAM_FAILURES = (aiohttp.ClientError, HttpProcessingError, OSError)
_LINE_BYTES = 128 * 1024
_READ_AHEAD_BYTES = 16 * 1024  # of an answer, for a client that reads slowly
_BACKLOG = 4096
_CONNECT_S = 30.0
_HOLD_S = 0.25  # for the usage, which follows the closing event at once
_SLOW_CLIENT_S = 0.25
_DRAIN_POLL_S = 0.02


class Relay:
    def __init__(self, upstream: str, tls: SSLContext | None, tap: Tap) -> None:
        self.in_flight = 0
        self._upstream = upstream
        self._has_base_path = bool(urlsplit(upstream).path)
        self._tls = tls
        self._tap = tap
        self._hang_ups = HangUps()
        self._is_draining = False

    async def start(self, address: Address) -> int:
        """Returns the port."""
        allow_many_connections()
        # aiohttp's log would quote a malformed request, with its prompt and its credentials.
        silent = logging.Logger(__name__, logging.CRITICAL + 1)
        limits: dict[str, Any] = {"max_line_size": _LINE_BYTES, "max_field_size": _LINE_BYTES}
        self._server = web.Server(
            self._handle,
            handler_cancellation=True,
            auto_decompress=False,
            access_log=None,
            logger=silent,
            **limits,
        )
        self._listener = await asyncio.get_running_loop().create_server(
            self._server, address.host, address.port, backlog=_BACKLOG
        )
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE_S, ssl=self._tls or True),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=_UNASKED_HEADERS,
            auto_decompress=False,
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_S),  # the rest is for clients
            read_bufsize=_READ_AHEAD_BYTES,
            **limits,
        )
        return int(self._listener.sockets[0].getsockname()[1])

    async def stop(self, drain_s: float) -> None:
        """Takes no new connection, and gives the requests in flight so long to finish."""
        self._is_draining = True
        self._listener.close()
        with suppress(TimeoutError):
            async with asyncio.timeout(drain_s):
                while self.in_flight or any(map(_has_unsent_bytes, self._server.connections)):
                    await asyncio.sleep(_DRAIN_POLL_S)
        for connection in self._server.connections:
            if connection.transport:
                connection.transport.abort()
        while self.in_flight:
            await asyncio.sleep(_DRAIN_POLL_S)
        await self._server.shutdown(_DRAIN_POLL_S)
        await self._session.close()

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        self.in_flight += 1
        try:
            # Of a request for `http://elsewhere/path`, only the path counts.
            target = request.raw_path if request.raw_path.startswith("/") else request.rel_url.raw_path_qs
            leaves_base = self._has_base_path and ".." in unquote(target.partition("?")[0]).split("/")
            if request.method == "CONNECT" or leaves_base or not target.startswith("/"):
                return _error(HTTPStatus.BAD_REQUEST, "alh forwards to its upstream alone")
            url, headers = URL(self._upstream + target, encoded=True), _end_to_end(request.headers)
            headers.popall("Host", None)
            if request.headers.get("Upgrade", "").lower() == "websocket":
                return await relay_websocket(request, self._session, url, headers)
            return await self._forward(request, url, headers)
        finally:
            self.in_flight -= 1

    async def _forward(
        self, request: web.BaseRequest, url: URL, headers: CIMultiDict[str]
    ) -> web.StreamResponse:
        if headers.pop("Expect", "").lower() == "100-continue" and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        body: bytes | AsyncIterator[bytes] | None = await _read_body(request.content)
        exchange = self._tap.follow(
            request.method, request.path, headers, body if isinstance(body, bytes) else None
        )
        is_complete = False
        try:
            try:
                upstream, remover = await self._ask(request.method, url, headers, body, exchange)
            except _UPSTREAM_FAILURES as failure:
                self._lost_upstream(exchange, "connection failed")
                reason = "it cannot be reached" if isinstance(failure, OSError) else describe_failure(failure)
                return _error(HTTPStatus.BAD_GATEWAY, f"alh got no answer from the server: {reason}")
            body = None  # a stream may last for minutes
            async with upstream:  # closes the connection if the answer is unfinished, and so cancels it
                response = self._response_to(upstream, changes_length=remover is not None)
                if exchange:
                    exchange.begin_answer(upstream.status, upstream.headers)
                with suppress(ConnectionError):  # the client's; aiohttp is about to cancel this
                    await response.prepare(request)
                    is_complete = await self._pass_on(upstream.content, response, exchange, remover)
                if not is_complete and request.transport:
                    request.transport.close()  # with no last chunk, so that the client sees it cut off too
                return response
        finally:
            if exchange:
                exchange.end(is_complete)

    async def _ask(
        self,
        method: str,
        url: URL,
        headers: CIMultiDict[str],
        body: bytes | AsyncIterator[bytes] | None,
        exchange: Exchange | None,
    ) -> tuple[aiohttp.ClientResponse, UsageRemover | None]:
        if not (exchange and exchange.plain and exchange.asked and isinstance(body, bytes)):
            return await self._send(method, url, headers, body), None
        asking = headers.copy()
        asking.popall("Content-Length", None)
        asking.popall("Accept-Encoding", None)  # usage could not be taken out of a compressed stream
        upstream = await self._send(method, url, asking, asking_usage(body, exchange.asked))
        if upstream.status not in _MAY_BLAME_USAGE:
            is_stream = upstream.content_type == "text/event-stream"
            return upstream, UsageRemover(exchange.plain) if is_stream else None
        upstream.release()
        upstream = await self._send(method, url, headers, body)
        exchange.plain.may_ask &= upstream.status != HTTPStatus.OK
        return upstream, None

    async def _send(
        self, method: str, url: URL, headers: CIMultiDict[str], body: bytes | AsyncIterator[bytes] | None
    ) -> aiohttp.ClientResponse:
        attempt = 1
        while True:
            if self._hang_ups.are_too_many:
                headers["Connection"] = "close"
            sent_at = time.monotonic()
            try:
                return await self._session.request(
                    method, url, headers=headers, data=body or None, allow_redirects=False
                )
            except _UPSTREAM_FAILURES as failure:
                if not (
                    isinstance(body, bytes)
                    and self._hang_ups.excuses(failure, sent_at, time.monotonic(), attempt)
                ):
                    raise
            attempt += 1

    def _response_to(self, upstream: aiohttp.ClientResponse, changes_length: bool) -> web.StreamResponse:
        headers = _end_to_end(upstream.headers)
        if changes_length:
            headers.popall("Content-Length", None)
        response = web.StreamResponse(status=upstream.status, reason=upstream.reason, headers=headers)
        if self._is_draining:
            response.force_close()
        return response

    async def _pass_on(
        self,
        content: aiohttp.StreamReader,
        response: web.StreamResponse,
        exchange: Exchange | None,
        remover: UsageRemover | None,
    ) -> bool:
        """Returns whether the answer came whole."""
        while True:
            try:
                if remover and remover.held:
                    try:
                        piece = await asyncio.wait_for(content.readany(), _HOLD_S)
                    except TimeoutError:
                        await response.write(remover.release())
                        continue
                else:
                    piece = await content.readany()
            except _UPSTREAM_FAILURES:
                self._lost_upstream(exchange, "the answer ended early")
                await response.write(remover.close() if remover else b"")
                return False
            if exchange:
                exchange.take(piece)
            if remover:
                piece = remover.feed(piece)
            if content.at_eof():
                await response.write_eof(piece + remover.close() if remover else piece)
                return True
            writing_at = time.monotonic()
            await response.write(piece)
            if exchange:
                exchange.is_held_up |= time.monotonic() - writing_at > _SLOW_CLIENT_S
                exchange.hash_prompt()

    def _lost_upstream(self, exchange: Exchange | None, error: str) -> None:
        self._tap.plain_streams.forget()
        if exchange:
            exchange.fail(error)


async def _read_body(content: aiohttp.StreamReader) -> bytes | AsyncIterator[bytes]:
    """Whole, unless it is past the limit."""
    pieces, size = [], 0
    while piece := await content.readany():
        pieces.append(piece)
        if (size := size + len(piece)) > MAX_BODY_BYTES:
            return _and_the_rest(pieces, content)
    return b"".join(pieces)


async def _and_the_rest(pieces: list[bytes], content: aiohttp.StreamReader) -> AsyncIterator[bytes]:
    while pieces:
        yield pieces.pop(0)
    async for piece in content.iter_any():
        yield piece


def _end_to_end(headers: CIMultiDictProxy[str]) -> CIMultiDict[str]:
    kept = CIMultiDict(headers)
    for name in (*_HOP_BY_HOP, *headers.get("Connection", "").split(",")):
        kept.popall(name.strip(), None)
    return kept


def _has_unsent_bytes(connection: web.RequestHandler) -> bool:
    return bool(connection.transport and connection.transport.get_write_buffer_size())


def _error(status: HTTPStatus, message: str) -> web.Response:
    return web.json_response(
        {"error": {"message": message, "type": "proxy_error", "code": status}}, status=status
    )
