"""Where a server is and how to be let in. The key lives here and goes nowhere but the request header."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from urllib.parse import urlsplit

import aiohttp

from alh.errors import UsageError
from alh.redaction import redact

KEY_VARIABLES = ("ALH_API_KEY", "OPENAI_API_KEY")
_MESSAGE_CHARACTERS = 300


def api_key_from(environment: Mapping[str, str], variables: Sequence[str] = KEY_VARIABLES) -> str | None:
    for variable in variables:
        if key := environment.get(variable, "").strip():
            if not (key.isascii() and key.isprintable()):
                raise UsageError(f"{variable} has a character that cannot go in an HTTP header")
            return key
    return None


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
        raise UsageError(f"a URL may not carry credentials or a query; put the key in {KEY_VARIABLES[0]}")
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise UsageError(f"{url!r} is not an HTTP URL; write it like http://127.0.0.1:8000")
    return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/')}"


@dataclass(frozen=True)
class Endpoint:
    url: str  # the root, without /v1
    metrics_url: str
    api_key: str | None = field(default=None, repr=False)

    @classmethod
    def parse(cls, url: str, api_key: str | None = None, metrics_url: str | None = None) -> "Endpoint":
        root = checked_url(url)
        for route in ("/v1/chat/completions", "/v1/completions", "/v1"):
            root = root.removesuffix(route)
        return cls(root, checked_url(metrics_url) if metrics_url else f"{root}/metrics", api_key)

    def headers_for(self, url: str) -> dict[str, str]:
        """The key goes to the server that it is for, and never to a separate metrics host."""
        same_origin = urlsplit(url)[:2] == urlsplit(self.url)[:2]
        return {"Authorization": f"Bearer {self.api_key}"} if self.api_key and same_origin else {}

    def printable(self, message: str) -> str:
        """A server's words on one short line, without the key that it may have echoed."""
        return " ".join(redact(message, [self.api_key or ""]).split())[:_MESSAGE_CHARACTERS]


def open_session() -> aiohttp.ClientSession:
    # No connection limit, which would queue requests unseen. Idle connections close before uvicorn's five
    # seconds, so that a request never races the server's close and fails for no fault of the engine.
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=3)
    return aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar())


def describe_failure(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "timed out"
    return str(error) or type(error).__name__


async def read_at_most(response: aiohttp.ClientResponse, limit_bytes: int) -> bytes:
    body = bytearray()
    async for piece in response.content.iter_any():
        body += piece
        if len(body) >= limit_bytes:
            break
    return bytes(body[:limit_bytes])
