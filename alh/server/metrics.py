"""Reads a server's `/metrics` into a `Scrape` for each engine, by the names that its dialect gives."""

import asyncio
import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from types import MappingProxyType
from typing import Any
from urllib.parse import urljoin

import aiohttp
from msgspec.structs import replace
from prometheus_client.parser import text_string_to_metric_families

from alh.model.counters import summed
from alh.model.records import Scrape
from alh.server.clock import Clock
from alh.server.dialects import DIALECTS, Dialect
from alh.server.endpoint import UNAUTHORIZED, Endpoint, describe_failure, read_at_most
from alh.server.transport import Transport

_BY_PREFIX = MappingProxyType({dialect.metric_prefix: dialect for dialect in DIALECTS if dialect.metrics})
_PROCESS: Mapping[str, str] = MappingProxyType(
    {"memory_bytes": "process_resident_memory_bytes", "engine_started_at": "process_start_time_seconds"}
)
_HTTP_RESPONSES = "http_requests_total"
# vLLM's routes that reach the engine. A count of health checks or of /tokenize would dilute their failures.
_INFERENCE_ROUTE = re.compile(
    r".*/(?:completions(?:/batch)?|chat|responses|messages|generate|invocations|transcriptions|translations"
    r"|embeddings|embed|pooling|classify|score|generative_scoring|rerank)"
)
_DRAFT_FIELDS = ("spec_steps", "draft_tokens", "accepted_tokens")
_PREFIXED = re.compile(rf"(?:ray_)?({'|'.join(_BY_PREFIX)})[:_](.*)")
MAX_BYTES = 32 * 1024 * 1024
MAX_SAMPLES = 50_000  # of those that alh reads; an engine has about 30
_TIMEOUT_S = 10
_REDIRECTS = 3

_RAY = "(?:|ray_)"  # which Python matches in half the time of `(?:ray_)?`
_BY_POSITION = "spec_decode_num_accepted_tokens_per_pos_total"
_CACHE_CONFIG = "cache_config_info"
_CACHE_SIZES = tuple(dialect.cache_size_metric for dialect in DIALECTS if dialect.cache_size_metric)
# production-stack's router has gauges under vLLM's names, with a worker's URL in this label.
_SERVER_LABEL, _ROUTER_GAUGE = "server", "healthy_pods_total"
_SETTINGS = "|".join((_BY_POSITION, _CACHE_CONFIG, _ROUTER_GAUGE, *_CACHE_SIZES))
_SETTINGS_NAMES = f"{_RAY}(?:{'|'.join(_BY_PREFIX)})[:_](?:{_SETTINGS})"
_KNOWN_SERIES, _LONGEST_KNOWN_SERIES = 16_384, 2048
NO_METRICS = "it has no metrics of an engine that alh knows"


def _pattern(dialect: Dialect) -> str:
    names = {name for names in dialect.metrics.values() for name in names if not name.startswith("=")}
    return f"{dialect.metric_prefix}[:_](?:{'|'.join(sorted(names))})"


# Regular expressions that Python and PromQL read alike. Ray and OpenTelemetry turn the colon into "_".
ENGINE_NAMES = f"{_RAY}(?:{'|'.join(map(_pattern, _BY_PREFIX.values()))})"
PROCESS_NAMES = "|".join((*_PROCESS.values(), _HTTP_RESPONSES))
# Histogram buckets are most of the text, and parsing them would hold up requests that are due.
_WANTED_LINE = re.compile(rf"\n((?:{ENGINE_NAMES}|{_SETTINGS_NAMES}|{PROCESS_NAMES})[{{ ].*)")


class ReplicaSamples:
    """One replica's samples at one moment, summed over every label but the rank. Of shares, the highest counts."""

    def __init__(self) -> None:
        self.ranks: set[str] = set()
        self._engines: defaultdict[tuple[str, str], defaultdict[str, float]] = defaultdict(
            lambda: defaultdict(float)
        )
        self._process: dict[str, float | None] = {}
        self._http: defaultdict[str, float] = defaultdict(float)

    def add(self, name: str, labels: Mapping[str, str], value: float) -> None:
        if name == _HTTP_RESPONSES:
            if _INFERENCE_ROUTE.fullmatch(labels.get("handler", "")):
                self._http["http_responses"] += value
                # A status has no series until it is first given.
                self._http["http_server_errors"] += value if labels.get("status", "")[:1] == "5" else 0
            return
        if not (match := _PREFIXED.match(name)):
            self._process[name] = _known(value)
            return
        prefix, metric = match.groups()
        dialect = _BY_PREFIX[prefix]
        rank = labels.get(dialect.rank_label, "")
        self.ranks.add(rank)
        values = self._engines[rank if dialect.counts_by_rank else "", prefix]
        is_share = metric in dialect.metrics.get("kv_cache_usage", ())
        # A NaN spoils the sum on purpose: the sum of the others would look like a counter that was reset.
        values[metric] = max(value, values[metric]) if is_share else values[metric] + value
        for derived, part in dialect.tally(metric, labels, value).items():
            values[derived] += part

    @property
    def dialect(self) -> Dialect | None:
        return next((_BY_PREFIX[prefix] for _, prefix in self._engines), None)

    def scrapes(self, observed_at: float, source: str = "") -> list[Scrape]:
        process: dict[str, Any] = {field: self._process.get(name) for field, name in _PROCESS.items()}
        scrapes = [
            Scrape(
                observed_at=observed_at, source=source, engine=engine, **process, **_fields(prefix, values)
            )
            for (engine, prefix), values in sorted(self._engines.items())
        ]
        http = {field: _known(value) for field, value in self._http.items()}
        return [*(replace(first, **http) for first in scrapes[:1]), *scrapes[1:]]


