"""Reads a server's `/metrics` into a `Scrape` for each engine."""

import asyncio
import re
from dataclasses import dataclass, field
from urllib.parse import urljoin

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from alh.model.counters import summed
from alh.model.records import Scrape
from alh.server.clock import Clock
from alh.server.endpoint import UNAUTHORIZED, Endpoint, describe_failure, read_at_most
from alh.server.samples import ENGINE_NAMES, PROCESS_NAMES, ReplicaSamples
from alh.server.transport import Transport

MAX_BYTES = 32 * 1024 * 1024
MAX_SAMPLES = 50_000  # of those that alh reads; an engine has about 30
_TIMEOUT_S = 10
_REDIRECTS = 3

_BY_POSITION = "spec_decode_num_accepted_tokens_per_pos_total"
_CACHE_CONFIG = "cache_config_info"
_SETTINGS_NAMES = f"(?:ray_)?vllm[:_](?:{_BY_POSITION}|{_CACHE_CONFIG})"
# Histogram buckets are most of the text, and parsing them would hold up requests that are due.
_WANTED_LINE = re.compile(rf"\n((?:{ENGINE_NAMES}|{_SETTINGS_NAMES}|{PROCESS_NAMES})[{{ ][^\r\n]*)")


@dataclass(frozen=True)
class Reading:
    scrapes: list[Scrape]
    cache_config: dict[str, str] = field(default_factory=dict)
    draft_tokens: int | None = None


def parse_metrics(text: str, observed_at: float, source: str = "") -> Reading:
    lines = _WANTED_LINE.findall(f"\n{text}")
    if len(lines) > MAX_SAMPLES:
        raise ValueError(f"it has more than the limit of {MAX_SAMPLES:,} samples of an engine")
    samples = ReplicaSamples()
    cache_config: dict[str, str] = {}
    positions = set()
    for family in text_string_to_metric_families("\n".join(lines)):
        for sample in family.samples:
            if sample.name.endswith(_CACHE_CONFIG):
                cache_config = dict(sample.labels)
            elif sample.name.endswith(_BY_POSITION):
                positions.add(sample.labels.get("position"))
            else:
                samples.add(sample.name, sample.labels, sample.value)
    unknown = Scrape(
        observed_at=observed_at, source=source, error="it has no metrics of an engine that alh knows"
    )
    return Reading(samples.scrapes(observed_at, source) or [unknown], cache_config, len(positions) or None)


async def read_metrics(
    session: aiohttp.ClientSession, endpoint: Endpoint, clock: Clock, source: str = ""
) -> Reading:
    """Never raises: a failed scrape is a record too."""
    try:
        async with asyncio.timeout(_TIMEOUT_S):
            status, body = await _get(session, endpoint)
        if status in UNAUTHORIZED:
            problem = f"HTTP {status}; {endpoint.advice_on_refusal(endpoint.metrics_url)}"
        elif status != 200:
            problem = f"HTTP {status}"
        elif len(body) == MAX_BYTES:
            problem = f"it is larger than the limit of {MAX_BYTES // 2**20} MiB"
        else:
            return parse_metrics(body.decode(errors="replace"), clock.now(), source)
    except (aiohttp.ClientError, OSError, ValueError) as error:
        problem = describe_failure(error)
    return Reading([Scrape(observed_at=clock.now(), source=source, error=endpoint.printable(problem))])


async def read_counters(transport: Transport) -> Scrape:
    """Summed over the replica's engines. If they cannot be read, all are unknown."""
    return summed((await read_metrics(transport.session, transport.endpoint, transport.clock)).scrapes)


async def _get(session: aiohttp.ClientSession, endpoint: Endpoint) -> tuple[int, bytes]:
    """Follows redirects itself, since aiohttp would take the user's headers along to another host."""
    url = endpoint.metrics_url
    for _ in range(1 + _REDIRECTS):
        async with session.get(url, headers=endpoint.headers_for(url), allow_redirects=False) as response:
            if response.status == 200:
                return 200, await read_at_most(response, MAX_BYTES)
        if response.status // 100 != 3 or "Location" not in response.headers:
            break
        url = urljoin(url, response.headers["Location"])
    return response.status, b""
