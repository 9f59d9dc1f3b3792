"""A server or a proxy may close a kept-alive connection just as a request is sent on it, which is no fault.

aiohttp does not tell that from a server that drops requests. So a few are sent again, and after those no
connection is used twice, which leaves a further hang-up no excuse.
"""

import math

import aiohttp

from alh.server.endpoint import KEEP_ALIVE_S

_EXCUSED = 10
_AT_ONCE_S = 1.0  # a connection that was already closing fails within a round trip
_TRIES = 3  # the next connection in the pool may have been closed with the first
_CLOSED = (aiohttp.ServerDisconnectedError, aiohttp.ClientConnectionResetError, aiohttp.ClientOSError)


class HangUps:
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
