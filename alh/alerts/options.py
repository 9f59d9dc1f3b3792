"""Which outlets a run has, checked before anything starts. No error or repr shows a URL, which may be a secret."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import unquote, urlsplit

from alh.errors import UsageError

GRAFANA_URL_VARIABLE = "ALH_GRAFANA_URL"
GRAFANA_TOKEN_VARIABLE = "ALH_GRAFANA_TOKEN"
_GRAFANA_PAGE = re.compile(r"/(?:d|dashboards|login|api)(?:/.*)?$")
_OWN_LABELS = ("alertname", "run", "signal", "prompt_type", "source", "evidence")


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    @classmethod
    def parse(cls, text: str, flag: str = "--listen") -> Self:
        """Without a host it is loopback."""
        match = re.fullmatch(r"(?:(?:\[([^\]\s]+)\]|([^:/\s]*)):)?([0-9]{1,5})", text.strip())
        if not match or int(match[3]) > 65535:
            raise UsageError(f"{flag} takes a port or HOST:PORT, like 9464 or 0.0.0.0:9464, not {text!r}")
        return cls(match[1] or match[2] or "127.0.0.1", int(match[3]))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def secret_url(option: str, url: str) -> str:
    url = url.strip()
    try:
        parts = urlsplit(url)
        _ = parts.port  # raises for a port that is not a number in range
        valid = parts.scheme in ("http", "https") and bool(parts.hostname)
    except ValueError:
        valid = False
    if not valid or " " in url or not url.isprintable():
        raise UsageError(f"{option} needs a URL like https://HOST[:PORT]/PATH")
    return url


@dataclass(frozen=True)
class GrafanaAccess:
    root: str  # with no credentials
    credential: str | tuple[str, str] | None = field(repr=False)  # a token, or a user and a password
    organization: int | None

    @classmethod
    def parse(cls, option: str, url: str, environment: Mapping[str, str]) -> Self:
        """Takes an address as it is copied from the browser, too."""
        parts = urlsplit(secret_url(option, url))
        token = environment.get(GRAFANA_TOKEN_VARIABLE, "").strip()
        if not (token.isascii() and token.isprintable()):
            raise UsageError(f"{GRAFANA_TOKEN_VARIABLE} has a character that cannot go in an HTTP header")
        login = (unquote(parts.username), unquote(parts.password or "")) if parts.username else None
        if token and login:
            raise UsageError(f"give Grafana's password in the URL or {GRAFANA_TOKEN_VARIABLE}, not both")
        path = _GRAFANA_PAGE.sub("", parts.path).rstrip("/")
        organization = re.search(r"(?:^|&)orgId=([0-9]{1,18})(?:&|$)", parts.query)
        root = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{path}"
        return cls(root, token or login, int(organization[1]) if organization else None)


def parse_label(text: str) -> tuple[str, str]:
    name, _, value = text.partition("=")
    if not re.fullmatch(r"[a-zA-Z][a-zA-Z0-9_]*", name) or not value or not value.isprintable():
        raise UsageError(f"--alert-label takes NAME=VALUE, like team=inference, not {text!r}")
    if name in _OWN_LABELS:
        raise UsageError(f"--alert-label cannot set {name}, which identifies the alert")
    return name, value


@dataclass(frozen=True, kw_only=True)
class OutletOptions:
    listen: Address | None = None
    alertmanager_urls: tuple[str, ...] = field(default=(), repr=False)
    webhook_url: str | None = field(default=None, repr=False)
    slack_url: str | None = field(default=None, repr=False)
    grafana: GrafanaAccess | None = None
    run_name: str | None = None
    alert_labels: tuple[tuple[str, str], ...] = ()

    @property
    def delivers(self) -> bool:
        return bool(self.alertmanager_urls or self.webhook_url or self.slack_url or self.grafana)
