"""Where a server is and how to be let in. Secrets live here and go nowhere but a request's headers."""

import errno
import ssl
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from urllib.parse import urlsplit

import aiohttp

from alh.errors import UsageError
from alh.open_files import allow_many_connections
from alh.redaction import redact

KEY_VARIABLES = ("ALH_API_KEY", "OPENAI_API_KEY")
KEEP_ALIVE_S = 3.0  # under uvicorn's five, so that a request does not race the server's closing
_MESSAGE_CHARACTERS = 300
_SHORTEST_SECRET = 4  # hiding a header's `1` would garble every version and address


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
    headers: tuple[tuple[str, str], ...] = field(default=(), repr=False)  # the user's own

    @classmethod
    def parse(cls, url: str, api_key: str | None = None, metrics_url: str | None = None) -> "Endpoint":
        root = checked_url(url)
        for route in ("/v1/chat/completions", "/v1/completions", "/v1"):
            root = root.removesuffix(route)
        return cls(root, checked_url(metrics_url) if metrics_url else f"{root}/metrics", api_key)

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
        return [self.api_key or "", *_long_texts(values)]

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

    def printable(self, message: str, *sent: object) -> str:
        """A server's words on one short line, without the secrets or the texts in `sent` that it may echo."""
        words = redact(message, [*self.secrets, *_long_texts(sent)]).split(maxsplit=_MESSAGE_CHARACTERS)
        return " ".join(words)[:_MESSAGE_CHARACTERS]


def _long_texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        if len(value) >= _SHORTEST_SECRET:
            yield value
    elif isinstance(value, Mapping | list | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _long_texts(part)


def origin(url: str) -> tuple[str, str | None, int]:
    parts = urlsplit(url)
    return parts.scheme, parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)


def open_session(tls: ssl.SSLContext | None = None) -> aiohttp.ClientSession:
    allow_many_connections()
    # No connection limit, which would queue requests unseen.
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE_S, ssl=tls or True)
    return aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar())


def describe_failure(error: Exception) -> str:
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
    return str(error) or type(error).__name__


async def read_at_most(response: aiohttp.ClientResponse, limit_bytes: int) -> bytes:
    body = bytearray()
    async for piece in response.content.iter_any():
        body += piece
        if len(body) >= limit_bytes:
            break
    return bytes(body[:limit_bytes])
