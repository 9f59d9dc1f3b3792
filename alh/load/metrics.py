"""Reads a server's `/metrics` into a `Scrape` for each engine."""

import re
from dataclasses import dataclass, field

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from alh.load.clock import Clock
from alh.load.endpoint import Endpoint, describe_failure, read_at_most
from alh.load.metric_names import ENGINE_NAMES, PROCESS_NAMES, ReplicaSamples
from alh.records import Scrape

MAX_BYTES = 32 * 1024 * 1024
_TIMEOUT_S = 10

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


def parse_metrics(text: str, observed_at: float) -> Reading:
    samples = ReplicaSamples()
    cache_config: dict[str, str] = {}
    positions = set()
    for family in text_string_to_metric_families("\n".join(_WANTED_LINE.findall(f"\n{text}"))):
        for sample in family.samples:
            if sample.name.endswith(_CACHE_CONFIG):
                cache_config = dict(sample.labels)
            elif sample.name.endswith(_BY_POSITION):
                positions.add(sample.labels.get("position"))
            else:
                samples.add(sample.name, sample.labels, sample.value)
    unknown = Scrape(observed_at=observed_at, error="it has no metrics of an engine that alh knows")
    return Reading(samples.scrapes(observed_at) or [unknown], cache_config, len(positions) or None)


async def read_metrics(session: aiohttp.ClientSession, endpoint: Endpoint, clock: Clock) -> Reading:
    """Never raises: a failed scrape is a record too."""
    url = endpoint.metrics_url
    try:
        async with session.get(
            url, headers=endpoint.headers_for(url), timeout=aiohttp.ClientTimeout(total=_TIMEOUT_S)
        ) as response:
            body = await read_at_most(response, MAX_BYTES)
        if response.status != 200:
            problem = f"HTTP {response.status}"
        elif len(body) == MAX_BYTES:
            problem = f"it is larger than the limit of {MAX_BYTES // 2**20} MiB"
        else:
            return parse_metrics(body.decode(errors="replace"), clock.now())
    except (aiohttp.ClientError, OSError, ValueError) as error:
        problem = describe_failure(error)
    return Reading([Scrape(observed_at=clock.now(), error=endpoint.printable(problem))])
