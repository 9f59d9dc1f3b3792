"""What a server wants besides the API key: headers of the user's, and trust in its certificate.

Also which of the workers that a front lists alh may contact.
"""

import ipaddress
import os
import re
import ssl
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from alh.errors import UsageError

if TYPE_CHECKING:  # every command reads these options, and aiohttp is slow to import
    from alh.server.endpoint import Endpoint

MAX_HEADER_CHARACTERS = 64 * 1024
_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)  # a token, in RFC 9110
_VARIABLE = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_HOST_PATTERN = re.compile(r"(?=.*[A-Za-z])[A-Za-z0-9_.*-]+")  # `10.*` would let in `10.example.com`
_SET_BY_ALH = ("connection", "content-length", "content-type", "transfer-encoding", "x-request-id")


@dataclass(frozen=True, kw_only=True)
class Access:
    """A header's value is a secret, so no message repeats what the user wrote, except a well-formed name."""

    headers: tuple[str, ...] = field(default=(), repr=False)  # "Name: value"
    header_variables: tuple[str, ...] = ()  # "Name=VARIABLE"
    ca_bundle: Path | None = None
    allowed_workers: tuple[str, ...] = ()  # networks, addresses, and host names in which `*` is any text

    def __post_init__(self) -> None:
        for pattern in self.allowed_workers:
            if not (_network(pattern) or _HOST_PATTERN.fullmatch(pattern)):
                raise UsageError(
                    "--allow-workers takes a network or a host's name with no port, like 10.2.0.0/16 or '*.llm.svc'"
                )
        seen = set()
        for name, value in self._pairs():
            if name.lower() in _SET_BY_ALH:
                raise UsageError(f"alh sets the header {name} itself; leave it out")
            if name.lower() in seen:
                raise UsageError(f"the header {name} is given twice; join its values with a comma")
            if not (value.isascii() and value.isprintable()):
                raise UsageError(f"the value of {name} has a character that cannot go in an HTTP header")
            if len(value) > MAX_HEADER_CHARACTERS:
                raise UsageError(
                    f"the value of {name} is past the limit of {MAX_HEADER_CHARACTERS:,} characters"
                )
            seen.add(name.lower())

    @property
    def header_names(self) -> list[str]:
        return [name for name, _ in self._pairs()]

    def applied_to(self, endpoint: "Endpoint") -> "Endpoint":
        return replace(endpoint, headers=tuple(self._pairs()))

    def allows_worker(self, url: str) -> bool:
        """An address fits only a network, and a name only a name."""
        host = urlsplit(url).hostname or ""
        try:
            address = ipaddress.ip_address(host)
        except ValueError:
            return any(fnmatchcase(host, pattern.lower()) for pattern in self.allowed_workers)
        return any(address in network for network in map(_network, self.allowed_workers) if network)

    def tls(self) -> ssl.SSLContext | None:
        return _trusting(self.ca_bundle) if self.ca_bundle else None

    def _pairs(self) -> Iterator[tuple[str, str]]:
        for header in self.headers:
            name, _, value = (part.strip() for part in header.partition(":"))
            if not (_NAME.fullmatch(name) and value):
                raise UsageError("--header takes a name and a value, like 'X-Tenant: blue'")
            yield name, value
        for header in self.header_variables:
            name, _, variable = (part.strip() for part in header.partition("="))
            if not (_NAME.fullmatch(name) and _VARIABLE.fullmatch(variable)):
                raise UsageError(
                    "--header-env takes a header and a variable's name, like X-Api-Key=GATEWAY_KEY"
                )
            if not (value := os.environ.get(variable, "").strip()):
                # Not named: a shell may have put the secret itself in its place.
                raise UsageError(f"the variable that --header-env names for {name} is not set, or is empty")
            yield name, value


def _network(pattern: str) -> ipaddress.IPv4Network | ipaddress.IPv6Network | None:
    try:
        return ipaddress.ip_network(pattern, strict=False)
    except ValueError:
        return None


def _trusting(bundle: Path) -> ssl.SSLContext:
    """Besides the system's authorities, since a metrics host may have a public certificate."""
    context = ssl.create_default_context()
    try:
        content = bundle.read_bytes()
    except OSError as error:
        raise UsageError(f"--ca-bundle {bundle} cannot be read: {error.strerror}") from None
    # Without NULs, UTF-16 reads as ASCII; what is dropped besides is a BOM or part of a comment.
    text = content.replace(b"\0", b"").decode("ascii", errors="ignore")
    try:
        context.load_verify_locations(
            cadata="\n".join(line.strip() for line in text.splitlines() if line.strip())
        )
    except (ssl.SSLError, ValueError):
        raise UsageError(
            f"--ca-bundle {bundle} is not a file of PEM certificates, each from a line -----BEGIN CERTIFICATE-----"
        ) from None
    return context
