"""One receiver's HTTP side. What it says of a failure never holds the URL's path or password, or the answer's body."""

import os
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from http import HTTPStatus

import aiohttp
import msgspec

from alh.outlets.options import host_of

_TIMEOUT = aiohttp.ClientTimeout(total=10)
_FIRST_PAUSE_S = 0.5
_LONGEST_PAUSE_S = 60.0
_WORTH_RETRYING = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)


@dataclass(frozen=True)
class Failure:
    reason: str
    is_final: bool = False  # the same message would be refused again
    retry_after_s: float = 0.0


class Receiver:
    def __init__(
        self,
        session: aiohttp.ClientSession,
        kind: str,
        url: str,
        notice: Callable[[str], None],
        headers: Mapping[str, str] | None = None,
    ) -> None:
        self.name = f"{kind} at {host_of(url)}"
        self.results = Counter({"delivered": 0, "failed": 0, "dropped": 0})
        self.failures_in_a_row = 0
        self._session = session
        self._url = url
        self._notice = notice
        self._headers = {"Content-Type": "application/json", **(headers or {})}

    async def post(self, body: object) -> Failure | None:
        failure = await self._attempt(msgspec.json.encode(body))
        self.results["failed" if failure else "delivered"] += 1
        if failure and not self.failures_in_a_row:
            self._notice(f"Could not deliver to the {self.name}: {failure.reason}.")
        elif not failure and self.failures_in_a_row:
            self._notice(f"The {self.name} takes messages again.")
        self.failures_in_a_row = self.failures_in_a_row + 1 if failure else 0
        return failure

    def pause_s(self, failure: Failure) -> float:
        doubled_s = _FIRST_PAUSE_S * 2.0 ** min(self.failures_in_a_row - 1, 10)
        return min(max(doubled_s, failure.retry_after_s), _LONGEST_PAUSE_S)

    def give_up(self, what: str) -> None:
        self.results["dropped"] += 1
        self._notice(f"The {self.name} did not get {what}.")

    async def _attempt(self, body: bytes) -> Failure | None:
        try:
            async with self._session.post(
                self._url, data=body, headers=self._headers, timeout=_TIMEOUT, allow_redirects=False
            ) as response:
                status, retry_after = response.status, response.headers.get("Retry-After", "")
        except TimeoutError:
            return Failure("timed out")
        except (aiohttp.ClientError, OSError, ValueError) as error:
            return Failure(_without_url(error))
        if 200 <= status < 300:
            return None
        is_final = status < 500 and status not in _WORTH_RETRYING
        return Failure(f"HTTP {status}", is_final, float(retry_after) if retry_after.isdecimal() else 0.0)


def _without_url(error: Exception) -> str:
    if isinstance(error, aiohttp.ClientSSLError):
        return "the TLS handshake failed, or its certificate is not trusted"
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno) if error.errno > 0 else "its name does not resolve"
    return type(error).__name__
