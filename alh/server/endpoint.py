"""Where a server is and how to be let in. Secrets live here and go nowhere but a request's headers."""

import errno
import os
import ssl
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from urllib.parse import urlsplit

import aiohttp
from aiohttp.http import HttpProcessingError

from alh.errors import UsageError
from alh.server.open_files import allow_many_connections
from alh.server.redaction import redact

KEY_VARIABLE = "ALH_API_KEY"
KEEP_ALIVE_S = 3.0  # under uvicorn's five, so that a request does not race the server's closing
UNAUTHORIZED = (401, 403)
_MESSAGE_CHARACTERS = 300
_SHORTEST_SECRET = 4  # hiding a header's `1` would garble every version and address


def api_key_from(environment: Mapping[str, str], variables: Sequence[str]) -> str | None:
    for variable in variables:
        if key := environment.get(variable, "").strip():
            if not (key.isascii() and key.isprintable()):
                raise UsageError(f"{variable} has a character that cannot go in an HTTP header")
            return key
    return None


def _api_key_for(url: str) -> str | None:
    """`OPENAI_API_KEY` is in many a shell for another service's sake, so it goes only where that one is."""
    variables = [KEY_VARIABLE]
    with suppress(ValueError):  # a malformed URL names no origin
        if origin(os.environ.get("OPENAI_BASE_URL", "").strip()) == origin(url):
            variables.append("OPENAI_API_KEY")
    return api_key_from(os.environ, variables)


def checked_url(url: str) -> str:
    """A URL that is safe to store and print."""
    url = url.strip()
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        _ = parts.port  # raises for a port that is not a number in range
    except ValueError:
        raise UsageError(
            "the URL has a malformed host or port; write it like http://127.0.0.1:8000"
        ) from None
    if parts.username is not None or parts.query:
        raise UsageError(f"a URL may not carry credentials or a query; put the key in {KEY_VARIABLE}")
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise UsageError(f"{url!r} is not an HTTP URL; write it like http://127.0.0.1:8000")
    return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/')}"


@dataclass(frozen=True)
class Endpoint:
    url: str  # the root, without /v1
    metrics_url: str
    api_key: str | None = field(default=None, repr=False)
    headers: tuple[tuple[str, str], ...] = field(default=(), repr=False)  # the user's own

    @classmethod
    def parse(cls, url: str, *, metrics_url: str | None = None) -> "Endpoint":
        """With the key that the environment holds for that address."""
        root = checked_url(url)
        for route in ("/v1/chat/completions", "/v1/completions", "/v1"):
            root = root.removesuffix(route)
        return cls(root, checked_url(metrics_url) if metrics_url else f"{root}/metrics", _api_key_for(root))

    @property
    def name(self) -> str:
        return self.url.partition("://")[2]

    @property
    def metrics_name(self) -> str:
        return self.metrics_url.partition("://")[2].removesuffix("/metrics")

    @property
    def secrets(self) -> list[str]:
        """A server may echo the token of `Bearer token` or of `session=token` by itself."""
        values = [value for _, value in self.headers]
        values += [value.partition(" ")[2].strip() for value in values]
        values += [part.partition("=")[2] for value in values for part in value.split(";")]
        return [self.api_key or "", *(value for value in values if len(value) >= _SHORTEST_SECRET)]

    def is_at(self, url: str) -> bool:
        return origin(url) == origin(self.url)

    def headers_for(self, url: str) -> dict[str, str]:
        """They go to the server that they are for, and never to a separate metrics host."""
        if not self.is_at(url):
            return {}
        headers = dict(self.headers)
        if self.api_key and "authorization" not in map(str.lower, headers):
            headers["Authorization"] = f"Bearer {self.api_key}"
        return headers

    def printable(self, message: str) -> str:
        """A server's words on one short line, without the secrets that it may echo."""
        words = redact(message, self.secrets).split(maxsplit=_MESSAGE_CHARACTERS)
        return " ".join(words)[:_MESSAGE_CHARACTERS]

    def advice_on_refusal(self, url: str) -> str:
        """What to do about a 401 or a 403 from `url`."""
        if not self.is_at(url):
            return f"{KEY_VARIABLE} and headers go only to {self.url}"
        if self.headers:
            return f"check the headers {', '.join(self.headers_for(url))}, or set {KEY_VARIABLE}"
        return f"it {'refused the' if self.api_key else 'needs an'} API key; set {KEY_VARIABLE}"


def origin(url: str) -> tuple[str, str | None, int]:
    parts = urlsplit(url)
    return parts.scheme, parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)


def open_session(tls: ssl.SSLContext | None = None) -> aiohttp.ClientSession:
    allow_many_connections()
    # No connection limit, which would queue requests unseen.
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE_S, ssl=tls or True)
    return aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar())


def describe_failure(error: Exception) -> str:
    """Never with bytes of the answer, which aiohttp's own text may quote."""
    if isinstance(error, TimeoutError):
        return "timed out"
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        reason = getattr(error.certificate_error, "verify_message", error.certificate_error)
        return f"its certificate is not trusted ({reason}); for a private authority, give --ca-bundle"
    if isinstance(error, aiohttp.ClientSSLError):
        reason = getattr(error.os_error, "reason", None) or error.os_error
        return f"the TLS handshake failed ({reason}); if the server speaks plain HTTP, write http://"
    if isinstance(error, aiohttp.ClientConnectorError) and error.errno == errno.ECONNREFUSED:
        return "the connection was refused"  # which aiohttp's own text leaves out
    if isinstance(error, aiohttp.ServerDisconnectedError):
        return "the server closed the connection"
    if isinstance(error, aiohttp.ClientPayloadError):
        return "the answer was cut off or garbled"
    if isinstance(error, aiohttp.ClientResponseError | HttpProcessingError):
        return "the answer is not well-formed HTTP"
    return str(error) or type(error).__name__


async def read_at_most(response: aiohttp.ClientResponse, limit_bytes: int) -> bytes:
    body = bytearray()
    async for piece in response.content.iter_any():
        body += piece
        if len(body) >= limit_bytes:
            break
    return bytes(body[:limit_bytes])
