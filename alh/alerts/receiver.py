"""Posts to a receiver, and knows how it is faring.

A receiver goes by its kind alone: any part of its URL, even the host, may be the secret.
"""

import os
import socket
import ssl
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any, Self

import aiohttp
import msgspec

TIMEOUT_S = 10
_WORTH_RETRYING = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
_FIRST_PAUSE_S = 0.5
_LONGEST_PAUSE_S = 60.0
_LONGEST_RETRY_AFTER_S = 900.0


@dataclass(frozen=True)
class Failure:
    """Why a request to a receiver failed, in words that hold nothing of its URL or of its answer's body."""

    reason: str
    is_final: bool = False  # the same message would be refused again
    retry_after_s: float = 0.0

    @classmethod
    def of_status(cls, status: int, retry_after: str = "") -> Self:
        is_final = status < 500 and status not in _WORTH_RETRYING
        return cls(f"HTTP {status}", is_final, float(retry_after) if retry_after.isdecimal() else 0.0)

    @classmethod
    def of_error(cls, error: BaseException) -> Self:
        """HTTP libraries quote the URL in their own errors, so this goes by the system's, underneath."""
        for cause in _chain(error):
            if isinstance(cause, TimeoutError):
                return cls("timed out")
            if isinstance(cause, ssl.SSLError):
                return cls("the TLS handshake failed, or its certificate is not trusted")
            if isinstance(cause, socket.gaierror):
                return cls("its name does not resolve")
            if isinstance(cause, OSError) and (cause.errno or 0) > 0:
                return cls(os.strerror(cause.errno or 0).lower())
        return cls(type(error).__name__, is_final=isinstance(error, TypeError | ValueError))


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__


Send = Callable[[Any], Awaitable[Failure | None]]


class Receiver:
    def __init__(self, name: str, send: Send, notice: Callable[[str], None]) -> None:
        self.name = name
        self.results = Counter({"delivered": 0, "failed": 0, "dropped": 0})
        self.failures_in_a_row = 0
        self._send = send
        self._notice = notice

    async def post(self, body: object) -> Failure | None:
        try:
            failure = await self._send(body)
        except Exception as error:  # one message that cannot be sent must not silence all later ones
            failure = Failure.of_error(error)
        self.results["failed" if failure else "delivered"] += 1
        if failure and not self.failures_in_a_row:
            self._notice(f"Could not deliver to {self.name}: {failure.reason}.")
        elif not failure and self.failures_in_a_row:
            self._notice(f"Delivery to {self.name} works again.")
        self.failures_in_a_row = self.failures_in_a_row + 1 if failure else 0
        return failure

    def pause_s(self, failure: Failure) -> float:
        doubled_s = _FIRST_PAUSE_S * 2.0 ** min(self.failures_in_a_row - 1, 10)
        return max(min(doubled_s, _LONGEST_PAUSE_S), min(failure.retry_after_s, _LONGEST_RETRY_AFTER_S))

    def give_up(self, what: str) -> None:
        self.results["dropped"] += 1
        self._notice(f"Gave up on delivering {what} to {self.name}.")


def open_session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        trust_env=True,  # a cluster often reaches Slack only through HTTPS_PROXY
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(total=TIMEOUT_S),
        headers={"Content-Type": "application/json"},
    )


async def post_json(session: aiohttp.ClientSession, url: str, body: object) -> Failure | None:
    # A redirect, often to a login page, would turn the POST into a GET that succeeds.
    async with session.post(url, data=msgspec.json.encode(body), allow_redirects=False) as response:
        if 200 <= response.status < 300:
            return None
        return Failure.of_status(response.status, response.headers.get("Retry-After", ""))
