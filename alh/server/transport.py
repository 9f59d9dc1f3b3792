"""Sends one streamed request and reads the answer. A failure is a result, never an exception."""

import asyncio
import errno
import math
from contextlib import suppress
from dataclasses import dataclass, field
from http import HTTPStatus

import aiohttp
from aiohttp.http import HttpProcessingError

from alh.model.records import REFUSED
from alh.server.clock import Clock
from alh.server.completion import Completion, error_message, error_type
from alh.server.endpoint import KEEP_ALIVE_S, Endpoint, describe_failure, read_at_most
from alh.server.request import Request
from alh.server.sse import ReportedError, StreamError

_EXCUSED = 10
_AT_ONCE_S = 1.0  # a connection that was already closing fails within a round trip
_TRIES = 3  # the next connection in the pool may have been closed with the first
_CLOSED = (aiohttp.ServerDisconnectedError, aiohttp.ClientConnectionResetError, aiohttp.ClientOSError)
ERROR_BODY_BYTES = 64 * 1024
BAD_REQUEST = (400, 413, 422)
_CLOSE_S = 1.0  # after `[DONE]`. Reading to the end lets the connection be used again
_SAME_SILENCE_S = 1.0  # a request that follows one that timed out carries on its silence
# aiohttp's own would be reset at every read, and a keep-alive would pass for progress.
_NO_TIMEOUT = aiohttp.ClientTimeout(total=None)
_OWN_ERRNOS = (errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL, errno.ENOBUFS, errno.ENOMEM)


class HangUps:
    """A server or a proxy may close a kept-alive connection just as a request is sent on it, which is no fault.

    aiohttp does not tell that from a server that drops requests. So a few are sent again, and after those no
    connection is used twice, which leaves a further hang-up no excuse.
    """

    def __init__(self) -> None:
        self.answered = 0  # of the requests that were sent again
        self._count = 0
        self._excused_until = math.inf

    @property
    def are_too_many(self) -> bool:
        return self._count >= _EXCUSED

    def excuses(self, failure: Exception, sent_at: float, now: float, attempt: int) -> bool:
        """Whether to try again, after a failure that came before any of the answer."""
        if not isinstance(failure, _CLOSED) or isinstance(failure, aiohttp.ClientConnectorError):
            return False
        if attempt >= _TRIES or now - sent_at > _AT_ONCE_S or sent_at > self._excused_until:
            return False
        self._count += 1
        if self._count == _EXCUSED:
            self._excused_until = now + KEEP_ALIVE_S  # for the connections that are still kept
        return True

    def note(self, server: str) -> str | None:
        if not self.answered:
            return None
        since = " From then on, alh used no connection twice." if self.are_too_many else ""
        return (
            f"{server} closed connections as requests were sent on them; alh resent {self.answered:,}.{since}"
        )


def is_bad_request(error: str) -> bool:
    return error.startswith(tuple(f"HTTP {status}" for status in BAD_REQUEST))


@dataclass(slots=True)
class Response:
    completion: Completion
    sent_at: float
    ended_at: float
    progress_at: float  # when it was sent, or last got a token
    chunks_at: list[float] = field(default_factory=list)  # when each chunk with a token arrived
    status: int | None = None  # None when there was no HTTP answer
    error: str | None = None
    blames_template: bool = False  # all that is kept of the error's words, where they are withheld
    unsent: bool = False  # this machine had no socket or port for it, which says nothing of the server

    @property
    def first_token_at(self) -> float | None:
        return self.chunks_at[0] if self.chunks_at else None


class _Patience:
    """Expires `timeout` once a response has gone too long without a token, at no cost for each token."""

    def __init__(self, timeout: asyncio.Timeout, response: Response, clock: Clock, limit_s: float) -> None:
        self._timeout = timeout
        self._response = response
        self._clock = clock
        self._limit_s = limit_s
        self._timer = asyncio.get_running_loop().call_later(limit_s, self._check)

    def shorten(self, limit_s: float) -> None:
        if limit_s < self._limit_s:
            self._limit_s = limit_s
            self.end()
            self._check()

    def end(self) -> None:
        self._timer.cancel()

    def _check(self) -> None:
        if (left_s := self._response.progress_at + self._limit_s - self._clock.now()) > 0:
            self._timer = asyncio.get_running_loop().call_later(left_s, self._check)
        elif not self._timeout.expired():
            self._timeout.reschedule(0)


