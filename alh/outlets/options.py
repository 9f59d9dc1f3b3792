"""Which outlets a run has, checked before anything starts. No error or repr shows a URL, which may be a secret."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import urlsplit

from alh.errors import UsageError

GRAFANA_TOKEN_VARIABLE = "ALH_GRAFANA_TOKEN"
_OWN_LABELS = ("alertname", "run", "signal", "prompt_type", "source", "evidence")


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Self:
        """Without a host it is loopback."""
        match = re.fullmatch(r"(?:(?:\[([^\]\s]+)\]|([^:/\s]*)):)?([0-9]{1,5})", text.strip())
        if not match or int(match[3]) > 65535:
            raise UsageError(f"--listen takes a port or HOST:PORT, like 9464 or 0.0.0.0:9464, not {text!r}")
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


def host_of(url: str) -> str:
    """The part of a secret URL that may be shown."""
    return urlsplit(url).netloc.rpartition("@")[2]


@dataclass(frozen=True)
class GrafanaAccess:
    url: str = field(repr=False)  # with USER:PASSWORD@ where there is no token
    token: str | None = field(default=None, repr=False)

    @classmethod
    def parse(cls, option: str, url: str, environment: Mapping[str, str]) -> Self:
        parts = urlsplit(secret_url(option, url))
        token = environment.get(GRAFANA_TOKEN_VARIABLE, "").strip()
        if not (token.isascii() and token.isprintable()):
            raise UsageError(f"{GRAFANA_TOKEN_VARIABLE} has a character that cannot go in an HTTP header")
        if token and parts.username is not None:
            raise UsageError(f"give Grafana's password in the URL or {GRAFANA_TOKEN_VARIABLE}, not both")
        # An address copied from the browser ends in a query, such as ?orgId=1.
        return cls(f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/')}", token or None)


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