def _known(value: float) -> float | None:
    return value if math.isfinite(value) else None


def _fields(prefix: str, totals: Mapping[str, float]) -> dict[str, Any]:
    dialect = _BY_PREFIX[prefix]
    values = {**totals, **dialect.derive(totals)}
    fields = {
        field: next((_known(values[name]) for name in names if name in values), None)
        for field, names in dialect.metrics.items()
    }
    if dialect.always_exports_drafts and fields.get("spec_steps") == 0:
        return fields | dict.fromkeys(_DRAFT_FIELDS)
    return fields


@dataclass(frozen=True)
class MetricsPage:
    scrapes: list[Scrape]
    cache_config: dict[str, str] = field(default_factory=dict)
    draft_tokens: int | None = None
    dialect: Dialect | None = None
    ranks: tuple[int, ...] = ()  # of its data-parallel engines
    cache_tokens: int | None = None  # of one rank, from an engine that has no `cache_config`
    servers: tuple[str, ...] | None = None  # the workers on a router's page


def _parse_series(text: str) -> tuple[str, Mapping[str, str]]:
    [family] = text_string_to_metric_families(f"{text} 0")
    return family.samples[0].name, MappingProxyType(family.samples[0].labels)


# Parsing labels is most of a scrape's cost, and they are the same on every page of a fleet.
_known_series = lru_cache(_KNOWN_SERIES)(_parse_series)


def _parse_sample(line: str) -> tuple[str, Mapping[str, str], float]:
    end = line.rfind("}") + 1 or line.find(" ")
    value, *_ = line[end:].split() or [""]  # a timestamp may follow
    parse = _known_series if 0 < end <= _LONGEST_KNOWN_SERIES else _parse_series
    return *parse(line[:end]), float(value)


def parse_metrics(text: str, observed_at: float, source: str = "") -> MetricsPage:
    lines = _WANTED_LINE.findall(f"\n{text}")
    if len(lines) > MAX_SAMPLES:
        raise ValueError(f"it has more than the limit of {MAX_SAMPLES:,} samples of an engine")
    samples = ReplicaSamples()
    cache_config: dict[str, str] = {}
    positions, servers, cache_tokens = set(), set(), None
    for name, labels, value in map(_parse_sample, lines):
        if _SERVER_LABEL in labels and name.startswith("vllm:"):
            servers.add(labels[_SERVER_LABEL])
        if name.endswith(_CACHE_CONFIG):
            cache_config = dict(labels)
        elif name.endswith(_BY_POSITION):
            positions.add(labels.get("position"))
        elif name.endswith(_CACHE_SIZES):
            cache_tokens = int(value) if 0 < value < math.inf else None
        elif not name.endswith(_ROUTER_GAUGE):
            samples.add(name, labels, value)
    scrapes = samples.scrapes(observed_at, source)
    unknown = [Scrape(observed_at=observed_at, source=source, error=NO_METRICS)]
    # Until it has found a worker, a router's gauges have names and no samples.
    if all(scrape.output_tokens is None for scrape in scrapes) and (servers or _ROUTER_GAUGE in text):
        return MetricsPage(unknown, servers=tuple(servers))
    ranks = tuple(sorted(int(rank) for rank in samples.ranks if rank.isdecimal()))
    return MetricsPage(
        scrapes or unknown, cache_config, len(positions) or None, samples.dialect, ranks, cache_tokens
    )


async def read_metrics(
    session: aiohttp.ClientSession, endpoint: Endpoint, clock: Clock, source: str = ""
) -> MetricsPage:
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
    return MetricsPage([Scrape(observed_at=clock.now(), source=source, error=endpoint.printable(problem))])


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