class Transport:
    def __init__(self, session: aiohttp.ClientSession, endpoint: Endpoint, clock: Clock) -> None:
        self.session = session
        self.endpoint = endpoint
        self.clock = clock
        self.in_flight = 0
        self._headers = {"Content-Type": "application/json", **endpoint.headers_for(endpoint.url)}
        self._last_progress_at = clock.now()
        self._gave_up_at = -math.inf
        self._hang_ups = HangUps()
        self._keeps_messages = True

    @property
    def silent_s(self) -> float:
        """How long requests have been waiting with no token for any of them."""
        return self.clock.now() - self._last_progress_at if self.in_flight else 0.0

    def stop_reusing_connections(self) -> None:
        self._headers["Connection"] = "close"

    def withhold_messages(self) -> None:
        """From now on an error is only its status and type. One request's may quote another's prompt."""
        self._keeps_messages = False

    def hang_up_note(self) -> str | None:
        return self._hang_ups.note(self.endpoint.name)

    async def send(self, request: Request, timeout_s: float, attempt: int = 1) -> Response:
        """Fails after `timeout_s` in which no token arrives."""
        now = self.clock.now()
        response = Response(Completion(request.prompt.max_tokens), now, now, now)
        if not self.in_flight and now > self._gave_up_at + _SAME_SILENCE_S:
            self._last_progress_at = now
        self.in_flight += 1
        timeout, is_excused = asyncio.timeout(None), False
        patience = _Patience(timeout, response, self.clock, timeout_s)
        try:
            async with (
                timeout,
                self.session.post(
                    self.endpoint.url + request.path,
                    data=request.body(),
                    headers=self._headers | request.headers(),
                    timeout=_NO_TIMEOUT,
                    allow_redirects=False,
                ) as answer,
            ):
                await self._read(answer, request, response, patience)
        except ReportedError as failure:
            response.error = self._describe(failure, request, response.status)
            response.blames_template = b"template" in failure.body
        except StreamError as failure:
            response.error = self.endpoint.printable(str(failure))
        except (aiohttp.ClientError, HttpProcessingError, OSError) as failure:
            if not response.completion.is_whole:
                response.error = self.endpoint.printable(describe_failure(failure))
                response.unsent = (
                    isinstance(failure, aiohttp.ClientConnectorError) and failure.errno in _OWN_ERRNOS
                )
                if timeout.expired():
                    self._gave_up_at = self.clock.now()
            if response.status is None:
                is_excused = self._hang_ups.excuses(failure, now, self.clock.now(), attempt)
        finally:
            patience.end()
            self.in_flight -= 1
        if is_excused:
            if self._hang_ups.are_too_many:
                self.stop_reusing_connections()
            response = await self.send(request, timeout_s, attempt + 1)
            self._hang_ups.answered += attempt == 1 and response.status is not None
            return response
        response.ended_at = self.clock.now()
        return response

    def _describe(self, failure: ReportedError, request: Request, status: int | None) -> str:
        problem = str(failure)
        if self._keeps_messages and not request.prompt.users_own:
            problem += f": {self.endpoint.printable(error_message(failure.body))}"
        elif kind := error_type(failure.body):
            problem += f" ({self.endpoint.printable(kind)})"
        if status == HTTPStatus.UNAUTHORIZED:
            return f"{problem}; {self.endpoint.advice_on_refusal(self.endpoint.url)}"
        return f"{REFUSED} ({problem})" if request.prompt.users_own and status in BAD_REQUEST else problem

    async def _read(
        self, answer: aiohttp.ClientResponse, request: Request, response: Response, patience: _Patience
    ) -> None:
        response.status = answer.status
        if answer.status != 200:
            raise ReportedError(await read_at_most(answer, ERROR_BODY_BYTES), f"HTTP {answer.status}")
        completion, content = response.completion, answer.content
        if request.cancel_after_s is not None:
            with suppress(TimeoutError):
                async with asyncio.timeout(request.cancel_after_s):
                    while (piece := await content.readany()) and not completion.feed(piece):
                        pass
            answer.close()
            return
        while piece := await content.readany():
            if chunks := completion.feed(piece):
                self._last_progress_at = response.progress_at = now = self.clock.now()
                response.chunks_at += [now] * chunks
            if completion.is_whole and not content.is_eof():
                patience.shorten(_CLOSE_S)
        completion.close()
