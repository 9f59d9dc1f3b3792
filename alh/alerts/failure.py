"""Why a request to a receiver failed, in words that hold nothing of its URL or of its answer's body."""

import os
import socket
import ssl
from collections.abc import Iterator
from dataclasses import dataclass
from http import HTTPStatus
from typing import Self

TIMEOUT_S = 10
_WORTH_RETRYING = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)


@dataclass(frozen=True)
class Failure:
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
