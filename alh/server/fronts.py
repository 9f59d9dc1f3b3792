"""Recognises what stands between alh and the engines, and finds the workers that it or DNS lists.

Only the address that the user gave is asked. What it lists is somebody else's text, and no leave to go there.
"""

import asyncio
import socket
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar
from urllib.parse import urlsplit

import msgspec

from alh.errors import NotReadyError, UsageError
from alh.server.access import Access
from alh.server.discovery import get_json
from alh.server.endpoint import Endpoint, origin
from alh.server.metrics import MetricsPage
from alh.server.transport import Transport

MAX_WORKERS = 1000
_PRODUCTION_STACK = "production-stack's router"
_LITELLM = "LiteLLM"
_SHOWN_WORKERS = 8
_LONGEST_URL = 200
_DNS_TIMEOUT_S = 5
_Body = TypeVar("_Body")


@dataclass(frozen=True)
class Front:
    kind: str  # as a sentence would name it
    workers: tuple[str, ...] = ()  # their URLs, where it lists them
    is_transparent: bool = False  # its metrics and version may be one engine's, and are read until they jump

    @property
    def keeps_chunks(self) -> bool:
        """It is known to pass on a chunk for each of the engine's, though not the tokens in each."""
        return self.kind == _LITELLM

    def allowed_workers(self, access: Access) -> list[Endpoint]:
        """With no key and no header, which are for the address that the user gave."""
        return [Endpoint(url, f"{url}/metrics") for url in self.workers if access.allows_worker(url)]

    def describe(self, name: str, option: str) -> str:
        """`option` is the flag that takes a worker's URL."""
        hides = "may hide" if self.is_transparent else "hides"
        start = f"{name} is {self.kind}, which {hides} its engines' metrics."
        if not self.workers:
            return f"{start} Give each worker as {option}."
        more = len(self.workers) - _SHOWN_WORKERS
        listed = ", ".join(self.workers[:_SHOWN_WORKERS]) + (f" and {more:,} more" if more > 0 else "")
        return f"{start} Give its workers ({listed}) as {option}, or let alh read them with --allow-workers."


class _Worker(msgspec.Struct):
    url: str


class _Workers(msgspec.Struct):
    workers: list[_Worker]


class _EngineCard(msgspec.Struct):
    engine_id: str


class _Upstream(msgspec.Struct):
    api_base: str | None = None


class _Deployment(msgspec.Struct):
    model_name: str
    litellm_params: _Upstream


class _Deployments(msgspec.Struct):
    data: list[_Deployment]


async def find_front(
    transport: Transport, page: MetricsPage | None, model: str | None = None
) -> Front | None:
    """`page` is what its own address gave for metrics, if asked. A `model` leaves out a gateway's others."""
    endpoint = transport.endpoint
    if page and page.servers is not None:
        return Front(_PRODUCTION_STACK, _urls(endpoint, page.servers))
    engines: list[_EngineCard] | None = None if page else await _ask(transport, "/engines", list[_EngineCard])
    if engines:
        return Front(_PRODUCTION_STACK)
    is_relayed = bool(page and not page.scrapes[0].error)
    # vLLM's own router hands /metrics to any worker, so an engine's page does not rule it out.
    if listed := await _ask(transport, "/workers", _Workers):
        workers = _urls(endpoint, (worker.url for worker in listed.workers))
        return Front("a router", workers, is_transparent=is_relayed and len(workers) == 1)
    if not is_relayed and await _ask(transport, "/health/liveliness", str) == "I'm alive!":
        known = await _ask(transport, "/model/info", _Deployments) or _Deployments([])
        bases = (each.litellm_params.api_base for each in known.data if model in (None, each.model_name))
        return Front(_LITELLM, _urls(endpoint, filter(None, bases)))
    if len(addresses := await _addresses(endpoint.url)) > 1:
        return Front("a name for several addresses", _urls(endpoint, addresses), is_transparent=True)
    return None


async def _ask(transport: Transport, path: str, kind: type[_Body]) -> _Body | None:
    try:
        return await get_json(transport, path, kind)
    except (UsageError, NotReadyError):
        return None


async def _addresses(url: str) -> list[str]:
    """As a headless service has. Over TLS they would be a balancer's, and no certificate would fit them."""
    scheme, host, port = origin(url)
    if scheme == "https":
        return []
    try:
        async with asyncio.timeout(_DNS_TIMEOUT_S):
            found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return []
    # One machine may have an address of each family.
    hosts = {address[0] for family, *_, address in found if family == socket.AF_INET}
    hosts = hosts or {f"[{address[0]}]" for *_, address in found}
    return [f"http://{host}:{port}{urlsplit(url).path}" for host in hosts]


def _urls(front: Endpoint, listed: Iterable[str]) -> tuple[str, ...]:
    """Those that are safe to store and print. vLLM's router puts a data-parallel rank after an `@`."""
    urls = set()
    for text in listed:
        address, _, rank = text.rpartition("@")
        with suppress(UsageError):
            url = Endpoint.parse(address if rank.isdecimal() else text).url
            if (
                len(url) <= _LONGEST_URL
                and url.isprintable()
                and " " not in url
                and front.printable(url) == url
            ):
                urls.add(url)
    return tuple(sorted(urls - {front.url})[:MAX_WORKERS])
